"""Buckets on named axes, `prepare` and `freeze`, for PyTorch's modules and functions."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn

import infinirt_core as rt
from infinirt_core.libraries.torch.capture import dry_run
from tests.pytorch.support import counts, have_same_bits, reasons, small_bert

TEXT = {
    "dims": dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ("B", "T")),
    "buckets": {"B": [2, 4], "T": [8, 16]},
}


def text(place, rows, length, is_ragged):
    lengths = torch.randint(1, length + 1, (rows, 1)) if is_ragged else torch.full((rows, 1), length)
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(96, (rows, length), device=place), "attention_mask": mask.to(place)}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_an_encoder_serves_requests_of_any_batch_and_length(place, mode, is_prepared):
    pytest.importorskip("transformers")
    model, draw = small_bert(place), random.Random(0).randint
    graphed = rt.graphed(model, **TEXT)
    with mode():
        if is_prepared:
            graphed.prepare(**text(place, 3, 5, True))
            graphed.freeze()
        for number in range(40):
            shape = (4, 8) if number % 10 == 9 else (draw(1, 4), draw(1, 16))
            inputs = text(place, *shape, number % 2 == 0)
            found, expected = graphed(**inputs), model(**inputs)
            torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=1e-4)
            assert found.last_hidden_state.is_contiguous() and type(found) is type(expected)
    captures, replays, _ = counts(graphed)
    assert captures <= 8 and (replays == 40 if is_prepared else replays > 5), reasons(graphed)


class Paged(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.register_buffer("cache", torch.randint(9, (32, 4, 8), device=place))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long, device=place))

    def forward(self, tokens, batch):
        table, lengths = batch["table"], batch["starts"].diff()
        self.cache[table.gather(1, lengths[:, None] // 4)[:, 0], lengths % 4] = tokens[0, :, None]
        self.steps.add_(1)
        seen = torch.arange(4 * table.shape[1], device=table.device) <= lengths[:, None]
        return (self.cache[table].flatten(1, 2) * seen[..., None]).sum(1)[None], batch["starts"] + self.steps


@pytest.mark.parametrize("saved_bytes", [0, 1 << 20])
def test_a_paged_step_is_prepared_without_touching_its_cache(place, saved_bytes, monkeypatch):
    monkeypatch.setattr(dry_run, "_MOST_SAVED_BYTES", saved_bytes)
    monkeypatch.setattr(dry_run, "_LARGE_BYTES", 64)

    def request(rows, blocks):
        table = torch.randperm(31)[: rows * blocks].view(rows, blocks)
        starts = torch.randint(4 * blocks, (rows + 1,)).cumsum(0)
        return torch.randint(99, (1, rows), device=place), {
            "table": table.to(place),
            "starts": starts.to(place),
        }

    theirs = copy.deepcopy(ours := Paged(place))
    graphed = rt.graphed(
        ours,
        dims={"tokens": (None, "B"), "batch": {"table": ("B", "N"), "starts": ("B+1",)}},
        buckets={"B": [2, 4], "N": [2, 4]},
        pad={"batch.table": 31, "batch.starts": "edge"},
    )
    graphed.prepare(*request(3, 3))
    graphed.freeze()
    assert have_same_bits(ours.state_dict(), theirs.state_dict())
    for rows in range(1, 6):
        for blocks in range(1, 5):
            given = request(rows, blocks)
            assert have_same_bits((graphed(*given), ours.cache[:31]), (theirs(*given), theirs.cache[:31]))
    assert counts(graphed) == (4, 16, 4) and "B is above" in reasons(graphed)


def test_prepare_leaves_generators_statistics_and_arguments_alone(place):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()).to(place)
    generator, x = torch.Generator(place), torch.ones(3, 8, device=place)

    def step(x):
        return model(x.add_(1)) + torch.rand(x.shape, generator=generator, device=place)

    def state():
        seeds = (
            generator.get_state(),
            torch.cuda.get_rng_state() if place == "cuda" else torch.get_rng_state(),
        )
        return copy.deepcopy((model.state_dict(), x, seeds))

    graphed, before = rt.graphed(step), state()
    graphed.prepare(x)
    assert have_same_bits(state(), before) and counts(graphed) == (1, 0, 0)


@pytest.mark.parametrize("pad", [-1, "edge"])
def test_results_and_writes_are_cut_on_their_own_axes(place, pad):
    def step(x):
        y = x.mul_(2) + 1
        return x, x[:, None], y, y[:, 0], y.t(), y[:, :, None] * y[:, None], y.amax(1)

    graphed = rt.graphed(step, dims={"x": ("B", "T")}, buckets={"B": [4], "T": [4]}, pad=pad)
    graphed.prepare(torch.ones(9, 9, device=place))
    for rows, length in [(4, 4), (3, 3), (2, 3), (4, 1), (1, 4), (1, 2), (3, 2)]:
        for view in (lambda x: x.clone(), lambda x: x, lambda x: x.t().contiguous().t()):
            theirs = (ours := torch.rand(5, 5, device=place)).clone()
            found, expected = graphed(x := view(ours[:rows, :length])), step(view(theirs[:rows, :length]))
            assert have_same_bits((found, ours), (expected, theirs)) and found[0] is x
            assert found[2].is_contiguous()
    assert counts(graphed) == (1, 21, 0), reasons(graphed)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.flatten() * 1, lambda x: x.topk(min(x.shape[1], 3)).values, lambda x: (x * 1, x.shape[1])],
)
def test_a_result_that_no_cut_gives_is_never_cut(place, function):
    options = {"dims": {"x": ("B", "T")}, "buckets": {"B": [4], "T": [8]}}
    with pytest.raises(rt.ArgumentError, match=r"whole=\[0\]|depends on a padded axis"):
        rt.graphed(function, **options).prepare(torch.ones(4, 8, device=place))
    graphed = rt.graphed(function, **options)
    for shape in [(4, 8), (4, 8), (3, 5), (3, 6), (4, 2), (2, 1), (3, 2), (3, 6)]:
        x = torch.rand(shape, device=place)
        assert have_same_bits(found := graphed(x), function(x))
        assert torch.is_tensor(found) or found[1] == shape[1]


def test_what_cannot_be_prepared_raises_and_changes_nothing(place):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.total = 0, torch.zeros(1, device=place)

        def forward(self, x, reads):
            self.total.add_(1)
            self.calls += x.sum().item() if reads else 1
            return x * self.total.add_(1)

    model, x = Counting(), torch.ones(2, device=place)
    for reads, words in ((True, f"{__file__}:.* reads a value back"), (False, "changes Python state")):
        with pytest.raises(rt.StateError, match=words):
            rt.graphed(model, buckets=[4]).prepare(x, reads)
        assert (model.calls, model.total.item()) == (0, 0)


def test_a_frozen_function_captures_nothing(place):
    graphed = rt.graphed(lambda x: x + 1)
    graphed.prepare(torch.ones(2, device=place))
    graphed.freeze()
    for size in (2, 3, 3, 3):
        assert graphed(torch.ones(size, device=place)).tolist() == [2] * size
    assert counts(graphed) == (1, 1, 3) and "frozen" in reasons(graphed)


def test_on_the_cpu_there_is_nothing_to_prepare():
    graphed = rt.graphed(lambda x: x + 1, buckets=[4])
    graphed.prepare(torch.ones(2))
    assert graphed(torch.ones(3)).tolist() == [2] * 3 and counts(graphed) == (0, 0, 1)


def test_prepared_buckets_hold_little_more_than_the_largest(cuda):
    def step(x):
        y = (x + 1).relu()
        return y * 2, y, y[:, :1]

    table, held = torch.randn(32, 1 << 20, device=cuda), []
    for buckets in ([32], range(2, 33, 2)):
        graphed = rt.graphed(step, buckets=buckets)
        graphed.prepare(table[:1])
        held.append(graphed.stats().nbytes)
    assert held[1] <= 1.1 * held[0]
    results = {rows: graphed(table[-rows:]) for rows in (5, 32, 1, 18)}
    assert all(have_same_bits(result, step(table[-rows:])) for rows, result in results.items())
    assert counts(graphed) == (16, 4, 0)


def test_a_compiled_module_is_prepared(cuda):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8)).to(cuda)
    steps = torch.zeros(1, device=cuda)

    def step(x):
        steps.add_(1)
        return model(x)

    graphed = rt.graphed(torch.compile(step), dims={"x": ("B", "T")}, buckets={"B": [4, 8], "T": [16]})
    graphed.prepare(torch.randn(3, 5, 64, device=cuda))
    graphed.freeze()
    for shape in [(3, 5), (8, 16), (1, 1), (6, 9)]:
        x = torch.randn(*shape, 64, device=cuda)
        torch.testing.assert_close(graphed(x), model(x), atol=1e-3, rtol=1e-3)
    assert counts(graphed) == (2, 4, 0) and steps.item() == 4, reasons(graphed)


@pytest.mark.parametrize("function", [lambda x: x[:, -1] * 1, lambda x: x.mean(1), lambda x: x.softmax(1)])
def test_prepare_refuses_padding_that_takes_part(place, function):
    graphed = rt.graphed(function, dims={"x": ("B", "T")}, buckets={"B": [4], "T": [4, 8]})
    with pytest.raises(rt.ArgumentError, match="from B=2, T=4 to B=4, T=8 changes output 0"):
        graphed.prepare(torch.rand(2, 4, device=place))


@pytest.mark.parametrize(("pad", "dtype"), [(0.5, torch.int32), (-1, torch.uint8), (-torch.inf, torch.int64)])
def test_a_pad_that_does_not_fit_is_refused(place, pad, dtype):
    graphed = rt.graphed(lambda x: torch.clone(x), buckets=[4], pad=pad)
    with pytest.raises(rt.ArgumentError, match="does not fit"):
        graphed.prepare(torch.zeros(3, dtype=dtype, device=place))


def test_prepare_follows_a_setting_that_its_first_run_changes(place, monkeypatch):
    """As PyTorch's first attention does on Hopper, where it puts cuDNN first."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    @torch.library.custom_op(f"tests::settle_{torch.device(place).type}", mutates_args=())
    def settle(x: torch.Tensor) -> torch.Tensor:
        if not torch.backends.cudnn.benchmark:
            torch._C._set_cudnn_benchmark(True)
        return x + 1

    graphed = rt.graphed(lambda x: settle(x), buckets=[2, 4], frozen=["settle"])
    graphed.prepare(torch.ones(1, 3, device=place))
    graphed.freeze()
    assert [graphed(torch.ones(rows, 3, device=place)).sum().item() for rows in (2, 4)] == [12, 24]
    assert counts(graphed)[1:] == (2, 0), reasons(graphed)


def test_a_reason_names_the_line_that_calls_a_model(place):
    pytest.importorskip("transformers")
    graphed = rt.graphed(small_bert(place))
    for length in (3, 4):
        graphed(**text(place, 1, length, False))
    assert f"{__file__}:" in reasons(graphed) and "the shape of `input_ids` is (1, 4)" in reasons(graphed)

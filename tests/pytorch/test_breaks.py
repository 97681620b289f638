"""Replays around obstacles: each call must give the plain call's bits, writes and random numbers."""

import copy
import gc
import pickle
import re
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

import infinirt_core as rt
from tests.pytorch.support import counts, have_same_bits, reasons


def compare(make, inputs, **options):
    """`make()` gives a function and its state. Return the graphed one, after its calls on copies of `inputs`."""
    runs = []
    for wrap in (lambda function: function, lambda function: rt.graphed(function, **options)):
        torch.manual_seed(0)
        function, state = make()
        call, run = wrap(function), []
        for args in copy.deepcopy(inputs):
            try:
                result = call(*args)
            except ValueError as error:
                result = str(error).partition("\n")[0]
            run.append((result, args, copy.deepcopy(state)))
        runs.append((run, torch.rand(2), torch.rand(2, device=inputs[0][0].device)))
    torch.testing.assert_close(*[_without_text(each) for each in runs], rtol=0, atol=0, equal_nan=True)
    return call


def _without_text(value):
    if isinstance(value, (list, tuple)):
        return [_without_text(each) for each in value]
    return hash(value) if isinstance(value, str) else value


def signed(place, signs):
    return [(sign * (torch.rand(4, device=place) + 0.1),) for sign in signs]


def test_a_distribution_checks_its_arguments_at_each_replay(place):
    def make():
        actor = nn.Linear(4, 3).to(place)

        def policy(x):
            choice = torch.distributions.Categorical(logits=actor(x), validate_args=True)
            action = choice.sample()
            return action, choice.log_prob(action)

        return policy, ()

    inputs = signed(place, [1, 1, 1, 1, float("nan"), 1, 1])
    assert counts(compare(make, inputs))[:2] == (1, 5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_write_is_made_twice_when_a_test_comes_out_the_other_way(place, mode):
    def make():
        total = torch.zeros(4, device=place)

        def step(x):
            doubled = x * 2 + torch.rand_like(x) / 100
            kept, part = doubled.sin(), doubled.reshape(2, 2)[1]
            total.add_(doubled)
            x.mul_(3)
            if not (x != 0).all():
                raise ValueError("zeros")
            total.mul_(0.5)
            if total.sum() * 0 + x.sum() > 0:
                return kept + part.sum() + torch.rand_like(x)
            doubled += 1
            return part - kept[:2] + torch.rand_like(part)

        return step, total

    with mode():
        graphed = compare(make, signed(place, [1, 1, 1, -1, 1, 1, 0, 1, 1]))
    assert counts(graphed) == (1, 6, 3) and "gave False, and True before" in reasons(graphed)


def test_each_answer_gets_a_graph_and_one_that_seldom_holds_is_dropped(place):
    make = lambda: ((lambda x: x + 1 if x.sum() > 0 else x - 1), ())
    assert counts(compare(make, signed(place, [1] * 8 + [-1, -1, 1, 1, -1, 1]))) == (2, 12, 2)
    graphed = compare(make, signed(place, [1, 1] + [-1, 1] * 12))
    assert graphed.stats().graphs == 1 and graphed.stats().captures == 2


def test_a_count_or_a_shape_that_stays_the_same_is_replayed(place):
    def select(x, mask):
        return x[mask].sum() + torch.arange(int(mask.sum()), device=place), x.unique().shape[0]

    masks = [[1, 0, 1, 0]] * 2 + [[0, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0]]
    inputs = [(torch.rand(4, device=place), torch.tensor(each, device=place).bool()) for each in masks]
    assert counts(compare(lambda: (select, ()), inputs)) == (1, 3, 3)


def test_a_value_that_changes_is_never_captured(place):
    graphed = compare(lambda: ((lambda x: x * x.max().item()), ()), signed(place, [1] * 8))
    assert counts(graphed) == (0, 0, 8) and "test_breaks.py" in reasons(graphed)
    assert "reads a value back to the host, and gave" in reasons(graphed)


def test_a_padded_call_is_not_cut_after_a_write(place):
    def make():
        total = torch.zeros((), device=place)
        return (lambda x: x + 1 if total.add_(x.sum()) > 0 else x), total

    assert "after a write" in reasons(compare(make, signed(place, [1] * 4), buckets=[4]))
    make = lambda: ((lambda x: x + 1 if x.sum() > 0 else x), ())
    inputs = [(x[: 3 + number % 2],) for number, (x,) in enumerate(signed(place, [1] * 6 + [-1, 1]))]
    assert compare(make, inputs, buckets=[4]).stats().replays >= 4


def test_an_eager_function_runs_at_each_replay_and_may_keep_and_write_its_tensors(place):
    def make():
        log, cache = [], torch.zeros(2, 4, device=place)

        @rt.eager
        def note(log, hidden, row, *, scratch):
            log.append((hidden, hidden.sum().item()))
            row += hidden
            scratch.neg_()
            return {"top": hidden * hidden.max().item(), "same": scratch[1:]}

        def step(x):
            found = note(log, x * 2, cache[1], scratch=(other := x + 1))
            found["same"].mul_(2)
            return found["top"] + other + cache.sum(0)

        return step, (log, cache)

    graphed = compare(make, signed(place, [1] * 8))
    assert counts(graphed) == (1, 5, 3), reasons(graphed)
    assert "the launching thread runs" in graphed.explain()


def test_an_eager_function_runs_once_when_its_result_has_another_shape_or_it_raises(place):
    def make():
        calls, total = [], torch.zeros((), device=place)

        class Detector:
            @rt.eager
            def select(self, scores):
                calls.append(len(calls))
                if not scores.any():
                    raise ValueError("nothing")
                return scores[scores > 0], "kept"

            def __call__(self, x):
                first, _ = self.select(x.abs() + 1)
                total.add_(first.sum())
                try:
                    second, word = self.select(x * 2)
                except ValueError:
                    return first
                return second.sum() + first * len(word)

        return Detector(), (calls, total)

    graphed = compare(make, signed(place, [1, 1, 1, 1, 1, -1, 1, 1, 0, 1]))
    assert counts(graphed) == (1, 5, 5), reasons(graphed)


def test_an_eager_function_has_the_modes_of_its_caller(place):
    seen = []
    note = rt.eager(lambda x: seen.append(torch.is_inference_mode_enabled()))

    def step(x):
        with torch.inference_mode():
            note(x + 1)
        return x * 2

    graphed, x = rt.graphed(step), torch.ones(4, device=place)
    assert all(torch.equal(graphed(x), x * 2) for _ in range(6))
    assert seen == [True] * 6 and graphed.stats().replays == 3


class Flags:
    scale = 1


@rt.eager
def scaled(x):
    return x * Flags.scale


def test_what_no_replay_could_give_an_eager_function_keeps_the_call_eager(place):
    def under_a_flag(x):
        Flags.scale = 3
        try:
            return scaled(x)
        finally:
            Flags.scale = 1

    fill = rt.eager(lambda found, x: found.append(x + 1))

    def fills_a_list(x):
        fill(found := [], x)
        return found[0]

    for function, text in [
        (under_a_flag, "would not see the call's change to"),
        (fills_a_list, "changes a container"),
        (lambda x: rt.eager(lambda: x + 1)(), "is made in the call"),
    ]:
        graphed = compare(lambda: (function, ()), signed(place, [1] * 5))  # noqa: B023
        assert graphed.stats().replays == 0 and text in reasons(graphed)
    assert pickle.loads(pickle.dumps(scaled)) is scaled and scaled(2) == 2


def test_an_eager_function_must_not_change_what_the_graph_was_made_from(place):
    flags = {"is_large": False}
    judge = rt.eager(lambda x: flags.update(is_large=bool(x.sum() > 10)))
    graphed = rt.graphed(lambda x: (judge(x), x * 2 if flags["is_large"] else x + 0)[1])
    for _ in range(5):
        graphed(torch.ones(4, device=place))
    with pytest.raises(rt.StateError, match=r"has changed flags.is_large"):
        graphed(torch.full((4,), 9.0, device=place))


def test_a_returned_tensor_that_the_program_keeps_is_not_copied(place):
    def make():
        table = torch.zeros(4, device=place)
        fetch = rt.eager(lambda: table)
        return (lambda x: fetch().add_(x) * 2), table

    compare(make, signed(place, [1] * 8))


@pytest.mark.parametrize(
    "given", [lambda x: x * 1, lambda x: x, lambda x: x[1:3]], ids=["copy", "itself", "view"]
)
def test_an_eager_function_may_reach_an_argument_through_its_own_state(place, given):
    def make():
        box, seen = SimpleNamespace(), []

        @rt.eager
        def bump(part):
            seen.append(box.tensor.tolist())
            box.tensor.add_(1)
            seen.append(part.tolist())
            part.mul_(3)

        def step(x):
            bump(given(x.add_(1)))
            return x * 2 if (x > 4).any() else -x

        return step, box, seen

    runs = []
    for wrap in (lambda step: step, rt.graphed):
        step, box, seen = make()
        step, results = wrap(step), []
        for turn in range(12):
            x = torch.full((4,), 5 if turn < 10 else 3, device=place)
            box.tensor = x if turn > 6 else x + 1
            results.append((step(x).tolist(), x.tolist()))
        runs.append((results, seen))
    assert runs[0] == runs[1] and step.stats().replays >= 6, step.stats()


@pytest.mark.parametrize("given", [lambda x: x, lambda x: x + 1], ids=["argument", "temporary"])
@pytest.mark.parametrize(
    "change", [lambda x: x.resize_(4000), lambda x: x.unsqueeze_(0), lambda x: setattr(x, "data", x * 5)]
)
def test_an_eager_function_must_not_reshape_or_move_a_tensor(place, given, change):
    def make():
        judge = rt.eager(lambda value, x: (x[0] < 0 and change(value), None)[1])
        return (lambda x: (judge(value := given(x), x), value[..., :4] * 2)[1]), ()

    graphed = compare(make, signed(place, [1] * 5))
    with pytest.raises(rt.StateError, match="has changed the shape, the type or the memory of a tensor"):
        graphed(*signed(place, [-1])[0])
    graphed, plain = rt.graphed(make()[0]), make()[0]
    for (x,) in signed(place, [-1] * 5):
        assert torch.equal(graphed(x.clone()), plain(x))
    assert graphed.stats().replays == 0


@pytest.mark.parametrize("first_shared", [0, 6])
@pytest.mark.parametrize("pack", [lambda queue: [queue], lambda queue: (queue,), lambda queue: {0: queue}])
def test_a_container_that_an_eager_function_keeps_is_not_copied(place, pack, first_shared):
    queue, calls = [], []
    packed = pack(queue)
    fetch = rt.eager(lambda: packed if len(calls) > first_shared else pack([2]))
    step = rt.graphed(lambda x: x * fetch()[0].pop())
    for turn in range(9):
        calls.append(turn)
        queue[:] = [2]
        assert step(torch.ones(1, device=place)).item() == 2 and len(queue) == (turn < first_shared)
    assert step.stats().replays == first_shared // 2, step.stats()


def test_a_module_that_an_eager_function_returns_is_read_again(place):
    settings = ModuleType("settings")
    fetch = rt.eager(lambda: settings)
    step = rt.graphed(lambda x: x * fetch().scale)
    for settings.scale in [1] * 5 + [3]:
        assert step(torch.ones(1, device=place)).item() == settings.scale
    assert "no copy can stand for" in reasons(step)


def test_a_function_that_uses_vmap_is_replayed(place):
    signs = torch.vmap(lambda each: each.new_ones(()).to(each.device) * each.sign())
    graphed = compare(lambda: ((lambda x: signs(x) + x), ()), signed(place, [1, -1] * 3))
    assert graphed.stats().replays >= 3, reasons(graphed)


def test_an_eager_function_is_given_no_padded_argument(place):
    shapes = []
    note = rt.eager(lambda x: shapes.append(len(x)))
    step = rt.graphed(lambda x: (note(x), x * 2)[1], buckets=[8])
    for _ in range(6):
        assert step(torch.ones(3, device=place)).tolist() == [2] * 3
    assert shapes == [3] * 6 and "give it a copy" in reasons(step)


def test_an_eager_function_may_call_its_graphed_caller(place):
    inner = rt.eager(lambda x: graphed(x - 1) if x.sum() > 0 else x * 1)
    graphed = rt.graphed(lambda x: x * 2 + inner(x) + x)
    for _ in range(5):
        graphed(torch.zeros(4, device=place))
    assert graphed(torch.full((4,), 2.0, device=place)).tolist() == [9] * 4 and graphed.stats().replays >= 3


def test_threads_share_a_function_with_breaks(place):
    total = torch.zeros((), device=place)
    graphed = rt.graphed(lambda x: x + 1 if (total.add_(1) * 0 + x.sum()) > 0 else x - 1)

    def run(number):
        x = torch.full((4,), -1.0 if number % 8 == 7 else 1.0, device=place)
        with torch.no_grad():
            return graphed(x)[0].item()

    with ThreadPoolExecutor(4) as threads:
        results = [run(number) for number in range(4)] + list(threads.map(run, range(4, 64)))
    assert results == ([2] * 7 + [-2]) * 8 and graphed.stats().replays > 20


def stack(place):
    return nn.Sequential(*[each for _ in range(6) for each in (nn.Linear(4, 4), nn.Tanh())]).to(place)


class Detector(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.backbone, self.heads = stack(place), nn.ModuleList([stack(place), stack(place)])

    def forward(self, x):
        features = self.backbone(x)
        return [head(features)[x > 0] for head in self.heads]


def test_the_largest_submodules_are_graphed_where_shapes_depend_on_data(place):
    model = Detector(place)
    graphed, before = rt.graphed(model), set(vars(model.backbone))
    for x in torch.randn(24, 50, 4, device=place):
        assert have_same_bits(graphed(x), model(x))
    stats = graphed.stats()
    assert (stats.captures, stats.eager) == (3, 24) and stats.replays > 15, stats
    assert set(vars(model.backbone)) == before


def test_graphed_submodules_go_with_their_model(place):
    models, calls = [stack(place)], []
    graphed = rt.graphed(lambda x: (calls.append(1), models[0](x))[1])
    weight = weakref.ref(models[0][0].weight)
    gc.disable()
    try:
        for _ in range(12):
            graphed(torch.ones(4, device=place))
        assert graphed.stats().graphs == 1 and len(calls) == 12
        models.clear()
        assert weight() is None and graphed.stats().graphs == 0
    finally:
        gc.enable()


def test_a_strict_model_raises_with_the_line_and_both_values(place):
    graphed = rt.graphed(lambda x: x * x.max().item(), strict=True)
    for value in (1.0, 2.0):
        graphed(torch.full((2,), value, device=place))
    with pytest.raises(rt.StateError, match=r"test_breaks\.py:\d+: .* gave 2\.0, and 1\.0 before"):
        graphed(torch.ones(2, device=place))


def test_a_copied_configuration_does_not_stop_a_replay(place):
    config = {"sizes": (1, 2)}
    make = lambda: ((lambda x: x * copy.deepcopy(config)["sizes"][1]), ())
    assert counts(compare(make, signed(place, [1] * 3))) == (1, 2, 1)


def test_a_tokenizers_native_objects_count_only_if_they_are_read(place):
    class Encoded(UserDict):
        def __init__(self, x, pattern):
            super().__init__(ids=x)
            self.encodings = [re.compile(pattern)]

    inputs = [Encoded(x, "a" * (1 + number)) for number, (x,) in enumerate(signed(place, [1] * 6))]
    for function, replays in [
        (lambda batch: batch["ids"] * 2, 5),
        (lambda batch: batch["ids"] * len(batch.encodings[0].pattern), 0),
    ]:
        graphed = rt.graphed(function)
        assert all(torch.equal(graphed(each), function(each)) for each in inputs)
        assert graphed.stats().replays - (not replays) * graphed.stats().captures == replays

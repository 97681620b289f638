"""The whole backend, with Inductor's own kernels and its real choices."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from infinirt_nvidia.inductor import timing
from torch import nn

import infinirt_core as rt
from tests.inductor.support import error_of, widened

pytestmark = pytest.mark.usefixtures("cuda")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 512), nn.Linear(512, 256)

    def forward(self, x):
        return (x + self.down(self.up(x).relu())).softmax(-1) * 100


@pytest.fixture
def model():
    torch.compiler.reset()
    return nn.Sequential(Block(), Block(), Block()).to("cuda", torch.bfloat16)


@pytest.fixture
def races(monkeypatch, tmp_path):
    """The ways that are timed, from an empty cache."""
    timed, measure = [], timing._microseconds
    monkeypatch.setattr(timing, "_microseconds", lambda *given: timed.append(given) or measure(*given))
    monkeypatch.setenv("INFINIRT_CACHE_DIR", str(tmp_path))
    return timed


def rows(count):
    return torch.randn(count, 256, device="cuda", dtype=torch.bfloat16)


def assert_near(found, model, x):
    wide, exact = widened((model, x))
    assert error_of(found, wide(exact)) <= 1.25 * error_of(model(x), wide(exact))


def test_choices_are_timed_once_and_kept(model, races):
    x, state = rows(4), torch.cuda.get_rng_state()
    first, count = torch.compile(model, backend="infinirt")(x), len(races)
    torch.compiler.reset()
    assert torch.compile(model, backend="infinirt")(x).equal(first)
    assert len(races) == count > 0 and torch.cuda.get_rng_state().equal(state)


def test_every_kernel_after_the_first_starts_early(gpu, compiler, model):
    if compiler.place == "cpu" or "early_launch" not in gpu._context.native:
        pytest.skip("it needs Hopper")
    fast, x = rt.graphed(compiler(model)), rows(4)
    first, *others = [fast(x) for _ in range(14)]
    assert "8 kernels start early, and 5 wait where" in fast.explain()
    assert all(each.equal(first) for each in others)


def test_a_weight_that_the_graph_writes_is_not_read_early(model):
    def step(x):
        model[1].up.weight.neg_()
        return compiled(x)

    compiled, x = torch.compile(model, backend="infinirt"), rows(4)
    expected, fast = [step(x) for _ in range(2)], rt.graphed(step)
    assert all(fast(x).equal(expected[turn % 2]) for turn in range(40))
    assert fast.stats().replays > 30 and not expected[0].equal(expected[1])


def test_threads_share_a_compiled_model(model):
    compiled, inputs = torch.compile(model, backend="infinirt"), [rows(4) for _ in range(4)]
    expected = list(map(compiled, inputs))

    @torch.no_grad()
    def agrees(number):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            return all(compiled(inputs[number]).equal(expected[number]) for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, range(4)))


def test_sizes_that_vary_and_inference_mode(model):
    compiled = torch.compile(model, backend="infinirt")
    with torch.inference_mode():
        for x in map(rows, (3, 3, 3, 7, 7, 7, 2560, 3)):
            assert_near(compiled(x), model, x)


def test_autocast(model):
    model, x = model.float(), rows(5).float()
    exact, compiled = model(x), torch.compile(model, backend="infinirt")
    with torch.autocast("cuda", torch.bfloat16):
        assert all(error_of(compiled(x), exact) <= 1.25 * error_of(model(x), exact) for _ in range(4))


def test_a_model_that_trains_is_left_to_inductor(model, races):
    twin, x = deepcopy(model), rows(4)
    with torch.enable_grad():
        for each, options in ((model, {"backend": "infinirt"}), (twin, {})):
            torch.compile(each, **options)(x).square().sum().backward()
    assert not races and error_of(model[0].up.weight.grad, twin[0].up.weight.grad) < 0.02

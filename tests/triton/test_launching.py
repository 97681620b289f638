from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infinirt_core as rt
from tests.support import run_script

torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from tests.triton.kernels import NAMES, add, problem  # noqa: E402


@pytest.fixture
def place(device):
    return "cuda" if device.type == "nvidia" else "cpu"


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    pytest.importorskip("triton", "3.9", "the interpreter of Triton 3.6 has no loops under NumPy 2.5")
    path = tmp_path_factory.mktemp("triton") / "results.pt"
    script = """
        import sys, torch
        from tests.triton.kernels import NAMES, problem
        results = {}
        for name in NAMES:
            function, grid, args, constants, results[name] = problem(name, "cpu")
            function[grid](*args, **constants)
        torch.save(results, sys.argv[1])
    """
    run_script(script, path, env={"TRITON_INTERPRET": "1", "PYTHONWARNINGS": "ignore"})
    return torch.load(path)


def test_the_usual_kernels_match_tritons_interpreter(cpu, interpreted):
    for name in NAMES:
        function, grid, args, constants, out = problem(name, "cpu")
        cpu.triton(function)[grid](*args, **constants)
        tolerance = 2e-3 if out.dtype is torch.float16 else 1e-6
        torch.testing.assert_close(out, interpreted[name], rtol=tolerance, atol=tolerance, msg=name)


@pytest.mark.parametrize("name", NAMES)
def test_they_give_the_bits_of_tritons_own_launch(gpu, name):
    function, grid, args, constants, out = problem(name, "cuda", 24)
    function[grid](*args, **constants)
    expected = out.clone()
    out.zero_()
    gpu.triton(function)[grid](*args, **constants)
    assert torch.equal(out, expected)


def test_each_alignment_count_and_type_gets_code_that_suits_it(device):
    kernel, grid = device.triton(add), lambda named: (triton.cdiv(named["count"], named["BLOCK"]),)
    assert device.triton(add) is kernel
    for dtype, start, count in [("int32", 0, 1024), ("int32", 1, 1024), ("int32", 0, 1), ("float16", 0, 999)]:
        x, out = device.asarray(np.arange(1100), dtype), device.zeros(1100, dtype)
        kernel[grid](x[start:], y=x, out=out, count=count, BLOCK=512)
        assert out.numpy().tolist() == [2 * at + start for at in range(count)] + [0] * (1100 - count)


def test_launches_in_a_graph_are_reordered_by_what_they_touch(device, stream):
    x, outs = device.full(512, 1, "int32"), [device.zeros(512, "int32") for _ in range(3)]
    launch = device.triton(add)[(1,)]
    with stream.capture() as graph:
        for out in outs:
            launch(x, x, middle := device.empty(512, "int32"), 512, BLOCK=512, stream=stream)
            launch(middle, out, out, 512, BLOCK=512, stream=stream)
    for _ in range(3):
        graph.launch(stream)
    assert all((out.numpy() == 6).all() for out in outs)
    assert "the longest chain has 2 of the 6" in graph.explain()


@triton.jit
def shift(x, amount: tl.int32, FACTOR: tl.constexpr = 1):
    tl.store(x, tl.load(x) + amount * FACTOR)


def test_a_graphed_function_replays_it_and_follows_its_grid(device):
    blocks = [0]

    @rt.graphed(params=["amount"])
    def step(x, amount):
        device.triton(shift)[lambda named: (blocks[0],)](x, amount)

    x = device.zeros(1, "int32")
    for blocks[0], amount in [(1, 1), (1, 16), (1, 3), (0, 100), (1, 4)]:
        step(x, amount)
    assert (x.item(), step.stats().captures, step.stats().eager) == (24, 2, 0), step.stats()


def test_it_joins_pytorchs_stream_and_captures(gpu):
    def function(x):
        gpu.triton(add)[(1,)](x * 2, x, out := torch.empty_like(x), len(x), BLOCK=512)
        return out + 1

    graphed, x = rt.graphed(function), torch.ones(512, device="cuda")
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for value in range(5):
            torch.cuda._sleep(1_000_000)
            given = torch.full((512,), float(value), device="cuda")
            assert (function(given) == 3 * value + 1).all() and (graphed(given) == 3 * value + 1).all()
    assert graphed.stats().replays, graphed.stats()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        out = function(x)
    x.fill_(5)
    captured.replay()
    assert (out == 16).all()


def test_checking_mode_finds_a_missing_mask(cpu):
    x = cpu.zeros(512, "int32")
    with rt.checking():
        cpu.triton(add)[(1,)](x, x, cpu.zeros(512, "int32"), 512, BLOCK=512)
        with pytest.raises(rt.CheckError, match=r"kernels\.py"):
            cpu.triton(add)[(1,)](x, x, cpu.zeros(500, "int32"), 512, BLOCK=512)
            cpu.default_stream.synchronize()


def test_tuning_leaves_no_trace_in_the_arguments(device, place):
    configs = [triton.Config({"BLOCK": size}, num_warps=size // 32) for size in (48, 64, 128)]

    @triton.autotune(configs, key=["count"])
    @triton.heuristics({"IS_EVEN": lambda named: named["count"] % named["BLOCK"] == 0})
    @triton.jit
    def bump(x, count, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(x + at, 1, None if IS_EVEN else at < count)

    x = torch.zeros(256, dtype=torch.int32, device=place)
    for _ in range(2):
        device.triton(bump)[lambda named: (triton.cdiv(200, named["BLOCK"]),)](x, 200)
    assert x.tolist() == [2] * 200 + [0] * 56
    with pytest.raises(rt.ArgumentTypeError, match="BLOCK is given, and is also tuned"):
        device.triton(bump)[(1,)](x, 200, BLOCK=64)


@triton.jit
def mixed(pair, bias, is_negated, big, half: tl.float16):
    value = tl.load(pair[0]) + pair[1][0] + pair[1][1] + half + (big >> 40)
    if bias is not None:
        value += tl.load(bias)
    tl.store(pair[0], tl.where(is_negated, -value, value))


def test_tuples_none_and_every_kind_of_scalar(device):
    x = device.full(1, 1.0)
    device.triton(mixed)[(1,)]((x, (1, 0.5)), None, True, 3 << 40, 0.25)
    assert x.item() == -5.75


@triton.jit
def double_tile(x, SIZE: tl.constexpr):
    tiles = tl.make_tensor_descriptor(x, [SIZE, SIZE], [SIZE, 1], [16, SIZE])
    tiles.store([16 * tl.program_id(0), 0], tiles.load([16 * tl.program_id(0), 0]) * 2)


def test_tensor_descriptors_get_their_scratch_memory(device):
    x = device.asarray(values := np.arange(1024, dtype="float32").reshape(32, 32))
    device.triton(double_tile)[(2,)](x, SIZE=32)
    assert (x.numpy() == 2 * values).all()


def test_threads_share_it_and_numpys_arrays_are_waited_for(cpu):
    def run(amount):
        x = np.zeros(1, "int32")
        for _ in range(20):
            cpu.triton(shift)[(1,)](x, amount, FACTOR=2)
        return x[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, [2, 3, 5, 7])) == [80, 120, 200, 280]


STEP = tl.constexpr(1)


def test_a_global_that_was_compiled_in_must_not_change(cpu, monkeypatch):
    @triton.jit
    def count(x):
        tl.store(x, tl.load(x) + STEP)

    x = cpu.zeros(1, "int32")
    cpu.triton(count)[(1,)](x)
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(2))
    with pytest.raises(rt.StateError, match="STEP has changed"):
        cpu.triton(count)[(1,)](x)
    assert x.item() == 1


def test_mistakes_are_named(cpu):
    x, launch = cpu.zeros(4), cpu.triton(add)[(1,)]
    for error, text, call in [
        (rt.ArgumentTypeError, "triton.jit", lambda: cpu.triton(len)),
        (rt.ArgumentTypeError, "missing.*BLOCK", lambda: launch(x, x, x, 4)),
        (rt.ArgumentTypeError, "warps", lambda: launch(x, x, x, 4, BLOCK=4, warps=2)),
        (rt.ArgumentTypeError, "list", lambda: launch([1.0], x, x, 4, BLOCK=4)),
        (rt.ArgumentTypeError, "count takes a Param", lambda: launch(x, x, x, rt.Param("n"), BLOCK=4)),
        (rt.ArgumentTypeError, "a Stream", lambda: launch(x, x, x, 4, BLOCK=4, stream=0)),
        (rt.CompileError, "power of 2", lambda: launch(x, x, x, 4, BLOCK=3)),
    ]:
        with pytest.raises(error, match=text):
            call()

"""What only a real capture of PyTorch's work can show."""

import contextlib
import copy
import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.pytorch.support import counts, have_same_bits, reasons, small_llama
from tests.support import run_script

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("cuda")


def on(stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))


def litter(length, count=16):
    """Tensors that take whatever memory is free."""
    gc.collect()
    torch.cuda.empty_cache()
    return [torch.full((length,), 9.0, device="cuda") for _ in range(count)]


def reserved():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def graphed_functions():
    return {each for each in gc.get_objects() if type(each) is rt.Graphed}


class Branches(nn.Module):
    """Products that are long enough for cuBLAS to split, and so to use its workspace."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(length, 512) for length in (256, 8192, 8192, 16384) * 2)

    def forward(self, x):
        return sum(head(x[:, : head.in_features] * 1).softmax(-1).sort().values for head in self.heads)


def agree(graphed, plain, shape, times=12, dtype=None):
    for _ in range(times):
        x = torch.randn(shape, device="cuda", dtype=dtype)
        assert have_same_bits(graphed(x), plain(x))


def test_independent_operations_become_branches_with_their_modules_names():
    model = Branches().to("cuda", torch.bfloat16)
    graphed = rt.graphed(model)
    agree(graphed, model, (2, 16384), 200, torch.bfloat16)
    steps = graphed.graphed._latest()._prepared()._plan.steps
    assert max(step.depth for step in steps) < len(steps) / 2, graphed.explain()
    assert "aten.addmm in heads.3" in graphed.draw().dot() and "test_on_gpu.py" in graphed.explain()


def test_autocast_is_followed_and_caches_no_weight():
    model = nn.Linear(8, 8, device="cuda")
    graphed = rt.graphed(model)
    for dtype in (torch.float16, torch.bfloat16, None, torch.float16):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            agree(graphed, model, (4, 8), 3)
        model.weight.mul_(2)
    assert graphed.stats().captures == 3


def test_it_is_ordered_with_the_current_stream(gpu):
    graphed, x = rt.graphed(lambda x: x * 2), torch.zeros(MIB, device="cuda")
    torch.cuda.synchronize()
    ours = gpu.stream()
    streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.ExternalStream(ours.handle)]
    for value, stream in enumerate(streams * 3):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2_000_000)
            assert (graphed(x + value) == 2 * value).all()
    assert counts(graphed) == (1, 8, 1)


def test_a_generator_of_the_users_is_advanced():
    generator = torch.Generator("cuda")
    function = lambda x: (
        x.softmax(-1).add(torch.rand(x.shape, device="cuda", generator=generator)) + torch.randn_like(x)
    )
    graphed, x, outcomes = rt.graphed(function), torch.ones(4, 64, device="cuda"), []
    for call in (graphed, function):
        generator.manual_seed(1), torch.manual_seed(2)
        outcomes.append([call(x) for _ in range(12)])
    assert have_same_bits(*outcomes) and counts(graphed) == (1, 11, 1), reasons(graphed)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_constants_from_the_host_are_uploaded_once(mode):
    def function(x):
        y = x[:, [2, 0]] * torch.tensor([2.0, 3.0], device=x.device) + torch.arange(2).to(x)
        y[:, 0] = 5.0
        return y * torch.tensor(2.0) + torch.tensor(1.0, device="cuda").add_(1)

    graphed = rt.graphed(function)
    with mode():
        agree(graphed, function, (4, 8), 4)
    assert counts(graphed) == (1, 3, 1), reasons(graphed)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cpu().cuda(),
        lambda x: x * x.tolist()[0][0],
        lambda x: (torch.cuda.synchronize(), x * 2)[1],
        lambda x: torch.linalg.inv(x) + torch.rand_like(x),
    ],
)
def test_a_wait_for_the_host_runs_eagerly_and_harms_nothing(function):
    graphed, outcomes = rt.graphed(function), []
    for call in (graphed, function):
        torch.manual_seed(0)
        outcomes.append([call(torch.randn(4, 4, device="cuda")) for _ in range(6)])
    assert have_same_bits(*outcomes) and counts(graphed) == (0, 0, 6)


def test_a_host_tensor_in_the_state_is_followed():
    sizes = torch.tensor([2])
    graphed = rt.graphed(lambda x: x * sizes.tolist()[0])
    for size in (2, 2, 2, 3, 3, 3):
        sizes[0] = size
        assert graphed(torch.ones(1, device="cuda")).item() == size


def test_buckets_share_one_pool_which_goes_with_them():
    def function(x):
        return x + torch.ones(16 * MIB, device="cuda").mul(2)[:1]

    agree(rt.graphed(torch.neg), torch.neg, 4, 2)  # A process's first capture makes cuBLAS's workspaces.
    graphed, before = rt.graphed(function, buckets=range(1, 13)), reserved()
    for rows in range(12, 0, -1):
        agree(graphed, function, (rows, 4), 2)
    assert graphed.stats().graphs == 12 and 128 * MIB <= graphed.stats().nbytes < 140 * MIB
    assert reserved() - before < 180 * MIB
    del graphed
    assert reserved() - before < 40 * MIB


def test_buckets_of_a_function_with_a_stream_share_it_too(gpu):
    def step(stream, x):
        with on(stream):
            return x + torch.ones(16 * MIB, device="cuda").mul(2)[:1]

    graphed, stream = rt.graphed(step, buckets=range(1, 13)), gpu.stream()
    for rows in range(12, 0, -1):
        assert (graphed(stream, torch.ones(rows, 4, device="cuda")) == 3).all()
    assert graphed.stats().graphs == 12 and 128 * MIB <= graphed.stats().nbytes < 140 * MIB


def test_what_it_reads_is_kept_alive(gpu):
    weights, out, stream = [torch.ones(MIB, device="cuda")], gpu.zeros(MIB), gpu.stream()
    graphed = rt.graphed(lambda x: x * weights[0], frozen=["weights"])
    agree(graphed, lambda x: x, MIB, 2)
    with stream.capture() as graph, on(stream):
        stream.copy(out, weights[0] * 2)
    weights.clear()
    junk = litter(MIB)
    torch._C._cuda_clearCublasWorkspaces()
    agree(graphed, lambda x: x, MIB, 2)
    graph.launch(stream)
    assert (out.numpy() == 2).all() and all((each == 9).all() for each in junk)


def test_a_custom_operation_keeps_its_place():
    hidden = torch.zeros(8, device="cuda")

    @torch.library.custom_op("infinirt_tests::bump", mutates_args=())
    def bump(x: torch.Tensor) -> torch.Tensor:
        torch.cuda._sleep(100_000)
        return hidden.add_(1) + x

    graphed = rt.graphed(lambda x: (hidden * 1, bump(x), hidden * 1, x * 2, x * 3))
    for call in range(14):
        before, _, after, *_ = graphed(torch.ones(8, device="cuda"))
        assert (before[0].item(), after[0].item()) == (call, call + 1)
    assert "infinirt_tests.bump" in graphed.explain() and "keeps its place" in graphed.explain()


def test_triton_kernels_and_ours_run_in_a_model(gpu):
    pytest.importorskip("triton")
    from tests.nvidia.triton_kernel import add_one

    axpy = gpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)

    def function(x):
        a, b = x * 2, x * 3
        add_one[(1,)](a, BLOCK=256)
        add_one[(1,)](b, BLOCK=256)
        gpu.wrap_stream(torch.cuda.current_stream()).launch(axpy, 1, 256, a, b, 2.0, 256)
        return b + 1

    graphed = rt.graphed(function)
    agree(graphed, function, 256)
    assert counts(graphed) == (1, 11, 1), reasons(graphed)
    assert [node.opaque for node in graphed._latest().nodes if node.label == "add_one"] == ["", ""]


def test_a_triton_kernels_reads_and_writes_come_from_its_code():
    pytest.importorskip("triton")
    from tests.pytorch.triton_kernels import gather, scale

    target = torch.ones(256, device="cuda")
    table = torch.tensor([target.data_ptr()], device="cuda")

    def function(x):
        outs = [torch.empty_like(x) for _ in range(3)]
        scale[(1,)](x, 2.0, outs[0], 256, BLOCK=256)
        scale[(1,)](out=outs[1], x=x, factor=3.0, count=256, BLOCK=256)
        target.add_(x).clamp_(0, 0).add_(x)
        gather[(1,)](table, outs[2], BLOCK=256)
        return outs

    agree(graphed := rt.graphed(function), function, 256)
    first, second, *_, last = graphed._latest().nodes
    assert len(first.writes) == len(second.writes) == 1 and first.writes != second.writes and last.opaque


def test_a_compiled_model_decodes_with_the_same_bits():
    transformers = pytest.importorskip("transformers")
    model = small_llama("cuda", torch.bfloat16)
    compiled = torch.compile(model)
    graphed, outcomes = rt.graphed(compiled), []
    for call in (graphed, compiled):
        cache, tokens, logits = (
            transformers.StaticCache(config=model.config, max_cache_len=32),
            torch.ones(1, 1, dtype=torch.long, device="cuda"),
            [],
        )
        model(tokens, past_key_values=cache)
        for _ in range(20):
            logits.append(call(tokens, past_key_values=cache).logits)
            tokens = logits[-1].argmax(-1)
        outcomes.append(logits)
        if call is graphed:
            assert graphed.stats().replays >= 18, reasons(graphed)
            assert not any(node.opaque for node in graphed.graphed._latest().nodes), graphed.explain()
    assert have_same_bits(*outcomes)


def test_the_compile_backend_decodes_into_a_static_cache():
    transformers = pytest.importorskip("transformers")
    model, outcomes, made_before = small_llama("cuda", torch.bfloat16), [], graphed_functions()
    for backend in ("infinirt", "inductor"):
        step, cache = (
            torch.compile(model, backend=backend),
            transformers.StaticCache(config=model.config, max_cache_len=32),
        )
        model(token := torch.ones(1, 1, dtype=torch.long, device="cuda"), past_key_values=cache)
        outcomes.append([step(token + number, past_key_values=cache).logits for number in range(12)])
        if backend == "infinirt":
            (graphed,) = graphed_functions() - made_before
            assert counts(graphed) == (1, 11, 1), reasons(graphed)
    for ours, theirs in zip(*outcomes, strict=True):  # In half precision, our kernels round differently.
        assert (ours.float() - theirs.float()).norm() < 0.03 * theirs.float().norm()


def test_the_compile_backend_replays_each_instance():
    models = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).cuda() for _ in range(2)]
    ours = [torch.compile(model, backend="infinirt") for model in models]
    theirs = [torch.compile(copy.deepcopy(model)) for model in models]
    outcomes, made_before = [], graphed_functions()
    for compiled in (ours, theirs):
        torch.manual_seed(0)
        outcomes.append([model(torch.randn(4, 8, device="cuda")) for model in compiled * 6])
    assert have_same_bits(*outcomes)
    (graphed,) = graphed_functions() - made_before
    assert counts(graphed) == (2, 10, 2), reasons(graphed)


def test_random_numbers_in_our_capture_are_eagers(gpu):
    stream, out = gpu.stream(), gpu.zeros(64)
    with stream.capture() as graph, on(stream):
        stream.copy(out, torch.rand(64, device="cuda"))
    drawn = []
    torch.manual_seed(3)
    for _ in range(3):
        graph.launch(stream)
        drawn.append(out.numpy().tolist())
    torch.manual_seed(3)
    assert drawn == [torch.rand(64, device="cuda").tolist() for _ in range(3)]


@pytest.mark.parametrize("is_on_our_stream", [False, True])
def test_work_that_no_replay_would_repeat_raises_and_leaves_pytorch_usable(gpu, is_on_our_stream):
    stream, x = gpu.stream(), torch.ones(4, device="cuda")
    place = on(stream) if is_on_our_stream else contextlib.nullcontext()
    with pytest.raises(rt.CaptureError, match=r"test_on_gpu\.py"), stream.capture(), place:
        x.mul(2).sum().item()
    assert torch.rand(4, device="cuda").add(x).min() >= 1


def test_programmatic_edges_allow_parameters_and_passes(gpu):
    model, x = (
        nn.Linear(8192, 2048, device="cuda", dtype=torch.bfloat16),
        torch.randn(1, 8192, device="cuda").bfloat16(),
    )
    stream, out, expected = gpu.stream(), gpu.zeros(2048), model(x).float()[0]
    axpy = gpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    torch.cuda.synchronize()
    with stream.capture() as graph, on(stream):
        stream.launch(axpy, 8, 256, model(x).float()[0], out, rt.Param("a"), 2048)
    graph.launch(stream, a=2.0)
    assert out.numpy().tolist() == (expected * 2).tolist() and "true dependencies" in graph.explain()


def test_our_kernels_run_in_pytorchs_capture_and_their_memory_goes_with_its_graph(gpu):
    axpy, theirs = gpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS), torch.cuda.Stream()
    x, y, stream = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda"), gpu.wrap_stream(theirs)
    gpu.synchronize()
    before = gpu.memory_stats().in_use
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=theirs):
        temporary = gpu.empty(MIB)[:256]
        stream.fill(temporary, 0)
        stream.launch(axpy, 1, 256, x * 3, temporary, 2.0, 256)
        stream.copy(y, temporary)
        del temporary
        for refused in (
            lambda: gpu.zeros(4),
            lambda: stream.call(print),
            lambda: stream.copy(y, np.ones(256, "float32")),
        ):
            with pytest.raises(rt.CaptureError, match="another library is capturing"):
                refused()
    gpu.synchronize()
    others = [gpu.asarray(np.full(MIB, 9, "float32")) for _ in range(4)]
    graph.replay()
    assert (y == 6).all() and all((each.numpy() == 9).all() for each in others)
    del graph, others
    for _ in range(1000):  # The driver tells of it from a thread of its own.
        gpu.synchronize()
    assert gpu.memory_stats().in_use < before + MIB


def test_triton_takes_our_tensors(gpu):
    pytest.importorskip("triton")
    from tests.nvidia.triton_kernel import add_one

    stream, x = gpu.stream(), gpu.zeros(256)
    add_one[(1,)](x, BLOCK=256)
    torch.cuda.synchronize()
    with stream.capture() as graph, on(stream):
        add_one[(1,)](x, BLOCK=256)
    graph.launch(stream)
    assert (x.numpy() == 2).all()


def test_other_threads_work_on_during_a_capture():
    inside, done = threading.Barrier(2), []

    def other():
        inside.wait()
        done.append(torch.rand(MIB, device="cuda").mul(0).add(1).sum().item())
        inside.wait()

    def function(x):
        y = x * 2
        inside.wait(), inside.wait()
        return y + 1

    graphed = rt.graphed(function, frozen=["inside"])
    for _ in range(2):
        (thread := threading.Thread(target=other)).start()
        assert graphed(torch.ones(1, device="cuda")).item() == 3
        thread.join()
    assert done == [MIB] * 2 and counts(graphed) == (1, 1, 1), reasons(graphed)


def test_a_function_that_forks_streams_or_raises():
    side = torch.cuda.Stream()

    def function(x, fails=False):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            a = x @ x
        b = x.t() @ x
        torch.cuda.current_stream().wait_stream(side)
        return a + b[: 1 + fails * 2]

    graphed = rt.graphed(function)
    agree(graphed, function, (64, 64))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="must match"):
            graphed(torch.ones(64, 64, device="cuda"), True)
    assert counts(graphed)[:2] == (1, 11), reasons(graphed)


@pytest.mark.parametrize("entries", [1, 10_000])
def test_the_programs_own_memory_history_is_left_on(entries):
    model = Branches().to("cuda", torch.bfloat16)
    torch.cuda.memory._record_memory_history(max_entries=entries, stacks="python")
    try:
        agree(graphed := rt.graphed(model), model, (2, 16384), dtype=torch.bfloat16)
        assert torch._C._cuda_isHistoryEnabled()
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert ("log" in graphed.explain()) == (entries == 1)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocator_settings_give_the_same_bits(setting):
    script = """
    import torch, warnings
    warnings.filterwarnings("ignore", ".*its own caching allocator", rt.EagerWarning)
    torch.set_grad_enabled(False)
    model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda().eval()
    graphed = rt.graphed(model)
    print(all(torch.equal(graphed(x), model(x)) for x in torch.randn(14, 2, 16, 256, device="cuda")))
    """
    assert run_script(script, env={"PYTORCH_CUDA_ALLOC_CONF": setting}) == "True"


def test_a_compiled_function_with_a_break_is_one_graph():
    def function(x):
        y = x.sin() * 2
        torch._dynamo.graph_break()
        return y.cos() + torch.rand_like(x)

    compiled, x, outcomes = torch.compile(function), torch.randn(64, device="cuda"), []
    for call in (graphed := rt.graphed(compiled), compiled):
        torch.manual_seed(0)
        outcomes.append([call(x) for _ in range(4)])
    assert have_same_bits(*outcomes) and graphed.stats().replays >= 2, reasons(graphed)
    assert (
        len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function)) == 1
    )  # One compilation serves both.


def test_a_replaced_tensor_in_a_librarys_globals_is_seen(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scale", None, raising=False)
    graphed = rt.graphed(lambda x: x * torch.nn.functional.scale)
    for value in (1, 2, 3):
        torch.nn.functional.scale = torch.full((1,), value, device="cuda")
        assert [graphed(torch.ones(1, device="cuda")).item() for _ in range(4)] == [value] * 4
    assert counts(graphed) == (3, 9, 3), reasons(graphed)


def test_a_graph_of_twenty_thousand_operations():
    def function(x):
        parts = list(x)
        for _ in range(5000):
            parts = [each + 1 for each in parts]
        return parts

    agree(graphed := rt.graphed(function), function, (4, 8), 3)
    assert counts(graphed) == (1, 2, 1), reasons(graphed)


def test_a_dropped_graph_of_ours_does_not_spoil_pytorchs_capture(gpu):
    stream, x = gpu.stream(), torch.ones(4, device="cuda")
    with stream.capture() as ours, on(stream):
        x.add_(torch.rand_like(x))
    with stream.capture() as launched:
        stream.fill(gpu.alloc(4), 0)
    launched.launch(stream)
    stream.synchronize()
    with torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
        del ours, launched
        gpu.memory_stats()  # This lets go of what dropped graphs held.
        x.add_(1)
    theirs.replay()
    assert x.tolist() == [2] * 4

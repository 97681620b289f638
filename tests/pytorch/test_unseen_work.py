"""Work and memory that PyTorch's dispatcher does not show. Each is in the graph, or the call is not replayed."""

import ctypes
import shutil
import subprocess

import pytest
import torch
from torch import nn

import infinirt_core as rt
from tests.pytorch.support import counts, have_same_bits, reasons

pytestmark = pytest.mark.usefixtures("cuda")
COUNT = 1 << 16
EXTENSION = """
__global__ void accumulate(const float* x, float* y) { int i = blockIdx.x * 256 + threadIdx.x; y[i] += x[i]; }
__global__ void ncclDevKernel_AllReduce(const float* x, float* y) { int i = blockIdx.x * 256 + threadIdx.x; y[i] += x[i]; }
#define EXPORT(name) extern "C" void name(const float* x, float* y, cudaStream_t current)
constexpr int BLOCKS = 256, BYTES = BLOCKS * 256 * 4;

EXPORT(on_current) { accumulate<<<BLOCKS, 256, 0, current>>>(x, y); }
EXPORT(on_default) { accumulate<<<BLOCKS, 256>>>(x, y); }
EXPORT(collective) { ncclDevKernel_AllReduce<<<BLOCKS, 256, 0, current>>>(x, y); }
EXPORT(copies_on_default) { cudaMemcpyAsync(y, x, BYTES, cudaMemcpyDeviceToDevice); }
EXPORT(waits) { on_current(x, y, current); if (cudaDeviceSynchronize()) abort(); }
EXPORT(configured_on_default) {
    cudaLaunchConfig_t config = {BLOCKS, 256};
    cudaLaunchKernelEx(&config, accumulate, x, y);
}
EXPORT(frees) {
    float* copy;
    cudaMalloc(&copy, BYTES);
    cudaMemcpyAsync(copy, x, BYTES, cudaMemcpyDeviceToDevice, current);
    on_current(copy, y, current);
    cudaFree(copy);
}
EXPORT(forks) {
    static cudaStream_t side;
    static cudaEvent_t event;
    if (!side) cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), cudaEventCreate(&event);
    cudaEventRecord(event, current), cudaStreamWaitEvent(side, event);
    cudaLaunchConfig_t config = {BLOCKS, 256, 0, side};
    cudaLaunchKernelEx(&config, accumulate, x, y);
    cudaEventRecord(event, side), cudaStreamWaitEvent(current, event);
}
"""
# Each function of the extension, and why it is not replayed.
CAUSES = {
    "on_current": "",
    "forks": "",
    "on_default": "accumulatePKfPf on the default stream",
    "configured_on_default": "on the default stream",
    "copies_on_default": "on the default stream",
    "waits": "cuCtxSynchronize",
    "frees": "cuMemFree",
    "collective": "collective",
}


@pytest.fixture(scope="module")
def extension(gpu, tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("it needs nvcc")
    folder = tmp_path_factory.mktemp("extension")
    (folder / "x.cu").write_text(EXTENSION)
    subprocess.run(["nvcc", "-arch=native", "-shared", "-Xcompiler", "-fPIC", "x.cu", "-o", "x.so"], cwd=folder, check=True)  # fmt: skip
    library = ctypes.CDLL(str(folder / "x.so"))
    for name in CAUSES:
        getattr(library, name).argtypes = [ctypes.c_void_p] * 3
    return library


def agree(make, times=8):
    """`make` gives a function with a state of its own. Return the graphed one."""
    graphed, plain = rt.graphed(make()), make()
    for _ in range(times):
        x = torch.randn(COUNT, device="cuda")
        assert have_same_bits(graphed(x), plain(x)), reasons(graphed)
    return graphed


def accumulating(launch):
    total = torch.zeros(COUNT, device="cuda")

    def step(x):
        torch.cuda._sleep(200_000)
        launch(x + 1, total)
        return total - 1

    return step


def launcher(function):
    return lambda x, y: function(x.data_ptr(), y.data_ptr(), torch.cuda.current_stream().cuda_stream)


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("name", CAUSES)
def test_an_extension_is_replayed_only_if_its_work_is_in_the_graph(extension, name, is_registered):
    launch = launcher(getattr(extension, name))
    if is_registered:
        schema = "(Tensor x, Tensor(a!) y) -> ()"
        launch_only = lambda x, y, launch=launch: [launch(x, y), None][1]
        launch = torch.library.custom_op(
            f"infinirt_tests::{name}", launch_only, mutates_args=["y"], schema=schema
        )
    graphed = agree(lambda: accumulating(launch))
    assert bool(graphed.stats().replays) != bool(CAUSES[name]) and CAUSES[name] in reasons(graphed), reasons(graphed)  # fmt: skip


@pytest.mark.parametrize("name", ["on_current", "on_default"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_so_it_is_in_a_function_that_takes_a_stream(gpu, extension, name, is_prepared):
    launch, stream = getattr(extension, name), gpu.stream()
    x, total = torch.ones(COUNT, device="cuda"), torch.zeros(COUNT, device="cuda")
    addresses = x.data_ptr(), total.data_ptr()
    torch.cuda.synchronize()
    graphed = rt.graphed(lambda stream: [launch(*addresses, stream.handle), None][1])
    if is_prepared and CAUSES[name]:
        with pytest.raises(rt.StateError, match="default stream"):
            graphed.prepare(stream)
        return
    if is_prepared:
        graphed.prepare(stream)
    for _ in range(6):
        graphed(stream)
    torch.cuda.synchronize()
    assert (total == 6).all() and bool(graphed.stats().replays) != bool(CAUSES[name]), reasons(graphed)


def test_an_extension_runs_eagerly_while_a_profiler_has_the_drivers_calls(gpu, extension, monkeypatch):
    make = lambda: accumulating(launcher(extension.on_current))
    with gpu._driver.call("trace_calls", ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value):
        assert "INFINIRT_TRUST_STREAMS" in reasons(graphed := agree(make)) and not graphed.stats().replays
        monkeypatch.setenv("INFINIRT_TRUST_STREAMS", "1")
        assert counts(agree(make)) == (1, 7, 1)


@pytest.mark.parametrize("is_on_a_side_stream", [False, True])
def test_cupy_that_is_bound_to_the_callers_stream_runs_at_every_call(is_on_a_side_stream):
    cupy = pytest.importorskip("cupy")
    stream = torch.cuda.Stream() if is_on_a_side_stream else torch.cuda.default_stream()

    def launch(x, y):
        view = cupy.asarray(y)
        view += cupy.asarray(x)

    with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        agree(lambda: accumulating(launch))


def test_a_result_from_another_allocator_is_new_at_each_call():
    cupy = pytest.importorskip("cupy")
    pool = torch.cuda.MemPool()

    def by_cupy(x):
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            return torch.as_tensor(cupy.asarray(x) * 2, device="cuda")

    def by_pool(x):
        with torch.cuda.use_mem_pool(pool):
            return x * 2

    for graphed in (rt.graphed(by_cupy), rt.graphed(by_pool)):
        results = [graphed(torch.full((1024,), float(n), device="cuda")) for n in range(8)]
        assert [each[0].item() for each in results] == list(range(0, 16, 2)), reasons(graphed)


def test_an_event_that_the_function_records_orders_its_work():
    done, side, out = torch.cuda.Event(), torch.cuda.Stream(), torch.zeros(1, device="cuda")

    def step(x):
        torch.cuda._sleep(2_000_000)
        out.copy_(x)
        done.record()

    graphed = rt.graphed(step)
    for value in range(6):
        graphed(torch.full((1,), float(value), device="cuda"))
        side.wait_event(done)
        with torch.cuda.stream(side):
            assert out.item() == value
    assert counts(graphed) == (1, 5, 1), reasons(graphed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_recurrent_layers_dropout_follows_each_seed(mode):
    model, x, outcomes = nn.LSTM(32, 32, 2, dropout=0.5).cuda(), torch.randn(5, 4, 32, device="cuda"), []
    for call in (graphed := rt.graphed(model), model):
        outcomes.append([])
        for seed in (0, 1, 0):
            torch.manual_seed(seed)
            with mode():
                outcomes[-1] += [call(x) for _ in range(3)]
    assert have_same_bits(*outcomes) and "dropout" in reasons(graphed)


def test_a_streams_graph_outlives_pytorchs_workspaces(gpu):
    stream = gpu.stream()
    pairs = [(torch.randn(32, k, device="cuda"), torch.randn(k, 32, device="cuda")) for k in (8192, 65536)]
    pairs += [(a.half(), b.half()) for a, b in pairs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        expected = [(a @ b).exp2() for a, b in pairs]
        with stream.capture() as graph:
            products = [(a @ b).exp2() for a, b in pairs]
        torch._C._cuda_clearCublasWorkspaces()
        strangers = [torch.full((32 << 20,), 7, dtype=torch.uint8, device="cuda") for _ in range(2)]
    for _ in range(12):
        graph.launch(stream)
    stream.synchronize()
    assert all((each == 7).all() for each in strangers) and have_same_bits(products, expected)
    assert not any(node.opaque for node in graph.nodes), graph.explain()


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_table_that_a_cache_keeps_from_the_capture_is_not_overwritten(is_hidden):
    tables = {}

    def look_up(x: torch.Tensor) -> torch.Tensor:
        if len(x) not in tables:
            tables[len(x)] = torch.arange(float(len(x)), device="cuda")
        return x + tables[len(x)]

    if is_hidden:
        look_up = torch.library.custom_op("infinirt_tests::look_up", look_up, mutates_args=())
    function = lambda x: look_up(x * 2) * 3 if len(x) > 64 else (x - 5).exp().sin().cos().tan() * 0
    graphed = rt.graphed(function, frozen=["tables"] * is_hidden)
    for turn in range(8):
        graphed(torch.ones(64, device="cuda"))
        if turn > 3:
            tables.clear() if turn == 5 else None
            graphed(torch.ones(100, device="cuda"))
    for _ in range(3):
        graphed(torch.ones(64, device="cuda"))
        assert tables[100].tolist() == list(range(100))
        assert graphed(torch.ones(100, device="cuda")).tolist() == list(range(6, 306, 3))


def test_a_fourier_transform_outlives_its_plan():
    function = lambda x: torch.fft.rfft(x[:30030].double()).abs()
    graphed, x = agree(lambda: function, 3), torch.randn(COUNT, device="cuda")
    torch.backends.cuda.cufft_plan_cache.clear()
    others = [torch.fft.rfft(x[:length]) for length in (1001, 17017, 30029)]
    assert others and all(have_same_bits(graphed(x), function(x)) for _ in range(3))


def test_inputs_that_graphs_share_keep_each_calls_values_on_any_stream():
    function = lambda x: (torch.cuda._sleep(1_000_000), x * 2)[1]
    graphed, streams, pairs = rt.graphed(function), [torch.cuda.Stream() for _ in range(3)], []
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 3]):
            x = torch.full(((1 << 19) - 64 * (turn % 7),), float(turn), device="cuda")
            pairs.append((graphed(x), x))
    torch.cuda.synchronize()
    assert all(torch.equal(result, x * 2) for result, x in pairs) and graphed.stats().nbytes < 30 << 20

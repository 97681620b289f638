import numpy as np
import pytest
from infinirt_nvidia.driver import Gpu, load_driver
from infinirt_nvidia.loading import compiler_for

import infinirt_core as rt
from infinirt_core.backends.rtc.compiler import Source
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE, need
from tests.support import compiled_for, run_script


@pytest.fixture
def card(gpu):
    """The plugin's own view of it."""
    return Gpu(load_driver(), gpu.index)


def bare_image(card, source, form):
    return compiler_for(card).compile(Source(source, "kernel.cu")).outputs[form]


def test_without_a_driver_it_says_why_and_the_cpu_works():
    script = """
    (plugin,) = [plugin for plugin in rt.plugins() if plugin.name == "nvidia"]
    print(plugin.status, plugin.reason, rt.device())
    """
    printed = run_script(script, env={"INFINIRT_NVIDIA_LIBRARY": "/absent/libcuda.so"})
    assert printed.startswith("no-library not found: /absent/libcuda.so")
    assert printed.endswith("cpu:0")


@pytest.mark.parametrize("form", ["CUBIN", "PTX"])
def test_images_load_and_their_parameters_are_checked(gpu, card, form):
    module = gpu.load(bare_image(card, AXPY_SOURCE, form))
    if form == "PTX" or card.cuda.version >= 12040:  # An older driver does not tell a cubin's parameters.
        with pytest.raises(rt.ArgumentTypeError, match="parameter 2"):
            module.kernel("axpy", rt.In, rt.InOut, "float64", "int32")
    y = gpu.zeros(1)
    gpu.stream().launch(module.kernel("axpy", *AXPY_PARAMS), 1, 1, gpu.asarray([2], "float32"), y, 4, 1)
    assert y.numpy() == 8


def test_a_cubins_variables_are_found_by_their_symbols(gpu, card):
    module = gpu.load(bare_image(card, "__device__ unsigned char table[3] = {4, 5, 6};", "CUBIN"))
    assert bytes(module.variable("table").numpy()) == bytes([4, 5, 6])
    with pytest.raises(rt.ArgumentError, match="no variable 'chair'"):
        module.variable("chair")


def test_a_cubin_for_another_architecture_is_a_compile_error(gpu, card):
    with pytest.raises(rt.CompileError):
        gpu.load(compiled_for(80 if card.architecture >= 90 else 90, AXPY_SOURCE)["CUBIN"])


def test_a_templates_instance_shares_its_modules_variables(gpu):
    source = """__device__ int total; __constant__ int steps[2] = {3, 40};
    extern "C" __global__ void start() { total = steps[0]; }
    template <int N> __global__ void add(int* out) { *out = total += N * steps[1]; }"""
    module, stream, out = gpu.compile(source), gpu.stream(), gpu.zeros(1, "int32")
    stream.launch(module.kernel("start"), 1, 1)
    stream.launch(module.kernel("add<2>"), 1, 1, out)
    assert out.numpy() == 83


def test_capabilities_follow_the_driver_and_the_card(gpu, card):
    is_hopper, version = card.architecture >= 90, card.cuda.version
    expected = {
        "clusters": is_hopper,
        "early_launch": is_hopper and version >= 12030,
        "conditionals": version >= 12040,
        "compile": True,
        "merged_launches": True,
    }
    assert {name: gpu.capabilities[name].is_native for name in expected} == expected


def test_a_cluster_launch_keeps_its_shape_in_a_graph(gpu):
    need(gpu, "clusters")
    axpy, stream = gpu.compile(AXPY_SOURCE).kernel("axpy"), gpu.stream()
    x, y = gpu.asarray([1] * 8, "float32"), gpu.zeros(8)
    with stream.capture() as graph:
        stream.launch(axpy, rt.Param("blocks"), 1, x, y, 2.0, 8, cluster=2)
    for blocks in (4, 6):
        graph.launch(stream, blocks=blocks)
    assert y.numpy().tolist() == [4] * 4 + [2] * 2 + [0] * 2


def test_graphs_instantiate_on_a_driver_with_only_the_five_argument_form(gpu):
    script = """
    from infinirt_nvidia.driver import load_driver
    library = load_driver().library
    library._addresses["cuGraphInstantiateWithFlags"] = 0
    gpu = rt.device("nvidia")
    stream, target = gpu.stream(), gpu.zeros(4, "uint8")
    with stream.capture() as graph:
        stream.fill(target, 3)
    graph.launch(stream)
    print(target.numpy(), gpu._driver.calls.graph_instantiate == library.address("cuGraphInstantiate_v2"))
    """
    assert run_script(script) == "[3 3 3 3] True"


def test_another_current_context_is_left_as_it_was(gpu):
    gpu.synchronize()
    context = load_driver().get("cuCtxCreate_v2", 0, 0)
    try:
        stream, target = gpu.stream(), gpu.zeros(4, "uint8")
        stream.fill(target, 1)
        assert (target.numpy() == 1).all()
        assert load_driver().get("cuCtxGetCurrent") == context
    finally:
        load_driver().call("cuCtxDestroy_v2", context)


def test_a_variant_rounds_as_the_kernel_does(gpu):
    source = """extern "C" __global__ void f(const float* x, float* y, float a) {
        float product = x[threadIdx.x] * a;
        y[threadIdx.x] = product + y[threadIdx.x] * product - sinf(product) / a; }"""
    kernel, stream = gpu.compile(source).kernel("f", rt.In, rt.InOut, "float32"), gpu.stream()
    values = np.random.default_rng(0).random((8, 256), "float32")
    x, eager, replayed = (gpu.asarray(values) for _ in range(3))

    def step(y):
        for _ in range(8):
            for row in range(8):
                stream.launch(kernel, 1, 256, x[row], y[row], 0.7)

    step(eager)
    with stream.capture() as graph:
        step(replayed)
    graph.launch(stream)
    assert "64 launches became 8" in graph.explain()
    assert replayed.numpy().tobytes() == eager.numpy().tobytes()


def test_a_fault_that_kills_the_context_is_reported_and_later_calls_fail_fast(gpu):
    script = """
    import pytest
    gpu = rt.device("nvidia")
    poke = gpu.compile('extern "C" __global__ void poke(int* p) { *p = 1; }').kernel("poke", rt.Ptr)
    stream, x = gpu.stream(), gpu.zeros(4, "int32")
    with stream.capture() as graph:
        for address in (x, x, 8, x, x):
            stream.launch(poke, 1, 1, address)
    graph.launch(stream)
    with pytest.raises(rt.DeviceLostError, match="ILLEGAL_ADDRESS") as first:
        stream.synchronize()
    for later in (stream.synchronize, x.numpy, gpu.stream, lambda: gpu.alloc(8), lambda: graph.launch(stream)):
        with pytest.raises(rt.DeviceLostError, match="cannot be used any more"):
            later()
    print(first.value.code, rt.device("cpu").zeros(1).numpy())
    """
    assert run_script(script) == "700 [0.]"


def test_the_peer_copy_hook_copies(gpu):
    source, target, stream = gpu.asarray([1, 2]), gpu.zeros(2, "int64"), gpu.stream()
    gpu._driver.call("copy_peer", target.ptr, gpu.index, source.ptr, 16, stream.handle)
    assert target.numpy().tolist() == [1, 2]


def test_graphs_replay_where_the_drivers_compiler_is_off(gpu, tmp_path):
    script = f"""
    gpu = rt.device("nvidia")
    axpy, stream = gpu.compile({AXPY_SOURCE!r}).kernel("axpy"), gpu.stream()
    x, ys, flag = gpu.asarray([1] * 8, "float32"), [gpu.empty(8) for _ in range(4)], gpu.asarray(1)
    with stream.capture() as graph:
        for y in ys:
            stream.fill(y, 0)
            stream.launch(axpy, 1, 8, x, y, 2.0, 8)
        stream.run_if(flag, lambda body: body.copy(ys[0][::2], x[:4]))
    graph.launch(stream)
    print(ys[0].numpy()[:2], ys[3].numpy()[:2])
    """
    env = {"CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1", "INFINIRT_CACHE_DIR": str(tmp_path)}
    assert run_script(script, env=env) == "[1. 2.] [2. 2.]"

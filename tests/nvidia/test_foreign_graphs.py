"""Graphs that hold other libraries' work."""

import gc
import weakref

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def torch_graph(torch, step, **options):
    graph = torch.cuda.CUDAGraph(**{"keep_graph": True, **options})
    with torch.cuda.graph(graph):
        step()
    return graph


def test_other_libraries_work_on_our_stream_is_captured(gpu, cupy):
    stream, x, y = gpu.stream(), gpu.asarray(np.ones(8, "float32")), gpu.zeros((2, 8))
    axpy, theirs = gpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS), cupy.from_dlpack(y)
    cupy.multiply(theirs, 3, out=theirs)
    cupy.cuda.Device().synchronize()
    with stream.capture() as graph, cupy.cuda.Stream.from_external(stream):
        for _ in range(2):
            for row in y:
                stream.launch(axpy, 1, 8, x, row, 1.0, 8)
            cupy.multiply(theirs, 3, out=theirs)
    assert [node.kind for node in graph.nodes] == ["kernel", "kernel", "foreign"] * 2
    assert not y.numpy().any()
    graph.launch(stream)
    assert (y.numpy() == 12).all()


def test_pytorchs_copies_are_fused_and_its_kernels_keep_their_order(gpu, torch):
    source, target = torch.rand(32, 1000, device="cuda"), torch.zeros(32, 1000, device="cuda")

    def step():
        source.add_(1)
        for row in range(32):
            target[31 - row].copy_(source[row])
        target.mul_(2)

    expected = (source + 1 + 1).flip(0) * 2
    graph, stream = rt.optimize(torch_graph(torch, step)), gpu.stream()
    assert "32 copies and fills became 1 kernel(s)" in graph.explain()
    torch.cuda.synchronize()
    for _ in range(2):
        graph.launch(stream)
    stream.synchronize()
    assert torch.equal(target, expected)


def test_an_imported_graph_keeps_its_memory(gpu, torch):
    x, out = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    foreign = torch_graph(torch, lambda: out.copy_(x * 2 + 1))
    graph, alive = rt.optimize(foreign), weakref.ref(foreign)
    del foreign
    gc.collect()
    torch.cuda.empty_cache()
    canary = torch.zeros(1 << 22, device="cuda")
    torch.cuda.synchronize()
    graph.launch(stream := gpu.stream())
    stream.synchronize()
    assert alive() is not None
    assert (out == 3).all() and not canary.any()


def test_a_graph_that_draws_random_numbers_is_refused_and_unharmed(gpu, torch):
    out = torch.zeros(64, device="cuda")
    foreign = torch_graph(torch, out.uniform_)
    with pytest.raises(rt.UnsupportedError, match="random numbers"):
        rt.optimize(foreign)
    assert not out.any()
    foreign.replay()
    assert out.any()


def test_a_graph_that_pytorch_did_not_keep_is_refused(gpu, torch):
    out = torch.zeros(64, device="cuda")
    with pytest.raises(rt.ArgumentError, match="keep_graph=True"):
        rt.optimize(torch_graph(torch, out.zero_, keep_graph=False))


def test_cupys_graphs_are_imported(gpu, cupy):
    source, target = cupy.arange(800).reshape(8, 100), cupy.zeros((8, 100), "int64")
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        cupy.cuda.Device().synchronize()
        theirs.begin_capture()
        for row in range(8):
            target[row].data.copy_from_device_async(source[7 - row].data, 800, theirs)
        graph = rt.optimize(theirs.end_capture(), keep=[source, target])
    graph.launch(stream := gpu.stream())
    stream.synchronize()
    assert "8 copies and fills became 1 kernel(s)" in graph.explain()
    assert (target == source[::-1]).all()


def test_cuda_cores_graphs_are_imported(gpu):
    core = pytest.importorskip("cuda.core")
    theirs, target = core.Device(0), gpu.zeros((4, 64), "uint8")
    theirs.set_current()
    builder = theirs.create_graph_builder().begin_building()
    for byte, row in enumerate(target):
        core.Buffer.from_handle(row.ptr, 64).fill(byte, stream=builder)
    rt.optimize(builder.end_building(), keep=[target]).launch(gpu.stream())
    assert target.numpy().tolist() == [[byte] * 64 for byte in range(4)]


def test_pytorch_cublas_and_triton_are_captured_with_our_work(gpu, torch):
    triton = pytest.importorskip("triton")
    from tests.nvidia.triton_kernel import add_one

    stream, x, out = gpu.stream(), gpu.zeros((64, 64)), gpu.zeros((64, 64))
    theirs, weight = torch.from_dlpack(x), torch.eye(64, device="cuda") * 2
    torch.cuda.synchronize()

    def step():
        stream.fill(out, 0)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            product = (theirs + 1) @ weight
            add_one[(triton.cdiv(product.numel(), 256),)](product, BLOCK=256)
            stream.copy(out, product * 1)
        stream.eager(lambda on: on.copy(x, out))

    step()
    with stream.capture() as graph:
        step()
    torch.cuda.empty_cache()
    canaries = [torch.zeros(64, 64, device="cuda") for _ in range(50)]
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        canaries += [torch.zeros(64, 64, device="cuda") for _ in range(50)]
    torch.cuda.synchronize()
    for expected in (9, 21):
        graph.launch(stream)
        assert (out.numpy() == expected).all()
    assert not any(canary.any() for canary in canaries)


def test_what_cupy_allocates_in_a_capture_stays_the_graphs(gpu, cupy):
    stream, out = gpu.stream(), gpu.zeros(256)
    with cupy.cuda.Stream.from_external(stream):
        x = cupy.ones(256, "float32")
        stream.copy(out, x + x + x)
        with stream.capture() as graph:
            stream.copy(out, x + x + x + x)
        canaries = [cupy.zeros(256, "float32") for _ in range(20)]
        graph.launch(stream)
        assert (out.numpy() == 4).all() and not any(canary.any() for canary in canaries)


@pytest.mark.parametrize("is_default", [False, True])
def test_pytorchs_stream_is_wrapped(gpu, torch, is_default):
    theirs = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    stream, axpy = gpu.wrap_stream(theirs), gpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    with torch.cuda.stream(theirs):
        y = torch.ones(8, device="cuda")
        stream.launch(axpy, 1, 8, y * 2, y, 3.0, 8)
        assert (y == 7).all()
    stream.synchronize()

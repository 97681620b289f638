"""Other libraries' memory is really held, and is used only where that is right."""

import gc
import resource
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import infinirt_core as rt
from infinirt_core.conformance.fixtures import SETTLING_SECONDS
from tests.support import run_script


@pytest.fixture
def place(device):
    return "cpu" if device.type == "cpu" else "cuda"


@pytest.mark.parametrize(
    "swap", [torch.nn.Module.half, lambda layer: setattr(layer.weight, "data", layer.weight + 1)]
)
def test_a_graph_holds_the_storage_of_a_weight_that_is_swapped(device, stream, place, swap):
    layer, out = torch.nn.Linear(512, 512, device=place).requires_grad_(False), device.empty((512, 512))
    layer.weight.fill_(1)
    with stream.capture() as graph:
        stream.copy(out, rt.from_dlpack(layer.weight))
    swap(layer)
    gc.collect()
    junk = [torch.full((512, 512), 9.0, device=place) for _ in range(3)]
    assert junk[-1].sum() > 0
    graph.launch(stream)
    assert (out.numpy() == 1).all()


class Copying:
    """A producer that can only hand out a copy, and says so."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        if options.get("copy") is False:
            raise BufferError("it has to copy")
        return self.array.__dlpack__(**options | {"copy": True})


def test_a_producers_copy_is_an_input_and_never_an_output(cpu):
    stream, out, producer = cpu.stream(), cpu.zeros(2, "int64"), Copying(np.array([1, 2]))
    stream.copy(out, producer)
    assert out.numpy().tolist() == [1, 2]
    for target in (producer, rt.from_dlpack(producer)):
        with pytest.raises(rt.ArgumentError, match="read-only"):
            stream.fill(target, 0)


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_whose_storage_was_freed_is_refused(device, stream, axpy, place, start):
    offloaded = torch.zeros(8, device=place)[start:]
    offloaded.untyped_storage().resize_(0)
    with pytest.raises(rt.ArgumentError, match="no memory"):
        rt.from_dlpack(offloaded)
    with pytest.raises(rt.ArgumentError, match="no memory"):
        stream.launch(axpy, 1, 4, offloaded, device.zeros(4), 1.0, 4)


def test_a_lazily_negated_view_is_refused(place):
    negated = torch.ones(2, dtype=torch.complex64, device=place).conj().imag
    with pytest.raises(rt.ArgumentError, match="resolve_neg"):
        rt.from_dlpack(negated)


@pytest.fixture(params=["default", "side"])
def their_stream(request, device):
    """The stream that PyTorch's work goes to, on which a launch takes its tensors by address alone."""
    if device.type == "cpu":
        yield device.stream()
        return
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()):
        yield device.wrap_stream(torch.cuda.current_stream())


def test_a_launch_follows_a_tensor_as_it_changes(place, their_stream, axpy):
    x, y = torch.nn.Parameter(torch.ones(4, device=place)), torch.zeros((2, 4), device=place)
    view = rt.from_dlpack(y[0])
    for values in ([1.0, 2, 3, 4], [10.0, 20, 30, 40]):
        x.data = torch.tensor(values, device=place)
        their_stream.launch(axpy, 1, 4, x, y[1], 1.0, 4)
        their_stream.launch(axpy, 1, 4, x, view, 2.0, 4)
        their_stream.synchronize()
    assert y.tolist() == [[22, 44, 66, 88], [11, 22, 33, 44]]


def test_a_launch_holds_the_storage_of_a_tensor_until_it_has_run(cpu):
    copy = cpu.compile("__global__ void copy(const float* x, float* y) { *y = *x; }").kernel("copy")
    stream, gate, y = cpu.stream(), threading.Event(), torch.zeros(1)
    x = torch.from_numpy(array := np.full(1, 7, "float32"))
    memory = weakref.ref(array)
    stream.call(gate.wait, 30)
    stream.launch(copy, 1, 1, x, y)
    x.data = torch.zeros(1)
    del array
    was_held = memory() is not None
    gate.set()
    stream.synchronize()
    assert was_held and y.item() == 7 and memory() is None


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x.double(), "holds float64"),
        (lambda x: x[::2], "not contiguous"),
        (lambda x: x[:1].expand(4), "not contiguous"),
        (lambda x: x.requires_grad_(), "autograd"),
        (lambda x: torch.complex(x, x).conj().imag[:1], "resolve_neg"),
        (lambda x: x.to_sparse(), "cannot be used"),
        (lambda x: x.to("meta"), "cannot be used|is on"),
    ],
)
def test_a_launch_refuses_a_tensor_that_it_would_misread(place, their_stream, axpy, spoil, cause):
    x, y = torch.ones(8, device=place), torch.zeros(8, device=place)
    with pytest.raises(rt.Error, match=cause):
        their_stream.launch(axpy, 1, 1, spoil(x), y, 1.0, 1)


def test_a_launch_on_a_gpu_refuses_a_tensor_on_the_host(gpu):
    stream = gpu.wrap_stream(torch.cuda.current_stream())
    with pytest.raises(rt.DeviceMismatchError, match="the host"):
        stream.launch(gpu.compile("__global__ void k(float*) {}").kernel("k"), 1, 1, torch.ones(1))


def test_managed_memory_is_accepted(gpu):
    cupy = pytest.importorskip("cupy")
    array = cupy.ndarray(4, "uint8", cupy.cuda.malloc_managed(4))
    gpu.stream().fill(array, 3)
    assert array.tolist() == [3] * 4


@pytest.mark.parametrize("way", ["fill", "copy", "graph", "parameter"])
def test_our_writes_come_before_the_owners_later_work(gpu, way):
    stream, ones = gpu.stream(), gpu.asarray([1] * 4, "uint8")
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(4, dtype=torch.uint8, device="cuda")
        ours = rt.from_dlpack(theirs)
        with stream.capture() as graph:
            stream.copy(rt.Param("to") if way == "parameter" else ours, ones)
        executable = graph.instantiate()
        stream.call(time.sleep, SETTLING_SECONDS)
        if way in ("fill", "copy"):
            stream.fill(ours, 1) if way == "fill" else stream.copy(theirs, ones)
        else:
            executable.launch(stream, **{"to": theirs} if way == "parameter" else {})
        assert theirs.tolist() == [1] * 4


def test_the_raw_address_of_closed_memory_is_refused(device, stream):
    poke = device.compile('extern "C" __global__ void poke(char* p) { *p = 1; }').kernel("poke", rt.Ptr)
    buffer = device.alloc(64)
    address = buffer.ptr + 8
    stream.launch(poke, 1, 1, address)
    buffer.close()
    with pytest.raises(rt.ClosedError, match="closed or dropped"):
        stream.launch(poke, 1, 1, address)


def test_two_mappings_of_one_allocation_alias(device, stream):
    made = device.alloc_shared(8)
    first, second = (device.open_shared(made.share()) for _ in range(2))
    assert first.ptr == second.ptr == made.ptr


def test_running_out_of_descriptors_is_a_typed_error():
    script = f"""
    import pytest, resource
    cpu, held = rt.device("cpu"), []
    held.append(cpu.alloc_shared(8))
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
    with pytest.raises(rt.ResourceLimitError, match="two files open"):
        while True:
            held.append(cpu.alloc_shared(8))
    held.clear()
    print(cpu.alloc_shared(8).nbytes)
    """
    assert run_script(script) == "8"

"""Other libraries' memory is really held, and is used only where that is right."""

import gc
import resource
import time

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


def test_a_lazily_negated_view_is_refused(place):
    negated = torch.ones(2, dtype=torch.complex64, device=place).conj().imag
    with pytest.raises(rt.ArgumentError, match="resolve_neg"):
        rt.from_dlpack(negated)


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

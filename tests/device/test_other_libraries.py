"""Arrays to and from NumPy, PyTorch, CuPy and JAX, with no copy."""

import array
import gc
import os
import time

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import gated

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, ::2],
    "empty": lambda x: x[:0],
    "zero-dimensional": lambda x: x[1, 2, ...],
}


class Library:
    """`take` imports by DLPack, and `values` gives nested lists."""

    def __init__(self, name, device):
        self.name = name
        if (device.type == "cpu" and name not in ("numpy", "torch")) or (
            device.type != "cpu" and name == "numpy"
        ):
            pytest.skip(f"{name} is not tried on {device}")
        module = pytest.importorskip(name)
        if name == "torch" and device.type != "cpu" and not module.cuda.is_available():
            pytest.skip("PyTorch was built without CUDA")
        if name == "jax":
            module.config.update("jax_enable_x64", True)
        self.take = module.dlpack.from_dlpack if name == "jax" else module.from_dlpack

    def values(self, x):
        return (x.get() if self.name == "cupy" else x).tolist()


@pytest.fixture(params=["numpy", "torch", "cupy", "jax"])
def library(request, device):
    return Library(request.param, device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_round_trips_share_memory(device, library, layout):
    if library.name == "jax" and layout == "sliced":
        pytest.skip("JAX has no arrays with gaps")
    for dtype in rt.DataType:
        if (not dtype.is_numpys_own and library.name == "numpy") or (
            "float8" in dtype and library.name == "cupy"
        ):
            continue
        values = (np.arange(12).reshape(3, 4) % 7).astype(dtype.dtype)
        whole = device.asarray(values)
        # JAX takes only aligned memory.
        ours = (
            device.asarray(values[1, 2])
            if (library.name, layout) == ("jax", "zero-dimensional")
            else LAYOUTS[layout](whole)
        )
        theirs = library.take(ours)
        assert library.values(theirs) == LAYOUTS[layout](values).tolist(), dtype
        back = rt.from_dlpack(theirs)
        assert (back.dtype, back.shape, back.device) == (dtype, ours.shape, device)
        assert back.ptr == ours.ptr or not ours.size
        assert np.array_equal(back.numpy(), LAYOUTS[layout](values))


def test_their_arrays_go_straight_into_launch_and_copy(device, stream, axpy, library):
    x, y = library.take(device.asarray([1, 2, 3, 4], "float32")), device.zeros(4)
    stream.copy(y, x)
    if library.name != "numpy":
        stream.launch(axpy, 1, 4, x, y, 2.0, 4)
        assert y.numpy().tolist() == [3, 6, 9, 12]
    if library.name == "jax":
        with pytest.raises(rt.ArgumentError, match="read-only"):
            stream.fill(x, 0)
    else:
        stream.copy(x[::2], device.zeros(2))
        stream.synchronize()
        assert library.values(x) == [0, 2, 0, 4]


def test_each_side_keeps_the_others_memory(device, library):
    theirs = library.take(device.asarray(np.arange(1000)))
    canaries = [device.zeros(1000, "int64") for _ in range(4)]
    ours = rt.from_dlpack(theirs + 1)
    del theirs
    gc.collect()
    assert (library.take(canaries[0]) + 5).sum() == 5000
    assert ours.numpy().tolist() == list(range(1, 1001))


def test_read_only_arrays_stay_so(cpu):
    values = np.arange(4)
    values.flags.writeable = False
    view = rt.from_dlpack(values)
    with pytest.raises(rt.ArgumentError, match="read-only"):
        cpu.stream().fill(view, 0)
    assert not np.from_dlpack(view).flags.writeable


def test_host_arrays_of_any_library_are_copied(device, stream):
    torch = pytest.importorskip("torch")
    source, back = (
        torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        torch.zeros(3, 2, dtype=torch.bfloat16),
    )
    stream.copy(target := device.empty((3, 2), "bfloat16"), source)
    stream.copy(back, target)
    stream.synchronize()
    assert back.tolist() == source.tolist() == device.asarray(source).numpy().tolist()
    stream.copy(buffer := device.alloc(4), array.array("h", [1, 2]))
    assert buffer.numpy().tolist() == [1, 0, 2, 0]
    with pytest.raises(rt.ArgumentError, match="cannot be used in place"):
        rt.from_dlpack(torch.zeros(1, requires_grad=True))


def test_an_import_leaves_a_capture_valid(device, stream, library):
    theirs, target = library.take(device.asarray([7, 8])), device.zeros(2, "int64")
    with stream.capture() as graph:
        stream.copy(target, rt.from_dlpack(theirs))
    del theirs
    graph.launch(stream)
    assert target.numpy().tolist() == [7, 8]


def test_an_export_is_ordered_before_the_consumers_stream(gpu):
    cupy = pytest.importorskip("cupy")
    stream, source, target = gpu.stream(), gpu.zeros(64, "uint8"), cupy.zeros(64, "uint8")
    gpu.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as consumer:
        with gated(stream):
            stream.fill(source, 9)
            target.data.copy_from_device_async(cupy.from_dlpack(source).data, 64, consumer)
            time.sleep(0.05)
            assert not consumer.done
        assert (target.get() == 9).all()


def test_exported_memory_is_not_reused_under_the_consumers_work(gpu):
    cupy = pytest.importorskip("cupy")
    target, consumer = cupy.zeros(4096, "uint8"), cupy.cuda.Stream(non_blocking=True)
    gpu.synchronize()
    with gated(gpu.wrap_stream(consumer)), consumer:
        theirs = cupy.from_dlpack(gpu.asarray(np.full(4096, 3, "uint8")))
        target.data.copy_from_device_async(theirs.data, 4096, consumer)
        del theirs
        canary = gpu.zeros(4096, "uint8")
    consumer.synchronize()
    assert (target.get() == 3).all() and not canary.numpy().any()


def test_the_cuda_array_interface_both_ways(gpu, cpu):
    cupy = pytest.importorskip("cupy")
    stream, ours = gpu.stream(), gpu.asarray(np.arange(6).reshape(2, 3))

    class Only:
        def __init__(self, inner):
            self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__

    theirs = cupy.asarray(Only(ours.T))
    assert theirs.data.ptr == ours.ptr and theirs.tolist() == [[0, 3], [1, 4], [2, 5]]
    stream.copy(ours[0], Only((theirs * 10)[:, 1]))
    assert ours.numpy()[0].tolist() == [30, 40, 50]
    assert not hasattr(cpu.zeros(1), "__cuda_array_interface__")
    with pytest.raises(rt.DeviceMismatchError):
        cpu.stream().fill(theirs, 0)


def test_a_stream_is_wrapped_by_its_handle(device, stream):
    target, wrapped = device.zeros(4, "uint8"), device.wrap_stream(stream.handle)
    with gated(stream):
        wrapped.fill(target, 1)
        assert not wrapped.query()
    wrapped.close()
    assert (target.numpy() == 1).all()

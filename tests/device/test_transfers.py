import os

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core import runtime
from infinirt_core.conformance.fixtures import gated

LAYOUTS = {
    "dense": lambda a: a,
    "Fortran": lambda a: np.asfortranarray(a),
    "every other column": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "one long row": lambda a: np.repeat(a.reshape(1, -1), 2, axis=1)[:, ::2],
}


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("shape", [(3, 5), (301, 7, 67), (2503, 2003)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_of_any_layout_and_size_make_the_round_trip(device, stream, layout, shape, is_busy):
    source = LAYOUTS[layout](np.arange(np.prod(shape), dtype="int32").reshape(shape))
    back, tensor = LAYOUTS[layout](np.zeros(shape, "int32")), device.empty(source.shape, "int32")
    with gated(stream if is_busy else device.stream()):
        stream.copy(tensor, source)
        if not is_busy:
            stream.synchronize()
        stream.copy(back, tensor)
    stream.synchronize()
    assert np.array_equal(back, source)
    assert np.array_equal(device.asarray(source).numpy(), source)


@pytest.mark.parametrize("offset", [0, 1, 15])
@pytest.mark.parametrize("size", [(32 << 10) + 1, (128 << 10) + 15, 300_007, (1 << 20) - 1, (33 << 20) + 3])
def test_an_upload_of_any_length_and_offset_moves_just_its_bytes(device, stream, size, offset):
    source = np.random.default_rng(size).integers(1, 256, size + offset, "uint8")[offset:]
    target = device.zeros(size + 32, "uint8")
    with gated(stream):  # An idle stream on the CPU would not stage it.
        stream.copy(target[offset : offset + size], source)
    assert np.array_equal(target.numpy(), np.pad(source, (offset, 32 - offset)))
    assert np.array_equal(device.asarray(source).numpy(), source)


def test_staging_memory_is_bounded(device):
    device.trim()
    before = device._pinned_allocator.in_use
    assert device.asarray(np.ones(200 << 20, "uint8")).numpy().all()
    assert device._pinned_allocator.in_use + device._pinned_allocator.cached - before <= 32 << 20


def test_an_upload_follows_a_queued_download_into_its_array(device, stream):
    array, target = np.zeros(4, "int64"), device.zeros(4, "int64")
    stream.call(os.system, "sleep 0.05")
    stream.copy(array, device.asarray([1, 2, 3, 4]))
    stream.copy(target, array)
    assert target.numpy().tolist() == [1, 2, 3, 4]


def test_sizes_past_four_gibibytes(device, stream):
    size = (4 << 30) + 4099
    if device.mem_info()[0] < 2.3 * size:
        pytest.skip("it needs 10 GiB")
    source, target, marks = device.alloc(size), device.alloc(size), [0, (1 << 31) + 1, 1 << 32, size - 1]

    def at_marks(buffer):
        return [int(buffer[mark : mark + 1].numpy()[0]) for mark in marks]

    stream.fill(source, 1)
    stream.fill(source[1 << 32 :], 2)
    stream.copy(target, source)
    assert at_marks(target) == [1, 1, 2, 2]
    with stream.capture() as graph:
        stream.copy(target[1:], source[:-1])
        stream.fill(target[:1], 7)
        stream.fill(source, 3)
    graph.launch(stream)
    assert (at_marks(target), at_marks(source)) == ([7, 1, 1, 2], [3] * 4)
    assert target.view("uint8")[:: 1 << 30].numpy().tolist() == [7, 1, 1, 1, 1]
    source.close()
    graph.close()
    device.trim()
    host = np.empty(size, "uint8")
    runtime.memcpy(host, target, size, rt.MemcpyKind.DEVICE_TO_HOST)
    assert host[marks].tolist() == [7, 1, 1, 2]
    host[-1] = 9
    stream.copy(target, host)
    assert at_marks(target) == [7, 1, 1, 9]
    target.close()
    device.trim()

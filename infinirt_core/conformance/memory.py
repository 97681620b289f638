"""Allocation, copies and fills."""

from __future__ import annotations

import gc
import os

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import QUICK_VARIABLE, always_loses_memory, gated, host_bytes, noise

_SIZES = [0, 1, 7, 4096, 65537, (3 << 20) + 5]
_MARGIN = 33


def test_allocations_are_apart(device: rt.Device, stream: rt.Stream) -> None:
    buffers = [allocate(size) for size in _SIZES for allocate in (device.alloc, device.alloc_host)]
    for number, buffer in enumerate(buffers):
        stream.fill(buffer, number)
    for number, buffer in enumerate(buffers):
        assert (buffer.numpy() == number).all()


@pytest.mark.parametrize("size", _SIZES)
def test_copies_move_exactly_their_bytes_in_each_direction(
    device: rt.Device, stream: rt.Stream, size: int
) -> None:
    """Through pinned, device, device and pinned memory and back, each at an odd address."""
    places = [device.alloc_host, device.alloc, device.alloc, device.alloc_host, device.alloc_host]
    buffers = [allocate(size + 2 * _MARGIN) for allocate in places]
    payload, expected = noise(size), np.zeros(size + 2 * _MARGIN, np.uint8)
    source: rt.Buffer | np.ndarray[tuple[int, ...], np.dtype[np.uint8]] = payload
    for buffer in buffers:
        stream.copy(buffer, expected)
        stream.copy(buffer[_MARGIN : _MARGIN + size], source)
        source = buffer[_MARGIN : _MARGIN + size]
    expected[_MARGIN : _MARGIN + size] = payload
    for buffer in buffers:
        assert np.array_equal(buffer.numpy(), expected)


@pytest.mark.parametrize("size", _SIZES)
def test_fill_sets_exactly_its_bytes(device: rt.Device, stream: rt.Stream, size: int) -> None:
    expected = noise(size + 2 * _MARGIN)
    tensor = device.asarray(expected)
    stream.fill(tensor[_MARGIN : _MARGIN + size], 0xA5)
    expected[_MARGIN : _MARGIN + size] = 0xA5
    assert np.array_equal(tensor.numpy(), expected)


def test_overlapping_copies_act_as_if_the_source_were_read_first(
    device: rt.Device, stream: rt.Stream
) -> None:
    expected = noise(100_000)
    tensor = device.asarray(expected)
    for dst, src in ((slice(10, None), slice(-10)), (slice(-7), slice(7, None))):
        stream.copy(tensor[dst], tensor[src])
        expected[dst] = expected[src].copy()
    assert np.array_equal(tensor.numpy(), expected)


def test_strided_views_are_copied_and_filled(device: rt.Device, stream: rt.Stream) -> None:
    expected = np.arange(120, dtype="int32").reshape(4, 5, 6)
    tensor, turned = device.asarray(expected), device.empty((6, 5, 4), "int32")
    stream.copy(turned, tensor.T)
    assert np.array_equal(turned.numpy(), expected.T)
    stream.fill(tensor[1:, ::2], 0)
    stream.copy(tensor[0, ::-1, 1], np.arange(5, dtype="int32"))
    expected[1:, ::2], expected[0, ::-1, 1] = 0, np.arange(5)
    assert np.array_equal(tensor.numpy(), expected)
    assert np.array_equal(tensor[::-1, 1:, ::3].numpy(), expected[::-1, 1:, ::3])


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_an_upload_takes_its_bytes_at_once(device: rt.Device, stream: rt.Stream, size: int) -> None:
    array, first, second = noise(size), device.alloc(size), device.alloc(size)
    with gated(stream):
        stream.copy(first, array)
        array[:] = noise(size, 1)
        stream.copy(second, array)
        array[:] = 0
    assert np.array_equal(first.numpy(), noise(size))
    assert np.array_equal(second.numpy(), noise(size, 1))


def test_pinned_memory_is_read_when_the_copy_runs(device: rt.Device, stream: rt.Stream) -> None:
    pinned, target = device.alloc_host(64), device.alloc(64)
    host_bytes(pinned)[:] = 1
    with gated(stream):
        stream.call(host_bytes(pinned).fill, 2)
        stream.copy(target, pinned)
    assert (target.numpy() == 2).all()


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_a_download_is_complete_after_the_next_wait(device: rt.Device, stream: rt.Stream, size: int) -> None:
    source, array = device.zeros(size, "uint8"), np.zeros(size, np.uint8)
    with gated(stream):
        stream.fill(source, 5)
        stream.copy(array, source)
        stream.fill(source, 6)
    stream.synchronize()
    assert (array == 5).all()


def test_running_out_of_memory_raises_and_the_device_goes_on(device: rt.Device) -> None:
    with pytest.raises(rt.OutOfMemoryError, match="in use"):
        device.alloc(1 << 50)
    assert np.array_equal(device.asarray(noise(64)).numpy(), noise(64))


def test_trim_gives_the_cache_back(device: rt.Device) -> None:
    gc.collect()  # A dropped graph of an earlier test may hold a part of a block.
    device.alloc(1 << 20).close()
    assert device.memory_stats().cached >= 1 << 20
    device.trim()
    assert device.memory_stats().cached == 0


def test_freed_memory_comes_back(device: rt.Device) -> None:
    def allocate_and_free(nbytes: int) -> None:
        device.alloc(nbytes).close()
        device.trim()

    assert not always_loses_memory(device, allocate_and_free), "`mem_info` does not count what was freed"


def test_sizes_have_more_than_32_bits(device: rt.Device, stream: rt.Stream) -> None:
    size = (1 << 32) + 4096
    if os.environ.get(QUICK_VARIABLE):
        pytest.skip(f"{QUICK_VARIABLE} is set")
    if device.mem_info()[0] < 2.5 * size:
        pytest.skip("the device has no room for two buffers of 4 GiB")
    try:
        with device.alloc(size) as source, device.alloc(size) as target:
            stream.copy(source[-64:], noise(64))
            stream.fill(target[-64:], 0)
            stream.copy(target, source)
            assert np.array_equal(target[-64:].numpy(), noise(64))
            stream.fill(target, 7)
            assert (target[-64:].numpy() == 7).all()
    except rt.OutOfMemoryError:
        pytest.skip("the device gives no buffer of 4 GiB")
    finally:
        device.trim()

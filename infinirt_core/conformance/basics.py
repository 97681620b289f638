"""One use of each hook, each resting only on those before it, so that the first failure is the cause."""

from __future__ import annotations

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import host_bytes, launch_axpy, noise
from infinirt_core.plugin import ALIGNMENT


def test_memory_info_is_sane(device: rt.Device) -> None:
    free, total = device.mem_info()
    assert 0 < free <= total


def test_allocations_are_aligned(device: rt.Device) -> None:
    sizes = (1, 700, 5000, (3 << 20) + 1)
    buffers = [allocate(size) for allocate in (device.alloc, device.alloc_host) for size in sizes]
    assert [buffer.ptr % ALIGNMENT for buffer in buffers] == [0] * len(buffers)


def test_an_idle_stream_reaches_an_event(stream: rt.Stream) -> None:
    stream.record().synchronize(timeout=10)
    stream.synchronize(timeout=10)
    assert stream.query()


def test_bytes_go_to_the_device_and_back(device: rt.Device, stream: rt.Stream) -> None:
    before, on_device, after = device.alloc_host(64), device.alloc(64), device.alloc_host(64)
    host_bytes(before)[:], host_bytes(after)[:] = noise(64), 0
    stream.copy(on_device, before)
    stream.copy(after, on_device)
    stream.synchronize()
    assert np.array_equal(host_bytes(after), noise(64))


def test_one_fill_runs(device: rt.Device, stream: rt.Stream) -> None:
    target = device.asarray(noise(64))
    stream.fill(target, 0)
    assert not target.numpy().any()


def test_one_host_function_runs(stream: rt.Stream) -> None:
    ran: list[bool] = []
    stream.call(ran.append, True)
    stream.synchronize(timeout=10)
    assert ran


def test_one_launch_runs(device: rt.Device, stream: rt.Stream, axpy: rt.Kernel) -> None:
    x, y = device.asarray([3], "float32"), device.asarray([1], "float32")
    launch_axpy(stream, axpy, x, y, 2.0, 1)
    assert y.numpy()[0] == 7


def test_one_graph_replays(device: rt.Device, stream: rt.Stream) -> None:
    source, target = device.asarray(noise(64)), device.zeros(64, "uint8")
    with stream.capture() as graph:
        stream.copy(target, source)
    graph.launch(stream)
    assert np.array_equal(target.numpy(), noise(64))

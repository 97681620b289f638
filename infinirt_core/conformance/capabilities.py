"""A capability that is not claimed raises, and one that is claimed is there."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import pytest

import infinirt_core as rt
from infinirt_core._api.for_kit import issue_unseen
from infinirt_core.conformance.fixtures import AXPY_SOURCE, need, noise
from infinirt_core.plugin import CopyOp

_USES: dict[str, Callable[[rt.Device], object]] = {
    "timing": lambda device: device.event(timing=True),
    "kernels": lambda device: device.load(b"image"),
    "compile": lambda device: device.compile(AXPY_SOURCE),
    "shared_memory": lambda device: device.alloc_shared(8),
    "foreign_graphs": lambda device: rt.optimize(object(), device=device),
}


def test_every_capability_gives_a_reason(device: rt.Device) -> None:
    assert all(capability.reason for capability in device.capabilities.values())
    assert all(device.capabilities[name] for name in ("graph", "fill", "host_functions", "async_alloc"))


def test_what_is_not_claimed_raises(device: rt.Device) -> None:
    for name, capability in device.capabilities.items():
        if capability:
            assert rt.device(device, require=name) is device
            continue
        with pytest.raises(rt.UnsupportedError, match=name):
            rt.device(device, require=name)
        if name in _USES:
            with pytest.raises(rt.UnsupportedError, match=name):
                _USES[name](device)


def test_the_host_reaches_device_memory_where_that_is_claimed(device: rt.Device) -> None:
    need(device, "host_access")
    tensor = device.asarray(noise(64))
    assert ctypes.string_at(tensor.ptr, 64) == noise(64).tobytes()


def test_importing_graphs_refuses_what_is_no_graph(device: rt.Device) -> None:
    need(device, "foreign_graphs")
    with pytest.raises(rt.ArgumentTypeError):
        rt.optimize(object(), device=device)


def test_capture_sees_work_queued_through_the_raw_handle(device: rt.Device, stream: rt.Stream) -> None:
    need(device, "foreign_capture")
    source, target = device.asarray(noise(64)), device.zeros(64, "uint8")
    with stream.capture() as graph:
        copy = CopyOp(target.ptr, source.ptr, 64, rt.MemcpyKind.DEVICE_TO_DEVICE)
        issue_unseen(device, copy, stream.handle)
    assert not target.numpy().any()
    graph.launch(stream)
    assert (target.numpy() == noise(64)).all()


def test_capture_that_cannot_see_such_work_refuses_a_shared_stream(
    device: rt.Device, stream: rt.Stream
) -> None:
    if device.capabilities["foreign_capture"] or device.capabilities["host_access"]:
        pytest.skip("no work can escape this backend's capture")
    target = device.zeros(8, "uint8")
    assert stream.handle
    with pytest.raises(rt.CaptureError, match="foreign_work=False"), stream.capture():
        pass
    with stream.capture(foreign_work=False) as graph:
        stream.fill(target, 3)
    graph.launch(stream)
    assert (target.numpy() == 3).all()


def test_a_limit_on_graphs_is_kept(device: rt.Device, stream: rt.Stream) -> None:
    """Dropped graphs must not count against it."""
    target = device.zeros(8, "uint8")
    for number in range(min(device.capabilities["graph"].limits.get("graphs", 8), 2048) + 4):
        with stream.capture() as graph:
            stream.fill(target, number % 256)
        graph.launch(stream)
    assert (target.numpy() == number % 256).all()

"""Capture always ends, and says what broke it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import gated, noise, queue_long_work


def _next_line() -> str:
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def _assert_works(*streams: rt.Stream) -> None:
    for stream in streams:
        target = stream.device.zeros(8, "uint8")
        stream.fill(target[:4], 1)
        with stream.capture() as graph:
            stream.fill(target[4:], 2)
        graph.launch(stream)
        assert target.numpy().tolist() == [1] * 4 + [2] * 4


def test_an_exception_ends_a_capture(device: rt.Device, stream: rt.Stream, other: rt.Stream) -> None:
    _assert_works(stream)
    baseline = device.memory_stats().in_use
    for kind in (ValueError, KeyboardInterrupt) * 500:
        with pytest.raises(kind), stream.capture():
            other.wait(stream.record())
            other.fill(device.alloc(1024), 1)
            raise kind
    assert device.memory_stats().in_use <= baseline
    _assert_works(stream, other)


@pytest.mark.parametrize("offence", ["wait", "query", "read", "event", "device"])
def test_a_swallowed_offence_is_raised_at_the_end(device: rt.Device, stream: rt.Stream, offence: str) -> None:
    tensor = device.zeros(8)
    offences: dict[str, Callable[[], object]] = {"wait": stream.synchronize, "query": stream.query}
    with (
        pytest.raises(rt.CaptureError, match=r"capture\.py:\d+: .* is not allowed") as ended,
        stream.capture(),
    ):
        offences |= {"read": tensor.numpy, "event": stream.record().query, "device": device.synchronize}
        with pytest.raises(rt.CaptureError) as first:
            line = _next_line()
            offences[offence]()
        with suppress(rt.CaptureError):
            stream.synchronize()
    assert ended.value is first.value
    assert str(ended.value).startswith(line)
    _assert_works(stream)


def test_a_fork_that_is_never_joined_is_named(device: rt.Device, stream: rt.Stream) -> None:
    side = device.stream(name="side")
    with pytest.raises(rt.CaptureError, match="'side'") as raised, stream.capture():
        line = _next_line()
        side.wait(stream.record())
        side.fill(device.alloc(8), 0)
    assert line in str(raised.value)
    _assert_works(stream, side)


def test_work_outside_the_capture_needs_relaxed_mode(
    device: rt.Device, stream: rt.Stream, other: rt.Stream
) -> None:
    target = device.zeros(8, "uint8")
    with pytest.raises(rt.CaptureError, match="outside the capture"), stream.capture():
        other.fill(target, 1)
    assert not target.numpy().any()
    with stream.capture("relaxed") as graph:
        other.fill(target, 2)
    assert graph.nodes == ()
    assert (target.numpy() == 2).all()


def test_other_threads_work_on_unless_the_mode_is_global(device: rt.Device, stream: rt.Stream) -> None:
    def round_trip() -> bool:
        own, target = device.stream(), device.alloc(777_777)
        own.copy(target, noise(777_777))
        own.synchronize()
        return np.array_equal(target.numpy(), noise(777_777))

    with ThreadPoolExecutor(1) as thread:
        with stream.capture() as graph:
            stream.fill(device.alloc(8), 0)
            assert thread.submit(round_trip).result()
        assert len(graph.nodes) == 1
        with pytest.raises(rt.CaptureError), stream.capture("global"):
            thread.submit(round_trip).exception()
    _assert_works(stream)


def test_events_do_not_cross_the_edge_of_a_capture(stream: rt.Stream, other: rt.Stream) -> None:
    before = other.record()
    with pytest.raises(rt.CaptureError, match="recorded outside"), stream.capture():
        stream.wait(before)
    with stream.capture():
        inside = stream.record()
    with pytest.raises(rt.CaptureError, match="has ended"):
        other.wait(inside)
    _assert_works(stream, other)


def test_a_capture_can_begin_while_the_stream_is_busy(device: rt.Device, stream: rt.Stream) -> None:
    source, target = device.zeros(8, "uint8"), device.zeros(8, "uint8")
    with gated(stream):
        stream.fill(source, 6)
        with stream.capture() as graph:
            stream.copy(target, source)
    graph.launch(stream)
    assert (target.numpy() == 6).all()


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_capture_allocates_while_its_stream_is_busy(
    device: rt.Device, stream: rt.Stream, is_gated: bool
) -> None:
    """To find free memory the core asks after earlier work, which spoils some libraries' captures."""
    target = device.zeros(64, "uint8")
    if device.capabilities["foreign_capture"]:
        assert stream.handle  # The backend itself captures only a stream that another library may have.
    device.trim()
    queue_long_work(stream)
    with gated(stream) if is_gated else nullcontext(), stream.capture() as graph:
        temporary = device.empty(5000, "uint8")
        stream.fill(temporary, 7)
        stream.copy(target, temporary[:64])
    graph.launch(stream)
    assert (target.numpy() == 7).all()

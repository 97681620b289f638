"""Streams, events and host functions."""

from __future__ import annotations

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import (
    LONG_BYTES,
    SETTLING_SECONDS,
    gated,
    host_bytes,
    need,
    noise,
    queue_long_work,
)


def test_a_stream_is_asynchronous(device: rt.Device, stream: rt.Stream) -> None:
    target = device.zeros(8, "uint8")
    assert stream.query()
    with gated(stream):
        stream.fill(target, 1)
        event = stream.record()
        assert not stream.query()
        assert not event.query()
        with pytest.raises(rt.WaitTimeoutError):
            stream.synchronize(timeout=0.01)
        with pytest.raises(rt.WaitTimeoutError):
            event.synchronize(timeout=0)
    event.synchronize()
    assert event.query()
    stream.synchronize()
    assert stream.query()


def test_streams_do_not_hold_each_other_back(device: rt.Device, stream: rt.Stream, other: rt.Stream) -> None:
    source, pinned = device.asarray(noise(64)), device.alloc_host(64)
    with gated(stream):
        other.copy(pinned, source)
        other.synchronize(timeout=5)
        assert np.array_equal(host_bytes(pinned), noise(64))


def test_an_event_orders_two_streams(device: rt.Device, stream: rt.Stream, other: rt.Stream) -> None:
    source, target = device.zeros(64, "uint8"), device.zeros(64, "uint8")
    with gated(stream):
        stream.fill(source, 7)
        other.wait(stream.record())
        other.copy(target, source)
        time.sleep(SETTLING_SECONDS)
        assert not other.query()
    assert (target.numpy() == 7).all()


def test_an_event_orders_two_streams_behind_long_work(
    device: rt.Device, stream: rt.Stream, other: rt.Stream
) -> None:
    """With no host function about, so that the backend's own ordering is what holds."""
    source, target = device.zeros(64, "uint8"), device.zeros(64, "uint8")
    for round_number in range(1, 4):
        queue_long_work(stream)
        stream.fill(source, round_number)
        other.wait(stream.record())
        other.copy(target, source)
        assert (target.numpy() == round_number).all()


def test_a_wait_covers_long_work(device: rt.Device, stream: rt.Stream) -> None:
    """The event is recorded afresh, then again after it was reached."""
    large, pinned, event = device.alloc(LONG_BYTES), device.alloc_host(LONG_BYTES), device.event()
    for byte in (1, 2, 3):
        stream.fill(large, byte)
        stream.copy(pinned, large)
        (stream if byte == 1 else stream.record(event)).synchronize()
        assert host_bytes(pinned)[-1] == byte


def test_a_wait_is_for_the_record_before_it(device: rt.Device, stream: rt.Stream, other: rt.Stream) -> None:
    event = stream.record()
    other.wait(event)
    with gated(stream):
        stream.record(event)
        other.synchronize(timeout=5)
        assert not event.query()
        other.record(event)
        event.synchronize(timeout=5)


def test_an_event_that_was_never_recorded_is_reached(device: rt.Device, stream: rt.Stream) -> None:
    event = device.event()
    stream.wait(event)
    stream.synchronize(timeout=5)
    assert event.query()


def test_events_keep_time_in_milliseconds(device: rt.Device, stream: rt.Stream) -> None:
    need(device, "timing")
    began = time.perf_counter()
    start = stream.record(device.event(timing=True))
    stream.call(time.sleep, 0.03)
    end = stream.record(device.event(timing=True))
    elapsed = start.elapsed_time(end)
    assert 25 <= elapsed <= (time.perf_counter() - began) * 1e3 + 1


def test_host_functions_run_in_stream_order(device: rt.Device, stream: rt.Stream) -> None:
    source, pinned = device.alloc(1 << 20), device.alloc_host(1 << 20)
    seen: list[int] = []
    for byte in range(20):
        stream.fill(source, byte)
        stream.copy(pinned, source)
        stream.call(lambda: seen.append(int(host_bytes(pinned)[-1])))
    stream.synchronize()
    assert seen == list(range(20))


def test_a_failed_host_function_is_raised_once_at_the_next_wait(stream: rt.Stream) -> None:
    stream.call(divmod, 1, 0)
    with pytest.raises(rt.HostFunctionError) as raised:
        stream.synchronize()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    stream.synchronize()


def test_a_host_function_that_waits_for_its_stream_fails(stream: rt.Stream) -> None:
    with gated(stream):
        stream.call(stream.synchronize)
    with pytest.raises(rt.HostFunctionError, match="host function cannot"):
        stream.synchronize(timeout=10)


def test_ctrl_c_ends_a_wait(stream: rt.Stream) -> None:
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    sent: list[float] = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with gated(stream), pytest.raises(KeyboardInterrupt):
            threading.Timer(SETTLING_SECONDS, interrupt).start()
            stream.synchronize()
        assert time.perf_counter() - sent[0] < 2  # And not when the gate gave up.
    finally:
        signal.signal(signal.SIGINT, previous)
    stream.synchronize()


def test_asyncio_waits_without_blocking_and_can_be_cancelled(device: rt.Device, stream: rt.Stream) -> None:
    pinned, source = device.alloc_host(64), device.asarray(noise(64))

    async def main() -> None:
        with gated(stream):
            stream.copy(pinned, source)
            whole, event = asyncio.ensure_future(stream), asyncio.ensure_future(stream.record())
            await asyncio.sleep(SETTLING_SECONDS)
            assert not (whole.done() or event.done())
            event.cancel()
        await whole
        assert event.cancelled() and np.array_equal(host_bytes(pinned), noise(64))
        stream.call(divmod, 1, 0)
        with pytest.raises(rt.HostFunctionError):
            await stream

    asyncio.run(main())


def test_any_thread_can_use_the_device(device: rt.Device) -> None:
    def round_trip(seed: int) -> bool:
        stream, target = device.stream(), device.alloc(4096)
        stream.copy(target, device.asarray(noise(4096, seed)))
        return np.array_equal(target.numpy(), noise(4096, seed))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(round_trip, range(32)))

"""Replay equals eager."""

from __future__ import annotations

import time
from contextlib import nullcontext

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import (
    SETTLING_SECONDS,
    gated,
    host_bytes,
    need,
    noise,
    queue_long_work,
)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_capture_runs_nothing_and_each_replay_runs_all(
    device: rt.Device, stream: rt.Stream, mode: str, optimize: bool
) -> None:
    expected = noise(4 * 1000).reshape(4, 1000)
    rows = device.asarray(expected)
    with stream.capture(mode) as graph:
        for row in (3, 2, 1):
            stream.copy(rows[row], rows[row - 1])
        stream.fill(rows[0, 5:], 9)
    executable = graph.instantiate(optimize)
    assert [node.kind for node in graph.nodes] == ["copy", "copy", "copy", "fill"]
    graph.close()
    for _ in range(3):
        assert np.array_equal(rows.numpy(), expected)
        executable.launch(stream)
        expected[1:], expected[0, 5:] = expected[:-1].copy(), 9
    assert np.array_equal(rows.numpy(), expected)


def test_an_empty_graph_replays(stream: rt.Stream) -> None:
    with stream.capture() as graph:
        pass
    graph.launch(stream)
    stream.synchronize()
    assert graph.nodes == ()


def test_executables_of_one_graph_are_independent(device: rt.Device, stream: rt.Stream) -> None:
    target = device.zeros(8, "uint8")
    with stream.capture() as graph:
        stream.fill(target, 4)
    first, second = graph.instantiate(), graph.instantiate()
    first.close()
    graph.close()
    device.synchronize()
    second.launch(stream)
    assert (target.numpy() == 4).all()


def test_independent_copies_and_fills_of_any_alignment(device: rt.Device, stream: rt.Stream) -> None:
    """An optimiser may fuse them."""
    values, expected = noise(1 << 20), np.zeros(1 << 20, np.uint8)
    source, target = device.asarray(values), device.asarray(expected)
    with stream.capture() as graph:
        for number in range(24):
            start, size = number * 40_001, number**3 * 3 + 1
            if number % 3:
                stream.copy(target[start : start + size], source[number : number + size])
                expected[start : start + size] = values[number : number + size]
            else:
                stream.fill(target[start : start + size], number + 1)
                expected[start : start + size] = number + 1
    graph.launch(stream)
    assert np.array_equal(target.numpy(), expected)


def test_forked_streams_join(device: rt.Device, stream: rt.Stream, other: rt.Stream) -> None:
    source, left, right = (device.zeros(4096, "uint8") for _ in range(3))
    both = device.zeros((2, 4096), "uint8")
    with stream.capture() as graph:
        stream.fill(source, 3)
        other.wait(stream.record())
        other.copy(right, source)
        stream.copy(left, source)
        stream.wait(other.record())
        stream.copy(both[0], left)
        stream.copy(both[1], right)
    assert not other.is_capturing
    graph.launch(other)
    assert (both.numpy() == 3).all()


@pytest.mark.parametrize("is_gated", [False, True])
def test_another_stream_waits_for_a_point_in_each_replay(
    device: rt.Device, stream: rt.Stream, other: rt.Stream, is_gated: bool
) -> None:
    source, middle, target = (device.zeros(64, "uint8") for _ in range(3))
    with stream.capture() as graph:
        for start in range(0, 64, 16):
            stream.copy(middle[start : start + 16], source[:16])
        halfway = stream.record()
        stream.fill(source, 0)
    executable = graph.instantiate()
    for value in (1, 2):
        queue_long_work(stream)
        with gated(stream) if is_gated else nullcontext():
            stream.fill(source, value)
            executable.launch(stream)
            other.wait(halfway)
            other.copy(target, middle)
        assert (target.numpy() == value).all()


def test_captured_events_and_a_profile_time_a_replay(device: rt.Device, stream: rt.Stream) -> None:
    need(device, "timing")
    start, middle, end = (device.event(timing=True) for _ in range(3))
    with stream.capture() as graph:
        stream.record(start)
        stream.record(middle)
        queue_long_work(stream)
        stream.record(end)
    # Medians, since a busy host can pause any one replay for longer than its work takes.
    spans = []
    for _ in range(5):
        graph.launch(stream)
        spans.append((start.elapsed_time(middle), middle.elapsed_time(end)))
    idle, busy = np.median(spans, axis=0)
    assert 0 <= idle < busy
    times = graph.profile(stream).microseconds
    assert times[0] < sum(times[2:-1])


def test_a_replay_keeps_its_place_in_the_stream(device: rt.Device, stream: rt.Stream) -> None:
    source, middle, target = (device.zeros(64, "uint8") for _ in range(3))
    with stream.capture() as graph:
        stream.copy(middle, source)
    executable = graph.instantiate()
    with gated(stream):
        stream.fill(source, 8)
        executable.launch(stream)
        stream.copy(target, middle)
    assert (target.numpy() == 8).all()


def test_captured_copies_read_the_host_at_each_replay(device: rt.Device, stream: rt.Stream) -> None:
    array, pinned = np.zeros(64, np.uint8), device.alloc_host(64)
    target, back = device.zeros((2, 64), "uint8"), np.zeros((2, 64), np.uint8)
    with stream.capture() as graph:
        stream.copy(target[0], array)
        stream.copy(target[1], pinned)
        stream.copy(back, target)
    for value in (1, 2):
        array[:], host_bytes(pinned)[:] = value, 10 * value
        graph.launch(stream)
        stream.synchronize()
        assert back.tolist() == [[value] * 64, [10 * value] * 64]


def test_captured_host_functions_keep_their_place(device: rt.Device, stream: rt.Stream) -> None:
    source, pinned = device.alloc(64), device.alloc_host(64)
    seen: list[int] = []
    with stream.capture() as graph:
        for byte in (1, 2):
            stream.fill(source, byte)
            stream.copy(pinned, source)
            stream.call(lambda: seen.append(int(host_bytes(pinned)[0])))
    executable = graph.instantiate()
    assert seen == []
    for _ in range(2):
        executable.launch(stream)
    stream.synchronize()
    assert seen == [1, 2, 1, 2]


def test_tensors_made_in_a_capture_start_afresh_at_each_replay(device: rt.Device, stream: rt.Stream) -> None:
    result = device.empty((2, 64), "uint8")
    with stream.capture() as graph:
        for row, tensor in enumerate([device.zeros(64, "uint8"), device.asarray(noise(64))]):
            stream.copy(result[row], tensor)
            stream.fill(tensor, 255)
    for _ in range(2):
        graph.launch(stream)
        assert np.array_equal(result.numpy(), np.stack([np.zeros(64), noise(64)]))


def test_a_graph_launched_in_a_capture_becomes_part_of_it(device: rt.Device, stream: rt.Stream) -> None:
    values = device.asarray(np.arange(4, dtype="uint8"))
    with stream.capture() as shift:
        stream.copy(values[:-1], values[1:])
    with stream.capture() as twice:
        shift.launch(stream)
        shift.launch(stream)
    twice.launch(stream)
    assert values.numpy().tolist() == [2, 3, 3, 3]


def test_a_replay_keeps_its_place_behind_long_work(device: rt.Device, stream: rt.Stream) -> None:
    source, target = device.zeros(64, "uint8"), device.zeros(64, "uint8")
    with stream.capture() as graph:
        stream.copy(target, source)
    executable = graph.instantiate()
    queue_long_work(stream)
    stream.fill(source, 8)
    executable.launch(stream)
    assert (target.numpy() == 8).all()


def test_an_executable_never_overlaps_itself(device: rt.Device, stream: rt.Stream, other: rt.Stream) -> None:
    """Each replay reads the tally first and writes it last, so two at once would count as one."""
    tally, held = device.asarray([1, 0, 0, 0, 0, 0], "uint8"), device.zeros(5, "uint8")
    with stream.capture() as graph:
        stream.copy(held, tally[:-1])
        queue_long_work(stream)
        stream.copy(tally[1:], held)
    executable = graph.instantiate(optimize=False)
    for each in (stream, other) * 2:
        executable.launch(each)
    assert tally.numpy().tolist() == [1, 1, 1, 1, 1, 0]


def test_an_executables_host_functions_never_overlap(stream: rt.Stream, other: rt.Stream) -> None:
    log: list[str] = []
    with stream.capture() as graph:
        stream.call(log.append, "begin")
        stream.call(time.sleep, SETTLING_SECONDS)
        stream.call(log.append, "end")
    executable = graph.instantiate()
    for each in (stream, other):
        executable.launch(each)
    stream.device.synchronize()
    assert log == ["begin", "end"] * 2

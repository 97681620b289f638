"""Work owns what it uses."""

from __future__ import annotations

import gc
import weakref

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import gated, noise

_SIZE = 12_345


def test_a_graph_keeps_dropped_memory(device: rt.Device, stream: rt.Stream) -> None:
    written = device.alloc(_SIZE)
    with stream.capture() as graph:
        stream.fill(written, 1)
    del written
    canary = device.asarray(noise(_SIZE))
    graph.launch(stream)
    assert np.array_equal(canary.numpy(), noise(_SIZE))


def test_a_graph_refuses_closed_memory_and_runs_no_node(device: rt.Device, stream: rt.Stream) -> None:
    first, written = device.zeros(8, "uint8"), device.alloc(_SIZE)
    with stream.capture() as graph:
        stream.fill(first, 1)
        stream.fill(written, 1)
    executable = graph.instantiate()
    written.close()
    canary = device.asarray(noise(_SIZE))
    for launch in (graph.launch, executable.launch):
        with pytest.raises(rt.ClosedError, match=rf"buffer of {_SIZE} bytes.*graph captured at .*lifetimes"):
            launch(stream)
    assert not first.numpy().any()
    assert np.array_equal(canary.numpy(), noise(_SIZE))


def test_a_queued_replay_outlives_its_graph_then_lets_go(device: rt.Device, stream: rt.Stream) -> None:
    target = device.zeros(_SIZE, "uint8")
    gc.collect()
    baseline = device.memory_stats().in_use
    source = device.asarray(noise(_SIZE))
    with stream.capture() as graph:
        stream.copy(target, source)
    executable = graph.instantiate()
    with gated(stream):
        executable.launch(stream)
        del graph, executable, source
        canary = device.zeros(_SIZE, "uint8")
    assert np.array_equal(target.numpy(), noise(_SIZE))
    canary.close()
    assert device.memory_stats().in_use <= baseline


def test_memory_is_not_reused_under_another_stream(
    device: rt.Device, stream: rt.Stream, other: rt.Stream
) -> None:
    source, target = device.asarray(noise(_SIZE)), device.zeros(_SIZE, "uint8")
    with gated(other):
        other.copy(target, source)
        source.close()
        stream.fill(device.alloc(_SIZE), 0)
        stream.synchronize()
    assert np.array_equal(target.numpy(), noise(_SIZE))


def test_a_temporary_of_a_capture_is_not_given_out_again(device: rt.Device, stream: rt.Stream) -> None:
    with stream.capture() as graph:
        stream.fill(device.alloc(_SIZE), 1)
        kept = device.alloc(_SIZE)
    stream.fill(kept, 2)
    graph.launch(stream)
    assert (kept.numpy() == 2).all()


def test_work_outlives_its_stream(device: rt.Device) -> None:
    stream, target = device.stream(), device.zeros(8, "uint8")
    with gated(stream):
        stream.fill(target, 5)
        stream.close()
        device.stream().synchronize()
    assert (target.numpy() == 5).all()


def test_a_host_function_is_kept_until_it_has_run(stream: rt.Stream) -> None:
    ran: list[bool] = []

    def function() -> None:
        ran.append(True)

    alive = weakref.ref(function)
    with gated(stream):
        stream.call(function)
        del function
        assert alive() is not None
    stream.synchronize()
    assert ran and alive() is None


def test_what_the_garbage_collector_drops_comes_back(device: rt.Device, stream: rt.Stream) -> None:
    gc.collect()
    baseline = device.memory_stats().in_use
    cycle: list[object] = [device.alloc(_SIZE), device.stream(), device.event()]
    with stream.capture() as graph:
        stream.fill(device.alloc(_SIZE), 0)
    graph.launch(stream)
    cycle += [graph, cycle]
    del graph, cycle
    gc.collect()
    device.synchronize()
    assert device.memory_stats().in_use <= baseline

"""Replays take turns, and the optimiser keeps every order that a program can rely on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import SETTLING_SECONDS, gated, host_bytes, need


class Visits:
    """Host functions that note whether two replays were ever inside at once."""

    def __init__(self):
        self.inside, self.most = 0, 0

    def enter(self):
        self.inside += 1
        self.most = max(self.most, self.inside)
        time.sleep(0.002)

    def leave(self):
        self.inside -= 1


def visiting(device, stream, visits, pool=None):
    rows = device.zeros((2, 8), "uint8")
    with stream.capture(pool=pool) as graph:
        stream.call(visits.enter)
        for row in rows:
            stream.fill(row, 1)
        stream.call(visits.leave)
    return graph


def test_two_threads_first_launches_take_turns(device, stream):
    visits, start = Visits(), threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(5):
            graph = visiting(device, stream, visits)
            list(
                threads.map(
                    lambda on, graph=graph: (start.wait(), graph.launch(on)), [stream, device.stream()]
                )
            )
            device.synchronize()
    assert visits.most == 1


@pytest.mark.parametrize(
    "second", ["the same", "another executable", "an including graph", "one of its pool"]
)
def test_replays_on_two_streams_take_turns_through_the_trial_and_after(device, stream, other, second):
    visits, pool = Visits(), rt.GraphPool()
    one = two = visiting(device, stream, visits, pool if second == "one of its pool" else None)
    if second == "another executable":
        two = one.instantiate(optimize=False)
    elif second == "an including graph":
        with stream.capture() as two:
            one.launch(stream)
    elif second == "one of its pool":
        two = visiting(device, stream, visits, pool)
    for _ in range(3):
        for _ in range(4):
            one.launch(stream)
            two.launch(other)
        stream.synchronize()
    other.synchronize()
    assert visits.most == 1


@pytest.mark.parametrize("blocker", ["host function", "event"])
def test_a_replay_waits_for_the_last_one_and_not_for_what_follows_that(device, stream, other, blocker):
    step, third, x = rt.graphed(lambda on, x: on.fill(x, 1)), device.stream(), device.zeros(4)
    step(stream, x)
    with gated(stream if blocker == "host function" else third):
        stream.wait(third.record())
        step(other, x)
        other.synchronize(5)


def test_a_graph_launched_in_a_capture_that_shares_its_pool_keeps_its_temporaries_apart(device, stream):
    pool, out = rt.GraphPool(), device.zeros((2, 8), "uint8")
    with stream.capture(pool=pool) as inner:
        stream.fill(temporary := device.alloc(8), 1)
        stream.copy(out[0], temporary)
        del temporary
    with stream.capture(pool=pool) as outer:
        stream.fill(temporary := device.alloc(8), 2)
        inner.launch(stream)
        stream.copy(out[1], temporary)
        del temporary
    outer.launch(stream)
    assert out.numpy()[:, 0].tolist() == [1, 2]


def test_optimize_false_reaches_bodies_and_nested_graphs(device, stream):
    rows, flag = device.zeros((4, 8), "uint8"), device.asarray([1])

    def fills(on):
        for row in rows:
            on.fill(row, 1)

    with stream.capture() as conditional:
        stream.run_if(flag, fills)
    assert "longest chain" not in conditional.instantiate(optimize=False).explain()
    with stream.capture() as inner:
        fills(stream)
    as_captured = inner.instantiate(optimize=False)
    with stream.capture() as outer:
        as_captured.launch(stream)
    assert "the longest chain has 4 of the 4 nodes" in outer.explain()
    assert "the longest chain has 1 of the 4 nodes" in inner.explain()


@pytest.mark.parametrize("kind", ["pinned", "shared"])
def test_a_flag_in_memory_that_others_watch_comes_after_its_payload(device, stream, kind):
    watched = (device.alloc_host if kind == "pinned" else device.alloc_shared)(16)
    source = device.zeros(16, "uint8")
    with stream.capture() as graph:
        stream.copy(watched[:8], source[:8])
        stream.copy(watched[8:], source[8:])
    assert "the longest chain has 2 of the 2 nodes" in graph.explain()


def test_an_upload_waits_for_a_replayed_download_into_its_array(device, stream, other):
    array, target, source = np.zeros(4, "int64"), device.zeros(4, "int64"), device.asarray([1, 2, 3, 4])
    with stream.capture() as graph:
        stream.call(time.sleep, SETTLING_SECONDS)
        stream.copy(array, source)
    graph.launch(stream)
    other.copy(target, array)
    assert target.numpy().tolist() == [1, 2, 3, 4]


def test_fusing_never_orders_opaque_work_of_forked_streams(device, stream, other):
    need(device, "fused_copies")
    rows = device.zeros((2, 8), "uint8")
    with stream.capture() as graph:
        other.wait(stream.record())
        for row, on in zip(rows, (stream, other), strict=True):
            on.call(int)
            on.fill(row, 1)
            on.call(int)
        stream.wait(other.record())
    assert "0 copies and fills became 0" in graph.explain()


def test_an_eager_segment_that_launches_a_graph_of_its_pool_keeps_its_own_temporaries(device, stream):
    pool, out = rt.GraphPool(), device.alloc_host(8)
    with stream.capture(pool=pool) as inner:
        stream.fill(device.alloc(8), 1)
    with stream.capture(pool=pool) as outer:
        stream.fill(temporary := device.alloc(8), 2)
        stream.eager(inner.launch)
        stream.copy(out, temporary)
        del temporary
    with gated(stream):
        outer.launch(stream)
    stream.synchronize()
    assert host_bytes(out).tolist() == [2] * 8

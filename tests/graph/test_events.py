"""Events and labels that were recorded in a capture."""

import asyncio
import random
import threading
import time

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core._engine.context import contexts
from infinirt_core.conformance.fixtures import SETTLING_SECONDS, gated, need
from infinirt_core.plugin import FillOp
from tests.conftest import open_or_skip
from tests.graph.cuda_like import NAME, cuda_like_device

SLOW = """
__global__ void slow(unsigned* x, int rounds) {
    unsigned value = *x;
    for (int i = 0; i < rounds; ++i) value = value * value + i;
    *x = value;
}"""


@pytest.fixture(params=["cpu", NAME, "nvidia"], scope="session")
def device(request):
    return cuda_like_device() if request.param == NAME else open_or_skip(request.param)


def kinds(graph):
    return [node.kind for node in graph.nodes]


def test_timing_events_take_in_only_what_lies_between_them(device, stream):
    slow, x = device.compile(SLOW).kernel("slow", rt.InOut, "int32"), device.zeros(3, "uint32")
    start, middle, end = (device.event(timing=True) for _ in range(3))
    with stream.capture() as graph:
        stream.launch(slow, 1, 1, x[:1], 3_000_000)
        stream.record(start)
        stream.launch(slow, 1, 1, x[1:2], rt.Param("rounds"))
        stream.record(middle)
        stream.launch(slow, 1, 1, x[2:], 3_000_000)
        stream.record(end)
    shares = {}
    for rounds in (1, 3_000_000) * 5:
        graph.launch(stream, rounds=rounds)
        shares.setdefault(rounds, []).append(start.elapsed_time(middle) / middle.elapsed_time(end))
    assert np.median(shares[1]) < 0.1 < 0.3 < np.median(shares[3_000_000]) < 3


def test_a_waiting_stream_follows_all_before_the_point_and_nothing_after(device, stream, other):
    x, y, gate = device.zeros((8, 64), "uint8"), device.zeros((8, 64), "uint8"), threading.Event()
    with stream.capture() as graph:
        for row in x:
            stream.fill(row, 3)
        halfway = stream.record()
        stream.call(gate.wait, 10)
    for _ in range(10):  # Through a timing trial, if there is one.
        gate.clear()
        stream.fill(x, 0)
        with gated(stream):
            graph.launch(stream)
            other.wait(halfway)
            other.copy(y, x)
            assert not halfway.query() and not other.query()
        other.synchronize(5)
        assert halfway.query() and not stream.query()
        gate.set()
        assert (y.numpy() == 3).all()


def test_the_optimiser_moves_nothing_across_an_event(device, stream):
    x = device.zeros((6, 64), "uint8")
    with stream.capture() as graph:
        for row in x[:3]:
            stream.fill(row, 1)
        point = stream.record()
        for row in x[3:]:
            stream.fill(row, 1)
    assert "node 3 (event, " in graph.explain() or "in 3 parts" in graph.explain()
    if device.capabilities["graph_events"].is_native:
        steps = graph._prepared()._plan.steps
        (event,) = [step for step in steps if step.first == 3]
        assert sorted(index for step in event.after for index in step.node_indices()) == [0, 1, 2]
        assert all(step.after == (event,) for step in steps if step.first > 3)
    graph.launch(stream)
    point.synchronize()


def test_events_that_only_join_streams_or_are_dropped_are_no_nodes(device, stream, other):
    x = device.zeros((2, 4), "uint8")
    with stream.capture() as graph:
        other.wait(fork := stream.record())
        other.fill(x[0], 1)
        stream.fill(x[1], 1)
        stream.record()
        stream.record(device.event(timing=True))
        stream.wait(other.record())
    assert kinds(graph) == ["fill", "fill"]
    graph.launch(stream)
    with pytest.raises(rt.CaptureError, match="record another event"):
        other.wait(fork)


def test_an_event_on_a_branch_follows_that_branch(device, stream, other):
    x, start, end = device.zeros((4, 4), "uint8"), device.event(timing=True), device.event(timing=True)
    with stream.capture() as graph:
        stream.fill(x[0], 1)
        other.wait(stream.record())
        stream.fill(x[1], 1)
        other.record(start)
        other.fill(x[2], 1)
        stream.wait(other.record(end))
        stream.fill(x[3], 1)
    assert kinds(graph) == ["fill", "event", "fill", "fill", "event", "fill"]
    assert [node.after for node in graph.nodes] == [(), (0,), (1,), (1,), (3,), (2, 4)]
    graph.launch(stream)
    assert start.elapsed_time(end) >= 0 and x.numpy().all()


def test_an_event_is_refused_until_its_graph_is_launched(device, stream, other):
    with stream.capture() as graph:
        point = stream.record()
    with pytest.raises(rt.CaptureError, match="no launch of its graph"):
        point.synchronize()
    graph.launch(other)
    point.synchronize()
    point.close()
    graph.launch(stream)
    stream.synchronize()


def test_an_event_follows_its_latest_record_among_graphs_and_streams(device, stream, other):
    event, x, graphs = device.event(), device.zeros(4, "uint8"), []
    for _ in range(2):
        with stream.capture() as graph:
            stream.record(event)
            stream.fill(x, 1)
            stream.record(event)
        assert kinds(graph) == ["fill", "event"]
        graph.instantiate()
        graphs.append(graph)
    for record in (graphs[0].launch, lambda on: on.record(event), graphs[1].launch) * 2:
        with gated(stream):
            record(stream)
            time.sleep(SETTLING_SECONDS / 5)
            assert not event.query()
        event.synchronize()
        stream.synchronize()
        stream, other = other, stream


def test_eager_segments_and_bodies_see_each_record(device, stream, other):
    event, x, seen = device.event(), device.zeros(1, "uint8"), []
    inner, flag = device.event(), device.asarray([1], "int32")

    def look(_):
        event.synchronize()
        seen.append(int(x.numpy(other)[0]))

    with stream.capture() as graph:
        for value in (1, 2):
            stream.call(time.sleep, 0.01)
            stream.fill(x, value)
            stream.record(event)
            stream.eager(look)
        stream.run_if(flag, lambda body: (body.fill(x, 7), body.record(inner)))
    graph.launch(stream)
    inner.synchronize()
    assert (seen, x.numpy(other)[0]) == ([1, 2], 7)


def test_a_graph_in_a_capture_brings_its_events(device, stream, other):
    x, y, end = device.zeros(4, "uint8"), device.zeros(4, "uint8"), device.event(timing=True)
    with stream.capture() as inner:
        stream.fill(x, 5)
        point = stream.record()
        stream.record(end)
    with stream.capture() as outer:
        inner.launch(stream)
        other.wait(point)
        other.copy(y, x)
        stream.wait(other.record())
    assert kinds(outer) == ["fill", "event", "copy"]
    outer.launch(stream)
    end.synchronize()
    assert (y.numpy() == 5).all()


def test_an_await_is_not_held_up_by_a_later_replay(device, stream):
    x = device.zeros(4, "uint8")
    with stream.capture() as graph:
        stream.fill(x, 1)
        point = stream.record()
    graph.launch(stream)

    async def wait():
        with gated(stream):
            graph.launch(stream)
            waiting = asyncio.ensure_future(point)
            await asyncio.sleep(0.01)
            assert not waiting.done()
            stream.call(later.wait, 10)
            graph.launch(stream)
        await asyncio.wait_for(waiting, 5)
        assert not point.query()

    later = threading.Event()
    try:
        asyncio.run(wait())
    finally:
        later.set()


def test_a_launch_that_is_held_back_still_holds_its_waiters(device, stream, other):
    x, gate = device.zeros(4, "uint8"), threading.Event()
    with stream.capture() as graph:
        stream.fill(x, 1)
        point = stream.record()
    graph.launch(stream)
    stream.synchronize()
    contexts[device._driver].get_backlog().hold_back(stream._use().handle, gate.wait)
    graph.launch(stream)
    other.wait(point)
    time.sleep(SETTLING_SECONDS)
    were_done = point.query(), other.query()
    gate.set()
    other.synchronize()
    assert were_done == (False, False)


def test_checking_mode_knows_what_a_point_promises(device, stream, other):
    x, late, y = (device.zeros(4, "uint8") for _ in range(3))
    with stream.capture() as graph:
        stream.fill(x, 1)
        point = stream.record()
        stream.fill(late, 1)
    with rt.checking():
        graph.launch(stream)
        other.wait(point)
        other.copy(y, x)
        with pytest.raises(rt.CheckError, match="nothing orders"):
            other.copy(y, late)


def test_verify_passes_over_events(device, stream):
    x = device.zeros(4, "uint8")

    def step(on):
        point = on.record()
        on.fill(x, 1)
        return point

    with stream.capture() as graph:
        point = step(stream)
    assert kinds(graph) == ["event", "fill"] and point
    graph.verify(step)


def test_labels_stay_with_nodes_through_nesting_and_in_messages(device, stream):
    x, y = device.zeros(4), device.zeros(4)
    with rt.label("outside"), stream.capture() as inner:
        stream.fill(x, 0)
        with rt.label("attention"):
            stream.copy(y, x)
            point = stream.record()
    with stream.capture() as outer:
        with rt.label('layer "7"'):
            inner.launch(stream)
            with rt.label("empty"):
                pass
        stream.fill(x, 0)
    within = ('layer "7"', "attention")
    assert [node.labels for node in inner.nodes] == [(), ("attention",), ("attention",)]
    assert [node.labels for node in outer.nodes] == [within[:1], within, within, ()] and point
    assert r"layer \"7\" / attention" in outer.draw().dot()
    assert "layer &quot;7&quot; / attention" in outer.draw().svg()
    y.close()
    with pytest.raises(rt.ClosedError, match=r'node 1 \(layer "7" / attention: copy, '):
        outer.launch(stream)


def test_a_fork_that_is_not_joined_names_its_last_node(device, stream):
    side, x = device.stream(name="side"), device.zeros(4)
    with pytest.raises(rt.CaptureError, match=r"'side'.* node 1 \(fill, .*never joined"), stream.capture():
        stream.copy(x[:2], x[2:])
        side.wait(stream.record())
        side.fill(x, 0)


def fill_as_another_library(stream, tensor, byte):
    stream.device._driver.issue(FillOp(tensor.ptr, byte, tensor.nbytes), stream.handle)


def test_events_and_labels_lie_among_another_librarys_nodes(device, stream, other):
    need(device, "foreign_capture")
    x, y, side = device.zeros((4, 8), "uint8"), device.zeros((4, 8), "uint8"), device.stream()
    with stream.capture() as graph:
        with rt.label("ours"):
            stream.fill(x[0], 1)
            early = stream.record()
        with rt.label("theirs"):
            side.wait(stream.record())
            side.fill(x[1], 1)
            fill_as_another_library(stream, x[2], 1)
            stream.wait(side.record())
            point = stream.record()
        fill_as_another_library(stream, x[3], 1)
    assert [(node.kind, *node.labels, *node.after) for node in graph.nodes] == [
        ("fill", "ours"),
        ("event", "ours", 0),
        ("fill", "theirs", 1),
        ("fill", "theirs", 1),
        ("event", "theirs", 2, 3),
        ("fill", 4),
    ]
    executable = graph.instantiate()
    with gated(stream):
        executable.launch(stream)
        other.wait(point)
        other.copy(y[:3], x[:3])
    early.synchronize()
    assert y.numpy()[:3].all() and len(graph.profile().microseconds) == 6


def test_a_graph_whose_nodes_cannot_be_listed_says_so(tmp_path):
    device = cuda_like_device(lacking=("graph_read",))
    stream, x = device.stream(), device.zeros(8, "uint8")
    with stream.capture() as graph:
        fill_as_another_library(stream, x, 1)
        point = stream.record()
    with rt.trace(tmp_path / "trace.json"):
        graph.launch(stream)
    assert x.numpy().all()
    with pytest.raises(rt.CaptureError, match=r"no replay can record it: .* cannot list"):
        point.synchronize()
    for look in (graph.profile, graph.find_nan):
        with pytest.raises(rt.UnsupportedError, match="cannot list"):
            look()


def ancestors_of(after):
    found = []
    for earlier in after:
        found.append(set(earlier).union(*(found[index] for index in earlier)))
    return found


@pytest.mark.parametrize("seed", range(60))
def test_in_random_forks_each_event_follows_what_its_stream_had_seen(seed):
    device, rng = cuda_like_device(), random.Random(seed)
    streams, x = [device.stream() for _ in range(3)], device.zeros((40, 8), "uint8")
    # For each stream and each kept event, the rows that were filled before it.
    seen, promised, events = {stream: set() for stream in streams}, {}, []
    with streams[0].capture() as graph:
        for side in streams[1:]:
            side.wait(streams[0].record())
        for row in range(40):
            stream, earlier = rng.sample(streams, 2)
            kind = rng.choices(("ours", "theirs", "join", "event"), (4, seed % 2, 3, 2))[0]
            with rt.label(str(row)):
                if kind == "join":
                    stream.wait(earlier.record())
                    seen[stream] |= seen[earlier]
                elif kind == "event":
                    events.append(stream.record(device.event(timing=rng.random() < 0.5)))
                    promised[row] = set(seen[stream])
                else:
                    (fill_as_another_library if kind == "theirs" else rt.Stream.fill)(stream, x[row], 1)
                    promised[row] = set(seen[stream])
                    seen[stream].add(row)
        for side in streams[1:]:
            streams[0].wait(side.record())
    nodes = graph.nodes
    rows = [int(*node.labels) for node in nodes]
    for node, ancestors in zip(nodes, ancestors_of(node.after for node in nodes), strict=True):
        assert {rows[index] for index in ancestors if nodes[index].kind == "fill"} == promised[
            rows[node.index]
        ]
    steps = graph._prepared()._plan.steps
    optimised = ancestors_of([steps.index(earlier) for earlier in step.after] for step in steps)
    for step, ancestors in zip(steps, optimised, strict=True):
        if nodes[step.first].kind == "event":
            assert promised[rows[step.first]] <= {rows[steps[place].first] for place in ancestors}
    assert kinds(graph).count("event") == len(events)


@pytest.mark.parametrize("timing", [False, True])
def test_a_graphed_functions_event_covers_the_arguments_that_it_wrote(device, stream, other, timing):
    start, written = device.event(timing=True), device.event(timing=timing)
    slow, scratch = device.compile(SLOW).kernel("slow", rt.InOut, "int32"), device.zeros(1, "uint32")
    y = device.zeros(8, "uint8")

    @rt.graphed
    def step(stream, x):
        stream.record(start)
        stream.fill(x, 4)
        stream.record(written)
        stream.launch(slow, 1, 1, scratch, 10_000_000)

    for _ in range(3):
        step(stream, x := device.zeros(8, "uint8"))
        other.wait(written)
        other.copy(y, x)
        assert (y.numpy() == 4).all()
    assert step.stats().replays == 3
    if timing:
        assert start.elapsed_time(written) < step.profile(stream, x).microseconds[-1] / 1e3 / 2


@pytest.mark.parametrize("is_recorded_first", [False, True])
def test_a_graphed_function_waits_for_the_programs_event(device, stream, other, is_recorded_first):
    uploaded, weights = device.event(), device.zeros(4, "uint8")

    @rt.graphed
    def step(stream, x):
        stream.wait(uploaded)
        stream.copy(x, weights)

    if is_recorded_first:
        other.record(uploaded)
    step(stream, x := device.zeros(4, "uint8"))
    for value in (1, 2, 3):
        stream.synchronize()
        other.call(time.sleep, 0.02)
        other.fill(weights, value)
        other.record(uploaded)
        step(stream, x)
        assert (x.numpy() == value).all()
    (reason,) = step.stats().reasons
    assert reason.startswith(__file__) and reason.endswith("an event that it has not recorded itself")


@pytest.mark.parametrize("is_held", [False, True])
def test_a_graphed_function_may_wait_for_an_event_before_its_first_record(device, stream, is_held):
    held = device.event()

    @rt.graphed
    def step(stream, x):
        event = held if is_held else device.event()
        stream.wait(event)
        stream.fill(x, 4)
        stream.record(event)

    for _ in range(3):
        step(stream, x := device.zeros(4, "uint8"))
        assert (x.numpy() == 4).all()
    assert step.stats().replays == (0 if is_held else 3)


def test_a_graphed_function_records_the_event_that_joins_its_streams(device, stream, other):
    joined, side = device.event(), device.stream()

    @rt.graphed
    def step(stream, x):
        side.wait(stream.record())
        side.call(time.sleep, 0.02)
        side.fill(x, 4)
        side.record(joined)
        stream.wait(joined)

    for _ in range(3):
        step(stream, x := device.zeros(4, "uint8"))
        joined.synchronize()
        assert (x.numpy(other) == 4).all()
    assert step.stats().replays == 3


def test_preparing_leaves_an_event_at_its_latest_record(device, stream, other):
    fresh, pending, y = device.event(timing=True), device.event(), device.zeros(4, "uint8")

    @rt.graphed(buckets=[2, 4])
    def step(stream, x):
        stream.fill(x, 4)
        stream.record(fresh)
        stream.record(pending)

    other.call(time.sleep, 0.1)
    other.fill(y, 1)
    other.record(pending)
    step.prepare(stream, y)
    assert fresh.query()
    pending.synchronize()
    assert (y.numpy(stream) == 1).all()


def test_a_label_cannot_break_a_message_into_lines(device, stream):
    x = device.zeros(4)
    with stream.capture() as graph, rt.label("é\n\x1b[2J"):
        stream.fill(x, 0)
    assert graph.nodes[0].labels == ("é\n\x1b[2J",) and "(é??[2J: fill" in repr(graph.nodes[0])

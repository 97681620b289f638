"""A graphed call equals the plain call, whatever the Python functions that it queues do."""

from types import SimpleNamespace

import numpy as np
import pytest

import infinirt_core as rt
from tests.graph.bytes_support import copy_of, filled, first

WAYS = {
    "queued": lambda function: lambda stream, *args: stream.eager(function, *args),
    "marked": rt.eager,
}
each_way = pytest.mark.parametrize("way", WAYS)


def reason_of(step):
    return " ".join(step.stats().reasons)


@each_way
def test_an_argument_is_found_in_the_programs_state(device, stream, way):
    state, seen = SimpleNamespace(x=filled(device, 0)), []

    def look(on):
        seen.append(first(state.x))
        on.fill(state.x, 9)

    run = WAYS[way](look)

    @rt.graphed
    def step(stream, x):
        stream.fill(x, 7)
        run(stream)
        return copy_of(stream, x)

    results = []
    for number in range(8):
        x = filled(device, 1)
        state.x = x if number >= 4 else filled(device, 2)
        results.append(first(step(stream, x)))
    assert (seen, results) == ([2] * 4 + [7] * 4, [7] * 4 + [9] * 4)
    assert bool(step.stats().replays) == (way == "marked")
    assert way == "marked" or "look is queued with `stream.eager`" in reason_of(step)


def test_the_call_sees_a_change_to_the_state(device, stream):
    state = SimpleNamespace(count=0)

    def count(on):
        state.count += 1

    @rt.graphed
    def step(stream):
        stream.eager(count)
        stream.fill(out := device.empty(4, "uint8"), state.count)
        return out

    assert [first(step(stream)) for _ in range(4)] == [1, 2, 3, 4]


@each_way
def test_the_function_sees_a_change_that_the_call_undoes(stream, way):
    state, seen = SimpleNamespace(mode=0), []
    run = WAYS[way](lambda on: seen.append(state.mode))

    @rt.graphed
    def step(stream):
        state.mode = 1
        run(stream)
        state.mode = 0

    for _ in range(4):
        step(stream)
    assert seen == [1] * 4


@each_way
def test_a_write_to_an_argument_comes_back(device, stream, way):
    run = WAYS[way](lambda on, x: on.fill(x, 7))
    step = rt.graphed(lambda stream, x: run(stream, x), buckets=[8])
    for length in (4, 8, 8, 8, 3):
        step(stream, x := filled(device, 0, length))
        assert x.numpy().tolist() == [7] * length


def test_a_closure_sees_its_turn_of_a_loop(stream):
    seen = []

    @rt.graphed
    def step(stream):
        for layer in range(3):
            stream.eager(lambda on: seen.append(layer))  # noqa: B023

    for _ in range(3):
        step(stream)
    assert seen == [0, 1, 2] * 3


def test_a_segment_of_a_graph_that_the_call_launches_counts_too(device, stream):
    state, seen = SimpleNamespace(), []
    with stream.capture() as inner:
        stream.eager(lambda on: seen.append(first(state.x)))
    step = rt.graphed(lambda stream, x: (stream.fill(x, 7), inner.launch(stream))[0])
    for _ in range(4):
        state.x = filled(device, 1)
        step(stream, state.x)
    assert seen == [7] * 4


def test_a_marked_function_is_prepared_in_buckets(device, stream):
    overwrite = rt.eager(lambda on, x: on.fill(x, 7))

    @rt.graphed(buckets=[4, 8])
    def step(stream, x):
        overwrite(stream, out := copy_of(stream, x))
        return out

    step.prepare(stream, filled(device, 0, 3))
    step.freeze()
    for length in (3, 8, 5):
        assert step(stream, filled(device, 0, length)).numpy().tolist() == [7] * length
    assert step.stats().replays == 3


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_host_function_finds_an_argument_in_the_programs_state(device, stream, is_declared):
    state, seen = SimpleNamespace(), []

    def look():
        seen.append(int(state.values[0]))

    @rt.graphed
    def step(stream, x):
        stream.fill(x, 7)
        stream.call(look, reads=x if is_declared else None)

    for _ in range(4):
        state.values = np.from_dlpack(x := device.alloc_host(4).view("uint8", (4,)))
        step(stream, x)
        stream.synchronize()
    assert seen == [7] * 4
    assert "may use an argument" in reason_of(step)


def test_each_call_gives_its_host_functions_new_objects(device, stream):
    lengths, kept = [], []

    def measure(items):
        items.append(0)
        lengths.append(len(items))

    def with_closure(stream):
        items = []
        stream.call(lambda: measure(items))

    def with_tensor(stream, byte):
        stream.fill(out := device.empty(4, "uint8"), byte)
        stream.call(kept.append, out)

    steps = rt.graphed(with_closure), rt.graphed(lambda stream: stream.call(measure, []))
    for step in steps * 3:
        step(stream)
    keep = rt.graphed(with_tensor, params=["byte"])
    for byte in (1, 2, 3):
        keep(stream, byte)
    stream.synchronize()
    assert (lengths, list(map(first, kept))) == ([1] * 6, [1, 2, 3])


class Counter:
    total = 0

    def add(self, amount):
        self.total += amount


def test_a_host_function_that_can_reach_no_argument_is_replayed(device, stream):
    counter, log = Counter(), []

    @rt.graphed(params=["amount"])
    def step(stream, x, amount):
        stream.call(log.append, ("step", 1))
        stream.call(log.append, amount)
        stream.call(counter.add, 2, reads=())
        return copy_of(stream, x)

    no_arguments = rt.graphed(lambda stream: stream.call(counter.add, 10))
    for amount in range(3):
        assert first(step(stream, filled(device, amount), amount)) == amount
        no_arguments(stream)
    stream.synchronize()
    assert (log[1::2], log[::2], counter.total) == ([0, 1, 2], [("step", 1)] * 3, 36)
    assert step.stats().replays == no_arguments.stats().replays == 3


def test_a_host_function_cannot_reach_an_argument_on_a_gpu(device, stream):
    counter = Counter()
    step = rt.graphed(lambda stream, x: (stream.call(counter.add, 1), copy_of(stream, x))[1])
    assert [first(step(stream, filled(device, byte))) for byte in range(3)] == [0, 1, 2]
    assert (counter.total, step.stats().replays) == (3, 0 if device._context.has_host_access else 3)


def test_a_marked_function_gets_each_calls_stream(device):
    streams, seen = [device.stream() for _ in range(3)], []

    @rt.eager
    def overwrite(on, x):
        seen.append(on)
        on.fill(x, 7)

    @rt.graphed
    def step(stream, x):
        overwrite(stream, out := copy_of(stream, x))
        return copy_of(stream, out)

    assert [first(step(each, filled(device, 1))) for each in streams * 2] == [7] * 6
    assert (seen, step.stats().captures, step.stats().replays) == (streams * 2, 1, 5)


@pytest.mark.parametrize("side_is", ["given", "found", "made", "not used"])
def test_a_marked_function_comes_after_a_second_streams_work(device, stream, side_is):
    state, seen = SimpleNamespace(side=device.stream()), []

    @rt.eager
    def look(x, on=None):
        (on or state.side).synchronize()
        seen.append(first(x))

    @rt.graphed
    def step(stream, x):
        side = device.stream() if side_is == "made" else state.side
        out = copy_of(stream, x)
        side.wait(stream.record())
        side.fill(out, 7)
        if side_is == "not used":
            stream.wait(side.record())
        look(out, *{"found": [], "not used": [stream]}.get(side_is, [side]))
        stream.wait(side.record())
        return copy_of(stream, out)

    assert [first(step(stream, filled(device, 1))) for _ in range(4)] == seen == [7] * 4
    assert step.stats().replays == 0
    assert ("of type Stream" if side_is == "made" else "second stream") in reason_of(step)


def test_a_stream_is_both_given_and_found_in_the_programs_state(device, stream):
    state, other, seen = SimpleNamespace(stream=stream), device.stream(), []
    note = rt.eager(lambda *streams: seen.append(streams))
    step = rt.graphed(lambda given: note(given, state.stream))
    order = [stream, stream, stream, other, stream, other]
    for each in order:
        step(each)
    assert seen == [(each, stream) for each in order]
    assert step.stats().replays == 3
    assert "another stream" in reason_of(step)


def test_a_marked_function_gets_no_event_that_the_call_made(stream):
    kept = []
    keep = rt.eager(lambda event: kept.append(event))
    step = rt.graphed(lambda stream: keep(stream.record()))
    for _ in range(4):
        step(stream)
    assert len(set(map(id, kept))) == 4 and "of type Event" in reason_of(step)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "part", [lambda x: x, lambda x: x[1:], np.from_dlpack], ids=["itself", "view", "export"]
)
def test_no_replay_overwrites_a_temporary_that_a_marked_function_keeps(cpu, part, is_frozen):
    stream, kept = cpu.stream(), []
    keep = rt.eager(lambda x: kept.append(part(x)) if first(x) >= 3 else None)

    @rt.graphed
    def step(stream, x):
        keep(temporary := copy_of(stream, x))
        stream.fill(temporary[:1], 9)
        return copy_of(stream, temporary)

    for byte in range(8):
        assert step(stream, filled(cpu, byte)).numpy().tolist() == [9, byte, byte, byte]
        if byte == 2 and is_frozen:
            step.freeze()
    assert [np.from_dlpack(each)[-1] for each in kept] == [3, 4, 5, 6, 7]
    assert step.stats().replays == 3
    assert is_frozen or "keeps a temporary" in reason_of(step)


def test_a_temporary_is_kept_from_one_marked_function_to_the_next(device, stream):
    pending = []
    start = rt.eager(lambda x: pending.append(x))
    finish = rt.eager(lambda on: on.fill(pending.pop(), 7))

    @rt.graphed
    def step(stream, x):
        start(temporary := copy_of(stream, x))
        finish(stream)
        return copy_of(stream, temporary)

    assert [first(step(stream, filled(device, 1))) for _ in range(6)] == [7] * 6
    assert step.stats().replays == 5

"""What an inference engine uses: parameters, conditionals, eager segments, pools and the graph cache."""

from __future__ import annotations

import time
from functools import partial

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import SETTLING_SECONDS, gated, launch_axpy, need, noise


def test_each_queued_launch_has_its_own_scalars(
    device: rt.Device, stream: rt.Stream, axpy: rt.Kernel
) -> None:
    x, y, results = device.asarray(np.ones(8, "float32")), device.zeros((4, 8)), device.zeros((2, 4, 8))
    with stream.capture() as graph:
        stream.fill(y, 0)
        for number in range(20):
            stream.launch(axpy, 8, 1, x, y[number % 4], 1.0, rt.Param("n"))
    executable = graph.instantiate()
    with gated(stream):
        for result, n in zip(results, (5, 6), strict=True):
            executable.launch(stream, n=n)
            stream.copy(result, y)
    assert results.numpy().tolist() == [[[5] * n + [0] * (8 - n)] * 4 for n in (5, 6)]


def test_a_tensor_parameter_may_alias_another_argument(
    device: rt.Device, stream: rt.Stream, axpy: rt.Kernel
) -> None:
    """With `source` apart from `total`, the last launch need not wait for the eight before it."""
    ones, total, out = device.asarray(np.ones(8, "float32")), device.zeros(8), device.zeros(8)
    with stream.capture() as graph:
        stream.fill(out, 0)
        for _ in range(8):
            stream.launch(axpy, 8, 1, ones, total, 1.0, 8)
        stream.launch(axpy, 8, 1, rt.Param("source"), out, 2.0, 8)
    for source, expected in ((ones, 2), (total, 32), (device.zeros(8), 0), (total, 64)):
        graph.launch(stream, source=source)
        assert (out.numpy() == expected).all()


def test_a_parameter_in_a_copy_is_kept_until_it_has_run(device: rt.Device, stream: rt.Stream) -> None:
    target = device.zeros(64, "uint8")
    with stream.capture() as graph:
        stream.copy(target, rt.Param("source"))
    with gated(stream):
        graph.launch(stream, source=device.asarray(noise(64)))
        device.zeros(64, "uint8")
    assert np.array_equal(target.numpy(), noise(64))


def _countdown(device: rt.Device, rounds: int) -> rt.TensorView:
    """A row of flags, of which the first stays set for so many shifts."""
    return device.asarray([1] * rounds + [0] * (16 - rounds), "int32")


def test_a_loop_runs_until_its_flag_is_clear(device: rt.Device, stream: rt.Stream) -> None:
    flags, tally = _countdown(device, 0), device.zeros(16, "uint8")

    def body(on: rt.Stream) -> None:
        on.copy(flags[:-1], flags[1:])
        on.copy(tally[1:], tally[:-1])
        on.fill(tally[0], 1)

    def step() -> None:
        stream.fill(tally, 0)
        stream.run_while(flags[0], body)

    with stream.capture() as graph:
        step()
    for rounds in (3, 7, 0):
        for replays in (True, False):
            stream.copy(flags, _countdown(device, rounds))
            (partial(graph.launch, stream) if replays else step)()
            assert tally.numpy().sum() == rounds


def test_conditionals_nest(device: rt.Device, stream: rt.Stream) -> None:
    flags, marks = device.zeros(2, "bool"), device.zeros(3, "uint8")

    def outer(on: rt.Stream) -> None:
        on.fill(marks[0], 1)
        on.run_if(flags[1], lambda inner: inner.fill(marks[1], 1))

    with stream.capture() as graph:
        stream.fill(marks, 0)
        stream.run_if(flags[0], outer)
        stream.copy(marks[2], marks[1])
    for first, second in ((True, True), (False, True), (True, False)):
        stream.copy(flags, np.array([first, second]))
        graph.launch(stream)
        assert marks.numpy().tolist() == [first, first and second, first and second]


def test_an_eager_segment_runs_in_its_place_at_each_replay(
    device: rt.Device, stream: rt.Stream, other: rt.Stream
) -> None:
    rows = device.asarray(np.arange(5, dtype="uint8"))

    def add(on: rt.Stream, amount: int) -> None:
        on.copy(rows, rows.numpy() + np.uint8(amount))

    with stream.capture() as graph:
        for _ in range(2):
            for place in range(4):
                stream.copy(rows[place], rows[place + 1])
            stream.eager(add, rt.Param("amount"))
    assert rows.numpy().tolist() == [0, 1, 2, 3, 4]
    graph.launch(other, amount=10)
    assert rows.numpy().tolist() == [22, 23, 24, 24, 24]


def _through_temporaries(stream: rt.Stream, source: rt.TensorView, target: rt.TensorView) -> None:
    for _ in range(6):
        stream.copy(following := stream.device.empty(source.shape, source.dtype), source)
        source = following
    stream.copy(target, source)


def test_graphs_share_a_pool_and_never_overlap(
    device: rt.Device, stream: rt.Stream, other: rt.Stream
) -> None:
    row = 1 << 16
    source, targets = device.asarray(noise(8 * row)), device.zeros((4, 8 * row), "uint8")
    pool, graphs, baseline = rt.GraphPool(), [], device.memory_stats().in_use
    for size, target in zip((8, 4, 2, 1), targets, strict=True):
        with stream.capture(pool=pool) as graph:
            _through_temporaries(stream, source[-size * row :], target[: size * row])
        graphs.append(graph.instantiate())
    assert pool.nbytes == 2 * 8 * row
    assert device.memory_stats().in_use - baseline <= pool.nbytes + row
    with gated(stream):
        graphs[0].launch(stream)
        for executable in graphs[1:]:
            executable.launch(other)
        time.sleep(SETTLING_SECONDS)
        assert not other.query()
    for size, target in zip((8, 4, 2, 1), targets.numpy(), strict=True):
        assert np.array_equal(target[: size * row], noise(8 * row)[-size * row :])


def test_what_a_capture_keeps_stays_out_of_its_pool(device: rt.Device, stream: rt.Stream) -> None:
    pool, kept, graphs = rt.GraphPool(), [], []
    for byte in (1, 2):
        with stream.capture(pool=pool) as graph:
            stream.fill(device.alloc(4096), 9)
            kept.append(device.alloc(4096))
            stream.fill(kept[-1], byte)
            stream.copy(device.alloc(4096), device.zeros(4096, "uint8"))
        graphs.append(graph)
    for graph in graphs:
        graph.launch(stream)
    assert [set(buffer.numpy()) for buffer in kept] == [{1}, {2}]


def test_a_graphed_function_takes_new_tensors_and_keeps_old_results(
    device: rt.Device, stream: rt.Stream, axpy: rt.Kernel
) -> None:
    @rt.graphed(strict=True)
    def scaled(on: rt.Stream, x: rt.TensorView, factor: float) -> rt.TensorView:
        out = device.zeros(x.shape)
        launch_axpy(on, axpy, x, out, factor, x.size)
        return out

    calls = [(1, 2.0), (5, 2.0), (5, 3.0), (7, 2.0)]
    results = [
        scaled(stream, device.asarray(np.full(8, value, "float32")), factor) for value, factor in calls
    ]
    assert [result.numpy().tolist() for result in results] == [
        [value * factor] * 8 for value, factor in calls
    ]
    assert scaled.stats().captures == 2


def test_buckets_are_padded_and_larger_batches_run_eagerly(device: rt.Device, stream: rt.Stream) -> None:
    seen = device.zeros((9, 2), "int32")

    @rt.graphed(buckets=[4, 8], pad=-1)
    def step(on: rt.Stream, x: rt.TensorView) -> rt.TensorView:
        on.copy(seen[: len(x)], x)
        return x[:, ::-1]

    for rows in (8, 5, 9):
        batch = np.arange(2 * rows, dtype="int32").reshape(rows, 2) + rows
        assert np.array_equal(step(stream, device.asarray(batch)).numpy(), batch[:, ::-1])
        assert (seen.numpy()[rows:8] == -1).all()
    assert (step.stats().captures, step.stats().replays, step.stats().eager) == (1, 2, 1)


def test_only_used_buckets_are_captured_and_each_call_acts_once(device: rt.Device, stream: rt.Stream) -> None:
    tally, called = device.zeros(16, "uint8"), list[bool]()

    @rt.graphed(buckets=range(1, 68), strict=True)
    def step(on: rt.Stream, x: rt.TensorView) -> None:
        on.copy(tally[1:], tally[:-1])
        on.fill(tally[0], 1)
        on.call(called.append, True)

    for rows in (3, 60, 3, 17, 60, 3):
        step(stream, device.zeros(rows))
    assert (tally.numpy().sum(), len(called), step.stats().captures) == (6, 6, 3)


def test_the_cache_evicts_at_its_limit(device: rt.Device, stream: rt.Stream) -> None:
    @rt.graphed(buckets=range(1, 21), max_graphs=12, strict=True)
    def reverse(on: rt.Stream, x: rt.TensorView) -> rt.TensorView:
        on.copy(out := device.empty(x.shape, "uint8"), x[:, ::-1])
        return out

    for rows in (*range(1, 21), 1, 20):
        batch = noise(2 * rows, rows).reshape(rows, 2)
        assert np.array_equal(reverse(stream, device.asarray(batch)).numpy(), batch[:, ::-1])
    stats = reverse.stats()
    assert stats.graphs <= stats.limit <= device.capabilities["graph"].limits.get("graphs", 12)
    assert (stats.captures, stats.evictions) == (21, 21 - stats.graphs)


def test_verify_names_a_frozen_scalar_and_changes_nothing(
    device: rt.Device, stream: rt.Stream, axpy: rt.Kernel
) -> None:
    x, y, lengths = device.asarray(np.ones(8, "float32")), device.zeros(8), [3]

    def step() -> None:
        stream.copy(scratch := device.empty(8), x)
        stream.launch(axpy, 8, 1, scratch, y, 1.0, lengths[0])

    with stream.capture() as graph:
        step()
    graph.verify(step)
    lengths[0] = 4
    with pytest.raises(rt.CheckError, match=r"node 1 \(axpy.*argument 3: the graph has 3, and the step 4"):
        graph.verify(step)
    assert not y.numpy().any()


def test_a_tensor_is_handed_to_another_stream_without_the_host_waiting(
    device: rt.Device, stream: rt.Stream, other: rt.Stream
) -> None:
    source, target = device.zeros(64, "uint8"), device.zeros(64, "uint8")
    with gated(stream):
        stream.fill(source, 4)
        other.copy(target, rt.from_dlpack(source, other))
        time.sleep(SETTLING_SECONDS)
    assert (target.numpy() == 4).all()


def test_copies_come_from_other_devices(device: rt.Device, stream: rt.Stream) -> None:
    for peer in (rt.device("cpu"), rt.device(f"{device.type}:0"), device):
        source, target = peer.zeros((4, 4), "uint8"), device.zeros((4, 4), "uint8")
        peer.stream().copy(source, noise(16).reshape(4, 4))
        if peer is device:
            peer.synchronize()
        stream.copy_peer(target, source)
        assert np.array_equal(target.numpy().ravel(), noise(16))


def test_shared_memory_is_device_memory(device: rt.Device, stream: rt.Stream) -> None:
    need(device, "shared_memory")
    buffer = device.alloc_shared(100)
    stream.copy(buffer, noise(100))
    assert np.array_equal(buffer.numpy(), noise(100))
    assert buffer[10:30].share().nbytes == 20


def test_labels_nest(device: rt.Device, stream: rt.Stream) -> None:
    need(device, "ranges")
    target = device.zeros(8, "uint8")
    with rt.label("outer"), rt.label('"inner" é'):
        stream.fill(target, 1)
    assert (target.numpy() == 1).all()

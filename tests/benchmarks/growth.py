"""What ten times the size costs, on the CPU device, and the memory of the largest graph."""

import gc
import resource
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE, gated
from tests.benchmarks.harness import Result


def seconds(work):
    start = perf_counter()
    kept = work()  # noqa: F841 (Dropping it is not timed.)
    return perf_counter() - start


def captured(stream, queue, **options):
    with stream.capture(**options) as graph:
        queue()
    return graph, graph.instantiate()


def side_streams(cpu, count):
    module = cpu.compile('extern "C" __global__ void k(int* x) { ++*x; }')
    known, opaque = module.kernel("k", rt.InOut), module.kernel("k", rt.Ptr)
    stream, sides, x = cpu.stream(), [cpu.stream(), cpu.stream()], list(cpu.zeros((3, 1), "int32"))

    def queue():
        for step in range(count):
            stream.launch(known, 1, 1, x[2])
            sides[step % 2].wait(stream.record())
            sides[step % 2].launch(opaque, 1, 1, x[step % 2])
        for side in sides:
            stream.wait(side.record())

    return seconds(partial(captured, stream, queue))


def trim(cpu, count):
    blocks = [cpu.alloc(512 * (1 + number % 8)) for number in range(count)]
    del blocks
    return seconds(cpu.trim)


def live_temporaries(cpu, count):
    stream, out = cpu.stream(), cpu.alloc(256)

    def queue():
        live = [cpu.alloc(256) for _ in range(count)]
        for each in live:
            stream.fill(each, 1)
        for each in live:
            stream.copy(out, each)

    return seconds(partial(captured, stream, queue, pool=rt.GraphPool()))


def eager_segments(cpu, count):
    stream, x = cpu.stream(), cpu.alloc(8)
    return seconds(
        partial(captured, stream, lambda: [(stream.fill(x, 1), stream.eager(id)) for _ in range(count)])
    )


def uploads_beside_downloads(cpu, count):
    stream, other, x, y = cpu.stream(), cpu.stream(), cpu.zeros(4), cpu.zeros(4)
    targets, source = list(np.zeros((count, 8), "float32")[:, :4]), np.ones(4, "float32")
    with gated(stream):
        return seconds(lambda: [(stream.copy(each, x), other.copy(y, source)) for each in targets])


def budgeted_cache(cpu, count):
    step = rt.graphed(
        lambda stream, x, tag: stream.fill(x, 1), max_graphs=count, max_bytes=count << 8, strict=True
    )
    stream, x = cpu.stream(), cpu.zeros(4)
    return seconds(lambda: [step(stream, x, tag) for tag in range(count)])


def launches(cpu, count):
    axpy, stream = cpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS), cpu.stream()
    x, y = cpu.asarray(np.ones(4, "float32")), list(cpu.zeros((16, 4)))

    def queue():
        for number in range(count):
            stream.launch(axpy, 1, 4, x, y[number % 16], 1.0, 4)

    return stream, queue, y


def nodes(cpu, count):
    return seconds(partial(captured, *launches(cpu, count)[:2]))


def growth(name, case, count):
    cpu, times = rt.device("cpu"), {count: [], 10 * count: []}
    for _ in range(8):
        for size, found in times.items():
            gc.collect()
            cpu.trim()
            found.append(case(cpu, size))
    small, large = (median(found[1:]) * 1e6 for found in times.values())
    yield Result(
        f"{name}, {count:,} to {10 * count:,}",
        large / small,
        {},
        limit=13,
        unit="x",
        others={"the larger, in µs,": large},
    )


def million_nodes():
    stream, queue, y = launches(rt.device("cpu"), 1_000_000)
    captured(stream, queue)[1].launch(stream)
    assert all((row.numpy() == 1_000_000 // 16).all() for row in y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    yield Result("a million nodes, captured and replayed", peak, {}, limit=2048, unit="MiB")


CASES = {
    "opaque work on two side streams": (side_streams, 1000),
    "trim": (trim, 2000),
    "live temporaries in a pool": (live_temporaries, 1000),
    "eager segments": (eager_segments, 1000),
    "uploads with downloads pending": (uploads_beside_downloads, 1000),
    "graphs in a cache with max_bytes": (budgeted_cache, 200),
    "capturing and instantiating nodes": (nodes, 10_000),
}
WORKLOADS = {name: partial(growth, name, *case) for name, case in CASES.items()} | {"million": million_nodes}

"""Replay on an NVIDIA GPU against the peers' replay of the same kernels: 20 launches back to back."""

from functools import partial
from statistics import median

import cupy
import numpy as np
import torch
from cuda import core

import infinirt_core as rt
from tests.benchmarks import workloads
from tests.benchmarks.harness import OURS, Borrowed, Result, handle_of, race

LAUNCHES, STREAMS = 20, 16
EXPERT = f"{STREAMS} streams"
GRAPHS = {
    "copies-small": (partial(workloads.copies, count=256, nbytes=64 << 10), 2),
    "copies-large": (partial(workloads.copies, count=256, nbytes=256 << 10), 2),
    "chains-small": (partial(workloads.chains, count=16, length=1024), 2),
    "chains-large": (partial(workloads.chains, count=16, length=65536), 1.2),
    "serial": (partial(workloads.chains, count=1, length=1024), 1.25),
    "matvecs": (workloads.matvecs, 1.25),
    "one node": (partial(workloads.chains, count=1, length=1024, launches=1), 0.97),
    "large kernels": (partial(workloads.chains, count=4, length=1 << 24, launches=8), 0.97),
    "large copies": (partial(workloads.copies, count=4, nbytes=64 << 20), 0.97),
}


def peer_replays(device, stream, graph):
    """Have each peer capture the calls that our graph recorded. Give its launch and its wait."""

    def issue(handle):
        for node in graph.nodes:
            device._driver.issue(node._work.op(), int(handle))

    handle = handle_of(stream)
    cupy_stream = cupy.cuda.Stream.from_external(Borrowed(handle))
    cupy_stream.begin_capture()
    issue(handle)
    cupy_graph = cupy_stream.end_capture()
    core.Device(0).set_current()
    torch.cuda.set_stream(torch_stream := torch.cuda.ExternalStream(handle))
    core_stream, builder = (
        core.Stream.from_handle(handle),
        core.Device(0).create_graph_builder().begin_building(),
    )
    issue(builder.stream.handle)
    core_graph = builder.end_building().complete()
    torch_graph = torch.cuda.CUDAGraph()
    torch_graph.capture_begin()
    issue(handle)
    torch_graph.capture_end()
    return {
        "CuPy": (partial(cupy_graph.launch, cupy_stream), cupy_stream.synchronize),
        "cuda.core": (partial(core_graph.launch, core_stream), core_stream.sync),
        "torch": (torch_graph.replay, torch_stream.synchronize),
    }


def predecessors(nodes):
    """For each node, the latest of the earlier ones that it conflicts with, and any others that it must follow."""

    def meet(first, second):
        return any(a.start < b.stop and b.start < a.stop for a in first for b in second)

    spans, implied = [(node.reads, node.writes) for node in nodes], []
    for later, (reads, writes) in enumerate(spans):
        implied.append(set())
        direct = []
        for earlier in reversed(range(later)):
            was_read, was_written = spans[earlier]
            if earlier not in implied[later] and (
                meet(was_written, reads + writes) or meet(was_read, writes)
            ):
                direct.append(earlier)
                implied[later] |= implied[earlier] | {earlier}
        yield direct


def expert_replays(device, stream, graph, after):
    """The vendor's graph as an expert would capture it: a chain keeps to its stream, and a new one takes the next."""
    origin = cupy.cuda.Stream.from_external(Borrowed(handle_of(stream)))
    lanes = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
    origin.begin_capture()
    start, tails, ends = origin.record(cupy.cuda.Event(disable_timing=True)), [-1] * STREAMS, []
    for index, node in enumerate(graph.nodes):
        lane = tails.index(next((earlier for earlier in after[index] if earlier in tails), min(tails)))
        for event in [ends[earlier] for earlier in after[index] if earlier != tails[lane]] + [start] * (
            tails[lane] < 0
        ):
            lanes[lane].wait_event(event)
        device._driver.issue(node._work.op(), lanes[lane].ptr)
        tails[lane] = index
        ends.append(lanes[lane].record(cupy.cuda.Event(disable_timing=True)))
    for tail in set(tails) - {-1}:
        origin.wait_event(ends[tail])
    return {EXPERT: (partial(origin.end_capture().launch, origin), origin.synchronize)}


def back_to_back(launch, wait):
    def run():
        for _ in range(LAUNCHES):
            launch()
        wait()

    return run


def time_replays(replays, rounds):
    return race({name: back_to_back(*replay) for name, replay in replays.items()}, rounds, LAUNCHES)


def compare(name, workload, target, instantiations):
    """Yield our result against plain graphs, and then against the best of all peers.

    The expert's graph comes last, in case its streams slow the process's other graphs. Two instantiations of one
    graph can differ by 5%, so each time is a median over several.
    """
    device, (queue, written) = rt.device("nvidia"), workload
    stream = device.default_stream
    with stream.capture() as graph:
        queue(stream)

    def outcome(launch, wait):
        for tensor in written:
            stream.fill(tensor, 0)
        launch()
        wait()
        device.synchronize()
        return [tensor.numpy().tobytes() for tensor in written]

    def against(make_peers):
        runs = []
        for _ in range(instantiations):
            replays = {
                OURS: (partial(graph.instantiate().launch, stream), stream.synchronize),
                **make_peers(),
            }
            assert runs or all(outcome(*replay) == expected for replay in replays.values()), name
            runs.append(time_replays(replays, 5))
        times = {library: median(run[library] for run in runs) for library in runs[0]}
        return Result(name, times.pop(OURS), times, target)

    expected = outcome(partial(queue, stream), stream.synchronize)
    yield (plain := against(partial(peer_replays, device, stream, graph)))
    expert = against(partial(expert_replays, device, stream, graph, list(predecessors(graph.nodes))))
    worse, better = sorted((plain, expert), key=lambda result: result.ratio)
    worse.others = {"one stream" if better is plain else EXPERT: better.peers[better.best_peer]}
    yield worse


def named_graph(name):
    make, target = GRAPHS[name]
    yield list(compare(name, make(rt.device("nvidia")), target, 5))[-1]


def random_graphs():
    device = rt.device("nvidia")
    runs = [compare(f"random graph {n}", workloads.random_graph(device, n), 0.97, 3) for n in range(50)]
    for run in runs:
        next(run)
    found = sorted(map(next, runs), key=lambda result: result.ratio)
    yield Result(
        "random graphs more than 3% behind, of 50",
        sum(result.missed for result in found),
        {},
        limit=0,
        unit="",
    )
    for rank, result in {"worst": found[0], "median": found[25], "best": found[-1]}.items():
        result.name = f"random graphs, {rank} of 50"
        yield result


def torch_copies():
    """`rt.optimize` gets a graph of its own, since it slows the executable of the one that it is given."""
    source, target = torch.rand(512, 16384, device="cuda"), torch.zeros(512, 16384, device="cuda")
    rows, stream = (
        np.random.default_rng(0).permutation(512)[:256].tolist(),
        rt.device("nvidia").default_stream,
    )

    def capture(count):
        graph, lanes = torch.cuda.CUDAGraph(keep_graph=True), [torch.cuda.Stream() for _ in range(count)]
        with torch.cuda.graph(graph):
            for lane in lanes:
                lane.wait_stream(torch.cuda.current_stream())
            for number, row in enumerate(rows):
                with torch.cuda.stream(lanes[number % count]):
                    target[511 - row].copy_(source[row])
            for lane in lanes:
                torch.cuda.current_stream().wait_stream(lane)
        return graph

    replays = {OURS: (partial(rt.optimize(capture(1)).launch, stream), stream.synchronize)}
    replays |= {
        name: (capture(count).replay, torch.cuda.synchronize)
        for name, count in (("one stream", 1), (EXPERT, STREAMS))
    }
    for launch, wait in replays.values():
        target.zero_()
        torch.cuda.synchronize()
        launch()
        wait()
        assert torch.equal(target.flip(0)[rows], source[rows])
    times = time_replays(replays, 15)
    yield Result("torch-copies", times.pop(OURS), times, 2, others={"one stream": times["one stream"]})


WORKLOADS = {name: partial(named_graph, name) for name in GRAPHS} | {
    "torch-copies": torch_copies,
    "random": random_graphs,
}

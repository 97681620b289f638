"""Replay on an NVIDIA GPU against the peers' replay of the same kernels: 20 launches back to back."""

from functools import partial
from statistics import median
from time import perf_counter

import cupy
import numpy as np
import torch
from cuda import core

import infinirt_core as rt
from tests.benchmarks import workloads
from tests.benchmarks.harness import OURS, Borrowed, Result, handle_of, race

LAUNCHES, INSTANTIATIONS = 20, 7
WORKLOADS = {
    "copies-small": (partial(workloads.copies, count=256, nbytes=64 << 10), 25),
    "copies-large": (partial(workloads.copies, count=256, nbytes=256 << 10), 8),
    "chains-small": (partial(workloads.chains, count=16, length=1024), 4),
    "chains-large": (partial(workloads.chains, count=16, length=65536), 3),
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
            device._driver.issue(node.work.op, int(handle))

    handle = handle_of(stream)
    cupy_stream = cupy.cuda.Stream.from_external(Borrowed(handle))
    cupy_stream.begin_capture()
    issue(handle)
    cupy_graph = cupy_stream.end_capture()
    core.Device(0).set_current()
    core_stream, builder = (
        core.Stream.from_handle(handle),
        core.Device(0).create_graph_builder().begin_building(),
    )
    issue(builder.stream.handle)
    core_graph = builder.end_building().complete()
    torch_graph, torch_stream = torch.cuda.CUDAGraph(), torch.cuda.ExternalStream(handle)
    with torch.cuda.stream(torch_stream):
        torch_graph.capture_begin()
        issue(handle)
        torch_graph.capture_end()
    return {
        "CuPy": (partial(cupy_graph.launch, cupy_stream), cupy_stream.synchronize),
        "cuda.core": (partial(core_graph.launch, core_stream), core_stream.sync),
        "torch": (torch_graph.replay, torch.cuda.current_stream().synchronize),
    }


def back_to_back(launch, wait):
    def run():
        for _ in range(LAUNCHES):
            launch()
        wait()

    return run


def time_replays(replays, rounds):
    return race({name: back_to_back(*replay) for name, replay in replays.items()}, rounds, LAUNCHES)


def compare(device, name, workload, target):
    """Two instantiations of one graph can differ by 5%, so each library's time is its median over several."""
    queue, written = workload
    stream, runs = device.stream(), []
    with stream.capture() as graph:
        queue(stream)
    outcomes = []
    for launch in (queue, graph.launch):
        for tensor in written:
            stream.fill(tensor, 0)
        launch(stream)
        outcomes.append([tensor.numpy().tobytes() for tensor in written])
    assert outcomes[0] == outcomes[1], f"{name}: the replay differs"
    for _ in range(INSTANTIATIONS):
        ours = partial(graph.instantiate().launch, stream), stream.synchronize
        runs.append(time_replays({OURS: ours, **peer_replays(device, stream, graph)}, 5))
    times = {library: median(run[library] for run in runs) for library in runs[0]}
    return Result(name, times.pop(OURS), times, target)


def torch_copies(device):
    source, target = torch.rand(512, 16384, device="cuda"), torch.zeros(512, 16384, device="cuda")
    rows = np.random.default_rng(0).permutation(512)[:256].tolist()
    theirs, stream = torch.cuda.CUDAGraph(keep_graph=True), device.stream()
    with torch.cuda.graph(theirs):
        for row in rows:
            target[511 - row].copy_(source[row])
    graph = rt.optimize(theirs)
    graph.launch(stream)
    stream.synchronize()
    assert torch.equal(target.flip(0)[rows], source[rows])
    replays = {OURS: (partial(graph.launch, stream), stream.synchronize)}
    times = time_replays(replays | {"torch": (theirs.replay, torch.cuda.current_stream().synchronize)}, 15)
    return Result("torch-copies", times.pop(OURS), times, 25)


def optimising_cost(device):
    """What `instantiate` takes a node, above the same without optimising."""
    shapes = {
        "chains": lambda nodes: workloads.chains(device, 16, 1024, nodes),
        "serial": lambda nodes: workloads.chains(device, 1, 1024, nodes),
        "copies": lambda nodes: workloads.copies(device, nodes, 1024),
    }
    for name, make in shapes.items():
        costs = {}
        for nodes in (5_000, 50_000):
            stream, (queue, _) = device.stream(), make(nodes)
            with stream.capture() as graph:
                queue(stream)
            spent = {}
            for optimize in (True, False, True, False) if nodes == 5_000 else (True, False):
                start = perf_counter()
                executable = graph.instantiate(optimize)
                spent[optimize] = (perf_counter() - start) / nodes * 1e6
                executable.close()
                device.synchronize()
            costs[nodes] = spent[True] - spent[False]
            others = {"whole instantiate": spent[True], "unoptimised": spent[False]}
            limit = min(20, 2 * costs[5_000]) if nodes > 5_000 and costs[5_000] > 0 else 20
            yield Result(f"optimising {nodes} nodes, {name}", costs[nodes], {"limit": limit}, others=others)


def run():
    device = rt.device("nvidia")
    for name, (make, target) in WORKLOADS.items():
        yield compare(device, name, make(device), target)
    yield torch_copies(device)
    found = [compare(device, f"random graph {n}", workloads.random_graph(device, n), 0.97) for n in range(50)]
    found.sort(key=lambda result: result.ratio)
    yield from (result for result in found[1:] if result.missed)
    for rank, result in {"worst": found[0], "median": found[25], "best": found[-1]}.items():
        result.name += f", {rank} of 50"
        yield result
    yield from optimising_cost(device)

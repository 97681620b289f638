"""What it costs to look inside a replay: events in a graph, a profile, and the search for a NaN."""

from functools import partial
from statistics import median

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import Result, race, repeated

N, LAUNCHES = 256, 200


class Chain:
    """`nodes` launches that each add one to the same `length` floats."""

    def __init__(self, name, nodes, length=N):
        self.device, self.nodes, self.length = rt.device(name), nodes, length
        self.axpy = self.device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
        self.stream = self.device.default_stream
        self.x, self.y = self.device.asarray(np.ones(length, "float32")), self.device.zeros(length)

    def queue(self):
        for _ in range(self.nodes):
            self.stream.launch(self.axpy, self.length // N, N, self.x, self.y, 1.0, self.length)

    def capture(self, start=None, end=None):
        with self.stream.capture() as graph:
            start and self.stream.record(start)
            self.queue()
            end and self.stream.record(end)
        return graph

    def ways(self):
        """For a graph with two timing events and one with none: a launch, a wait, and a reading."""
        start, end = self.device.event(timing=True), self.device.event(timing=True)
        timed, plain = self.capture(start, end), self.capture()
        timed.launch(self.stream)
        assert (self.y.numpy() == self.nodes).all() and start.elapsed_time(end) > 0
        wait = self.stream.synchronize
        return {
            "ours": (partial(timed.launch, self.stream), wait, partial(start.elapsed_time, end)),
            "with no events": (partial(plain.launch, self.stream), wait, wait),
        }


def pytorchs(nodes):
    """The same kernel, through CuPy, in PyTorch's graph with its external events."""
    import cupy
    import torch

    axpy, stream = cupy.RawKernel(AXPY_SOURCE, "axpy").kernel, torch.cuda.Stream()
    x, y = cupy.asarray(np.ones(N, "float32")), cupy.asarray(np.zeros(N, "float32"))
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph, borrowed = torch.cuda.CUDAGraph(), cupy.cuda.Stream.from_external(stream)
    with torch.cuda.graph(graph, stream=stream):
        start.record()
        for _ in range(nodes):
            axpy((1,), (N,), (x, y, np.float32(1), np.int32(N)), stream=borrowed)
        end.record()
    torch.cuda.set_stream(stream)
    graph.replay()
    stream.synchronize()
    assert (y.get() == nodes).all() and start.elapsed_time(end) > 0
    graph.keeps = x, y, axpy
    return graph.replay, stream.synchronize, lambda: (end.synchronize(), start.elapsed_time(end))


def events(name):
    for nodes in (1, 100):
        ways = Chain(name, nodes).ways()
        peers = {"PyTorch": pytorchs(nodes)} if name == "nvidia" else {}
        for what, statement in {"back to back": "launch()", "each read": "launch(); read()"}.items():
            contenders = {}
            for way, (launch, wait, read) in (ways | peers).items():
                run = repeated(statement, {"launch": launch, "read": read}, LAUNCHES)
                contenders[way] = lambda run=run, wait=wait: (run(), wait())
            times = race(contenders, 15, LAUNCHES)
            yield Result(
                f"{name}: a chain of {nodes} between two events, {what}",
                times["ours"],
                {peer: times[peer] for peer in peers},
                others={"with no events": times["with no events"]},
            )


def tools(name):
    for nodes in (100, 1000, 10_000):
        graph = Chain(name, nodes).capture()
        assert len(graph.profile().critical_path) == nodes and not graph.find_nan()
        times = race(
            {"profile": graph.profile, "find_nan": graph.find_nan}, 3 if nodes < 10_000 else 1, nodes
        )
        for tool, time in times.items():
            yield Result(f"{name}: {tool}, for each of {nodes:,} nodes", time, {})


def against_cupti():
    """How far a profile's times are from the kernels' own, which PyTorch's profiler has from CUPTI."""
    import torch

    for length in (N, 1 << 22, 1 << 26):
        chain = Chain("nvidia", 50, length)
        ours = median(chain.capture().profile().microseconds)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            chain.queue()
            chain.stream.synchronize()
        theirs = median(event.device_time for event in profiler.events() if event.name == "axpy")
        yield Result(f"nvidia: profiled time of axpy on {length:,}", ours, {}, others={"CUPTI": theirs})


WORKLOADS = {
    f"{name} {workload.__name__}": partial(workload, name)
    for name in ("cpu", "nvidia")
    for workload in (events, tools)
} | {"nvidia accuracy": against_cupti}

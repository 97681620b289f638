"""Capturing and instantiating on an NVIDIA GPU, against CuPy's of the same calls."""

import json
import tempfile
from functools import partial
from statistics import median
from time import perf_counter

import cupy
import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import Result, race
from tests.support import run_script

N, SIZES = 256, (10, 100, 1000, 10_000, 100_000)
# How many rows each shape of graph writes.
ROWS = {"serial": lambda nodes: 1, "chains": lambda nodes: min(16, nodes // 2), "copies": lambda nodes: nodes}


def ours(shape, nodes, optimize):
    """A function that makes an executable, and one that launches it and returns the sum of its output."""
    device = rt.device("nvidia")
    axpy, stream = device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS), device.default_stream
    x, y = device.asarray(np.ones(N, "float32")), device.zeros((ROWS[shape](nodes), N))
    rows = (list(y) * nodes)[:nodes] if shape != "copies" else list(y)

    def make():
        with stream.capture() as graph:
            if shape == "copies":
                for row in rows:
                    stream.copy(row, x)
            else:
                for row in rows:
                    stream.launch(axpy, 1, N, x, row, 1.0, N)
        return graph.instantiate(optimize)

    return make, lambda executable: (executable.launch(stream), y.numpy().sum(dtype="float64"))[1]


def cupys(shape, nodes):
    axpy, stream = cupy.RawKernel(AXPY_SOURCE, "axpy").kernel, cupy.cuda.Stream(non_blocking=True)
    x, y = cupy.asarray(np.ones(N, "float32")), cupy.asarray(np.zeros((ROWS[shape](nodes), N), "float32"))
    rows = (
        (list(y) * nodes)[:nodes] if shape != "copies" else [y.data.ptr + 4 * N * row for row in range(nodes)]
    )
    copy, source, handle, a, n = (
        cupy.cuda.runtime.memcpyAsync,
        x.data.ptr,
        stream.ptr,
        np.float32(1),
        np.int32(N),
    )
    cupy.cuda.Device().synchronize()

    def make():
        stream.begin_capture()
        if shape == "copies":
            for row in rows:
                copy(row, source, 4 * N, 3, handle)
        else:
            for row in rows:
                axpy((1,), (N,), (x, row, a, n), stream=stream)
        return stream.end_capture()

    return make, lambda graph: (graph.launch(stream), stream.synchronize(), y.get().sum(dtype="float64"))[2]


def compare(shape):
    """Destroying the graphs is timed for neither."""
    made = []

    def settle():
        made.clear()
        rt.device("nvidia").synchronize()

    for nodes in SIZES:
        ways = {
            "optimize=False": ours(shape, nodes, False),
            "default": ours(shape, nodes, True),
            "CuPy": cupys(shape, nodes),
        }
        for name, (make, run) in ways.items():
            assert run(make()) == nodes * N, name
        contenders = {name: lambda make=make: made.append(make()) for name, (make, _) in ways.items()}
        times = race(contenders, min(max(20_000 // nodes, 3), 101), nodes, settle)
        for way, target in (("optimize=False", 1), ("default", 0.6)):
            yield Result(f"{shape}, {nodes:,} nodes, {way}", times[way], {"CuPy": times["CuPy"]}, target)


def first_and_later(library, nodes):
    make, run = ours("chains", nodes, True) if library == "ours" else cupys("chains", nodes)
    spent = []
    for number in range(1, 7):
        start = perf_counter()
        executable = make()
        spent.append(perf_counter() - start)
        assert run(executable) == number * nodes * N
        del executable
    print(json.dumps(spent[0] / median(spent[1:])))


def first_graph():
    def in_fresh_processes(library, nodes, folder=None):
        script = (
            f"from tests.benchmarks.capture import first_and_later; first_and_later({library!r}, {nodes})"
        )
        with tempfile.TemporaryDirectory() as empty:
            envs = [
                {
                    "INFINIRT_CACHE_DIR": folder or f"{empty}/{number}",
                    "CUDA_CACHE_DISABLE": str(int(not folder)),
                }
                for number in range(3)
            ]
            return median(float(run_script(script, env=env)) for env in envs)

    with tempfile.TemporaryDirectory() as warm:
        for nodes in (100, 5000):
            others = {
                "CuPy's": in_fresh_processes("CuPy", nodes, warm),
                "with empty caches": in_fresh_processes("ours", nodes),
            }
            found = in_fresh_processes("ours", nodes, warm)
            yield Result(
                f"first graph over a later one, {nodes:,} nodes", found, {}, limit=3, unit="x", others=others
            )


WORKLOADS = {shape: partial(compare, shape) for shape in ROWS} | {"first graph": first_graph}

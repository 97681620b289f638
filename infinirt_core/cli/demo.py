"""Capture some kernels, replay them, check the result, and compare the time with eager launches."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

from infinirt_core._api.selection import device
from infinirt_core._kernels.declarations import Access

_SOURCE = """
extern "C" __global__ void axpy(const float* x, float* y, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""
_CHAINS, _STEPS, _LENGTH, _ROUNDS = 16, 32, 64, 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or nvidia:0; by default an accelerator if one works")


def run(options: argparse.Namespace) -> int:
    import numpy as np

    dev = device(options.device, require="compile")
    axpy = dev.compile(_SOURCE).kernel("axpy", Access.In, Access.InOut, "float32", "int32")
    values = np.arange(_LENGTH, dtype="float32")
    x, sums = dev.asarray(values), dev.zeros((_CHAINS, _LENGTH), "float32")
    rows = list(sums)
    stream = dev.stream()

    def step() -> None:
        for _ in range(_STEPS):
            for row in rows:
                stream.launch(axpy, 1, _LENGTH, x, row, 2.0, _LENGTH)

    def microseconds(work: Callable[[], None]) -> float:
        start = perf_counter()
        work()
        stream.synchronize()
        return (perf_counter() - start) * 1e6

    with stream.capture() as graph:
        step()
    eager = median(microseconds(step) for _ in range(_ROUNDS))
    replay = median(microseconds(lambda: graph.launch(stream)) for _ in range(_ROUNDS))
    if not (sums.numpy() == 2 * _ROUNDS * _STEPS * 2.0 * values).all():
        print(f"infinirt: the result on {dev} is wrong", file=sys.stderr)
        return 1
    print(f"{dev} ({dev.name}): {len(graph.nodes)} launches in {_CHAINS} chains, and the result is right")
    print(f"eager  {eager:8.1f} us")
    print(f"replay {replay:8.1f} us   {eager / replay:.1f}x faster")
    return 0

"""Replay on the CPU, wait included."""

from functools import partial

import numpy as np
import warp

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import OURS, Result, race

CHURN = """extern "C" __global__ void churn(unsigned* state, int rounds) {
    unsigned value = *state;
    while (rounds--) value = value * 1664525u + (value >> 7) + 1;
    *state = value;
}"""


@warp.kernel
def warp_axpy(x: warp.array(dtype=float), y: warp.array(dtype=float), a: float):
    i = warp.tid()
    y[i] = y[i] + a * x[i]


def replayer(executable, stream):
    def replay():
        executable.launch(stream)
        stream.synchronize()

    return replay


def tiny_kernels(chains):
    warp.config.log_level, cpu = warp.LOG_WARNING, rt.device("cpu")
    axpy, stream = cpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS), cpu.stream()
    x, y = cpu.asarray(np.ones(16, "float32")), cpu.zeros((chains, 16))
    with stream.capture() as graph:
        for number in range(512):
            stream.launch(axpy, 1, 16, x, y[number % chains], 2.0, 16)
    their_x, their_y = warp.ones(16, device="cpu"), [warp.zeros(16, device="cpu") for _ in range(chains)]
    with warp.ScopedCapture("cpu") as capture:
        for number in range(512):
            warp.launch(warp_axpy, 16, [their_x, their_y[number % chains], 2.0], device="cpu")
    contenders = {OURS: replayer(graph, stream), "Warp": partial(warp.capture_launch, capture.graph)}
    for replay in contenders.values():
        replay()
    assert y.numpy().all() and np.array_equal(y.numpy(), [row.numpy() for row in their_y])
    times = race(contenders, 2001)
    yield Result(f"512 tiny kernels in {chains} chain(s)", times.pop(OURS), times, 2)


def independent_chains():
    cpu = rt.device("cpu")
    churn, stream = cpu.compile(CHURN).kernel("churn", rt.InOut, "int32"), cpu.stream()
    states = cpu.zeros((2, 4, 64), "uint32")

    def executable(rows, rounds, optimize):
        with stream.capture() as graph:
            for _ in range(16):
                for row in rows:
                    stream.launch(churn, 1, 1, row, rounds)
        return replayer(graph.instantiate(optimize), stream)

    rounds = int(10_000 * 50 / race({"": executable(cpu.zeros((4, 1), "uint32"), 10_000, False)}, 5, 64)[""])
    contenders = {
        OURS: executable(states[0], rounds, True),
        "as captured": executable(states[1], rounds, False),
    }
    for replay in contenders.values():
        replay()
    assert states.numpy().any() and np.array_equal(*states.numpy())
    times = race(contenders, 51)
    yield Result("4 chains of 16 kernels of 50 µs", times.pop(OURS), times, 1.6)


WORKLOADS = {
    "serial": partial(tiny_kernels, 1),
    "chains": partial(tiny_kernels, 16),
    "cores": independent_chains,
}

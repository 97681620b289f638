"""Eight threads, a million operations and 10,000 graphs leave host and device memory flat."""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import run_script

THREADS = 8


def churn(device, axpy, rounds):
    """A round is one graph's whole life, and 100 other operations."""
    stream, side, event = device.stream(), device.stream(), device.event()
    ones, total, array = device.asarray(np.ones(16, "float32")), device.zeros(16), np.ones(16, "float32")
    for number in range(rounds):
        for _ in range(14):
            temporary = device.empty(16 + number % 7 * 200)[:16]
            stream.fill(temporary, 0)
            stream.launch(axpy, 1, 16, ones, temporary, 1.0, 16)
            side.wait(stream.record(event))
            side.copy(device.empty(16), temporary)
        stream.copy(temporary := device.empty(16), array)
        stream.call(int)
        with stream.capture() as graph:
            stream.launch(axpy, 1, 16, temporary, total, 1.0, 16)
            stream.fill(device.alloc(64), 0)
        graph.launch(stream)
        if number % 50 == 49:
            side.synchronize()
    assert (total.numpy() == rounds).all()


def footprint(device):
    gc.collect()
    device.trim()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, device.memory_stats().in_use, len(device._context.queues)


def soak(device, axpy, graphs):
    def run(count):
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda _: churn(device, axpy, count // THREADS), range(THREADS)))
        return footprint(device)

    before, after = run(graphs // 5), run(graphs)
    assert after[1:] == before[1:], (before, after)
    return after[0] - before[0]


def test_threads_share_a_device(device, axpy):
    """The same work, briefly, in this process, where a sanitizer sees it."""
    soak(device, axpy, 200)


def test_memory_stays_flat(device):
    script = f"""
    from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
    from tests.test_soak import soak
    device = rt.device({device.type!r})
    print(soak(device, device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS), 10_000))
    """
    assert int(run_script(script, timeout=280)) < 8 << 20

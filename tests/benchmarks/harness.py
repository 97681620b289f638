"""Times contenders side by side, and reports ours against the best peer."""

import asyncio
import ctypes
import fcntl
import math
import multiprocessing
import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from statistics import median
from time import perf_counter

OURS = "infinirt"
LOCK = os.path.join(tempfile.gettempdir(), "infinirt-benchmarks.lock")
# Inductor's settings. A compiled peer is the best of these.
INDUCTOR = {
    "default": {},
    "tuned": {"coordinate_descent_tuning": True},
    "combined": {"coordinate_descent_tuning": True, "combo_kernels": True, "triton.enable_pdl": True},
    "max-autotune": {"coordinate_descent_tuning": True, "max_autotune": True, "triton.enable_pdl": True},
}


@dataclass
class Result:
    """`others` are shown and not raced against. `target` is the least ratio that passes.

    One with no peers has no ratio, and may have a `limit` on its own figure.
    """

    name: str
    ours: float
    peers: dict
    target: float | None = 1.0
    floor: float | None = None
    others: dict = field(default_factory=dict)
    limit: float | None = None
    unit: str = "µs"
    note: str = ""

    @property
    def best_peer(self):
        return min(self.peers, key=self.peers.get, default=None)

    @property
    def ratio(self):
        if not self.peers:
            return None
        return self.peers[self.best_peer] / self.ours if self.ours > 0 else math.inf

    @property
    def missed(self):
        if self.limit is not None:
            return self.ours > self.limit
        return bool(self.peers) and self.target is not None and self.ratio < self.target

    def __str__(self):
        line = f"{self.name:<52}{self.ours:>11.3f} {self.unit}"
        line += "" if self.limit is None else f"  limit {self.limit:g}{' MISSED' * self.missed}"
        if self.peers:
            line += f"  {self.best_peer:<14}{self.peers[self.best_peer]:>11.3f}  {self.ratio:6.2f}x"
            line += "" if self.target is None else f"  target {self.target:g}{' MISSED' * self.missed}"
        rest = {"floor": self.floor, **self.others, **self.peers}
        shown = [f"{name} {time:.4g}" for name, time in rest.items() if time and name != self.best_peer]
        line += f"  ({', '.join(shown)})" if shown else ""
        return f"{line}\n    {self.note}" if self.note else line


@contextmanager
def locked(kind):
    with open(LOCK, "a") as file:
        fcntl.flock(file, kind)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked process has the file open too.


def alone(is_wanted=True):
    """Wait for other benchmarks, and for whatever holds `LOCK`."""
    return locked(fcntl.LOCK_EX if is_wanted else fcntl.LOCK_UN)


def beside_others():
    """Workloads prepare side by side, and never while one is timed."""
    return locked(fcntl.LOCK_SH)


def forking(needs_gpu):
    """A context whose processes inherit this one's imports, unless one of those has started CUDA."""
    context = multiprocessing.get_context("fork")
    if needs_gpu:
        probe = context.Process(target=lambda: sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0)))
        probe.start()
        probe.join()
        if probe.exitcode:
            print("CUDA does not start after a fork, so each process imports its own packages.", flush=True)
            return multiprocessing.get_context("spawn")
    return context


def race(contenders, rounds, count=1, settle=lambda: None):
    """The median microseconds of each function, over `count`. They take turns, after one round to warm up."""
    times = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, function in list(contenders.items())[:: 1 if number % 2 else -1]:
            start = perf_counter()
            function()
            times[name].append(perf_counter() - start)
            settle()
    return {name: median(found[1:]) / count * 1e6 for name, found in times.items()}


def repeated(statement, names, count):
    """A function that runs a statement `count` times, with no call around each. It may await."""
    scope = {}
    arguments = ", ".join(f"{name}={name}" for name in names)
    keyword = "async def" if "await " in statement else "def"
    exec(f"{keyword} run({arguments}):\n for _ in range({count}):\n  {statement}", dict(names), scope)
    if keyword == "def":
        return scope["run"]
    return lambda: event_loop().run_until_complete(scope["run"]())


@cache
def event_loop():
    return asyncio.new_event_loop()


def handle_of(stream):
    """For peers to run on our stream, since streams differ in cost by the hardware queue that they get.

    The public `handle` would tell ours to watch for other libraries' work, which a program of ours alone has
    no need of.
    """
    return stream._use().handle


class Borrowed:
    def __init__(self, handle):
        self.__cuda_stream__ = lambda: (0, handle)

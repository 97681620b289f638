"""Random programs over shared memory, and the comparison of their replay with eager execution.

`python -m tests.graph.programs DEVICE COUNT` checks that many.
"""

import random
import sys
from collections import Counter
from functools import partial

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import noise

KERNELS = """
typedef unsigned char byte;

// Work that takes a varying time, so that a missing edge shows.
__device__ byte stir(unsigned value, int salt) {
    for (int round = salt % 4 ? 0 : 400; round >= 0; --round) value = value * 1664525u + salt + (value >> 13);
    return value >> 8;
}
extern "C" __global__ void mix(const byte* __restrict__ from, byte* to, int n, int salt) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        to[i] = stir(to[i] * 256 + from[n - 1 - i], salt);
}
extern "C" __global__ void stamp(byte* to, long long stride, int n, int salt) {
    int i = (blockIdx.z * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    for (; i < n; i += gridDim.z * gridDim.x * blockDim.x) to[i * stride] = stir(i, salt);
}
extern "C" __global__ void late(const byte* __restrict__ early, const byte* __restrict__ from, byte* to,
                                int n, int salt) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n || salt % 7 == 0) return;
    const byte weight = early[i];
    INFINIRT_WAIT();
    to[i] = stir(weight * 256 + from[i], salt);
}
"""
COUNTER = """
__device__ unsigned count;
extern "C" __global__ void reset() { count = 0; }
extern "C" __global__ void tick(unsigned char* to) { *to = count = count * 5 + 1; }
"""
ARENA, PINNED = 1 << 16, 1 << 10
SIZES = (1, 16, 100, 256, 1000, 5000, 20000)
# The share of each kind of call, for programs of several characters.
MIXTURES = (
    {"mix": 4, "stamp": 2, "late": 2, "copy": 3, "fill": 2, "strided": 1, "pinned": 1, "temporary": 1}
    | {"tick": 1, "opaque": 1, "host": 0.3, "fork": 1},
    {"mix": 3, "late": 3, "stamp": 1, "opaque": 0.3},
    {"copy": 4, "fill": 2, "mix": 1},
    {"mix": 1},
    {"tick": 2, "stamp": 2, "opaque": 1, "fork": 1},
)


class Lent:
    """Passes a tensor off as another library's, so that importing it makes a second owner of its bytes."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class Bench:
    """The memory and kernels that programs use."""

    def __init__(self, device):
        self.device = device
        self.streams = device.stream(), device.stream()
        self.arena, self.constants = device.empty(ARENA, "uint8"), device.asarray(noise(ARENA, 1))
        self.aliases = self.arena, rt.from_dlpack(Lent(self.arena))
        self.pinned = device.alloc_host(PINNED)
        self.host = np.asarray(self.pinned)
        self.initial = device.asarray(noise(ARENA))
        kernels, counter = device.compile(KERNELS), device.compile(COUNTER)
        self.mix = kernels.kernel("mix", rt.In, rt.InOut, "int32", "int32")
        self.opaque = kernels.kernel("mix", rt.Ptr, rt.Ptr, "int32", "int32")
        self.stamp = kernels.kernel("stamp", rt.Out, "int64", "int32", "int32")
        self.late = kernels.kernel("late", rt.In, rt.In, rt.Out, "int32", "int32")
        self.reset, self.tick = counter.kernel("reset"), counter.kernel("tick", rt.Out)

    def outcome(self, run):
        """All bytes after two runs from the initial state."""
        stream = self.streams[0]
        self.host[:] = 1
        stream.copy(self.arena, self.initial)
        stream.launch(self.reset, 1, 1)
        run()
        run()
        return self.arena.numpy().tobytes() + self.host.tobytes()


class Program:
    """Calls to make in order. Forked streams keep to their own halves, so eager execution has one result."""

    def __init__(self, bench, rng):
        self.bench, self.rng, self.calls = bench, rng, []
        self.mixture = rng.choice(MIXTURES)
        self.sizes = rng.sample(SIZES, rng.randint(1, 3))
        # A narrow span makes long chains, and a wide one independent work.
        span = min(max(self.sizes) * rng.choice((4, 8, 64)), ARENA)
        for _ in range(rng.randint(2, 40)):
            self.add(bench.streams[0], 0, span, forked=False)

    def run(self):
        for call in self.calls:
            call()

    def add(self, stream, low, high, forked):
        bench, rng = self.bench, self.rng
        (kind,) = rng.choices(list(self.mixture), list(self.mixture.values()))
        n, salt = min(rng.choice(self.sizes), (high - low) // 2), rng.randrange(256)
        grid = -(-n // 128)

        def view(start, length=n, step=1):
            return rng.choice(bench.aliases)[start : start + length][::step]

        first, second = sorted(rng.randint(low, high - 2 * n) for _ in range(2))
        a, b = rng.sample([view(first), view(second + n)], 2)
        if kind == "mix":
            call = stream.launch, bench.mix, min(grid, 4), 128, a, b, n, salt
        elif kind == "opaque":
            pointers = rng.choice([(bench.opaque, a, b), (bench.mix, a.ptr, b)])
            call = stream.launch, pointers[0], grid, 128, *pointers[1:], n, salt
        elif kind == "stamp":
            step = rng.choice((1, 2, -1, -2))
            target = view(first, 2 * n, step)
            call = (
                stream.launch,
                bench.stamp,
                (2, 1, rng.choice((1, 1, 2))),
                64,
                target,
                step,
                len(target),
                salt,
            )
        elif kind == "late":
            call = stream.launch, bench.late, grid, 128, rng.choice((a, bench.constants)), a, b, n, salt
        elif kind == "copy":
            call = stream.copy, a, rng.choice((b, b, view(second)))
        elif kind == "strided":
            call = stream.copy, view(first, 2 * n, 2), view(second, n, -1)
        elif kind == "temporary":
            call = self.through_temporary, stream, a, b
        elif kind == "fill" or forked:
            call = stream.fill, rng.choice((a, a, a, view(first, 2 * n, 2))), salt
        elif kind == "tick":
            call = stream.launch, bench.tick, 1, 1, a[:1]
        elif kind == "pinned":
            start, size = rng.randrange(PINNED // 2), min(n, PINNED // 2)
            call = stream.copy, *rng.sample([bench.pinned[start : start + size], a[:size]], 2)
        elif kind == "host":
            call = stream.call, np.add, bench.host, np.uint8(salt), bench.host
        else:
            return self.fork(low, high)
        self.calls.append(partial(*call))

    def through_temporary(self, stream, dst, src):
        temporary = self.bench.device.empty(src.shape, "uint8")
        stream.copy(temporary, src)
        stream.copy(dst, temporary)

    def fork(self, low, high):
        main, side = self.bench.streams
        middle = (low + high) // 2
        self.calls.append(lambda: side.wait(main.record()))
        for _ in range(self.rng.randint(1, 6)):
            self.add(*self.rng.choice([(main, low, middle), (side, middle, high)]), forked=True)
        self.calls.append(lambda: main.wait(side.record()))


def latest_first(steps):
    """The legal order that strays furthest from the captured one."""
    done = {}

    def visit(step):
        if step not in done:
            for earlier in sorted(step.after, key=lambda each: -max(each.nodes)):
                visit(earlier)
            done[step] = True

    for step in sorted(steps, key=lambda each: -max(each.nodes)):
        visit(step)
    return list(done)


def check(bench, rng, seen=None):
    """Raise unless the replay, and another order that its edges allow, both give the eager bytes."""
    program, stream = Program(bench, rng), bench.streams[0]
    expected = bench.outcome(program.run)
    with stream.capture() as graph:
        program.run()
    plan = graph.instantiate()._plan

    def issue_steps():
        for step in latest_first(plan.steps):
            bench.device._driver.issue(step.op, stream._use().handle)
        stream.record()

    def replay():
        # A fresh executable's first launch is always the optimised schedule.
        graph.instantiate().launch(stream)

    assert bench.outcome(issue_steps) == expected, "an edge is missing"
    assert bench.outcome(replay) == expected, "the replay differs"
    if seen is not None:
        seen.update(
            nodes=len(plan.nodes), steps=len(plan.steps), early=sum(step.early for step in plan.steps)
        )


if __name__ == "__main__":
    bench, seen = Bench(rt.device(sys.argv[1])), Counter()
    for seed in range(int(sys.argv[2])):
        try:
            check(bench, random.Random(seed), seen)
        except AssertionError as error:
            sys.exit(f"seed {seed}: {error}")
    print(f"{sys.argv[2]} random programs on {bench.device} replay as they run eagerly: {dict(seen)}")

"""Random programs over shared memory, and the comparison of their replay with eager execution."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import noise

KERNELS = """
typedef unsigned char byte;

// Work that takes a varying time, so that a missing edge shows.
#ifdef __CUDA_ARCH__
constexpr int DELAY = 400;
#else
constexpr int DELAY = 20;
#endif
__device__ byte stir(unsigned value, int salt) {
    for (int round = salt % 4 ? 0 : DELAY; round >= 0; --round) value = value * 1664525u + salt + (value >> 13);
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
extern "C" __global__ void count_down(byte* flag) { *flag = *flag % 4 ? *flag % 4 - 1 : 0; }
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
    {"mix": 3, "copy": 2, "fill": 1, "temporary": 3, "eager": 1, "nested": 2, "conditional": 1, "fork": 1},
    {"mix": 2, "temporary": 3, "nested": 3, "array": 0.5, "pinned": 0.5, "host": 0.3},
)


class Lent:
    """Passes a tensor off as another library's, so that importing it makes a second owner of its bytes."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class Bench:
    """The memory and kernels that programs use."""

    def __init__(self, device):
        self.device = device
        self.streams = device.stream(), device.stream(), device.stream()
        self.threads = ThreadPoolExecutor(2)
        self.array = np.zeros(PINNED, "uint8")
        self.arena, self.constants = device.empty(ARENA, "uint8"), device.asarray(noise(ARENA, 1))
        self.aliases = self.arena, rt.from_dlpack(Lent(self.arena), self.streams[0])
        self.pinned = device.alloc_host(PINNED)
        self.host = np.asarray(self.pinned)
        self.initial = device.asarray(noise(ARENA))
        kernels, counter = device.compile(KERNELS), device.compile(COUNTER)
        self.mix = kernels.kernel("mix", rt.In, rt.InOut, "int32", "int32")
        self.opaque = kernels.kernel("mix", rt.Ptr, rt.Ptr, "int32", "int32")
        self.stamp = kernels.kernel("stamp", rt.Out, "int64", "int32", "int32")
        self.late = kernels.kernel("late", rt.In, rt.In, rt.Out, "int32", "int32")
        self.count_down = kernels.kernel("count_down", rt.InOut)
        self.reset, self.tick = counter.kernel("reset"), counter.kernel("tick", rt.Out)

    def outcome(self, run, at_once=False):
        """All bytes after two runs from the initial state: in turn, or from two threads on two streams."""
        stream = self.streams[0]
        self.host[:] = self.array[:] = 1
        stream.copy(self.arena, self.initial)
        stream.launch(self.reset, 1, 1)
        if at_once:
            stream.synchronize()
            list(self.threads.map(run, self.streams[::2]))
        else:
            run(stream)
            run(stream)
        return self.arena.numpy().tobytes() + self.host.tobytes() + self.array.tobytes()


class Program:
    """Calls to make in order. Forked streams keep to their own halves, so eager execution has one result.

    While it `uses_graphs`, its nested parts are launched as graphs.
    """

    def __init__(self, bench, rng):
        self.bench, self.rng, self.uses_graphs = bench, rng, False
        self.mixture = rng.choice(MIXTURES)
        self.pool = rng.choice((None, rt.GraphPool()))
        self.sizes = rng.sample(SIZES, rng.randint(1, 3))
        self.nested = []
        # A narrow span makes long chains, and a wide one independent work.
        span = min(max(self.sizes) * rng.choice((4, 8, 64)), ARENA)
        self.run = self.block(rng.randint(2, 40), 0, span, ())

    def block(self, count, low, high, within):
        calls = [self.call(low, high, within) for _ in range(count)]
        return lambda stream: [call(stream) for call in calls]

    def call(self, low, high, within):
        """A function of a stream. `within` has the kinds of the blocks around it."""
        bench, rng = self.bench, self.rng
        (kind,) = rng.choices(list(self.mixture), list(self.mixture.values()))
        n, salt = min(rng.choice(self.sizes), (high - low) // 2), rng.randrange(256)
        grid = -(-n // 128)

        def view(start, length=n, step=1):
            return rng.choice(bench.aliases)[start : start + length][::step]

        def method(name, *args):
            return lambda stream: getattr(stream, name)(*args)

        first, second = sorted(rng.randint(low, high - 2 * n) for _ in range(2))
        a, b = rng.sample([view(first), view(second + n)], 2)
        if kind == "mix":
            return method("launch", bench.mix, min(grid, 4), 128, a, b, n, salt)
        if kind == "opaque":
            pointers = rng.choice([(bench.opaque, a, b), (bench.mix, a.ptr, b)])
            return method("launch", pointers[0], grid, 128, *pointers[1:], n, salt)
        if kind == "stamp":
            step, layers = rng.choice((1, 2, -1, -2)), rng.choice((1, 1, 2))
            target = view(first, 2 * n, step)
            return method(
                "launch", bench.stamp, (2, 1, layers), 64, rt.strided(target), step, len(target), salt
            )
        if kind == "late":
            return method("launch", bench.late, grid, 128, rng.choice((a, bench.constants)), a, b, n, salt)
        if kind == "copy":
            return method("copy", a, rng.choice((b, b, view(second))))
        if kind == "strided":
            return method("copy", view(first, 2 * n, 2), view(second, n, -1))
        if kind == "temporary":
            between = self.block(rng.randint(0, 2) * (len(within) < 2), low, high, (*within, kind))
            return partial(self.through_temporary, a, b, between)
        if kind == "fill" or "fork" in within or len(within) > 1:
            return method("fill", rng.choice((a, a, a, view(first, 2 * n, 2))), salt)
        if kind == "tick":
            return method("launch", bench.tick, 1, 1, a[:1])
        start, size = rng.randrange(PINNED // 2), min(n, PINNED // 2)
        if kind in ("pinned", "array"):
            host = (bench.pinned if kind == "pinned" else bench.array)[start : start + size]
            return method("copy", *rng.sample([host, a[:size]], 2))
        if kind == "host":
            return method("call", np.add, bench.host, np.uint8(salt), bench.host)
        if kind == "fork":
            return method("fill", a, salt) if within else self.fork(low, high)
        if kind == "conditional" and high - low > 3:
            flag, body = view(high - 1, 1), self.block(rng.randint(1, 4), low, high - 1, (*within, kind))
            if rng.random() < 0.5:
                return method("run_if", flag, body)
            return method("run_while", flag, lambda on: (body(on), on.launch(bench.count_down, 1, 1, flag)))
        body = self.block(rng.randint(1, 4), low, high, (*within, kind))
        return method("eager", body) if kind == "eager" else self.nest(body)

    def through_temporary(self, dst, src, between, stream):
        temporary = self.bench.device.empty(src.shape, "uint8")
        stream.copy(temporary, src)
        between(stream)
        stream.copy(dst, temporary)

    def nest(self, body):
        number, optimize = len(self.nested), self.rng.random() < 0.7
        self.nested.append(lambda: self.capture(body).instantiate(optimize))
        return lambda stream: self.nested[number].launch(stream) if self.uses_graphs else body(stream)

    def fork(self, low, high):
        side, middle = self.bench.streams[1], (low + high) // 2
        halves = [self.rng.randrange(2) for _ in range(self.rng.randint(1, 6))]
        calls = [self.call(*((middle, high) if half else (low, middle)), ("fork",)) for half in halves]

        def forked(stream):
            side.wait(stream.record())
            for half, call in zip(halves, calls, strict=True):
                call(side if half else stream)
            stream.wait(side.record())

        return forked

    def capture(self, run):
        stream = self.bench.streams[0]
        with stream.capture(pool=self.pool) as graph:
            run(stream)
        return graph

    def capture_all(self):
        self.uses_graphs = True
        for number, make in enumerate(self.nested):
            self.nested[number] = make()
        return self.capture(self.run)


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


def check(bench, rng, seen, drops_edge=lambda earlier, later: False):
    """Raise unless replays, and another order that the optimiser's edges allow, all give the eager bytes."""
    program = Program(bench, rng)
    expected = bench.outcome(program.run)
    graph = program.capture_all()
    seen.update(node.kind for node in graph.nodes)
    plan = graph.instantiate()._plan
    if plan is not None and not plan.conditionals:
        steps = plan.to_steps()
        seen.update(
            merged=sum(len(step.nodes) > 1 for step in steps), early=sum(step.early for step in steps)
        )
        for step in steps:
            later = plan.works[step.nodes[0]]
            step.after = [each for each in step.after if not drops_edge(plan.works[each.nodes[0]], later)]

        def issue_steps(stream):
            for step in latest_first(steps):
                bench.device._driver.issue(step.op, stream._use().handle)
            stream.record()

        assert bench.outcome(issue_steps) == expected, "an edge is missing"
    # A fresh executable's first launch is always the optimised schedule.
    replay = rng.choice((graph.launch, lambda stream: graph.instantiate().launch(stream)))
    assert bench.outcome(replay, rng.random() < 0.3) == expected, "the replay differs"

"""Random kernels of two kinds.

"values" are made of what the compiler reasons about: indices, wrapping sums, and branches that lanes disagree
on. They give the same results a warp at a time as a thread at a time. "flow" puts barriers and collectives in
every form of control flow, and gives the results of a Python generator for each thread.

`python -m tests.backends.test_random_kernels FIRST COUNT [KIND]` runs more of them.
"""

import random
import sys

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.cpu.compiler import strategy
from tests.backends.flow_kernels import PRELUDE, THREADS, Program

BLOCKS = [32, 96, 45, (16, 4), (8, 5), (2, 16, 2), (32, 3), (5, 7)]
NAMES = ["a", "b", "c", "w"]
LEAVES = [
    "threadIdx.x",
    "int(threadIdx.x)",
    "threadIdx.y",
    "blockIdx.x * blockDim.x",
    "t",
    "n",
    "m",
    *NAMES,
    *NAMES,
]
NUMBERS = [1, 2, 3, 4, 8, 15, 16, 31, 32, 100, -1, -7, 0x7FFFFFF0]
TABLE = 1 << 14


def expression(rng, depth=2):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES)
    left, right, number = expression(rng, depth - 1), expression(rng, depth - 1), rng.choice(NUMBERS)
    forms = [
        *(f"(({left}) + 0u {sign} ({other}))" for sign in "+-*" for other in (right, number, number)),
        *(f"(({left}) {sign} ({other}))" for sign in "&|^" for other in (right, number)),
        *(f"(({left}) {sign} {rng.choice([2, 3, 16, 32])})" for sign in "/%"),
        *(f"((({left}) + 0u) << {rng.randrange(6)})", f"(({left}) >> {rng.randrange(7)})"),
        *(f"{kind}({left})" for kind in ("int", "unsigned", "long", "short")),
        f"(n > {number} ? long({left}) : long({right}))",
        f"from<{rng.choice(['int', 'char', 'long', 'int2', 'short4'])}>(table, {rng.choice(['int', 'unsigned'])}({left}), {rng.choice([0, 1, 5])})",
    ]
    return rng.choice(forms)


def statements(rng, depth):
    for _ in range(rng.randint(1, 4)):
        kind, name = rng.random(), rng.choice(NAMES)
        test = f"long({expression(rng, 1)}) {rng.choice(['<', '>', '!='])} long({expression(rng, 1)})"
        if kind < 0.5 or not depth:
            yield f"{name} = {expression(rng)}; sum = sum * 31 + {rng.choice(NAMES)};"
        elif kind < 0.6:
            yield f"out[{rng.choice(['(1 + 2 * blockIdx.x) * 128 + t', '1024 + blockIdx.x * 512 + 3 * t', '2560 + blockIdx.x * 128 + (t ^ 5)'])}] += {name};"
        elif kind < 0.8:
            yield f"if ({test}) {{ {' '.join(statements(rng, depth - 1))} }} else {{ {' '.join(statements(rng, 0))} }}"
        else:
            leave = rng.choice(["", f"if ({test}) break;", f"if ({test}) continue;", f"if ({test}) return;"])
            bound = rng.choice(["n % 5", "t % 4", f"(unsigned({name}) & 3)"])
            yield f'_Pragma("unroll 1") for (int i = 0, end = {bound}; i < end; ++i) {{ {name} += 32ul; {leave} {" ".join(statements(rng, depth - 1))} }}'


def source_of(seed):
    rng = random.Random(seed)
    return f"""template <class T, class Index> __device__ long from(const char* table, Index index, int back) {{
        const T* place = (const T*)table + Index(index - 0u - back) + back;
        if (unsigned(index) >= {TABLE // 8} || Index(index - 0u - back) + long(back) != index) return index;
        long bits = 0;
        const T value = *place;
        memcpy(&bits, &value, sizeof value);
        return bits;
    }}
    __global__ void k(const char* table, unsigned long* out, int n, unsigned m) {{
        const int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        int a = t; unsigned b = threadIdx.x; int c = n; unsigned long w = threadIdx.x, sum = 0;
        {" ".join(each for _ in range(3) for each in statements(rng, 2))}
        out[blockIdx.x * 256 + t] = sum;
    }}""".replace("+ 0u", "+ 0ul" if seed % 4 == 0 else "+ 0u")


def outcome(device, seed, mark):
    """The file's name is in the PTX, which keeps the two translations apart in the cache."""
    rng = random.Random(seed)
    kernel, block = device.compile(source_of(seed), filename=f"{mark}.cu").kernel("k"), rng.choice(BLOCKS)
    table, out = (
        device.asarray(np.random.default_rng(0).integers(0, 40, TABLE, "int8")),
        device.zeros((4, 3072), "uint64"),
    )
    for row, (n, m) in zip(out, [(4, 3), (-9, 2**32 - 20), (2**31 - 5, 2**31 - 9), (33, 0)], strict=True):
        device.stream().launch(kernel, 3, block, table, row, n, m)
    return out.numpy()


def on_the_cpu(seed, by_thread):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strategy, "is_sooner_by_thread", lambda *facts: by_thread)
        return outcome(rt.device("cpu"), seed, "threads" if by_thread else "warps")


@pytest.mark.parametrize("seed", range(24))
def test_a_warp_computes_what_its_threads_would(seed):
    assert np.array_equal(on_the_cpu(seed, False), on_the_cpu(seed, True))


def wrong_values(seeds):
    return [seed for seed in seeds if not np.array_equal(on_the_cpu(seed, False), on_the_cpu(seed, True))]


def wrong_flow(seeds):
    """The kernels share a module, since NVRTC takes longer to start than to compile one."""
    cpu, programs, wrong = rt.device("cpu"), {seed: Program(seed) for seed in seeds}, []
    module, stream = cpu.compile(PRELUDE + "\n".join(each.source for each in programs.values())), cpu.stream()
    for seed, program in programs.items():
        out, start = cpu.zeros(THREADS, "uint32"), random.Random(seed).getrandbits(32)
        try:
            stream.launch(module.kernel(program.name), 1, THREADS, out, start)
            stream.synchronize(timeout=60)
        except rt.DeviceError as error:
            wrong.append((seed, str(error)))
        else:
            wrong += [seed] * (out.numpy().tolist() != program.expected(start))
    return wrong


def test_lanes_meet_in_any_control_flow():
    """In the last, lanes may be parked while a barrier counts."""
    assert wrong_flow([*range(0, 96, 4), 4768]) == []


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    kinds, failures = {"values": wrong_values, "flow": wrong_flow}, []
    for start in range(first, first + count, 50):
        batch = range(start, min(start + 50, first + count))
        for kind in sys.argv[3:] or kinds:
            failures += (found := kinds[kind](batch))
            print(f"{kind}: seeds {batch[0]} to {batch[-1]} have run; wrong: {found}", flush=True)
    sys.exit(f"these seeds differ: {failures}" if failures else 0)

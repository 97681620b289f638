"""Damages PTX at random. It must then compile for the CPU, or raise one of our errors. Nothing is run.

python -m tests.kernels.damage FIRST COUNT
"""

import random
import re
import sys
from collections import Counter
from functools import cache

import infinirt_core as rt

PTX = """// A comment ends with its line.
.version 8.0
.target sm_80
.address_size 64
.visible .entry put(.param .u64 x) {
    .reg .b64 %rd<3>; .reg .b32 %r<3>; .reg .pred %p<2>;
    ld.param.u64 %rd1, [x]; cvta.to.global.u64 %rd2, %rd1; mov.u32 %r1, %tid.x;
    setp.ne.u32 %p1, %r1, 0; @%p1 bra DONE;
    add.s32 %r2, %r1, 1; st.global.u32 [%rd2], %r2;
DONE:
    ret;
}"""
SOURCE = """
__constant__ int table[4] = {1, 2, 3, 4};
__device__ __noinline__ float halve(float x, int n) { return x / n; }
extern "C" __global__ void put(float* x, int n) {
    __shared__ float tile[32];
    tile[threadIdx.x] = halve(x[threadIdx.x], table[n & 3]);
    __syncthreads();
    float2 pair = ((float2*)x)[n];
    if (n > 2) atomicAdd(x, __shfl_down_sync(~0u, tile[n] * pair.x + pair.y, 1));
}"""


@cache
def originals():
    image = rt.device("cpu").compile(SOURCE).image
    compiled = re.sub(r"//.*|\.loc.*", "", image.partition(b"\0")[0].decode())
    return [re.findall(r"[%$]?\w+|\s+|.", text) for text in (PTX, compiled.partition(".file")[0])]


def damaged(seed):
    draw = random.Random(seed)
    tokens = list(draw.choice(originals()))
    words = [at for at, token in enumerate(tokens) if token.strip()]
    for at in draw.sample(words, draw.choice([1, 1, 2])):
        other = tokens[draw.choice(words)]
        tokens[at] = draw.choice(["", "", other, other, f"{tokens[at]} {other}", str(draw.getrandbits(70))])
    return "".join(tokens)


def try_damaged(first, count):
    cpu, outcomes = rt.device("cpu"), Counter()
    for seed in range(first, first + count):
        try:
            kernel = cpu.load(damaged(seed)).kernel("put")
            cpu._driver.call("kernel_specialize", kernel._load(), (32, 1, 1), False, False)
            outcomes["compiled"] += 1
        except (rt.ArgumentError, rt.ArgumentTypeError, rt.CompileError, rt.ResourceLimitError, rt.UnsupportedError) as error:  # fmt: skip
            outcomes[type(error).__name__] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{damaged(seed)}") from error
    return outcomes


if __name__ == "__main__":
    print(dict(try_damaged(*map(int, sys.argv[1:]))))

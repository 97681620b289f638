"""Kernels too large for LLVM to be shown written out."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.cpu.compiler import budget, kernel
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.cpu.compiler.translation import translate
from infinirt_core.backends.ptx.unit import unit_in

# It has masked registers, values that outlive a barrier, a shuffle, and constants that differ between copies.
MIXER = """extern "C" __global__ void mix(unsigned* x, int n) {
    __shared__ unsigned s[64];
    unsigned t = threadIdx.x, v[STEPS], sum = 0;
    #pragma unroll
    for (int i = 0; i < STEPS; i++) v[i] = t < n ? x[64 * i + t] * (2 * i + 3) : i;
    #pragma unroll
    for (int i = 0; i < STEPS; i++) {
        s[t] = v[i];
        __syncthreads();
        sum = (sum ^ sum >> 7) + s[63 - t] + __shfl_xor_sync(~0u, v[i], 1);
        __syncthreads();
    }
    x[t] = sum;
}"""


def mixed(x, n):
    threads, total = np.arange(64), np.zeros(64, "uint32")
    for step, row in enumerate(x):
        values = np.where(threads < n, row * np.uint32(2 * step + 3), step)
        total = (total ^ total >> 7) + values[::-1] + values[threads ^ 1]
    return total


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize("cost", [0, 300])
def test_called_statements_give_the_same_values(cpu, monkeypatch, tmp_path, cost, is_checked):
    monkeypatch.setenv("INFINIRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel, "CHECKED" if is_checked else "USUAL", budget.CodeBudget(cost, is_checked))
    x = np.random.default_rng(0).integers(0, 2**32, (16, 64), "uint32")
    given, mix = cpu.asarray(x), cpu.compile(MIXER, defines={"STEPS": 16}).kernel("mix")
    with rt.checking() if is_checked else nullcontext():
        cpu.stream().launch(mix, 1, 64, given, 45)
    np.testing.assert_array_equal(given.numpy()[0], mixed(x, 45))


def test_more_unrolling_adds_little_vector_code(cpu):
    def vector_lines(steps):
        unit = unit_in(cpu.compile(MIXER, defines={"STEPS": steps}).image)
        return len(
            re.findall(r"(?m)^.*<32 x i32>", translate(unit, "mix", ThreadLayout("rows"), frozenset()).text)
        )

    assert vector_lines(256) < 1.25 * vector_lines(64)

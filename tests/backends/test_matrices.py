"""The CPU's matrix instructions."""

import numpy as np
import pytest

import infinirt_core as rt
from tests.backends import matrix_forms

WMMA = """
#include <mma.h>
using namespace nvcuda::wmma;
__global__ void product(const half* a, const half* b, float* c, int n) {
    __shared__ __align__(32) float tiles[2][16 * 16];
    int warp = threadIdx.x / 32, row = 16 * blockIdx.x, column = 16 * warp;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0);
    for (int k = 0; k < n; k += 16) {
        load_matrix_sync(left, a + row * n + k, n);
        load_matrix_sync(right, b + column * n + k, n);
        mma_sync(sum, left, right, sum);
    }
    for (float& each : sum.x) each *= 2;
    store_matrix_sync(tiles[warp], sum, 16, mem_row_major);
    for (int at = threadIdx.x % 32; at < 256; at += 32) c[(row + at / 16) * n + column + at % 16] = tiles[warp][at];
}"""


@pytest.mark.parametrize("batch", matrix_forms.batches(), ids=lambda batch: "-".join(batch[0].kinds))
def test_each_form_gives_an_h100s_bits(cpu, batch):
    answers, expected = matrix_forms.run(cpu, batch), matrix_forms.gpu_answers()
    wrong = [
        form.name
        for form, answer in zip(batch, answers, strict=True)
        if matrix_forms.checksums(form, answer) != expected[form.name]
    ]
    assert not wrong


def test_cudas_wmma_multiplies_with_no_finding_of_checking_mode(cpu):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 32, 32)).astype("float16")
    c, kernel = cpu.zeros((32, 32), "float32"), cpu.compile(WMMA).kernel("product")
    with rt.checking():
        cpu.stream().launch(kernel, 2, 64, cpu.asarray(a), cpu.asarray(b), c, 32)
    np.testing.assert_array_equal(c.numpy(), 2 * a.astype("float32") @ b.T)


def test_part_of_a_warp_cannot_multiply(cpu):
    a, c, stream = cpu.zeros((32, 32), "float16"), cpu.zeros((32, 32), "float32"), cpu.stream()
    stream.launch(cpu.compile(WMMA).kernel("product"), 1, 48, a, a, c, 32)
    with pytest.raises(rt.DeviceError, match="only part of a warp runs its wmma"):
        stream.synchronize()

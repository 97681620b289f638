"""What the replay benchmarks capture. Each gives a function that queues it, and the tensors that it writes."""

import random

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE

MATVEC = """
// A warp takes a row of bf16 weights, which it fetches before it waits.
template <int COLUMNS> __device__ void matvec(const uint4* __restrict__ w, const float4* __restrict__ x, float* y) {
    const int row = blockIdx.x * 8 + threadIdx.x / 32, lane = threadIdx.x % 32;
    uint4 packs[COLUMNS / 256];
    for (int i = 0; i < COLUMNS / 256; ++i) packs[i] = __ldcs(w + (size_t)row * (COLUMNS / 8) + 32 * i + lane);
    INFINIRT_WAIT();
    float sum = 0;
    auto pair = [&](unsigned bits, float a, float b) {
        sum += __uint_as_float(bits << 16) * a + __uint_as_float(bits & 0xffff0000) * b;
    };
    for (int i = 0; i < COLUMNS / 256; ++i) {
        const float4 a = x[64 * i + lane], b = x[64 * i + 32 + lane];
        pair(packs[i].x, a.x, a.y), pair(packs[i].y, a.z, a.w), pair(packs[i].z, b.x, b.y), pair(packs[i].w, b.z, b.w);
    }
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (lane == 0) y[row] = sum;
}
#define MATVEC(n) extern "C" __global__ void matvec##n(const uint4* w, const float4* x, float* y) { matvec<n>(w, x, y); }
MATVEC(1024) MATVEC(2048) MATVEC(3072)
extern "C" __global__ void squash(const float* x, float* y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = tanhf(x[i]) + 0.1f;
}"""


def random_floats(device, *shape):
    return device.asarray(np.random.default_rng(0).random(shape, "float32"))


def copies(device, count, nbytes):
    source, target = random_floats(device, 2 * count, nbytes // 4), device.zeros((2 * count, nbytes // 4))
    rng = random.Random(0)
    pairs = list(zip(*(rng.sample(list(side), count) for side in (target, source)), strict=True))
    return lambda stream: [stream.copy(*pair) for pair in pairs], [target]


def chains(device, count, length, launches=512):
    axpy = device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    x, y = random_floats(device, count, length), device.zeros((count, length))

    def queue(stream):
        for number in range(launches):
            stream.launch(axpy, -(-length // 256), 256, x[number % count], y[number % count], 0.5, length)

    return queue, [y]


def matvecs(device):
    """Qwen3-0.6B's 113 matrices, each feeding the next, with a tiny kernel in each layer."""
    module = device.compile(MATVEC)
    kernels = {n: module.kernel(f"matvec{n}", rt.In, rt.In, rt.Out) for n in (1024, 2048, 3072)}
    squash = module.kernel("squash", rt.In, rt.Out)
    shapes = [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)] * 28 + [(151936, 1024)]
    values = device.asarray(np.random.default_rng(0).normal(0, 0.03, 1 << 20), "bfloat16")
    matrices, filler = [device.empty(shape, "bfloat16") for shape in shapes], device.default_stream
    for matrix in matrices:
        for start in range(0, matrix.size, values.size):
            part = matrix.reshape(-1)[start : start + values.size]
            filler.copy(part, values[: part.size])
    filler.synchronize()
    first, outputs = random_floats(device, 1024), [device.zeros(rows) for rows, _ in shapes]
    squashed = device.zeros(2048)

    def queue(stream):
        x = first
        for number, (matrix, y) in enumerate(zip(matrices, outputs, strict=True)):
            if number % 4 == 1:
                stream.launch(squash, 8, 256, x, x := squashed)
            stream.launch(kernels[matrix.shape[1]], len(matrix) // 8, 256, matrix, x, y)
            x = y

    return queue, outputs[-1:]


def random_graph(device, seed):
    """Up to 200 kernels, copies and fills, from 256 bytes to 16 MiB, over a few or many tensors."""
    rng = random.Random(seed)
    axpy = device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    largest = rng.randint(8, 22)
    tensors = [device.zeros(1 << largest) for _ in range(rng.choice((2, 3, 6, 24)))]
    sizes = [rng.randint(64, 1 << rng.randint(7, largest)) for _ in range(rng.randint(1, 4))]
    weights = [rng.random() for _ in range(3)]
    calls = [
        (rng.choices("kcf", weights)[0], *rng.sample(tensors, 2), rng.choice(sizes), rng.randrange(64))
        for _ in range(int(200 ** rng.random()) + 1)
    ]

    def queue(stream):
        for kind, dst, src, n, byte in calls:
            if kind == "k":
                stream.launch(axpy, -(-n // 256), 256, src[:n], dst[:n], 0.01, n)
            elif kind == "c":
                stream.copy(dst[:n], src[:n])
            else:
                stream.fill(dst[:n], byte)

    return queue, tensors

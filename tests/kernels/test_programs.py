"""Kernels whose threads work together give the same results on each device."""

import numpy as np
import pytest

from tests.support import run_script

RANK = "const int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, n = blockDim.x * blockDim.y * blockDim.z;"


def zeros(*shape, dtype="int32"):
    return np.zeros(shape, dtype)


def noise(*shape, high=100):
    return np.random.default_rng(0).integers(0, high, shape, "int32")


@pytest.mark.parametrize(
    "block", [1, 3, 32, 100, 1024, (16, 16), (8, 5), (1, 40), (4, 8, 3), (64, 2, 2), (5, 7, 3), (8, 3, 2)]
)
def test_blocks_of_any_shape_share_memory(run, block):
    source = f"""__global__ void k(int* x, int* lanes) {{ {RANK}
        extern __shared__ int turned[];
        x += (blockIdx.y * gridDim.x + blockIdx.x) * n;
        turned[n - 1 - t] = x[t];
        __syncthreads();
        x[t] = turned[t];
        lanes[t] = __popc(__ballot_sync(__activemask(), 1) & (2u << t % 32) - 1);
    }}"""
    count = int(np.prod(block))
    x = noise(6, count)
    turned, lanes = run(source, (2, 3), block, x, zeros(count), shared=4 * count)
    assert np.array_equal(turned, x[:, ::-1])
    assert np.array_equal(lanes, np.arange(count) % 32 + 1)


def test_threads_that_have_left_are_not_waited_for(run):
    source = """__global__ void k(int* x, int live) {
        __shared__ int sums[128];
        if (threadIdx.x >= live) return;
        sums[threadIdx.x] = x[threadIdx.x];
        for (int step = 1; step < live; step *= 2) {
            __syncthreads();
            const int before = threadIdx.x >= step ? sums[threadIdx.x - step] : 0;
            __syncthreads();
            sums[threadIdx.x] += before;
        }
        x[threadIdx.x] = sums[threadIdx.x] + 1000 * __syncthreads_count(threadIdx.x % 2);
    }"""
    x = noise(128)
    assert run(source, 1, 128, x, 41)[0].tolist() == [*np.cumsum(x[:41]) + 20_000, *x[41:]]


def test_named_barriers_pair_producers_with_consumers(run):
    source = """__global__ void k(int* out) {
        __shared__ int box[32];
        for (int turn = 0; turn < 5; ++turn)
            if (threadIdx.x >= 64) {
                box[threadIdx.x % 32] = turn * threadIdx.x;
                asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
            } else if (threadIdx.x < 32) {
                asm volatile("bar.sync 1, 64;" ::: "memory");
                out[threadIdx.x] += box[31 - threadIdx.x];
                asm volatile("bar.arrive 2, 64;" ::: "memory");
            }
    }"""
    assert run(source, 1, 96, zeros(32))[0].tolist() == [10 * (95 - t) for t in range(32)]


@pytest.mark.parametrize("space", ["__shared__ int", "int&"])
def test_a_lock_is_taken_inside_a_warp(run, space):
    source = f"""__global__ void k(int* words) {{
        {space} lock {"= words[0]" * ("&" in space)};
        if ({"threadIdx.x == 0" if "shared" in space else "0"}) lock = 0;
        __syncthreads();
        for (int turn = 0; turn < 3; ++turn) {{
            while (atomicCAS(&lock, 0, 1))
                while (*(volatile int*)&lock) {{}}
            __threadfence();
            *(volatile int*)&words[1] += 1;
            __threadfence();
            atomicExch(&lock, 0);
            __syncthreads();
            if (*(volatile int*)&words[1] < (turn + 1) * blockDim.x) words[2] = 1;
        }}
    }}"""
    blocks = 1 if "shared" in space else 4
    assert run(source, blocks, 70, zeros(3))[0].tolist() == [0, 210 * blocks, 0]


def test_a_warp_waits_for_a_later_one_and_a_lane_for_the_next(run):
    source = """__global__ void k(int* out) {
        __shared__ volatile int turn;
        turn = blockDim.x - 1;
        __syncthreads();
        while (turn != threadIdx.x) {}
        out[threadIdx.x] = atomicAdd(out + blockDim.x, 1);
        __threadfence_block();
        turn = threadIdx.x - 1;
    }"""
    assert run(source, 1, 64, zeros(65))[0].tolist() == [*range(63, -1, -1), 64]


def test_a_warp_sums_in_lockstep(run):
    source = """__global__ void k(const int* x, int* out) {
        __shared__ volatile int s[64];
        s[threadIdx.x] = x[threadIdx.x], s[threadIdx.x + 32] = 0;
        for (int step = 16; step; step /= 2) s[threadIdx.x] += s[threadIdx.x + step];
        *out = s[0];
    }"""
    assert run(source, 1, 32, noise(32), zeros(1))[1] == noise(32).sum()


def test_lanes_that_do_not_exist_add_nothing_to_a_shuffled_sum(run):
    source = """__global__ void k(int* out) {
        int sum = threadIdx.x + 1;
        for (int step = warpSize / 2; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
        if (threadIdx.x == 0) *out = sum;
    }"""
    assert run(source, 1, 20, zeros(1))[0] == 210


def test_atomics_from_many_blocks_add_up(run):
    source = """#include <cuda_fp16.h>
    __global__ void k(const int* x, int* counts, float* sums, double* total, half* ones, int* tickets, float* peak) {
        __shared__ int local[16];
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (threadIdx.x < 16) local[threadIdx.x] = 0;
        __syncthreads();
        atomicAdd(local + x[i], 1), atomicAdd(sums + x[i], 0.5f), atomicAdd(total, x[i]);
        tickets[1 + atomicAdd(tickets, 1)] = i;
        if (threadIdx.x < 8) atomicAdd(ones + threadIdx.x % 2, half(1));
        for (int seen = __float_as_int(*peak), known = ~seen; seen != known;)
            known = seen, seen = atomicCAS((int*)peak, known, __float_as_int(fmaxf(__int_as_float(known), i)));
        __syncthreads();
        if (threadIdx.x < 16) atomicAdd(counts + threadIdx.x, local[threadIdx.x]);
    }"""
    x = noise(200 * 96, high=16)
    outs = (
        zeros(16),
        zeros(16, dtype="f4"),
        zeros(1, dtype="f8"),
        zeros(2, dtype="f2"),
        zeros(x.size + 1),
        zeros(1, dtype="f4"),
    )
    _, counts, sums, total, ones, tickets, peak = run(source, 200, 96, x, *outs)
    assert np.array_equal(counts, np.bincount(x)) and np.array_equal(2 * sums, counts)
    assert (total, *ones, peak) == (x.sum(), 800, 800, x.size - 1)
    assert np.array_equal(np.sort(tickets[1:]), np.arange(x.size))


def test_calls_recursion_pointers_and_local_memory(run):
    source = """struct Mixed { char tag; short parts[3]; double scale; };
    __device__ __noinline__ Mixed step(Mixed m, int at) { m.parts[at] += m.tag; m.scale *= 2; return m; }
    __device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __device__ __noinline__ bool is_odd(int n);
    __device__ __noinline__ bool is_even(int n) { return n == 0 || is_odd(n - 1); }
    __device__ __noinline__ bool is_odd(int n) { return n != 0 && is_even(n - 1); }
    __device__ __noinline__ void depths(int n, int* outer) {
        int own[2] = {n, 0};
        if (n) depths(n - 1, own + 1);
        *outer = own[0] + own[1];
    }
    struct Shape { __device__ virtual int sides() const { return 0; } };
    struct Square : Shape { __device__ int sides() const override { return 4; } };
    __device__ int twice(int n) { return 2 * n; }
    __device__ int (*table[2])(int) = {twice, fibonacci};
    __global__ void k(int (*out)[7]) {
        const int t = threadIdx.x;
        int* mine = out[t], squares[16];
        const Mixed m = step({char(-t), {1, 2, 3}, 1.5}, t % 3);
        Shape round; Square square;
        Shape* volatile shape = t % 2 ? &square : &round;
        for (int i = 0; i < 16; ++i) squares[(i + t) % 16] = i * i;
        mine[0] = m.parts[0] + m.parts[1] + m.parts[2] + m.scale, mine[1] = fibonacci(t % 10), mine[2] = is_even(t % 9);
        depths(t % 5, mine + 3);
        mine[4] = shape->sides(), mine[5] = table[t % 2](7), mine[6] = squares[3];
    }"""
    fibonacci = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]
    expected = [
        [
            9 - t,
            fibonacci[t % 10],
            t % 9 % 2 == 0,
            sum(range(t % 5 + 1)),
            t % 2 * 4,
            14 - t % 2,
            ((3 - t) % 16) ** 2,
        ]
        for t in range(40)
    ]
    assert run(source, 1, 40, zeros(40, 7))[0].tolist() == expected


def test_a_switch_and_a_jump_into_a_loop(run):
    source = """__global__ void k(int* x) {
        int v = threadIdx.x, turns = 0;
        if (v % 3 == 0) goto inside;
        while (v < 100) {
            switch (v % 7) { case 0: v += 11; break; case 1: v *= 2; continue; case 2: v += 3; case 3: ++v; break; case 4: v += 9; break; case 5: v += 21; break; }
            inside: v += 2, ++turns;
        }
        x[threadIdx.x] = 1000 * turns + v;
    }"""

    def expected(v):
        turns = int(v % 3 == 0)
        v += 2 * turns
        while v < 100:
            v, turns = (2 * v, turns) if v % 7 == 1 else (v + (11, 0, 4, 1, 9, 21, 0)[v % 7] + 2, turns + 1)
        return 1000 * turns + v

    assert run(source, 1, 64, zeros(64))[0].tolist() == list(map(expected, range(64)))


def test_cooperative_groups(run):
    source = """#include <cooperative_groups.h>
    #include <cooperative_groups/memcpy_async.h>
    #include <cooperative_groups/reduce.h>
    #include <cooperative_groups/scan.h>
    namespace cg = cooperative_groups;
    __global__ void k(const int* given, int (*out)[128]) {
        __shared__ int x[128];
        auto block = cg::this_thread_block();
        cg::memcpy_async(block, x, given, sizeof x);
        cg::wait(block);
        const int t = threadIdx.x, v = x[t];
        out[0][t] = cg::reduce(cg::tiled_partition<8>(block), v, cg::plus<int>());
        out[1][t] = cg::reduce(cg::tiled_partition<64>(block), float(v), cg::greater<float>());
        out[2][t] = cg::inclusive_scan(cg::tiled_partition<32>(block), v);
        auto alike = cg::labeled_partition(cg::tiled_partition<32>(block), v % 3);
        out[3][t] = cg::reduce(alike, 1.f, cg::plus<float>());
    }"""
    x = noise(128)
    _, out = run(source, 1, 128, x, zeros(4, 128))
    labels = x.reshape(4, 32) % 3
    assert np.array_equal(out[0], x.reshape(-1, 8).sum(1).repeat(8))
    assert np.array_equal(out[1], x.reshape(-1, 64).max(1).repeat(64))
    assert np.array_equal(out[2], x.reshape(-1, 32).cumsum(1).ravel())
    assert np.array_equal(out[3], (labels[:, None] == labels[:, :, None]).sum(2).ravel())


def test_cub(run):
    source = """#include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    __global__ void k(int (*x)[2], float* sums, float* total) {
        int items[2] = {x[threadIdx.x][0], x[threadIdx.x][1]};
        cub::BlockRadixSort<int, 128, 2>().Sort(items);
        x[threadIdx.x][0] = items[0], x[threadIdx.x][1] = items[1];
        cub::BlockScan<float, 128>().InclusiveSum(items[0], sums[threadIdx.x]);
        const float sum = cub::BlockReduce<float, 128>().Sum(items[1]);
        if (threadIdx.x == 0) *total = sum;
    }"""
    x = noise(256, high=9999) - 5000
    ordered, sums, total = run(source, 1, 128, x, zeros(128, dtype="f4"), zeros(1, dtype="f4"))
    assert np.array_equal(ordered, np.sort(x))
    assert np.array_equal(sums, ordered[::2].cumsum()) and total == ordered[1::2].sum()


def test_barriers_in_memory_and_copies_with_zero_fill(run):
    source = """#include <cuda/barrier>
    #include <cuda_pipeline.h>
    __global__ void k(const int4* x, int4* out) {
        #pragma nv_diag_suppress static_var_with_dynamic_init
        __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
        __shared__ int4 staged[96];
        if (threadIdx.x == 0) init(&barrier, blockDim.x);
        __syncthreads();
        for (int turn = 0; turn < 3; ++turn) {
            __pipeline_memcpy_async(staged + threadIdx.x, x + threadIdx.x, 16, 4);
            __pipeline_commit(), __pipeline_wait_prior(0);
            barrier.wait(barrier.arrive());
            out[threadIdx.x] = staged[95 - threadIdx.x];
            barrier.arrive_and_wait();
        }
    }"""
    x = noise(96, 4)
    assert np.array_equal(run(source, 1, 96, x, x + 1)[1], x[::-1] * [1, 1, 1, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_math_library(run, dtype):
    names = ["exp", "log", "sin", "cos", "tan", "tanh", "sqrt", "cbrt", "log1p", "expm1", "atan"]
    calls = "".join(f"y[{place}][threadIdx.x] = {name}(x[threadIdx.x]);" for place, name in enumerate(names))
    kind = "float" if dtype == "float32" else "double"
    source = f"__global__ void k(const {kind}* x, {kind} (*y)[64]) {{ {calls} }}"
    x = np.geomspace(1e-6, 1e9, 64).astype(dtype)
    with np.errstate(over="ignore"):
        expected = [
            getattr(np, name.replace("atan", "arctan"))(x.astype("longdouble")).astype(dtype)
            for name in names
        ]
    assert np.allclose(
        run(source, 1, 64, x, zeros(len(names), 64, dtype=dtype))[1], expected, 5 * np.finfo(dtype).eps, 0
    )


def test_a_kernel_prints_and_allocates(device):
    source = r"""__global__ void k() {
        int* own = new int(threadIdx.x);
        if (threadIdx.x == 2) printf("%s %3d|%-4.1f|%lld %c %#x 100%%\n", "thread", *own, 1.5f, 1ll << 40, 'z', 255);
        delete own;
    }"""
    script = f"dev = rt.device({device.type!r})\ndev.stream().launch(dev.compile({source!r}).kernel('k'), 1, 32)\ndev.synchronize()"
    assert run_script(script) == "thread   2|1.5 |1099511627776 z 0xff 100%"

"""Lanes meet by any path, warps keep in step, and branchy code stays small."""

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.cpu import module
from infinirt_core.backends.cpu.compiler import kernel, meetings
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.cpu.compiler.translation import translate


def launch(cpu, source, threads, *args, size=None):
    """The kernel `k` takes its output first."""
    out, stream = cpu.zeros(size or threads, "uint32"), cpu.stream()
    stream.launch(cpu.compile(source).kernel("k"), 1, threads, out, *args)
    stream.synchronize(timeout=20)
    return out.numpy().tolist()


def translated(cpu, source):
    compiled = cpu.compile(source)
    known = set(module.owners)
    compiled.kernel("k")
    ((_, unit, symbol),) = (module.owners[each] for each in module.owners.keys() - known)
    return translate(unit, symbol, ThreadLayout("rows"), frozenset())


def accepted_draws(thread, count):
    value, kept = thread * 2654435761 % 2**32, []
    while len(kept) < count:
        value = (value * 1664525 + 1013904223) % 2**32
        if value >> 30:
            kept.append(value)
    return kept


EXCHANGES = {
    "barrier": "s[t] = v; __syncthreads(); sum += s[t ^ 31]; __syncthreads();",
    "syncwarp": "s[t] = v; __syncwarp(); sum += s[t ^ 31]; __syncwarp();",
    "shuffle": "sum += __shfl_xor_sync(~0u, v, 31);",
    "two arms": """if (v & 256) { s[t] = v; __syncwarp(); sum += s[t ^ 31]; __syncwarp(); }
        else { s[t] = v; __syncwarp(); asm volatile("// Keeps the arms apart."); sum += s[t ^ 31]; __syncwarp(); }""",
}


@pytest.mark.parametrize("speculates", [True, False])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_lanes_meet_after_an_inner_loop_of_their_own_length(cpu, monkeypatch, exchange, speculates):
    monkeypatch.setattr(kernel, "is_worth_speculating", lambda flow: speculates)
    source = f"""__global__ void k(unsigned* out, int rounds) {{
        __shared__ unsigned s[64];
        unsigned t = threadIdx.x, v = t * 2654435761u, sum = {int(speculates)};
        for (int n = 0; n < rounds; ++n) {{
            do v = v * 1664525u + 1013904223u; while (v >> 30 == 0);
            {EXCHANGES[exchange]}
        }}
        out[t] = sum;
    }}"""
    expected = [(speculates + sum(accepted_draws(t ^ 31, 5))) % 2**32 for t in range(64)]
    assert launch(cpu, source, 64, 5) == expected


def test_lanes_meet_at_different_depths_of_a_recursion(cpu):
    source = """__device__ __noinline__ unsigned descend(unsigned depth, unsigned v) {
        return depth ? descend(depth - 1, v + 100) % 9973 * 2 : __shfl_xor_sync(~0u, v, 1);
    }
    __global__ void k(unsigned* out) { out[threadIdx.x] = descend(threadIdx.x % 3, threadIdx.x); }"""
    assert launch(cpu, source, 64) == [((t ^ 1) + (t ^ 1) % 3 * 100) << t % 3 for t in range(64)]


def test_a_barrier_awaits_lanes_that_are_on_their_way_out(cpu):
    source = """__global__ void k(unsigned* out, int rounds) {
        __shared__ unsigned gone;
        if (threadIdx.x == 0) gone = 0;
        __syncthreads();
        _Pragma("unroll 1") for (int n = 0; n < rounds; ++n) {
            if (threadIdx.x == n + 1) { atomicAdd(&gone, 1); return; }
            __syncthreads();
            if (threadIdx.x == 0) out[n] = gone;
            __syncthreads();
        }
    }"""
    assert launch(cpu, source, 32, 4, size=4) == [1, 2, 3, 4]


def test_tiles_of_a_warp_take_a_lock_in_turn_and_shuffle_while_they_hold_it(cpu):
    source = """__global__ void k(unsigned* out, int rounds) {
        __shared__ unsigned lock, total;
        const unsigned t = threadIdx.x, tile = 255u << (t & 24);
        if (t == 0) lock = total = 0;
        __syncthreads();
        _Pragma("unroll 1") for (int n = 0; n < rounds; ++n) {
            if (t % 8 == 0) while (atomicCAS(&lock, 0, 1)) {}
            __syncwarp(tile);
            const unsigned seen = __shfl_sync(tile, *(volatile unsigned*)&total, 3, 8);
            if (t % 8 == 0) { *(volatile unsigned*)&total = seen + 1; __threadfence_block(); atomicExch(&lock, 0); }
        }
        __syncthreads();
        out[t] = total;
    }"""
    assert launch(cpu, source, 64, 3) == [24] * 64


@pytest.mark.parametrize(
    "code",
    [
        "if (t % 2) { out[t] = 1; __syncthreads(); out[0] = 2; } else { __syncthreads(); atomicAdd(out, 3); }",
        "if (t % 2) out[t] = __syncthreads_count(t > 9); else { __syncthreads(); atomicAdd(out, 3); }",
        """_Pragma("unroll 1") for (int i = 0; i < 3 + t % 5; ++i) { out[t] += i; __syncthreads(); }
        out[t] *= 3; __syncthreads();""",
    ],
    ids=["two arms", "counting", "loop"],
)
def test_lanes_at_different_barriers_raise(cpu, code):
    with pytest.raises(rt.DeviceError, match=r"k at kernel.cu:[23]: .* wait at this barrier .* thread \("):
        launch(cpu, f"__global__ void k(unsigned* out) {{ const int t = threadIdx.x;\n{code} }}", 64)


def test_a_barrier_that_only_common_iterations_reach_gives_the_right_sums_or_raises(cpu):
    """NVRTC unrolls this so that lanes come to different copies of the barrier, and a GPU hangs."""
    source = """__global__ void k(unsigned* out, int rounds) {
        __shared__ int s[64];
        int t = threadIdx.x, sum = 0;
        s[t] = t;
        __syncthreads();
        for (int i = 0; i < rounds + t % 5; ++i) {
            sum += s[(t + 1) % blockDim.x];
            if (i < rounds) { __syncthreads(); s[t] += 1; __syncthreads(); }
        }
        out[t] = sum;
    }"""
    try:
        outcome = launch(cpu, source, 64, 3)
    except rt.DeviceError as error:
        outcome = "wait at this barrier" in str(error)
    assert outcome in (True, [sum((t + 1) % 64 + min(i, 3) for i in range(3 + t % 5)) for t in range(64)])


WORK = {
    "loop": "for (int i = t; i < n; i += 128) best = max(best, (i ^ last) * 31 % 1009);",
    "unrolled": '_Pragma("unroll") for (int i = 0; i < 64; ++i) best = max(best, (128 * i + t ^ last) * 31 % 1009);',
}


def furthest_points(work, barrier=""):
    return f"""__global__ void k(unsigned* out, int n) {{
        __shared__ int winner[128];
        int t = threadIdx.x, last = 0;
        _Pragma("unroll 1") for (int r = 0; r < 6; ++r) {{
            int best = 0;
            {WORK[work]}
            winner[t] = best + last * t % 7;
            __syncthreads();
            for (int s = 64; s; s /= 2) {{
                if (t < s) winner[t] += winner[t + s];
                __syncthreads();
            }}
            last = winner[0];
            {barrier}
            if (t == 0) out[r] = last;
        }}
    }}"""


@pytest.mark.parametrize("work", WORK)
def test_no_warp_overwrites_what_the_others_are_to_read_long_before(cpu, work):
    expected, indices = [0], np.arange(8192).reshape(64, 128)
    for _ in range(6):
        best = ((indices ^ expected[-1]) * 31 % 1009).max(0)
        expected.append(int((best + expected[-1] * np.arange(128) % 7).sum()))
    assert launch(cpu, furthest_points(work), 128, 8192, size=6) == expected[1:]


def test_checking_mode_names_the_race_that_warps_in_step_hide(cpu):
    with rt.checking(), pytest.raises(rt.Error, match=r"has a race: it writes byte 0 of shared memory"):
        launch(cpu, furthest_points("loop"), 128, 8192, size=6)


def test_a_well_synchronised_kernel_neither_yields_nor_parks(cpu, monkeypatch):
    source = furthest_points("loop", "__syncthreads();")
    text = translated(cpu, source).text
    monkeypatch.setattr(kernel, "keep_warps_in_step", lambda flow, mentions: None)
    monkeypatch.setattr(meetings, "_add_meetings", lambda flow, divergence: False)
    assert translated(cpu, source).text == text


CASES = {
    "switch": "case {i}: v = v * {odd} + out[{i}]; out[99 + t] ^= {odd}; break;",
    "fall through": "case {i}: v = v * {odd} + out[{i}]; out[99 + t] ^= {odd};",
    "leave": "case {i}: v = v * {odd} + out[{i}]; if (v % 8 == 0) {{ out[200 + {i} * t] = v; return; }} break;",
    "syncwarp": "case {i}: out[99 + t] ^= {odd}; __syncwarp(255u << (t & 24)); v = v * {odd} + out[{i}]; break;",
}


def interpreter(case, count):
    cases = "\n".join(CASES[case].format(i=i, odd=2 * i + 3) for i in range(count))
    return f"""__global__ void k(unsigned* out, int steps) {{
        unsigned t = threadIdx.x, v = t;
        for (int i = 0; i < steps; ++i) switch ((t / 8 * 5 + i * 7) % {count + 1}) {{ {cases} }}
        out[64 + t] = v;
    }}"""


@pytest.mark.parametrize("case", CASES)
def test_code_grows_as_a_switch_does(cpu, case):
    small, large = (translated(cpu, interpreter(case, count)).text.count("\n") for count in (16, 64))
    assert large < 5 * small


def test_lanes_that_wait_at_many_blocks_all_run(cpu):
    exits = "".join(
        f"if (v % 23 == {i}) {{ out[t] = v * {i + 2}; atomicAdd(out + {32 + i}, 1); return; }}"
        for i in range(12)
    )
    source = f"""__global__ void k(unsigned* out) {{
        for (unsigned t = threadIdx.x, v = t;; v = v * 5 + 1) {{ __syncwarp(1u << t); {exits} }}
    }}"""
    expected = [0] * 44
    for t in range(32):
        value = t
        while value % 23 >= 12:
            value = (value * 5 + 1) % 2**32
        expected[t] = value * (value % 23 + 2) % 2**32
        expected[32 + value % 23] += 1
    assert launch(cpu, source, 32, size=44) == expected

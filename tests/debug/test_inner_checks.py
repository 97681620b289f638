"""Checking mode inside the CPU's kernels."""

import mmap

import numpy as np
import pytest

import infinirt_core as rt

PARTIAL = "barrier that only part of the block reaches"


def check(cpu, code, *declared, threads=64):
    source = f"__global__ void k(int* x, int* y, int n) {{ __shared__ int s[64]; const int t = threadIdx.x;\n{code} }}"
    kernel = cpu.compile(source).kernel("k", *declared)
    # A fault names the nearest argument, so the two lie further apart than any overrun reaches.
    pages = np.frombuffer(mmap.mmap(-1, 1 << 20), "int32")
    x, y = rt.from_dlpack(pages[:128]), rt.from_dlpack(pages[-1024:][:64])
    with rt.checking():
        cpu.stream().launch(kernel, 1, threads, x[:64], y, 40)
    return y.numpy()


@pytest.mark.parametrize(
    ("code", "cause", "thread"),
    [
        ("y[t] = x[t + 100];", "reads outside argument 0, at byte 512", 28),
        ("y[t + n] = 1;", "writes outside argument 1, at byte 256", 24),
        ("atomicAdd(y + n + 24, 1);", "writes outside argument 1", 0),
        ("y[t] = *(int*)((char*)x + n + 1);", "not aligned", 0),
        ("s[t + n] = 1; __syncthreads(); y[t] = s[t];", "writes outside shared memory, at byte 256", 24),
        (
            "s[t] = t; y[t] = s[63 - t];",
            "race: it writes byte 128 of shared memory, which thread 31 reads",
            32,
        ),
        ("s[t] = t; y[t] = s[t ^ 1];", "race: it reads byte 4 of shared memory, which thread 1 writes", 0),
        ("s[t / 40] = t; __syncthreads(); y[t] = s[n];", "race: it writes", 1),
        (
            "s[t] = t; __syncthreads(); y[t] = s[n]; s[t] = 0; __syncthreads(); y[t] += s[1];",
            "race: it writes byte 160",
            40,
        ),
        ("if (t < n) __syncthreads(); y[t] = 1;", PARTIAL, 40),
        ("if (t >= 32) __syncthreads(); y[t] = 1;", PARTIAL, 32),
        (
            'if (t < 32) { y[t] = 1; __syncthreads(); y[t] += x[n]; }\nelse { asm volatile("barrier.sync 0;"); x[t] = 2; }',
            PARTIAL,
            32,
        ),
        ("for (int i = t; i < n + 50; i += 64) { ++y[t]; __syncthreads(); } x[t] = 1;", PARTIAL, None),
    ],
)
def test_a_fault_names_its_line_and_thread(cpu, code, cause, thread):
    place = "" if thread is None else rf".*thread \({thread}, 0, 0\)"
    with pytest.raises(rt.CheckError, match=rf"k at kernel\.cu:2 .*{cause}{place}"):
        check(cpu, code)


def test_a_declaration_narrows_what_may_be_read(cpu):
    assert not check(cpu, "y[t] = x[t + n];").any()
    with pytest.raises(rt.CheckError, match="reads outside argument 0, at byte 256"):
        check(cpu, "y[t] = x[t + n];", rt.In, rt.Out, "int32")


@pytest.mark.parametrize(
    "code",
    [
        "s[t] = 1; __syncthreads(); y[t] = s[63 - t];",
        "s[t] = 1; __syncwarp(); y[t] = s[t ^ 1];",
        "volatile int* v = s; v[t] = 1; y[t] = v[t ^ 1];",
        "s[n] = 1; __syncthreads(); y[t] = s[n];",
        "s[t] = 0; __syncthreads(); atomicAdd(s, 1); __syncthreads(); y[t] = s[0] / 64;",
        "y[t] = 1; if (t >= n) return; s[t] = 1; __syncthreads(); y[t] = s[n - 1 - t];",
        "int own[64]; for (int i = 0; i < 64; ++i) own[i] = i + x[i]; y[t] = own[n - 39];",
        "static __device__ int table[64] = {0, 1}; y[t] = table[n - 39];",
    ],
)
def test_sound_kernels_pass(cpu, code):
    assert (check(cpu, code) == 1).all()


def copying(source, size, length=""):
    """Code for a `cp.async` to a thread's own 16 bytes of shared memory, which it then adds up."""
    return f"""__shared__ int4 own[64]; own[t] = {{}}; __syncwarp(); asm volatile( \
        "cp.async.ca.shared.global [%0], [%1], {size}{", %2" * bool(length)}; cp.async.wait_all;" \
        :: "r"((int)__cvta_generic_to_shared(own + t)), "l"({source}), "r"({length or 0}) : "memory"); \
        y[t] = own[t].x + own[t].y + own[t].z + own[t].w + 1;"""


def wmma(access):
    """Code with an accumulator in `{a, ..., h}`. Its rows of 16 words take a stride of n - 24."""
    return f"""asm volatile("{{ .reg .b32 a, b, c, d, e, f, g, h; {access}, %1; }}" \
        :: "l"(x), "r"(n - 24) : "memory");"""


def rows(access):
    """Code for two matrices, whose rows start at the byte 128 of shared memory."""
    return f"""asm volatile("{{ .reg .b32 a, b; {access}; }}" \
        :: "r"((int)__cvta_generic_to_shared(s + n - 8 + 4 * t)) : "memory");"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("((char*)y)[((long*)x)[t] + 7 * n] = 1;", "writes outside argument 1, at byte 280"),
        (copying("x + 4 * t", 16), "reads outside argument 0, at byte 512"),
        (copying("x + 4 * t", 16, "n - 24"), "reads outside argument 0, at byte 512"),
        (copying("x + 100 * n", 8, "n - 37"), "reads outside argument 0, at byte 16000"),
        (copying("x + 1", 16, "n - 24"), "not aligned to its 16 bytes"),
        (
            wmma("wmma.load.c.sync.aligned.row.m16n16k16.s32 {a, b, c, d, e, f, g, h}, [%0]"),
            "reads outside argument 0, at byte 512",
        ),
        (
            wmma("wmma.store.d.sync.aligned.col.m16n16k16.s32 [%0], {a, b, c, d, e, f, g, h}"),
            "writes outside argument 0",
        ),
        (
            rows("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {a, b}, [%0]"),
            "reads outside shared memory, at byte 256",
        ),
        (
            rows("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {a, b}"),
            "writes outside shared memory, at byte 256",
        ),
        ("y[t] = ((int**)x)[0][(long)n << 36];", "reads through a wild pointer, 0xa0000000000"),
        ("((int**)x)[0][(long)n << 36] = 1;", "writes through a wild pointer"),
        (
            'asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(n << 24));',
            "writes outside shared memory",
        ),
    ],
)
def test_every_kind_of_access_is_checked(cpu, code, cause):
    with pytest.raises(rt.CheckError, match=cause):
        check(cpu, code)


def test_what_cp_async_fills_with_zeros_may_lie_anywhere(cpu):
    assert (check(cpu, copying("x + 4 * t", 16, "t < 32 ? 16 : 0")) == 1).all()


def test_an_address_from_memory_may_be_used_as_its_pages_allow(cpu):
    source = "__global__ void k(int** table, int at) { table[at][0] = table[1 - at][0] + 1; }"
    kernel, y = cpu.compile(source).kernel("k"), cpu.zeros(1, "int32")
    read_only = np.frombuffer(mmap.mmap(-1, 4, prot=mmap.PROT_READ), "int32")
    table = cpu.asarray([y._address, read_only.ctypes.data], "uint64")
    with rt.checking():
        cpu.stream().launch(kernel, 1, 1, table, 0)
    assert y.numpy() == 1
    with pytest.raises(rt.CheckError, match="writes through a wild pointer"), rt.checking():
        cpu.stream().launch(kernel, 1, 1, table, 1)

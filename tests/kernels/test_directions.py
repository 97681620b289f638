"""What the code shows of a kernel's reads and writes, and what follows from that in a graph."""

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.cpu.module import compiler
from infinirt_core.backends.ptx.unit import compile_unit, read_ptx
from infinirt_core.backends.rtc.compiler import Source

T = "threadIdx.x"
SLOW = "__global__ void slow(unsigned* x, int n) { unsigned v = x[threadIdx.x]; while (n--) v = v * 1664525u + (v >> 13) + 1; x[threadIdx.x] = v; }"


def facts(body, params="float* a, float* b, char* c, size_t n", before=""):
    source = f'{before}\nextern "C" __global__ void k({params}) {{ {body} }}'
    return compile_unit(compiler(), Source(source, "k.cu")).describe("k")


def letters(kernel):
    return "".join("-RWX"[each.reads + 2 * each.writes] for each in kernel.params)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"b[{T}] = a[n] + c[n];", "RWR-"),
        ("atomicAdd(b, *a);", "RX--"),
        ("for (float* p = a; p < a + n; ++p) *b++ = *p;", "RW--"),
        ("*(n ? a : b) = 1;", "WW--"),
        (
            f"const float* bias = a ? a + n : nullptr; for (int i = 0; i < *c; ++i) b[i] = bias ? bias[i * {T}] : 0;",
            "RWR-",
        ),
        (f"__shared__ float s[32]; s[{T}] = a[{T}]; __syncthreads(); *b = s[n];", "RW--"),
        ("b[((long*)c)[n]] = 1;", "-WR-"),
        (f"for (float* p = a + {T}; p < a + n; p += blockDim.x) b[p - a] = *p;", "XW--"),
        ("*(c - (size_t)c % 16 + n) = 1;", "--W-"),
        ("move(b + n, a);", "RW--"),
        ("assert(*a > 0);", "R---"),
        (
            'asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @ p st.global.b32 [ %0 + 4 ], %1;}" :: "l"(a), "r"(int(n)));',
            "W---",
        ),
        (
            '__shared__ float s[4]; asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(int(__cvta_generic_to_shared(s))), "l"(a));',
            "R---",
        ),
        (f"__shared__ volatile float s[64]; s[{T}] = *a; *b = s[{T} + 1];", "RW--"),
    ],
)
def test_directions_come_from_the_code(body, expected):
    kernel = facts(
        body, before="__device__ __noinline__ void move(float* to, const float* from) { *to = *from; }"
    )
    assert (letters(kernel), kernel.opaque, kernel.stateful) == (expected, "", False)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("**(float**)c = 1;", "from memory"),
        ("*(float*)n = 1;", "from an integer"),
        (
            f"for (char* p = c + {T}; p < (char*)b; p += blockDim.x) ((char*)n)[p - c] = *p;",
            "from an integer",
        ),
        ("((char*)n)[(char*)b - c] = 1;", "from an integer"),
        ("((char*)n)[c - *(char**)a] = 1;", "from an integer"),
        ("c[((long*)a)[n]] = 1;", "offset in bytes"),
        ("(*(char**)a)[(char*)b - c] = 1;", "from memory"),
        ("((char*)n)[(size_t)c & 15] = 1;", "from an integer"),
        ("((char*)n)[(size_t)c & blockDim.x] = 1;", "from an integer"),
        ("((char*)n)[(size_t)c + (size_t)b * *(int*)a] = 1;", "from an integer"),
        ("*(*c ? a : (float*)n) = 1;", "from an integer"),
        (f"__shared__ float* s[2]; s[{T}] = a; __syncthreads(); *s[n] = 1;", "from memory"),
        ("*a = tex1Dfetch<float>(n, 0);", "texture"),
        ("surf1Dwrite(1, n, 0);", "surface"),
        ("*(volatile float*)a = 1;", "volatile"),
        ("atomicAdd_system(a, 1);", "system"),
        ("*a = 1; __threadfence_system();", "system"),
        ("*a = clock64();", "timer"),
        ("(*(void (**)())c)();", "indirect call"),
        ('asm volatile("st.global.b32 [%0 + 2 * 2], 1;" :: "l"(a));', "not understood"),
        ('asm volatile("discard.global.L2 [%0], 128;" :: "l"(a));', "not known"),
        ("*sides[n] = 1;", "from memory"),
    ],
)
def test_what_cannot_be_followed_is_opaque(body, cause):
    before = "__device__ float ping, pong; __constant__ float* const sides[2] = {&ping, &pong};"
    assert cause in facts(body, before=before).opaque


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ("*a = sinf(*b);", (False, False)),
        ("*a = taps[n];", (True, False)),
        ("total += *a;", (True, True)),
        ("*(void**)c = (void*)bump;", (True, True)),
        ("*(void**)c = &total;", (True, True)),
        ('printf("%d", 1);', (True, True)),
    ],
)
def test_a_modules_state_is_followed(body, state):
    before = (
        "__constant__ float taps[4]; __device__ float total; __device__ __noinline__ void bump() { ++total; }"
    )
    kernel = facts(body, before=before)
    assert (kernel.stateful, kernel.changes_state) == state


def test_a_pointer_that_is_stored_promises_nothing(device):
    kernel = device.compile("__global__ void k(float* x, float** table) { *table = x + 1; }").kernel("k")
    assert kernel.params == (rt.Ptr, rt.Out)


def test_an_in_that_is_written_raises(device):
    module = device.compile("__global__ void k(float* x, float* y, int n) { *x = 1; *(n ? x : y) += 2; }")
    with pytest.raises(
        rt.ArgumentTypeError, match=r"parameter 0 \(float\* x\) of k was declared In, but the kernel writes"
    ):
        module.kernel("k", rt.In, rt.InOut, "int32")
    assert module.kernel("k", rt.InOut, rt.In, "int32").params[1] is rt.In


FOREIGN = """.version 8.0
.target sm_80
.address_size 64
.visible .entry add(.param .u64 %s from, .param .u64 %s to, .param .u64 skip, .param .u32 n) .reqntid 32 {
    .reg .b64 %%rd<5>; .reg .b32 %%r<4>; .reg .pred %%p<2>;
    ld.param.u64 %%rd1, [from]; ld.param.u64 %%rd2, [to]; ld.param.u64 %%rd3, [skip]; ld.param.u32 %%r2, [n];
    mov.u32 %%r1, %%tid.x; setp.lt.s32 %%p1, %%r1, %%r2;
    shl.b64 %%rd4, %%rd3, 2; add.s64 %%rd1, %%rd1, %%rd4;
    mad.wide.s32 %%rd1, %%r1, 4, %%rd1; mad.wide.s32 %%rd2, %%r1, 4, %%rd2;
    mov.u32 %%r3, 0x0;
    @%%p1 ld.global.b32 { %%r3 }, [ %%rd1 + 0 ];
    add.s32 %%r3, %%r3, 1;
    @%%p1 st.global.b32 [ %%rd2 + 0 ], { %%r3 };
    ret;
}"""


@pytest.mark.parametrize("mark", ["", ".ptr .global .align 1"])
def test_other_compilers_ptx_needs_no_declarations(device, stream, mark):
    add = device.load(FOREIGN % (mark, mark)).kernel("add")
    x, outs = device.asarray(np.arange(40, dtype="int32")), [device.zeros(32, "int32") for _ in range(4)]
    with stream.capture() as graph:
        for skip, out in enumerate(outs):
            stream.launch(add, 1, 32, x, out, skip, 30)
    graph.launch(stream)
    assert add.params[:2] == (rt.In, rt.Out)
    assert "the longest chain has 1 of the 4" in graph.explain()
    assert outs[3].numpy()[[0, 29, 30]].tolist() == [4, 33, 0]
    with pytest.raises(rt.ArgumentError, match=r"blocks of \(32, 1, 1\)"):
        stream.launch(add, 1, 16, x, outs[0], 0, 1)


def test_ptx_that_cannot_be_read_raises():
    with pytest.raises(rt.CompileError, match="does not end"):
        read_ptx((FOREIGN % ("", ""))[:-1].encode())


def replays(stream, step, watched):
    """What each of several replays leaves, and what the calls do."""

    def outcome(run):
        for each in watched:
            stream.fill(each, 0)
        run()
        return [each.numpy().tolist() for each in watched]

    with stream.capture() as graph:
        step()
    return [outcome(lambda: graph.launch(stream)) for _ in range(6)], [outcome(step)] * 6, graph


def test_an_undeclared_pointer_reaches_its_whole_allocation(device, stream):
    module = device.compile(SLOW + "__global__ void beyond(const unsigned* x, unsigned* y) { *y = x[32]; }")
    x, y = device.zeros(64, "uint32"), device.zeros(1, "uint32")

    def step():
        stream.launch(module.kernel("slow", rt.InOut, "int32"), 1, 32, x[32:], 100_000)
        stream.launch(module.kernel("beyond"), 1, 1, x[:1], y)

    replayed, eager, graph = replays(stream, step, [x, y])
    assert replayed == eager and "the longest chain has 2 of the 2" in graph.explain()
    with rt.checking():
        step()
    with stream.capture() as graph:
        stream.launch(module.kernel("slow", rt.InOut, "int32"), 1, 32, x[32:], 100_000)
        stream.launch(module.kernel("beyond"), 1, 1, rt.Param("x"), y)
    graph.launch(stream, x=x[:1])
    assert y.numpy() == x.numpy()[32] and "had an alias" in graph.explain()


@pytest.mark.parametrize("declared", [(), ("uint64", "int64", rt.Out)])
def test_an_address_passed_as_an_integer_keeps_its_place(device, stream, declared):
    module = device.compile(
        SLOW
        + "__global__ void fetch(size_t base, long offset, unsigned* y) { *y = *(unsigned*)(base + offset); }"
    )
    x, y = device.zeros(32, "uint32"), device.zeros(1, "uint32")

    def step():
        stream.launch(module.kernel("slow"), 1, 32, x, 100_000)
        stream.launch(module.kernel("fetch", *declared), 1, 1, x.ptr, 4, y)

    replayed, eager, graph = replays(stream, step, [x, y])
    assert replayed == eager and "from an integer" in graph.nodes[1].opaque


def test_work_on_a_variable_is_ordered_with_its_kernels(device, stream):
    module = device.compile(
        SLOW + "__constant__ unsigned key; __global__ void read(unsigned* y) { *y = key; }"
    )
    x, ys, key = (
        device.zeros(32, "uint32"),
        [device.zeros(1, "uint32") for _ in range(4)],
        module.variable("key"),
    )

    def step():
        for pair in (ys[:2], ys[2:]):
            stream.launch(module.kernel("slow"), 1, 32, x, 50_000)
            stream.copy(key, x[:1].view("uint8"))
            for y in pair:
                stream.launch(module.kernel("read"), 1, 1, y)

    replayed, eager, _ = replays(stream, step, [x, *ys])
    assert replayed == eager and ys[0].numpy() != ys[2].numpy()

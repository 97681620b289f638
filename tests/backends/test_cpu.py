import ctypes
import os
import subprocess

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.cpu.compiler import machine
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.cpu.compiler.machine import MachineTarget, build, host
from infinirt_core.backends.cpu.compiler.translation import translate
from infinirt_core.backends.ptx.unit import read_ptx
from tests.backends.instruction_forms import batches, kernel_text, run
from tests.backends.test_instructions import differences
from tests.support import run_script

MEETING = """
__device__ long seconds() { long now; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); return now / 1000000000; }
// Ends only when `count` blocks are running at once, or after five seconds.
extern "C" __global__ void meet(int* arrived, int* met, int count) {
    atomicAdd(arrived, 1);
    for (const long start = seconds(); atomicAdd(arrived, 0) < count && seconds() < start + 5;) {}
    met[blockIdx.x] = atomicAdd(arrived, 0) >= count;
}"""

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


@needs_two_cores
def test_blocks_run_on_several_cores(cpu):
    meet, met = cpu.compile(MEETING).kernel("meet", rt.InOut, rt.Out, "int32"), cpu.zeros(2, "int32")
    cpu.stream().launch(meet, 2, 1, cpu.zeros(1, "int32"), met, 2)
    assert met.numpy().all()


@needs_two_cores
def test_independent_nodes_run_on_several_cores(cpu):
    meet, stream, other = cpu.compile(MEETING).kernel("meet"), cpu.stream(), cpu.stream()
    arrived, met = cpu.zeros(1, "int32"), cpu.zeros(2, "int32")
    with stream.capture() as graph:
        other.wait(stream.record())
        for each, place in zip((stream, other), met, strict=True):
            each.launch(meet, 1, 1, arrived, place, 2)
        stream.wait(other.record())
    graph.launch(stream)
    assert met.numpy().all()


def test_workers_need_no_gil(cpu):
    source = "__global__ void late(char* out) { for (long start = clock64(); clock64() < start + 20000000;); *out = 1; }"
    flag = cpu.alloc_host(1)
    view = memoryview(flag)
    view[0] = 0
    cpu.stream().launch(cpu.compile(source).kernel("late", rt.Out), 1, 1, flag)
    ctypes.PyDLL(None).usleep(500_000)  # This keeps the GIL.
    assert view[0] == 1


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("*x = tex1Dfetch<float>(1, 0);", r"textures and surfaces \(tex\.1d"),
        ('asm volatile("wgmma.fence.sync.aligned;");', r"warpgroups' matrix instructions \(wgmma"),
        ('asm volatile("barrier.cluster.arrive;");', r"clusters \(barrier\.cluster"),
        ('asm volatile("stacksave.u64 %0;" : "=l"(*(long*)x));', "`stacksave"),
    ],
)
def test_what_needs_a_gpu_is_refused_by_name_and_line(cpu, code, cause):
    with pytest.raises(rt.UnsupportedError, match=f"f at mine.cu:2: the CPU cannot run {cause}"):
        cpu.compile(f"__global__ void f(float* x) {{\n{code} }}", filename="mine.cu").kernel("f")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("assert(is_fine);", "an assertion failed: is_fine"),
        ("if (!is_fine) __trap();", "it trapped"),
        ("if (!is_fine) *x = deep(*x + 100000);", "its calls need more than"),
        ("if (!is_fine) ((void (*)())x)();", "it called an address that is no function's"),
    ],
)
def test_a_failure_names_its_kernel_block_and_thread(cpu, code, cause):
    source = f"""__device__ __noinline__ int deep(int n) {{ return n ? deep(n - 1) % 77 + n : 0; }}
    __global__ void guard(int* x) {{
        const bool is_fine = blockIdx.y != 2 || threadIdx.x != 3 || threadIdx.y != 9;
        {code}
    }}"""
    stream = cpu.stream()
    stream.launch(cpu.compile(source).kernel("guard"), (1, 4), (4, 16), cpu.zeros(1, "int32"))
    with pytest.raises(
        rt.DeviceError, match=rf"guard at kernel.cu:\d: {cause}.*block \(0, 2, 0\), thread \(3, 9, 0\)"
    ):
        stream.synchronize()
    assert np.array_equal(cpu.asarray([1]).numpy(), [1])


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('asm volatile("bar.sync %0, 64;" :: "r"(threadIdx.x / 32));', "can never open"),
        (
            "if (threadIdx.x % 2) *x = __shfl_sync(~0u, *x, 0); else x[1] = __shfl_xor_sync(~0u, x[2] + 1, 1);",
            "two arms",
        ),
    ],
)
def test_what_would_hang_or_go_wrong_raises(cpu, code, cause):
    stream = cpu.stream()
    stream.launch(
        cpu.compile(f"__global__ void f(int* x) {{ {code} }}").kernel("f"), 1, 64, cpu.zeros(4, "int32")
    )
    with pytest.raises(rt.DeviceError, match=cause):
        stream.synchronize(timeout=20)


@pytest.mark.parametrize(
    ("target", "machine_code"),
    [
        (MachineTarget("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c"), 62),
        (MachineTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183),
    ],
    ids=["avx2", "aarch64"],
)
def test_code_builds_for_other_processors(target, machine_code):
    for forms in batches()[::9]:
        text = translate(
            read_ptx(kernel_text(forms).encode()), "forms", ThreadLayout("line"), target.enabled
        ).text
        assert int.from_bytes(build(text, target, False)[18:20], "little") == machine_code


@pytest.mark.skipif("avx2" not in host().enabled, reason="the processor has no AVX2")
def test_code_for_avx2_gives_the_gpus_answers(cpu, monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: MachineTarget(host().triple, "haswell", "+avx2,+fma,+f16c"))
    chosen = [*batches()[::7], *(forms for forms in batches() if "shfl" in forms[0].code)]
    assert [each for forms in chosen for each in differences(forms, run(cpu, forms, 64))] == []


@pytest.mark.parametrize("shift", [-5, -1, 0, 1, 3, 500])
def test_a_threads_own_loop_keeps_its_order_on_overlapping_memory(cpu, shift):
    source = "__global__ void k(const int* x, int* y, int n) { for (int j = 0; j < n; ++j) y[j] = x[j] + 1; }"
    expected = np.arange(1024, dtype="int32") ** 2
    memory = cpu.asarray(expected)
    cpu.stream().launch(cpu.compile(source).kernel("k"), 1, 1, memory[8:], memory[8 + shift :], 499)
    for place in range(8, 8 + 499):
        expected[place + shift] = expected[place] + 1
    assert np.array_equal(memory.numpy(), expected)


def test_an_image_of_the_first_format_loads(cpu, tmp_path):
    """That is a shared object with these exports."""
    (tmp_path / "k.c").write_text("""const char* infinirt_names() { return "ops::put"; }
    const char* infinirt_signature_0() { return "pi84"; }
    int infinirt_body_0(long* slots, unsigned* geometry, long first, long end) {
        for (; first < end; ++first) ((int*)slots[0])[first] = (int)slots[1] * geometry[3];
        return 0;
    }""")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "k.so", "k.c"], cwd=tmp_path, check=True)
    out = cpu.zeros(2, "int32")
    cpu.stream().launch(cpu.load(tmp_path / "k.so").kernel("put", rt.Out, "int32"), 2, 3, out, 7)
    assert out.numpy().tolist() == [21, 21]


def test_a_failed_node_stops_its_graph_and_is_raised(cpu):
    source = 'extern "C" __global__ void f(int* count, int ok) { assert(ok); ++*count; }'
    kernel, stream, count = (
        cpu.compile(source).kernel("f", rt.InOut, "int32"),
        cpu.stream(),
        cpu.zeros(1, "int32"),
    )
    with stream.capture() as graph:
        for number in range(1, 6):
            stream.launch(kernel, 1, 1, count, number != 3)
    graph.launch(stream)
    with pytest.raises(rt.DeviceError, match="assert") as raised:
        stream.synchronize()
    assert not isinstance(raised.value, (rt.WaitTimeoutError, rt.OutOfMemoryError, rt.ResourceLimitError))
    assert count.numpy() == 2


def test_kernels_need_no_system_compiler_and_load_llvm_late():
    script = """
    import sys
    cpu = rt.device("cpu")
    out, was_loaded = cpu.zeros(1, "int32"), "llvmlite" in sys.modules
    cpu.stream().launch(cpu.compile("__global__ void fresh(int* out) { *out = 77; }").kernel("fresh"), 1, 1, out)
    print(was_loaded, out.numpy())
    """
    assert run_script(script, env={"PATH": ""}) == "False [77]"

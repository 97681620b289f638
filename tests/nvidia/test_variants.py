"""What the plugin does to PTX. It needs NVRTC, and no GPU."""

import ctypes
import os
import re
import shutil
import subprocess

import pytest
from infinirt_nvidia import abi, kernels
from infinirt_nvidia.early_reads import params_before_wait
from infinirt_nvidia.relocation import relocate
from infinirt_nvidia.variants import Request, rewrite

import infinirt_core as rt
from infinirt_core.backends.ptx.unit import compile_unit, read_ptx
from infinirt_core.backends.rtc.compiler import Source
from infinirt_core.backends.rtc.nvrtc import find_nvrtc
from infinirt_core.plugin import Wait
from tests.graph.programs import COUNTER, KERNELS

WAIT = "griddepcontrol.wait;"
AWKWARD = r"""#include <cuda_fp16.h>
struct Wide { float a[5]; double b; };
__device__ __noinline__ float deep(const float* __restrict__ x) { return __ldg(x + blockIdx.z) * x[1]; }
extern "C" __global__ void atomic(const float* x, float* sum, half* h) { atomicAdd(sum, *x * 3); atomicAdd(h, h[1] * h[2]); }
extern "C" __global__ void calls(const float* x, float* y, Wide w) { assert(w.b); *y = deep(x) + sinf(w.a[3]); }
extern "C" __global__ void spelled(const int* x, int* y) {
    int v; asm("ld.nc.global.u32 %0, [%1];" : "=r"(v) : "l"(x));
    asm volatile("{.reg .pred p; setp.eq.b32 p, %0, 0; @ p exit;}" :: "r"(v));
    INFINIRT_WAIT();
    __shared__ int s[32]; s[threadIdx.x] = v; __syncthreads(); *y = s[3];
}"""


def unit_of(source):
    return compile_unit(find_nvrtc().for_gpu(90), Source(source, "test.cu"))


def assembled(text):
    """Every variant in these tests goes through ptxas."""
    beside = [
        os.path.join(os.path.dirname(find_nvrtc().path), up) for up in ("../bin", "../../cuda_nvcc/bin")
    ]
    ptxas = shutil.which("ptxas", path=os.pathsep.join([*beside, os.environ["PATH"]]))
    done = subprocess.run(
        [ptxas, "-arch=sm_90a", "-o", "/dev/null", "-"], input=text, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return text


def variant(source, name, merged=False, wait=Wait.NEVER, **options):
    made = rewrite(unit_of(source), name, Request(merged, wait, **options))
    assembled(made.text)
    return made


@pytest.mark.parametrize("name", ["service", "condition"])
def test_the_shipped_kernels_are_built_from_their_source(name):
    shipped, built = (
        (kernels.FOLDER / f"{name}.ptx").read_text(),
        kernels.generate(kernels.FOLDER / f"{name}.cu"),
    )
    if shipped.splitlines()[1] != built.splitlines()[1]:
        pytest.skip(f"they were built by another NVRTC: {shipped.splitlines()[1]}")
    assert shipped == built, "run `python -m infinirt_nvidia.kernels`"


def test_our_constants_are_cudas():
    from cuda.bindings import driver

    enums = [each for each in vars(driver).values() if hasattr(each, "__members__")]
    theirs = vars(driver) | {name: member for each in enums for name, member in each.__members__.items()}
    ours = {
        name: value for name, value in vars(abi).items() if name.startswith("CU") and isinstance(value, int)
    }
    assert len(ours) > 40
    assert ours == {name: int(theirs[name]) for name in ours}


@pytest.mark.parametrize("name", [name for name, each in vars(abi).items() if hasattr(each, "_fields_")])
def test_our_structures_are_cudas(name):
    from cuda.bindings import driver

    ours = getattr(abi, name)()
    # cuda-bindings gives these as objects, not numbers.
    nested = "reserved", "kernelParams", "phGraph", "attrs", "value"
    names = [field for field, _ in ours._fields_ if not field.startswith(nested)]
    for number, field in enumerate(names):
        setattr(ours, field, number % 4 + 1 if field.endswith("Type") else number + 1)
    theirs = getattr(driver, name)(ctypes.addressof(ours))
    assert [int(getattr(theirs, field)) for field in names] == [getattr(ours, field) for field in names]


def test_a_block_runs_two_launches_only_if_its_threads_never_meet():
    assert variant(KERNELS, "mix", merged=True, rows=2).rows == 2
    meeting = 'extern "C" __global__ void f(int* p) { *p = 1; __syncthreads(); ++*p; }'
    assert variant(meeting, "f", merged=True, rows=2).rows == 1


def test_a_variant_signals_only_when_asked():
    texts = [variant(KERNELS, "mix", wait=Wait.AT_ENTRY, signals=signals).text for signals in (True, False)]
    assert ["launch_dependents" in text for text in texts] == [True, False]


def test_an_inserted_wait_comes_before_every_access():
    assert "ld.global.nc" in variant(KERNELS, "mix").text
    before, _, after = variant(KERNELS, "mix", wait=Wait.AT_ENTRY).text.partition(WAIT)
    assert not re.search(r"(ld|st)\.global", before)
    assert "ld.global" in after
    assert "ld.global.nc" not in after


def test_a_placed_wait_reports_the_reads_before_it():
    text, early_params, _ = variant(KERNELS, "late", wait=Wait.AS_PLACED)
    assert early_params == {0}
    assert "ld.global.nc" not in text.partition(WAIT)[2]
    assert text.count(WAIT) == 2, "a thread that leaves early must wait too"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("WAIT *y = *x * *w;", set()),
        ("float weight = *(volatile float*)w; WAIT *y = *x * weight;", {0}),
        ("WAIT *y = __ldg(x);", {1}),  # The assembler may move a constant load up.
        ("*y = *x;", None),
        ("if (n) WAIT *y = *x;", None),
        ("if (n) return; WAIT *y = *x;", None),
        ("*y = 0; WAIT y[n] = *x;", None),
        ("float far = **(volatile float**)w; WAIT *y = far;", None),
    ],
)
def test_a_kernel_starts_early_as_it_is_only_if_it_waits_on_every_path(body, expected):
    source = f'extern "C" __global__ void f(float* w, float* x, float* y, int n) {{ {body} }}'
    assert (
        params_before_wait(unit_of(source.replace("WAIT", f'asm volatile("{WAIT}" ::: "memory");')).ptx)
        == expected
    )


@pytest.mark.parametrize("name", ["atomic", "calls", "spelled"])
def test_every_variant_assembles_with_its_roundings_fixed(name):
    waits = list(Wait) if name == "spelled" else [Wait.NEVER, Wait.AT_ENTRY]
    for wait in waits:
        for merged, rows in ((False, 1), (True, 1), (True, 2)):
            text = variant(AWKWARD, name, merged, wait, rows=rows).text
            assert not re.search(r"\s(add|mul)\.f(16|32)", text)
            assert wait is Wait.NEVER or not re.search(r"\.nc\S* (?!.*infinirt_row)", text.partition(WAIT)[2])


def test_another_compilers_kernel_has_variants_unless_the_driver_may_fuse():
    def foreign(formula):
        text = unit_of(f'extern "C" __global__ void f(float* x) {{ {formula} }}').ptx
        return rewrite(read_ptx(text.encode()), "f", Request(True, Wait.AT_ENTRY))

    assert "add.f32" in assembled(foreign("x[0] += x[1];").text)
    with pytest.raises(rt.UnsupportedError, match="fuse"):
        foreign('asm("{.reg .f32 t; mul.f32 t, %0, %0; add.f32 %0, t, %0;}" : "+f"(*x));')


def test_an_instance_is_given_another_modules_variables():
    module = unit_of(
        '__constant__ int c[9]; __device__ int g[2]; extern "C" __global__ void f(int n) { g[1] += c[n] + c[2]; }'
    ).parsed
    text = assembled(relocate(module, module.kernels["f"], {"c": 1 << 40, "g": 1 << 41}))
    assert ".const" not in text and str((1 << 41) + 4) in text and str((1 << 40) + 8) in text


def test_a_merged_kernel_takes_its_arguments_from_a_table():
    text = variant(KERNELS, "stamp", merged=True).text
    assert "stamp_param" not in text
    assert text.count("ctaid.z") == 1


@pytest.mark.parametrize(
    ("source", "name", "wait", "cause"),
    [
        (COUNTER, "tick", Wait.AT_ENTRY, "module's variables"),
        (
            'extern "C" __global__ void f(int** p, int* q) { int v = **p; INFINIRT_WAIT(); *q = v; }',
            "f",
            Wait.AS_PLACED,
            "from memory",
        ),
        ('extern "C" __global__ void f(void (**p)()) { (*p)(); }', "f", Wait.NEVER, "indirect call"),
        (
            '__device__ void g() {} extern "C" __global__ void f(void (**p)()) { *p = g; }',
            "f",
            Wait.NEVER,
            "variables",
        ),
        (
            """extern "C" __global__ void f(int* p) {
                asm volatile("{.reg .pred p; setp.ne.b32 p, 1, 0; @ p st.global.b32 [%0], 1;}" :: "l"(p)); INFINIRT_WAIT(); }""",
            "f",
            Wait.AS_PLACED,
            "st.global",
        ),
        (KERNELS, "mix", Wait.AS_PLACED, "placed no wait"),
        (
            'extern "C" __global__ void f(int* p) { *p = 1; INFINIRT_WAIT(); }',
            "f",
            Wait.AS_PLACED,
            "st.global",
        ),
    ],
)
def test_an_unsafe_variant_is_refused(source, name, wait, cause):
    with pytest.raises(rt.UnsupportedError, match=cause):
        variant(source, name, wait=wait)

"""What the plugin does to PTX. It needs NVRTC, and no GPU."""

import ctypes
import re

import pytest
from infinirt_nvidia import abi, kernels, nvrtc
from infinirt_nvidia.ptx import WAIT, Ptx
from infinirt_nvidia.variants import Request, rewrite

import infinirt_core as rt
from infinirt_core.plugin import Wait
from tests.graph.programs import COUNTER, KERNELS


def variant(source, name, merged=False, wait=Wait.NEVER, **options):
    module = Ptx(nvrtc.compile_source(source, "test.cu", 90).ptx)
    return rewrite(module, module.entries[name], Request(merged, wait, **options))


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
    names = [field for field, _ in ours._fields_ if not field.startswith(("reserved", "kernelParams"))]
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


def test_a_pointer_loaded_from_memory_may_be_any_parameter():
    source = """extern "C" __global__ void f(int** table, int* out, int* other) {
        int value = **table; INFINIRT_WAIT(); *out = value; }"""
    assert variant(source, "f", wait=Wait.AS_PLACED).early_params == {0, 1, 2}


def test_a_merged_kernel_takes_its_arguments_from_a_table():
    text = variant(KERNELS, "stamp", merged=True).text
    assert "stamp_param" not in text
    assert text.count("ctaid.z") == 1


@pytest.mark.parametrize(
    ("source", "name", "wait", "cause"),
    [
        (COUNTER, "tick", Wait.AT_ENTRY, "global variables"),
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

"""What the plugin does to PTX. It needs NVRTC, and no GPU."""

import re

import pytest
from infinirt_nvidia import build_service, nvrtc
from infinirt_nvidia.ptx import WAIT, Ptx
from infinirt_nvidia.variants import rewrite

import infinirt_core as rt
from infinirt_core.plugin import Wait
from tests.graph.programs import COUNTER, KERNELS


def variant(source, name, merged=False, wait=Wait.NEVER):
    module = Ptx(nvrtc.compile_source(source, "test.cu", 90).ptx)
    return rewrite(module, module.entries[name], merged, wait)


def test_the_shipped_kernels_are_built_from_their_source():
    assert build_service.SOURCES
    for source in build_service.SOURCES:
        assert source.with_suffix(".ptx").read_text().startswith(build_service.stamp(source))


def test_an_inserted_wait_comes_before_every_access():
    assert "ld.global.nc" in variant(KERNELS, "mix").text
    before, _, after = variant(KERNELS, "mix", wait=Wait.AT_ENTRY).text.partition(WAIT)
    assert not re.search(r"(ld|st)\.global", before)
    assert "ld.global" in after
    assert "ld.global.nc" not in after


def test_a_placed_wait_reports_the_reads_before_it():
    text, early_params = variant(KERNELS, "late", wait=Wait.AS_PLACED)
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

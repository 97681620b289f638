"""What a module tells of itself, and what it is after pickling or damage."""

import os
import pickle

import pytest

import infinirt_core as rt
from tests.kernels.damage import PTX, try_damaged
from tests.vendors.standins.nvidia import MACHINE_VARIABLE


def result_of(kernel):
    x = kernel.device.zeros(1, "int32")
    kernel.device.stream().launch(kernel, 1, 1, x)
    return x.item()


def test_a_kernel_tells_its_resources(device):
    source = """__global__ void k(float* x, int n) {
        __shared__ float tile[100];
        float own[64];
        for (int i = 0; i < n; ++i) own[i] = tile[i] = x[i];
        __syncthreads();
        *x = own[n / 2] + tile[n / 3];
    }"""
    resources = device.compile(source).kernel("k").resources
    assert resources.shared_bytes == 400 and resources.max_dynamic_shared_bytes > 48 << 10
    if device.type == "cpu":
        assert (resources.registers, resources.local_bytes) == (None, 256)
    elif MACHINE_VARIABLE not in os.environ:
        assert 0 < resources.registers < 256 and resources.local_bytes >= 256


def test_warnings_are_kept_in_the_cache_too(device):
    for _ in range(2):
        log = device.compile("__global__ void k(int* x) { int unused; *x = 1; }").log
        assert "kernel.cu(1): warning" in log and '"unused"' in log
    assert device.compile("__global__ void k(int* x) { *x = 1; }").log == ""


@pytest.mark.parametrize("edit", ["#define N 2\n", "#error gone\n"])
def test_a_pickled_kernel_keeps_its_code_when_a_header_changes(device, tmp_path, edit):
    (header := tmp_path / "n.h").write_text("#define N 1\n")
    source = """#include "n.h"
        __global__ void put(int* x) { *x = N; }"""
    template = '#include "n.h"\ntemplate <int M> __global__ void add(int* x) { *x = M + N; }'
    put, add = (
        pickle.dumps(device.compile(text, include_dirs=tmp_path).kernel(name))
        for text, name in [(source, "put"), (template, "add<4>")]
    )
    assert (result_of(pickle.loads(put)), result_of(pickle.loads(add))) == (1, 5)
    header.write_text(edit)
    assert result_of(pickle.loads(put)) == 1
    with pytest.raises(rt.ArgumentError, match="add<4>"):
        pickle.loads(add)


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_ptx_may_have_any_line_ends(device, end):
    assert result_of(device.load(PTX.replace("\n", end)).kernel("put")) == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("DONE:", "", "no DONE"),
        (".reg .b64 %rd<3>;", "", "no %rd1"),
        ("%r2, %r1, 1", "%r2, , 1", "lacks an operand"),
    ],
)
def test_a_mistake_in_ptx_is_named(cpu, old, new, cause):
    with pytest.raises(rt.CompileError, match=cause):
        result_of(cpu.load(PTX.replace(old, new)).kernel("put"))


def test_no_damage_to_ptx_raises_an_error_of_pythons():
    outcomes = try_damaged(0, 150)
    assert outcomes["CompileError"] and outcomes["compiled"]


def test_a_flipped_bit_in_an_image_is_noticed(device):
    image = device.compile("__global__ void put(int* x) { *x = 1; }").image
    for place in [0, len(image) // 2, *range(-48, -16)]:
        damaged = bytearray(image)
        damaged[place] ^= 1
        with pytest.raises(rt.CompileError, match="damaged"):
            device.load(damaged)

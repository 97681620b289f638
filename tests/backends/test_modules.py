"""What the CPU admits of a module, and what it keeps of one."""

import ctypes
import gc

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.cpu.compiler import machine

PUT = """.version 8.0\n.target sm_90\n.address_size 64
.visible .entry put(.param .u64 x) {{ .reg .b64 a; ld.param.u64 a, [x]; st.u32 [a], {}; ret; }}"""


def test_a_kernel_that_cannot_run_leaves_its_neighbours_alone(cpu):
    module = cpu.compile("""__global__ void fill(float* y) { y[threadIdx.x] = 1; }
        __global__ void sample(cudaTextureObject_t t, float* y) { *y = tex1Dfetch<float>(t, 0); }""")
    with pytest.raises(rt.UnsupportedError, match=r"sample at kernel\.cu:2: the CPU cannot run textures"):
        module.kernel("sample")
    cpu.stream().launch(module.kernel("fill"), 1, 4, y := cpu.zeros(4, "float32"))
    assert y.numpy().tolist() == [1] * 4


def with_array(space, size):
    """A kernel that writes to the end of an array, unless that is constant, and gives back what is there."""
    array = f"{space} char a[{size}];"
    outer, inner = (array, "") if space == "__constant__" else ("", f"{array} a[n] = 7;")
    return f"{outer} __global__ void k(int* y, int n) {{ {inner} *y = ((volatile char*)a)[n + *y]; }}"


@pytest.mark.parametrize(
    ("space", "limit", "error", "cause"),
    [
        ("__shared__", 48 << 10, rt.CompileError, "static shared"),
        ("__constant__", 64 << 10, rt.CompileError, "constant"),
        ("", 512 << 10, rt.DeviceError, "local"),
    ],
)
def test_memory_has_an_h100s_limits(cpu, space, limit, error, cause):
    def run(size):
        y = cpu.zeros(1, "int32")
        cpu.stream().launch(cpu.compile(with_array(space, size)).kernel("k"), 1, 1, y, size - 1)
        return y.numpy()

    assert run(limit) == 7 * (space != "__constant__")
    with pytest.raises(error, match=f"too much {cause} memory: {limit + 16} bytes"):
        run(limit + 16)


def test_static_shared_memory_leaves_less_for_a_launch(cpu):
    kernel, y = cpu.compile(with_array("__shared__", 1024)).kernel("k"), cpu.zeros(1, "int32")
    cpu.stream().launch(kernel, 1, 1, y, 0, shared=226 << 10)
    assert y.numpy() == 7
    with pytest.raises(rt.ArgumentError, match="shared"):
        cpu.stream().launch(kernel, 1, 1, y, 0, shared=(226 << 10) + 1)


def test_an_edit_to_one_kernel_keeps_the_machine_code_of_another(cpu, monkeypatch, tmp_path):
    built, build = [], machine.build
    monkeypatch.setenv("INFINIRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "build", lambda *arguments: built.append(1) or build(*arguments))
    y = cpu.zeros(2, "int32")
    for value in (1, 2):
        module = cpu.compile(
            f"__global__ void same(int* y) {{ ++y[0]; }} __global__ void edited(int* y) {{ y[1] = {value}; }}"
        )
        for name in ("same", "edited"):
            cpu.stream().launch(module.kernel(name), 1, 1, y)
        assert y.numpy().tolist() == [value, value]
    assert len(built) == 3


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def test_a_dropped_kernel_frees_its_code(cpu, monkeypatch, tmp_path):
    """It counts what `malloc` has given out, since resident memory grows in steps of megabytes."""
    if (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("the C library does not count its allocations")
    mallinfo.restype = MallocInfo
    monkeypatch.setenv("INFINIRT_CACHE_DIR", str(tmp_path))
    stream, x = cpu.stream(), cpu.zeros(1, "uint32")

    def allocated_after(values):
        for value in values:
            stream.launch(cpu.load(PUT.format(value)).kernel("put"), 1, 32, x)
            assert np.array_equal(x.numpy(), [value])
        gc.collect()
        return mallinfo().in_use

    before = allocated_after(range(20))
    assert allocated_after(range(20, 60)) - before < 40 * (10 << 10)

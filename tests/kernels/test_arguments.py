"""A kernel gets what its signature says, eagerly, in a graph and through a `Param`."""

import ctypes
import gc
from functools import cache

import numpy as np
import pytest
import torch

import infinirt_core as rt

SOURCE = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda/std/complex>
enum class Color : short { RED };
struct Pair { float a; int b; };
struct Big { char tag; double weights[3]; const float* from; };
template <class T> __global__ void take(const T* x, int* out) { *out = x ? *(const char*)x : -1; }
__global__ void typed(const float* __restrict__ x, half* y, int2 size, Color color, size_t n, bool on) { y[n] = *x; }
__global__ void big(char before, Big big, double* out, int4 after, cuda::std::complex<double> z) {
    *out = before + big.tag + big.weights[threadIdx.x + 2] + (big.from ? *big.from : 0) + after.w + z.imag();
}
__global__ void small(float* out, half h, __nv_bfloat16 b, __nv_fp8_e4m3 e, cuda::std::complex<float> z, float2 v) {
    *out = float(h) + float(b) + float(e) + z.imag() + v.y;
}
__global__ void wide(int4 steps, int* out) { out[threadIdx.x] += steps.x + 10 * steps.w; }
__global__ void column(const float* x, long stride, float* out) { out[threadIdx.x] = x[threadIdx.x * stride]; }
__global__ void count(int* total) { atomicAdd(total, 1); }
__global__ void __launch_bounds__(64) bounded() {}
""" + "".join(
    f"template __global__ void take<{each}>(const {each}*, int*);\n"
    for each in [
        "float",
        "half",
        "__nv_bfloat16",
        "__nv_fp8_e5m2",
        "int",
        "long",
        "uint16_t",
        "bool",
        "char",
        "void",
        "float4",
        "Pair",
        "Color",
        "cuda::std::complex<float>",
    ]
)
BIG = np.dtype([("tag", "i1"), ("weights", "f8", 3), ("from", "u8")], align=True)


@cache
def module_on(device):
    return device.compile(SOURCE)


@pytest.fixture
def kernel(device):
    return module_on(device).kernel


@pytest.fixture(params=["eager", "graph", "params"])
def launch(request, stream):
    def in_a_graph(kernel, grid, block, *args, **options):
        values = {f"p{place}": each for place, each in enumerate(args) if request.param == "params"}
        with stream.capture() as graph:
            stream.launch(kernel, grid, block, *(map(rt.Param, values) if values else args), **options)
        graph.launch(stream, **values)

    return stream.launch if request.param == "eager" else in_a_graph


def test_a_kernel_shows_its_parameters(kernel):
    typed = kernel("typed")
    assert typed.params == (rt.In, rt.Out, np.dtype([("x", "i4"), ("y", "i4")]), "int16", "uint64", "bool")
    assert typed.param_names == ("x", "y", "size", "color", "n", "on")
    assert "typed(const float* x: In, __half* y: Out, int2 size, Color color" in repr(typed)
    assert kernel("bounded").max_threads == 64


@pytest.mark.parametrize(
    ("pointee", "taken", "refused"),
    [
        ("float", "float32 uint32", "float64 int32 float16 complex64"),
        ("__half", "float16 uint16", "bfloat16 float32"),
        ("__nv_bfloat16", "bfloat16", "float16"),
        ("__nv_fp8_e5m2", "float8_e5m2 uint8", "float8_e4m3fn"),
        ("int", "int32", "int64 float32"),
        ("long", "int64 uint64", "int32"),
        ("unsigned short", "uint16 bfloat16 int16", "float32"),
        ("bool", "bool uint8", "int32"),
        ("Color", "int16", "int32"),
        ("cuda::std::complex<float>", "complex64 float32", "complex128 float64"),
        *((free, "float64 int8 complex128", "") for free in ("char", "void", "float4", "Pair")),
    ],
)
def test_a_tensor_has_its_pointees_type(device, launch, kernel, pointee, taken, refused):
    take, out = kernel(f"take<{pointee}>"), device.zeros(1, "int32")
    buffer = device.asarray(np.ones(16, "uint8"))
    for argument in (device.alloc(16), *map(buffer.view, taken.split())):
        launch(take, 1, 1, argument, out)
    assert out.numpy() == 1
    for dtype in refused.split():
        with pytest.raises(
            rt.ArgumentTypeError, match=rf"argument 0 \(const .* x\).* holds {dtype}; make it"
        ):
            launch(take, 1, 1, buffer.view(dtype), out)


def test_declared_parameters_and_other_libraries_tensors_are_checked_too(device, stream, kernel):
    take, out = kernel("take<float>", rt.In, rt.Out), device.zeros(1, "int32")
    with pytest.raises(rt.ArgumentTypeError, match=r"points to float32.*holds float64"):
        stream.launch(take, 1, 1, device.asarray([1.0, 2.0]), out)
    with pytest.raises(rt.ArgumentTypeError, match="holds int64"):
        stream.launch(take, 1, 1, torch.from_dlpack(device.asarray([1, 2])), out)


def test_one_param_is_checked_for_each_kernel(device, stream, kernel):
    out = device.zeros(1, "int32")
    with stream.capture() as graph:
        for name in ("take<void>", "take<int>"):
            stream.launch(kernel(name), 1, 1, rt.Param("x"), out)
    with pytest.raises(rt.ArgumentTypeError, match="points to int32"):
        graph.launch(stream, x=device.zeros(1))


def test_a_view_is_contiguous_or_marked(device, launch, kernel):
    matrix, out = device.asarray(np.arange(12, dtype="float32").reshape(3, 4)), device.zeros(3)
    for view in (matrix[:, 1], torch.from_dlpack(matrix)[:, 2]):
        with pytest.raises(rt.ArgumentError, match=r"not contiguous.*rt\.strided"):
            launch(kernel("column"), 1, 3, view, 4, out)
        launch(kernel("column"), 1, 3, rt.strided(view), 4, out)
        assert out.numpy().tolist() == rt.from_dlpack(view).numpy().tolist()


def test_a_view_is_aligned_for_its_pointee(device, launch, kernel):
    with pytest.raises(rt.ArgumentError, match="aligned to 16 bytes"):
        launch(kernel("take<float4>"), 1, 1, device.zeros(8)[1:], device.zeros(1, "int32"))


def test_none_is_a_null_pointer_that_touches_nothing(device, stream, launch, kernel):
    out = device.zeros(1, "int32")
    launch(kernel("take<float>"), 1, 1, None, out)
    assert out.numpy() == -1
    with stream.capture() as graph:
        stream.launch(kernel("take<float>", rt.In, rt.Out), 1, 1, None, out)
    assert not graph.nodes[0].opaque


def test_structs_go_by_value(device, launch, kernel):
    out, extra = device.zeros(1, "float64"), device.asarray([0.5], "float32")
    big = np.array((2, [0, 0, 30], extra.ptr), BIG)
    launch(kernel("big"), 1, 1, 1, big[()], out, (0, 0, 0, 400), 5000j)
    assert out.numpy() == 5433.5
    launch(
        kernel("big", "int8", BIG, rt.Out, np.dtype("i4,i4,i4,i4"), "complex128"),
        1,
        1,
        0,
        big,
        out,
        bytes(16),
        0,
    )
    assert out.numpy() == 32.5


def test_values_of_a_kind_that_fitted_before_are_still_read_and_checked(device, stream, kernel):
    big, out, rows = kernel("big"), device.zeros(1, "float64"), np.zeros(3, BIG)
    for number, row in enumerate(rows):
        row[1][2] = 10 * number
        stream.launch(big, 1, 1, np.int64(number), row, out, bytes(16), np.float32(1))
        assert out.numpy() == 11 * number
    for before, struct, error in (
        (np.int64(300), row, rt.ArgumentError),
        (np.float32(1), row, rt.ArgumentTypeError),
        (0, np.zeros(1, BIG.newbyteorder())[0], rt.ArgumentTypeError),
        (0, np.zeros(1, "f8,f8")[0], rt.ArgumentTypeError),
        (0, rows, rt.ArgumentTypeError),
    ):
        with pytest.raises(error):
            stream.launch(big, 1, 1, before, struct, out, bytes(16), 0)


def test_another_librarys_view_goes_beside_a_raw_address_and_outlives_its_name(device, stream, kernel):
    place, out = "cpu" if device.type == "cpu" else "cuda", device.zeros(4)
    for target in (out, out.ptr):
        stream.fill(out, 0)
        stream.launch(kernel("column"), 1, 4, rt.strided(torch.arange(8.0, device=place)[::2]), 2, target)
        torch.zeros(8, device=place)
        assert out.numpy().tolist() == [0, 2, 4, 6]


def test_a_bool_parameter_takes_only_truth_values(device, stream):
    put = device.compile("__global__ void put(bool on, int n, int* out) { *out = on + 2 * n; }").kernel("put")
    out = device.zeros(1, "int32")
    for value in (True, False, np.True_, np.False_, 1):
        stream.launch(put, 1, 1, value, value, out)
        assert out.numpy() == 3 * value
    for value, error in ((2, rt.ArgumentError), (-1, rt.ArgumentError), (1.0, rt.ArgumentTypeError)):
        with pytest.raises(error):
            stream.launch(put, 1, 1, value, 0, out)


def test_a_graph_keeps_memory_that_a_struct_points_to(device, stream, kernel):
    out, extra = device.zeros(1, "float64"), device.asarray([0.5], "float32")
    with stream.capture() as graph:
        stream.launch(kernel("big"), 1, 1, 0, np.array((0, 0, extra.ptr), BIG), out, bytes(16), 0)
    del extra
    gc.collect()
    others = [device.asarray([9], "float32") for _ in range(8)]
    graph.launch(stream)
    assert out.numpy() == 0.5 and others


def test_launches_with_structs_are_optimised_and_patched(device, stream, kernel):
    rows, wide = [device.zeros(8, "int32") for _ in range(6)], kernel("wide")
    with stream.capture() as graph:
        for number, row in enumerate(rows):
            stream.launch(wide, 1, 8, (number, 0, 0, 1), row)
            stream.launch(wide, 1, 8, rt.Param("steps"), row)
    for turn in range(10):
        graph.launch(stream, steps=(0, 0, 0, turn))
    assert [row.numpy()[7] for row in rows] == [10 * number + 550 for number in range(6)]


class Float2(ctypes.Structure):
    _fields_ = (("x", ctypes.c_float), ("y", ctypes.c_float))


def test_small_floats_go_by_value(device, launch, kernel):
    out = device.zeros(1)
    launch(kernel("small"), 1, 1, out, 0.5, 2, 12.0, 1 + 100j, Float2(0, 1000))
    assert out.numpy() == 1114.5


@pytest.mark.parametrize(
    ("place", "value", "error", "cause"),
    [
        (
            1,
            np.zeros((), BIG.descr[:1] + BIG.descr[2:]),
            rt.ArgumentTypeError,
            "40 bytes, and was given 33.*align=True",
        ),
        (1, 3, rt.ArgumentTypeError, "structured scalar"),
        (3, np.zeros((), "f4,f4,f4,f4"), rt.ArgumentTypeError, "layout"),
        (3, (1, 2), rt.ArgumentError, "cannot hold"),
        (3, (1, 2, 3, 4.5), rt.ArgumentError, "cannot hold"),
        (0, 128, rt.ArgumentError, "out of range"),
        (0, 1.0, rt.ArgumentTypeError, "integer"),
    ],
)
def test_a_value_of_another_layout_raises(device, launch, kernel, place, value, error, cause):
    args = [0, np.zeros((), BIG), device.zeros(1, "float64"), (0, 0, 0, 0), 0]
    args[place] = value
    with pytest.raises(error, match=cause):
        launch(kernel("big"), 1, 1, *args)


def test_an_empty_grid_does_nothing(device, stream, launch, kernel):
    total = device.zeros(1, "int32")
    for grid in (0, (2, 0), np.array([3, 2])):
        launch(kernel("count"), grid, np.array([1, 2]), total)
    assert total.numpy() == 12
    assert device.zeros(np.array([2, 3])).reshape(np.array([3, -1])).shape == (3, 2)
    with pytest.raises(rt.ArgumentTypeError, match="holds float32"):
        stream.launch(kernel("count"), 0, 1, device.zeros(1))


@pytest.mark.parametrize("optimize", [True, False])
def test_a_param_is_a_grids_length(device, stream, kernel, optimize):
    total, count = device.zeros(1, "int32"), kernel("count")
    with stream.capture() as inner:
        stream.launch(count, 1, 1, total)
        stream.launch(count, (2, rt.Param("rows")), 1, total)
        stream.launch(count, rt.Param("rows"), 10, total)
        stream.launch(count, 1, 1, total)
    with stream.capture() as outer:
        inner.launch(stream, rows=rt.Param("rows"))
    for graph in (inner.instantiate(optimize), outer.instantiate(optimize)):
        for rows in (3, 0, 0, 700, 1, 0, 5, 5, 2, 9):
            stream.fill(total, 0)
            graph.launch(stream, rows=rows)
            assert total.numpy() == 2 + 12 * rows
        with pytest.raises(rt.ArgumentError, match="grid"):
            graph.launch(stream, rows=1 << 16)
    with pytest.raises(rt.CaptureError, match="rows"):
        stream.launch(count, rt.Param("rows"), 1, total)


def test_a_cooperative_launchs_blocks_meet(device, launch):
    source = """#include <cooperative_groups.h>
    __global__ void k(int* x, int rounds) {
        auto grid = cooperative_groups::this_grid();
        while (rounds--) {
            const int next = x[(grid.thread_rank() + 64) % grid.size()];
            grid.sync();
            x[grid.thread_rank()] = next;
            grid.sync();
        }
    }"""
    x = device.asarray(np.arange(640, dtype="int32"))
    launch(device.compile(source).kernel("k"), 10, 64, x, 3, cooperative=True)
    assert np.array_equal(x.numpy(), np.roll(np.arange(640), -192))


def test_blocks_of_a_cluster_share_memory(device, stream, launch, kernel):
    if not device.capabilities["clusters"]:
        with pytest.raises(rt.UnsupportedError, match="clusters"):
            launch(kernel("bounded"), 2, 1, cluster=2)
        return
    source = """#include <cooperative_groups.h>
    __global__ void k(int* x) {
        __shared__ int mine;
        auto cluster = cooperative_groups::this_cluster();
        mine = blockIdx.x;
        cluster.sync();
        x[blockIdx.x] = *cluster.map_shared_rank(&mine, cluster.num_blocks() - 1);
        cluster.sync();
    }"""
    last, x = device.compile(source).kernel("k"), device.zeros(8, "int32")
    launch(last, 8, 1, x, cluster=4)
    assert x.numpy().tolist() == [3] * 4 + [7] * 4
    with pytest.raises(rt.ArgumentError, match="multiple"):
        launch(last, 6, 1, x, cluster=4)
    with stream.capture() as graph:
        stream.launch(last, rt.Param("blocks"), 1, x, cluster=2)
    graph.launch(stream, blocks=4)
    assert x.numpy().tolist() == [1, 1, 3, 3] + [7] * 4


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "float8_e4m3fn", "float8_e5m2"])
def test_the_newer_types_are_copied_and_shared(device, stream, dtype):
    host = (np.arange(64 * 64).reshape(64, 64) % 7 * (1 - 2j if "complex" in dtype else 1)).astype(
        rt.DataType(dtype).dtype
    )
    tensor, turned = device.asarray(host), device.empty((64, 64), dtype)
    stream.copy(turned, tensor.T)
    stream.fill(tensor[:, ::2], 0)
    assert np.array_equal(turned.numpy(), host.T)
    assert np.array_equal(tensor.numpy()[:, :2], np.stack([0 * host[:, 0], host[:, 1]], 1))
    theirs = torch.from_dlpack(turned)
    assert theirs.dtype == getattr(torch, dtype)
    assert np.array_equal(rt.from_dlpack(theirs).numpy(), host.T)

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE

SCALARS = {
    "int8": ("signed char", -128),
    "uint8": ("unsigned char", 255),
    "int16": ("short", -32768),
    "uint16": ("unsigned short", 65535),
    "int32": ("int", -(1 << 31)),
    "uint32": ("unsigned", (1 << 32) - 1),
    "int64": ("long long", -(1 << 63)),
    "uint64": ("unsigned long long", (1 << 64) - 1),
    "float16": ("__half", 1.5),
    "bfloat16": ("__nv_bfloat16", -2.5),
    "float32": ("float", 0.25),
    "float64": ("double", 0.1),
    "bool": ("bool", True),
}


def test_scalars_are_converted_to_their_declared_types(device, stream):
    source = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    for dtype, (name, _) in SCALARS.items():
        source += f'extern "C" __global__ void put_{dtype}({name}* out, {name} value) {{ *out = value; }}\n'
    module = device.compile(source)
    for dtype, (_, value) in SCALARS.items():
        kernel, out = module.kernel(f"put_{dtype}", rt.Out, dtype), device.zeros(4, dtype)
        stream.launch(kernel, 1, 1, out[0], value)
        stream.launch(kernel, 1, 1, out[1], rt.DataType(dtype).dtype.type(value))
        with stream.capture() as graph:
            stream.launch(kernel, 1, 1, out[2], value)
            stream.launch(kernel, 1, 1, out[3], value)
        graph.launch(stream)
        assert out.numpy().tolist() == [value] * 4, dtype


def test_three_dimensional_launches(device, stream):
    source = """
    namespace geometry { __global__ void number(int* out) {
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        out[i] = i;
        atomicAdd(out + 5040, 1);
    } }"""
    out = device.zeros(5041, "int32")
    stream.launch(device.compile(source).kernel("number", rt.InOut), (5, 6, 7), [2, 3, 4], out)
    assert np.array_equal(out.numpy(), np.arange(5041))


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ((rt.In, rt.InOut, "float32"), "has 4 parameters"),
        ((rt.In, rt.InOut, "float64", "int32"), "parameter 2"),
        ((rt.In, rt.InOut, "int32", "int32"), "parameter 2"),
        ((rt.In, rt.InOut, "float32", rt.In), "parameter 3"),
        (("int64", rt.InOut, "float32", "int32"), "parameter 0"),
    ],
)
def test_declared_parameters_are_checked(device, params, cause):
    with pytest.raises(rt.ArgumentTypeError, match=cause):
        device.compile(AXPY_SOURCE).kernel("axpy", *params)


def test_source_is_taken_as_editors_save_it(device, stream):
    source = "\ufeff// naïve\r\n" + AXPY_SOURCE.replace("\n", "\r\n")
    kernel = device.compile(source, filename='ré"sumé.cu').kernel(" axpy ", *AXPY_PARAMS)
    y = device.zeros(1)
    stream.launch(kernel, 1, 1, device.asarray([2], "float32"), y, 4, 1)
    assert y.numpy() == 8


def test_each_module_has_its_own_globals(device, stream):
    source = '__device__ int count; extern "C" __global__ void next(int* out) { *out = ++count; }'
    first, second = (device.compile(source).kernel("next", rt.Out) for _ in range(2))
    out = device.zeros(3, "int32")
    for kernel, place in zip((first, first, second), out, strict=True):
        stream.launch(kernel, 1, 1, place)
    assert out.numpy().tolist() == [1, 2, 1]


def test_an_image_loads_from_a_path(device, stream, tmp_path):
    path = tmp_path / "é x.bin"
    path.write_bytes(device.compile(AXPY_SOURCE).image)
    y = device.zeros(1)
    stream.launch(device.load(path).kernel("axpy", *AXPY_PARAMS), 1, 1, device.asarray([2], "f4"), y, 4, 1)
    assert y.numpy() == 8

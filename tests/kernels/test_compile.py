"""Options, headers, the cache, and C++ names."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.rtc.compiler import RtcApi
from tests.support import run_script

PUT = "__global__ void put(int* out) { *out = VALUE; }"
HEADERS = {
    "cooperative_groups.h": "cooperative_groups::this_thread_block().sync();",
    "cub/cub.cuh": "*x = sizeof(cub::BlockScan<int, 32>);",
    "mma.h": "",
    "cuda_runtime.h": "",
    "cuda_bf16.h": "*x = __float2bfloat16(*x);",
    "float.h": "*x = FLT_MAX;",
    "climits": "*x = INT_MAX;",
    "math.h": "constexpr float low = -INFINITY; *x = M_PI + low + NAN;",
    "cstdint": "*x = std::int64_t(INT32_MAX);",
    "stdlib.h": "*x = uint(abs(-1));",
    "cmath": "*x = std::sqrt(*x) + std::isnan(*x);",
    "limits": "*x = std::numeric_limits<float>::max();",
    "type_traits": "*x = std::is_same_v<int, int>;",
    "algorithm": "*x = std::min(*x, 1.f);",
    "iostream": "",
}


def value_of(module, name="put"):
    out = module.device.zeros(1, "int32")
    module.device.stream().launch(module.kernel(name), 1, 1, out)
    return out.numpy().item()


@pytest.fixture
def compilations(monkeypatch):
    calls, compile = [], RtcApi.compile
    monkeypatch.setattr(RtcApi, "compile", lambda *arguments: calls.append(1) or compile(*arguments))
    return calls


@pytest.mark.parametrize("headers", [list(HEADERS), list(HEADERS)[::-1], list(HEADERS)[4:11]])
def test_everyday_headers_compile_together(device, headers):
    includes, body = "".join(f"#include <{each}>\n" for each in headers), "".join(map(HEADERS.get, headers))
    assert device.compile(f"{includes}__global__ void k(float* x) {{ {body} }}").kernel("k").param_types == (
        "float*",
    )


def test_what_nvcc_includes_unasked_is_there(device):
    source = "__global__ void put(int* out) { *out = uint(M_PI) + sizeof(int64_t) + std::is_same<long, long>::value; }"
    assert value_of(device.compile(source)) == 12


def test_a_kernel_compiles_beside_declarations_for_the_host(device):
    source = """#include <cuda.h>
    #include <cuda_pipeline_primitives.h>
    #include <cub/device/device_scan.cuh>
    #include <thrust/device_vector.h>
    #include <unordered_map>
    template <class T> struct Table { __host__ void print(std::ostream&); __host__ __device__ T size() { return 3; } };
    void resize(std::function<char*(size_t)> allocate, const std::vector<uint64_t>& sizes);
    __global__ void put(int* out) {
        register int value;
        __asm__ __volatile__("mov.u32 %0, 4;" : "=r"(value));
        *out = value + Table<int>().size() + (CUDA_VERSION >= 12000) + sizeof(std::aligned_storage<8, 8>::type);
    }"""
    assert value_of(device.compile(source)) == 16
    with pytest.raises(rt.CompileError, match="incomplete type"):
        device.compile("__global__ void put(int* out) { std::vector<int> values; }")


def test_a_source_may_define_those_names_itself(device):
    source = (
        "typedef unsigned long long uint64_t; typedef int uint;\n#define VALUE uint(-sizeof(uint64_t))\n"
        + PUT
    )
    assert value_of(device.compile(source)) == -8


def test_definitions_and_options(device):
    assert (
        value_of(
            device.compile(PUT, defines={"VALUE": "A + B + C(2)", "A": True, "B": None, "C(x)": "x * 5"})
        )
        == 12
    )
    assert (
        value_of(device.compile(PUT, options=["-D", "VALUE=__cplusplus / 100", "-std=c++20", "-O3"])) == 2020
    )
    assert value_of(device.compile(PUT, options="--use_fast_math '-DVALUE=1 + 2'")) == 3


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"options": ["--no-such"]}, rt.CompileError, "no-such"),
        ({"options": [3]}, rt.ArgumentTypeError, "options"),
        ({"include_dirs": ["/no/such"]}, rt.ArgumentError, "/no/such"),
        ({"defines": {"a b": 1}}, rt.ArgumentError, "a b"),
        ({"defines": {"A": "1\n2"}}, rt.ArgumentError, "line break"),
        ({"defines": ["A"]}, rt.ArgumentTypeError, "mapping"),
    ],
)
def test_bad_options_are_named(device, options, error, cause):
    with pytest.raises(error, match=cause):
        device.compile(PUT, **options)


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_file_finds_the_headers_beside_it(device, tmp_path, start):
    folder = tmp_path / "mes noyaux é"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "a.h").write_bytes(
        f'{start}#pragma once\r\n#include "b.h"\r\nconst int VALUE = B;\r\n'.encode()
    )
    (folder / "inner" / "b.h").write_bytes(b"// caf\xe9\n#define B 7\n")
    (folder / "k.cu").write_bytes(
        f'{start}#include "inner/a.h"\r\n#include "inner/../inner/a.h"\r\n{PUT}'.encode()
    )
    assert value_of(device.compile(folder / "k.cu")) == 7
    with pytest.raises(rt.ArgumentError, match="Path"):
        device.compile(str(folder / "k.cu"))
    with pytest.raises(rt.ArgumentError, match="absent"):
        device.compile(folder / "absent.cu")


def test_the_cache_follows_every_header(device, tmp_path, compilations):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        folder.mkdir()
    (second / "outer.h").write_text("/* a comment */ #include <deep/inner.h>\n")

    def compiled(folder=None, value=0):
        if folder is not None:
            (folder / "deep").mkdir(exist_ok=True)
            (folder / "deep" / "inner.h").write_text(f"#define VALUE {value}\n")
            os.utime(folder / "deep" / "inner.h", (0, 0))
        compilations.clear()
        return value_of(device.compile(f'#include "outer.h"\n{PUT}', include_dirs=[first, second])), bool(
            compilations
        )

    assert compiled(second, 1) == (1, True)
    assert compiled() == (1, False)
    assert compiled(second, 2) == (2, True)
    assert compiled(first, 3) == (3, True), "a new header hides the old one"
    assert compiled() == (3, False)


def test_a_header_that_a_macro_names_is_never_stale(device, tmp_path):
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        module = device.compile(f'#define NAME "value.h"\n#include NAME\n{PUT}', include_dirs=tmp_path)
        assert value_of(module) == value


NAMES = """#include <cuda_fp16.h>
namespace ops {
template <class T, int N> __global__ void scale(int* out) { *out = N * sizeof(T); }
template __global__ void scale<char, 1>(int*);
__global__ void two(int* out) { *out = 1; }
__global__ void two(int* out, float) { *out = 2; }
__global__ void alone(int* out) { *out = 3; }
extern "C" __global__ void plain(int* out) { *out = 4; }
}
namespace { __global__ void hidden(int* out) { *out = 5; } }
template <class T> __global__ void broken(int* out) { *out = T::absent; }"""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("ops::scale<half, 128>", 256), ("scale<char,1>", 1), (" ::ops::scale< int8_t , 3 - 2 > ", 1)),
        *(
            ("ops::two(int *)", 1),
            ("ops::two(int32_t*)", 1),
            ("alone", 3),
            ("plain", 4),
            ("ops::plain", 4),
            ("hidden", 5),
        ),
    ],
)
def test_kernels_are_found_by_their_cpp_names(device, name, value):
    module = device.compile(NAMES)
    assert value_of(module, name) == value
    assert module.kernel(name).param_types == ("int*",)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("two", rt.ArgumentError, r"ops::two\(int\*, float\)"),
        ("absent", rt.ArgumentError, "it has: .*alone"),
        ("ops::scale", rt.ArgumentError, "scale"),
        ("x; #include", rt.ArgumentError, "no single kernel"),
        ("broken<int>", rt.CompileError, r"kernel\.cu\(11\)"),
    ],
)
def test_a_name_that_is_no_single_kernel_raises(device, name, error, cause):
    with pytest.raises(error, match=cause):
        device.compile(NAMES).kernel(name)


VARIABLES = """__constant__ int step[2] = {0, 1};
namespace tally { static __device__ int total = 100; }
__global__ void put(int* out) { *out = tally::total; }
template <int N> __global__ void add(int* out) { *out = tally::total += N * step[1]; }"""


def test_instances_share_the_modules_variables(device, stream):
    module, other = device.compile(VARIABLES), device.compile(VARIABLES)
    stream.copy(module.variable("step"), np.array([0, 10], "int32"))
    stream.synchronize()
    assert [value_of(module, name) for name in ("add<1>", "add<2>", "put")] == [110, 130, 130]
    assert module.variable("tally::total").view("int32").numpy() == 130
    assert value_of(other) == 100
    with pytest.raises(rt.ArgumentError, match="absent"):
        module.variable("absent")


def test_threads_instantiate_side_by_side(device):
    module = device.compile(NAMES.replace("#include <cuda_fp16.h>", ""))
    with ThreadPoolExecutor(4) as threads:
        assert (
            list(threads.map(lambda n: value_of(module, f"ops::scale<int, {n % 3}>"), range(9)))
            == [0, 4, 8] * 3
        )


def test_an_instance_never_sees_other_headers_than_its_module(device, tmp_path):
    (tmp_path / "value.h").write_text("#define VALUE 1\n")
    module = device.compile(f"#include <value.h>\ntemplate <int> {PUT}", include_dirs=[tmp_path])
    (tmp_path / "value.h").write_text("#define VALUE 2\n")
    with pytest.raises(rt.StateError, match="header has changed"):
        module.kernel("put<1>")


def test_an_image_keeps_signatures_and_shows_damage(device):
    image = device.compile(NAMES).image
    assert value_of(device.load(image), "ops::scale<char, 1>") == 1
    assert device.load(image).kernel("alone").param_names == ("out",)
    with pytest.raises(rt.CompileError, match="damaged"):
        device.load(image[:100] + bytes([image[100] ^ 1]) + image[101:])


def test_instructions_of_one_architecture_compile(gpu):
    if "sm_90" not in gpu.capabilities["compile"].reason:
        pytest.skip("the instruction is Hopper's")
    source = '__global__ void put(int* out) { asm volatile("wgmma.fence.sync.aligned;"); *out = 1; }'
    assert gpu.compile(source).kernel("put").params == (rt.Out,)


def test_compiling_leaves_the_default_encoding_as_it_was():
    script = """
    import locale
    rt.device("cpu").compile("__global__ void keeps_the_locale() {}")
    print(locale.nl_langinfo(locale.CODESET))
    """
    assert run_script(script, env={"LC_ALL": "C.UTF-8"}) == "UTF-8"

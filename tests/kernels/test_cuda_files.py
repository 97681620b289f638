"""Whole files: host code is left out, and that never changes what a kernel computes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.backends.rtc.compiler import Source
from infinirt_core.backends.rtc.lexing import without_comments
from infinirt_core.backends.rtc.nvrtc import find_nvrtc

PUT = "__global__ void put(int* out) { *out = VALUE; }\n"
LAUNCHER = "void launch(int* out) { put<<<1, 1>>>(out); }\n"


def value_of(module, name="put"):
    out = module.device.zeros(1, "int32")
    module.device.stream().launch(module.kernel(name), 1, 1, out)
    return out.numpy().item()


def whole_file(code, value):
    return f"{code}\n{PUT.replace('VALUE', value)}{LAUNCHER}"


def first_line(device, source, **options):
    with pytest.raises(rt.CompileError) as caught:
        device.compile(source, **options)
    return str(caught.value).splitlines()[0]


@pytest.mark.parametrize(
    "before",
    [
        "// kernels/*.cu\n",
        "// a line that goes on \\\n /* here\n",
        'const char text[] = "\\"/*";\n',
        'const char text[] = R"x(")" /*)x";\n',
        "const char quote = '\"', text[] = \"/*\"; const int thousand = 1'000;\n",
        "// kernels/*.cu\r",
    ],
)
def test_no_comment_or_literal_hides_a_header_from_the_cache(device, tmp_path, before):
    (tmp_path / "outer.h").write_bytes(f'{before}#inc\\\nlude "value.h"\n/* end */\n'.encode())
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        assert value_of(device.compile(f'#include "outer.h"\n{PUT}', include_dirs=tmp_path)) == value


def test_blanking_comments_keeps_offsets_and_reads_an_unclosed_one_once():
    assert without_comments(b'a /* " */ b "//" c // d') == b'a         b ""   c     '
    assert not without_comments(b"/* " * 200_000).strip()


def test_a_program_with_host_code_in_its_headers_gives_its_kernels(device, tmp_path):
    (tmp_path / "common.h").write_text("""#pragma once
    #include <omp.h>
    #include <opencv2/core.hpp>
    #include <vector>
    #define API static inline
    #define CHECK(call) if (call) exit(1)
    #ifdef __cplusplus
    extern "C" {
    #endif
    API void check(cudaError_t status) { if (status) fprintf(stderr, "%s", cudaGetErrorString(status)); }
    #ifdef __cplusplus
    }
    #endif
    struct Timer { std::vector<double> laps; double now() { return omp_get_wtime(); } };
    struct Point {
        int x, y;
        Point(const cv::Point& other) : x(other.x), y(other.y) {}
        __device__ Point(int x, int y) : x(x), y(y) {}
        int sum() const { return x + y; }
        void print() const { std::cout << x; }
        friend std::ostream& operator<<(std::ostream& out, Point point) { return out << point.x; }
    };""")
    (tmp_path / "main.cu").write_text("""#include "common.h"
    using namespace cv;
    static float table[1 << 28];
    std::vector<int> values;
    void sum(Timer& timer) { timer.now(); }
    __global__ void put(int* out) { int values = __LINE__; *out = Point(values, 100).sum(); }
    #define BOTH(name) __global__ void name##_kernel(int* out) { *out = __LINE__; } \\
        void name(int* out) { \\
            name##_kernel<<<1, 1>>>(out); }
    BOTH(made)
    int main() { int* out; CHECK(cudaMalloc(&out, 4)); put<<<1, 1>>>(out); }
    """)
    module = device.compile(tmp_path / "main.cu")
    assert (value_of(module), value_of(module, "made_kernel")) == (106, 10)
    with pytest.raises(rt.ArgumentError):
        module.variable("table")


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("__device__ int f(float) { return 1; }\nint f(int) { return 2; }", "f(0)"),
        ("template <class T> int f(T) { return 1; }\ntemplate <> int f(int) { return 2; }", "f(0)"),
        ("int f(float) { return 1; }\n#define MAKE(T) int f(T) { return 2; }\nMAKE(int)", "f(0)"),
        ("int abs(int3) { return 2; }\n#define CALL(a, b) a##b(int3())", "CALL(a, bs)"),
        ("struct S { operator int() { return 0; } };\nint operator+(S, int) { return 2; }", "S() + 1"),
        ("void host() {\n#define TWO 2\n cudaFree(0); }", "TWO"),
        ("#if 0\nint f(long) {\n#elif 1\nint f(int) {\n#else\nint f() {\n#endif\nreturn 2; }", "f(0)"),
        (
            "struct B { virtual int f() { return 1; } };\nstruct D : B { int f() { return 2; } };",
            "((B&&)D()).f()",
        ),
        ("struct S { void (&call)(); int f(), data; };", "sizeof(S) / 8"),
        ("struct S;\nstruct T { void (S::*method)(); char data; };", "sizeof(T) / 12"),
        ("", "sqrt(4) * fmin(1.f, 2.0) + u_int(0)"),
        ("#if defined(__NVCC__) && __GNUC__ > 4\n#define N 2\n#else\n#define N 1\n#endif", "N"),
        ("#if __has_include(<absent.h>)\n#define N 1\n#else\n#define N 2\n#endif", "N"),
    ],
)
def test_what_a_kernel_uses_keeps_its_meaning(device, code, value):
    assert value_of(device.compile(whole_file(code, value))) == 2


def test_a_header_within_a_function_stays_whole(device, tmp_path):
    (tmp_path / "steps.h").write_text("int total = helper();\nvalue = total;\n")
    code = 'int helper() { return 2; }\nint f() { int value = 1;\n#include "steps.h"\nreturn value; }'
    assert value_of(device.compile(whole_file(code, "f()"), include_dirs=tmp_path)) == 2


def test_an_instance_may_name_what_no_kernel_does(device):
    module = device.compile("""int twice(int x) { return 2 * x; }
    struct Doubling { int operator()(int x) { return twice(x); } };
    template <class F> __global__ void apply(int* out) { *out = F()(21); }
    void launch(int* out) { apply<Doubling><<<1, 1>>>(out); }""")
    assert value_of(module, "apply<Doubling>") == 42


@pytest.mark.parametrize(
    ("code", "value", "cause"),
    [
        ("int f(float) { return 1; }\nint f(int) { return rand(); }", "f(0)", r'\(2\).*"rand"'),
        ("int f(float) { return 1; }\nint f(in_addr_t) { return 2; }", "f(0u)", r"\(2\)"),
        (
            "template <class> struct T { int a; };\ntemplate <> struct T<int> { FILE* a; };",
            "sizeof(T<int>)",
            "FILE",
        ),
        ("struct S { int a;\n FILE* b; };", "sizeof(S)", r"\(2\).*FILE"),
        ("struct S { int a;\n FIELD(b); };", "sizeof(S)", r"\(2\)"),
        ("int f() { cudaFree(0); return 1; }", "f()", "host's CUDA runtime"),
        ("__device__ int unused() { return typo; }", "1", "typo"),
        ("__global__ void early(int* x) { if (*x) } *x = 1; }", "1", r"\(1\)"),
        ('static_assert(sizeof(int) == 8, "wide");', "1", "wide"),
        ('#include "absent.h"', "SETTING", "absent.h"),
        ('#include "absent.cuh"', "1", "absent.cuh"),
        ('#include "absent.h"\n#ifndef N\n#define N 1\n#endif', "N", r"\(2\).*macro N.*absent.h"),
        (
            "#include <ATen/ATen.h>\n#if TORCH_VERSION_MAJOR > 1\n#define N 1\n#else\n#define N 2\n#endif",
            "N",
            "TORCH_VERSION_MAJOR",
        ),
        (
            "__device__ int pair_index(int, int);",
            "pair_index(1, 2)",
            r'"pair_index\(int, int\)".*not defined',
        ),
    ],
)
def test_a_fault_in_device_code_opens_the_error(device, code, value, cause):
    with pytest.raises(rt.CompileError, match=f"^[^\n]*{cause}"):
        device.compile(whole_file(code, value))


def test_a_text_with_no_kernel_keeps_its_errors(device):
    assert "rand" in first_line(device, "int main() { return rand(); }")


def test_an_option_settles_a_macro_that_a_missing_header_may_define(device):
    source = whole_file(
        '#include "absent.h"\n#ifdef WIDE\nconst int N = 2;\n#else\nconst int N = 1;\n#endif', "N"
    )
    assert "WIDE" in first_line(device, source)
    assert value_of(device.compile(source, options=["-UWIDE"])) == 1
    assert value_of(device.compile(source, defines={"WIDE": 1})) == 2


def test_a_pytorch_extension_gives_its_kernels(device, stream):
    module = device.compile("""#include <torch/extension.h>
    #include <ATen/cuda/Atomic.cuh>
    template <class T> __global__ void total(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T* sums) {
        CUDA_KERNEL_LOOP(row, x.size(0)) {
            at::acc_type<T, true> sum = 0;
            for (int column = 0; column < x.size(1); ++column) sum += x[row][column] > 2 ? x[row][column] * 2 : T(0);
            gpuAtomicAdd(sums + row % 2, sum);
        }
    }
    torch::Tensor total(torch::Tensor x) {
        AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "total", [&] { total<scalar_t><<<1, 4>>>(x.packed_accessor32<scalar_t, 2>()); });
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("total", &total); }""")
    for name, dtype in (("at::Half", "float16"), ("c10::BFloat16", "bfloat16")):
        x, sums = device.asarray(np.arange(12).reshape(4, 3), dtype), device.zeros(2, dtype)
        accessor = np.array((x.ptr, x.shape, (3, 1)), "u8, 2i4, 2i4")[()]
        stream.launch(module.kernel(f"total<{name}>"), 1, 3, accessor, sums)
        stream.synchronize()
        assert sums.numpy().tolist() == [42, 84]
    with pytest.raises(rt.Error, match="float32"):
        stream.launch(module.kernel("total<at::Half>"), 1, 3, accessor, device.zeros(2, "float32"))


def test_a_thread_uses_thrust(run):
    source = """#include <thrust/complex.h>
    #include <thrust/sort.h>
    #include <cuda/std/ctime>
    __global__ void k(int* keys, int* values, thrust::complex<float>* z) {
        thrust::stable_sort_by_key(thrust::seq, keys, keys + 4, values, thrust::greater<int>());
        const auto found = thrust::make_pair(thrust::lower_bound(thrust::seq, keys, keys + 4, 1, thrust::greater<int>()), 2);
        *z = thrust::conj(*z) * found.second + float(thrust::reduce(thrust::device, keys, found.first));
    }"""
    keys, values, z = run(source, 1, 1, np.int32([1, 3, 1, 2]), np.int32([0, 1, 2, 3]), np.complex64([1j]))
    assert (keys.tolist(), values.tolist(), z.tolist()) == ([3, 2, 1, 1], [1, 3, 0, 2], [5 - 2j])


def test_curand_draws_or_names_its_package(run):
    source = """#include <curand_kernel.h>
    __global__ void k(float* y) {
        curandStatePhilox4_32_10_t state;
        curand_init(7, threadIdx.x, 0, &state);
        y[threadIdx.x] = curand_uniform(&state);
    }"""
    compiler = find_nvrtc().for_ptx(90)
    with pytest.raises(rt.CompileError, match="nvidia-curand"):
        replace(compiler, folders=()).compile(Source(source, "k.cu"))
    if any(Path(folder, "curand_kernel.h").exists() for folder in compiler.folders):
        assert abs(run(source, 1, 1024, np.zeros(1024, "float32"))[0].mean() - 0.5) < 0.05


def test_the_log_has_the_users_warnings_and_errors_come_first():
    compiler = find_nvrtc().for_gpu(90)
    source = "#include <absent.h>\n__global__ void k() { int idle; }\n"
    log = compiler.compile(Source(source, "k.cu")).log
    assert "absent.h" in log and 'k.cu(2): warning #177-D: variable "idle"' in log
    with pytest.raises(rt.CompileError, match=r"^k\.cu\(3\): error"):
        compiler.compile(Source(source + "__global__ void other() { 1 = 2; }", "k.cu"))
    with pytest.raises(rt.CompileError, match=r'^error: device code calls "f\(int\)", which is not defined'):
        compiler.compile(Source("__device__ int f(int); __global__ void k(int* x) { *x = f(1); }", "k.cu"))


def test_link_time_optimisation_keeps_the_kernels(device):
    assert value_of(device.compile(PUT, options=["-dlto", "-DVALUE=7"])) == 7

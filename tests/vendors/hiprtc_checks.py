"""AMD's real compiler, which needs no card. try_hiprtc.sh brings it, and runs these."""

import ast
import struct
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import infinirt_core as rt
from examples.decode.tuning import tune
from infinirt_core.backends.cudalike import HIPRTC, Card
from infinirt_core.backends.cudalike.compilers import find_compiler
from infinirt_core.backends.cudalike.elf import read_image
from infinirt_core.backends.cudalike.module import RuntimeModule
from infinirt_core.backends.rtc.portable import copy_rows_source, source_of
from infinirt_core.conformance.fixtures import AXPY_SOURCE
from infinirt_core.plugin.library import Library
from tests.support import ROOT
from tests.vendors.support import fetched

TARGETS = ["gfx90a", "gfx942", "gfx1100"]
WARPS = """
#include <cmath>
#include <cstdint>
#include <cuda_fp16.h>
extern "C" __global__ void f(__half* x, uint8_t* y, int64_t n) {
    static_assert(warpSize == 32);
    y[0] = __shfl_down_sync(~0u, std::sqrt(float(x[threadIdx.x])), 16) + __ballot_sync(~0u, n) + __any_sync(~0u, n);
    __syncwarp();
}"""

# What docs/kernels.md promises: for each header, a kernel's body that uses it.
USES = {
    "algorithm": "*y = std::min(*y, std::clamp(y[1], 0.0f, 1.0f));",
    "array": "std::array<float, 2> a{1, 2}; auto [b, c] = a; *y = a.at(*y) + b + c;",
    "bit": "*y = std::bit_cast<int>(*y) + std::popcount(unsigned(*y));",
    "cassert": "assert(*y);",
    "cfloat": "*y = FLT_MAX;",
    "climits": "static_assert(INT_MAX == 2147483647 && CHAR_BIT == 8);",
    "cmath": "*y = std::pow(*y, M_PI) + std::isnan(*y) + INFINITY;",
    "complex": "*y = abs(exp(std::complex<float>(*y, 1) * 2.0f));",
    "concepts": "static_assert(std::same_as<int, int>);",
    "cooperative_groups.h": "namespace cg = cooperative_groups; auto block = cg::this_thread_block();"
    "*y = cg::tiled_partition<32>(block).shfl_down(*y, 1); block.sync();",
    "cstddef": "struct S { int a, b; }; static_assert(offsetof(S, b) == std::size_t(4));",
    "cstdint": "static_assert(sizeof(std::int64_t) == 8 && uint8_t(-1) == UINT8_MAX);",
    "cstdio": 'printf("%f", *y);',
    "cstdlib": "std::free(std::malloc(std::abs(int(*y))));",
    "cstring": "std::memcpy(y, y + 1, 4); std::memset(y + 2, 0, 4);",
    "cuda/std/cstdint": "static_assert(sizeof(cuda::std::uint16_t) == 2);",
    "cuda/std/limits": "static_assert(cuda::std::numeric_limits<short>::max() == 32767);",
    "cuda_bf16.h": "auto* p = (nv_bfloat162*)y; p[0] += __hfma2(p[1], __floats2bfloat162_rn(1, 2), p[2]);"
    "nv_bfloat16 a = 0, b = __ldg(&p->x); a += -hexp(b) * __hmax(a, b); p[1] = __shfl_xor_sync(~0u, *p, 1);"
    "atomicAdd(p, p[1]); atomicAdd(&p->x, a);"
    "*y = __bfloat162float(__shfl_sync(~0u, a < b ? a : __float2bfloat16(*y), 0));",
    "cuda_fp16.h": "auto* p = (half2*)y; *p = __shfl_xor_sync(~0u, __hfma2(p[0], p[1], p[2]), 1);"
    "atomicAdd(p, p[1]); atomicAdd((half*)y, __float2half(1)); y[3] = __half2float(__hmax(hexp(__low2half(*p)), __float2half(*y)));",
    "cuda_runtime.h": "*(float4*)y = make_float4(__ldg(y), __expf(*y), atomicAdd(y, 1), 0); __trap();",
    "device_launch_parameters.h": "*y = threadIdx.x;",
    "functional": "*y = std::plus<float>()(*y, 1);",
    "initializer_list": "for (float each : {1.0f, 2.0f}) *y += each;",
    "iterator": "*std::next(y) = std::distance(y, y + 1);",
    "limits": "static_assert(std::numeric_limits<float>::infinity() > std::numeric_limits<float>::max());",
    "numeric": "*y = std::accumulate(y, y + 4, 0.0f) + std::gcd(4, 6);",
    "optional": "std::optional<float> a = *y; *y = a.value();",
    "ratio": "static_assert(std::ratio<2, 4>::den == 2);",
    "span": "*y = std::span<float>(y, 4).back();",
    "tuple": "auto [a, b] = std::make_tuple(*y, 1); *y = a + b;",
    "type_traits": "using namespace std; static_assert(is_integral<const int>::value && is_same_v<int, int>);"
    "true_type tag = is_pointer<float*>(); conditional_t<true, float, void> a = *y;",
    "utility": "std::swap(y[0], y[1]); *y = std::make_pair(*y, 1).first;",
    "variant": "std::variant<int, float> a = *y; *y = std::get<float>(a);",
    "vector": "",
}


def compiler_for(target="gfx942"):
    runtime = Library(str(fetched("hiprtc/lib/libamdhip64.so")))
    return find_compiler(HIPRTC, runtime, Card("card", b"card\0\0" + target.encode(), (0, 0)))


def image_of(text, target="gfx942", options=()):
    return compiler_for(target).image(source_of(text, "mine.cu", options))


def our_sources():
    yield from (path.read_text() for path in (ROOT / "infinirt_core").rglob("*.cu"))
    for path in (ROOT / "examples").glob("*.py"):
        texts = [
            node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)
        ]
        yield from (text for text in texts if isinstance(text, str) and "__global__" in text)
    sizes = {"hidden": 64, "inner": 128, "vocabulary": 96, "heads": 4, "kv_heads": 2, "head_dim": 16}
    yield tune(SimpleNamespace(**sizes, has_head_norm=True, config={}), "cpu", "float16", 32).source
    yield WARPS
    yield copy_rows_source().text


@pytest.mark.parametrize("target", TARGETS)
def test_our_kernels_compile(target):
    for text in our_sources():
        image = image_of(text, target)
        assert f"amdgcn-amd-amdhsa--{target}".encode() in image
        assert read_image(image).kernels, text


@pytest.mark.parametrize("header", USES)
def test_a_promised_header_compiles(header):
    assert read_image(
        image_of(f"#include <{header}>\n__global__ void f(float* y) {{ {USES[header]} }}")
    ).kernels


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("first", ["", "#include <hip/hip_runtime.h>\n"])
def test_the_promised_headers_compile_together(target, first):
    text = first + "".join(f"#include <{header}>\n" for header in USES)
    bodies = "".join(f"{{ {body} }}" for body in USES.values() if not (first and "_sync(" in body))
    assert read_image(image_of(f"{text}__global__ void f(float* y) {{ {bodies} }}", target)).kernels


def test_what_nvcc_gives_unasked_needs_no_include():
    text = """float twice(float x) { return 2 * x; }
    __global__ void f(float* y, uint n, int64_t m) {
        assert(n);
        *y = twice(M_PI) + std::numeric_limits<float>::max() + std::is_same_v<int, int> + std::min(n, n);
    }"""
    assert read_image(image_of(text)).kernels


@pytest.mark.parametrize("header", ["mma.h", "cub/cub.cuh", "thrust/tuple.h", "atomic", "cuda/pipeline"])
def test_a_header_for_nvidia_alone_is_refused_unless_the_user_has_one(header, tmp_path):
    text = f"#include <{header}>\n__global__ void f() {{}}"
    with pytest.raises(rt.CompileError, match="is written for NVIDIA GPUs"):
        image_of(text)
    (tmp_path / header).parent.mkdir(exist_ok=True)
    (tmp_path / header).write_text("")
    assert read_image(image_of(text, options=[f"-I{tmp_path}"])).kernels


@pytest.mark.parametrize(
    ("first", "options", "checks"),
    [("", (), True), ("", ["-DNDEBUG"], False), ("#define NDEBUG\n#include <assert.h>\n", (), False)],
)
def test_assert_follows_ndebug(first, options, checks):
    image = image_of(f"{first}__global__ void f(int* x) {{ assert(*x == 12345); }}", options=options)
    assert (b"*x == 12345" in image) == checks


def test_bfloat16_rounds_once_to_the_nearest_even():
    edges = [0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1e-40, 3.39e38, 3.4e38]
    floats = np.float32([*edges, *np.random.default_rng(0).normal(size=100)])
    with np.errstate(over="ignore"):
        rounded = floats.astype(ml_dtypes.bfloat16).view("uint16")
    bits = {f"{float(value).hex()}f": each for value, each in zip(floats, rounded, strict=True)}
    # By way of the nearest float, these would seem to be ties.
    bits |= {
        "1 + 0x1p-8 + 0x1p-40": 0x3F81,
        "-1 - 0x3p-8 + 0x1p-40": 0xBF81,
        "(1 << 30) + (1 << 22) + 1": 0x4E81,
    }
    bits |= {"__builtin_inff()": 0x7F80, '__builtin_nanf("")': 0x7FFF}
    checks = "".join(f"static_assert(nv_bfloat16({value}).__x == {each});\n" for value, each in bits.items())
    assert read_image(image_of(f"#include <cuda_bf16.h>\n{checks}__global__ void f() {{}}")).kernels


@pytest.mark.parametrize(("spelled", "dtype"), [("__half", np.float16), ("nv_bfloat16", ml_dtypes.bfloat16)])
def test_the_limits_of_16_bit_floats(spelled, dtype):
    info = ml_dtypes.finfo(dtype)
    limits = {"max": info.max, "lowest": info.min, "min": info.smallest_normal, "epsilon": info.eps}
    limits |= {"denorm_min": info.smallest_subnormal, "infinity": np.inf}
    wrong = " || ".join(
        f"__builtin_bit_cast(ushort, std::numeric_limits<{spelled}>::{name}()) != {dtype(value).view('uint16')}"
        for name, value in limits.items()
    )
    # The optimiser drops the call, and its text, only if every limit is right.
    text = '#include <limits>\n__global__ void f() {{ if ({}) printf("a wrong limit"); }}'
    assert b"a wrong limit" not in image_of(text.format(wrong))
    assert b"a wrong limit" in image_of(text.format(f"!({wrong})"))


def test_vectors_and_library_types_have_their_dtypes():
    text = """#include <cuda_bf16.h>
    #include <cuda/std/complex>
    __global__ void f(nv_bfloat16* a, hip_bfloat16* b, cuda::std::complex<float> c, int2 d, uchar4 e, dim3 g) {}"""
    _, params = compiler_for().describe(source_of(text, "mine.cu", ()), "f")
    found = [f"{each.lanes} {each.dtype}" for each in params]
    assert found == ["1 bfloat16", "1 bfloat16", "1 complex64", "2 int32", "4 uint8", "3 uint32"]


def test_parameters_come_from_the_image_and_agree_with_the_signature():
    text = """struct Three { int a, b, c; };
    namespace ops { __global__ void __launch_bounds__(128) f(const float* x, Three t, short s, double d) {} }"""
    symbol, params = compiler_for().describe(source_of(text, "mine.cu", ()), "ops::f")
    stated, max_threads = read_image(image_of(text)).kernels[symbol]
    assert [each.size for each in stated] == [each.size for each in params] == [8, 12, 2, 8]
    assert [each.dtype for each in params] == ["float32", "", "int16", "float64"]
    assert (stated[0].kinds, stated[1].kinds, max_threads) == (("pointer",), (), 128)


def test_a_module_finds_templates_and_the_kernels_of_images():
    images = []

    def get(call, *arguments):
        if call == "ModuleLoadData":
            images.append(arguments[0])
            return len(images) - 1
        if arguments[1].decode() not in read_image(images[arguments[0]]).kernels:
            raise rt.DeviceError("not found")
        return 7

    api = SimpleNamespace(modules=None, get=get)
    device = SimpleNamespace(api=api, compiler=compiler_for(), shared_on_request=0)
    source = source_of("template <class T> __global__ void f(T* x) { x[0] *= 2; }", "mine.cu", ())
    module = RuntimeModule(device, device.compiler.image(source), source)
    kernel = module.kernel("f<double>")
    assert (kernel.params[0].dtype, len(images)) == ("float64", 2)
    with pytest.raises(rt.CompileError):
        module.kernel("f<void>")
    with pytest.raises(rt.ArgumentError, match="absent"):
        module.kernel("absent")
    loaded = RuntimeModule(device, image_of(AXPY_SOURCE)).kernel("axpy")
    assert [each.size for each in loaded.params] == [8, 8, 4, 4]


@pytest.mark.parametrize(
    "body", ["static int n; ++n;", "static int n = 3; ++n;", "static char n; ++n;", 'printf("%d", 1);']
)
def test_variables_and_printing_are_state(body):
    assert read_image(
        image_of(f"__global__ void f(int* x) {{ {body} {'*x = n;' * ('++' in body)} }}")
    ).has_state
    assert not read_image(image_of(AXPY_SOURCE)).has_state


def test_whole_wavefronts_take_a_hip_header():
    text = "__global__ void f(long* x) { *x = __ballot(1); }"
    with pytest.raises(rt.CompileError, match=r"(?s)mine\.cu:1:.*include_hip_runtime_h"):
        image_of(text)
    assert read_image(image_of(f"#include <hip/hip_runtime.h>\n{text}")).kernels


def test_the_cache_follows_a_header_beside_the_source(tmp_path):
    text = '#include "type.h"\nextern "C" __global__ void f(Type x) {}'
    for spelled, size in (("int", 4), ("double", 8)):
        (tmp_path / "type.h").write_text(f"using Type = {spelled};")
        image = compiler_for().image(source_of(text, str(tmp_path / "f.cu"), ()))
        assert read_image(image).kernels["f"].params[0].size == size


def test_a_bundle_tells_its_kernels_and_is_refused_if_cut_short():
    parts = {b"host-x86_64-unknown-linux-": b""}
    parts |= {f"hipv4-amdgcn-amd-amdhsa--{each}".encode(): image_of(AXPY_SOURCE, each) for each in TARGETS}
    head, body = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(parts)), b""
    for name, part in parts.items():
        head += struct.pack("<QQQ", 4096 + len(body), len(part), len(name)) + name
        body += part
    bundle = head.ljust(4096, b"\0") + body
    facts = read_image(bundle)
    assert [each.size for each in facts.kernels["axpy"].params] == [8, 8, 4, 4] and not facts.has_state
    for length in (40, 100, len(bundle) - 100):
        with pytest.raises(rt.CompileError, match="bundle"):
            read_image(bundle[:length])


def test_a_damaged_image_raises():
    image = image_of(AXPY_SOURCE)
    for damaged in (image[:-100], image.replace(b"amdhsa.kernels", b"amdhsa.kernelz")):
        with pytest.raises(rt.CompileError, match="ELF"):
            read_image(damaged)

"""AMD's real compiler, which needs no card. try_hiprtc.sh brings it, and runs these."""

import ast
import struct
from types import SimpleNamespace

import pytest

import infinirt_core as rt
from examples.decode.tuning import tune
from infinirt_core.backends.cudalike import HIPRTC, Card
from infinirt_core.backends.cudalike.compilers import find_compiler
from infinirt_core.backends.cudalike.elf import read_image
from infinirt_core.backends.cudalike.module import Module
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
    module = Module(device, device.compiler.image(source), source)
    kernel = module.kernel("f<double>")
    assert (kernel.params[0].dtype, len(images)) == ("float64", 2)
    with pytest.raises(rt.CompileError):
        module.kernel("f<void>")
    with pytest.raises(rt.ArgumentError, match="absent"):
        module.kernel("absent")
    loaded = Module(device, image_of(AXPY_SOURCE)).kernel("axpy")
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

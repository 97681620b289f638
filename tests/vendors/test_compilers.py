"""Compiling through each vendor's stand-in compiler."""

from dataclasses import replace

import pytest

from tests.support import run_script
from tests.vendors.standins import INSTALLS, build, with_compiler
from tests.vendors.support import NO_GPU, assert_passes, capabilities

PROGRAM = """
    import pickle, pytest
    from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
    device = rt.device({name!r}, require={require!r})
    stream, x, y = device.stream(), device.asarray([1, 2, 3, 4], "float32"), device.zeros(4)
"""


def run_with_compiler(backend, root, script, require="compile"):
    install = with_compiler(backend)
    if backend == "mars":  # Its module calls are not known, and are assumed to be MetaX's.
        install = replace(install, defines=f"{install.defines} MODULES")
    name = (
        backend if backend == "thead" else None
    )  # Probing a real NVIDIA driver first would take libcuda's name.
    return run_script(PROGRAM.format(name=name, require=require) + script, env=build(install, root) | NO_GPU)


@pytest.mark.parametrize("backend", ["amd", "hygon", "mars", "metax", "moore", "thead"])
def test_a_kernel_needs_no_declarations(backend, tmp_path):
    script = """
    axpy = device.compile(AXPY_SOURCE).kernel("axpy")
    stream.launch(axpy, 2, 2, x, y, 2.0, 4, shared=60_000)
    with pytest.raises(rt.ArgumentTypeError):
        stream.launch(axpy, 2, 2, device.zeros(4, "int32"), y, 2.0, 4)
    print(device.type, y.numpy().tolist(), *axpy.param_names)
    """
    assert run_with_compiler(backend, tmp_path, script) == f"{backend} [2.0, 4.0, 6.0, 8.0] x y a n"


def test_the_kit_passes_with_a_compiler(tmp_path):
    output = assert_passes("amd", build(with_compiler("amd"), tmp_path))
    assert "test_a_compile_error_shows_the_users_line PASSED" in output


def test_a_template_does_not_get_its_own_copy_of_variables(tmp_path):
    script = """
    module = device.compile("template <class T> __global__ void f(T* x) {}")
    with pytest.raises(rt.UnsupportedError, match="instantiate it in the source"):
        module.kernel("f<int>")
    """
    run_with_compiler("metax", tmp_path, script)


@pytest.mark.parametrize(("backend", "language"), [("ascend", "ascend_c"), ("cambricon", "bang_c")])
def test_a_vendors_own_language(backend, language, tmp_path):
    script = f"""
    stream.launch(device.compile("axpy", language={language!r}).kernel("axpy", *AXPY_PARAMS), 4, 1, x, y, 2.0, 4)
    pickle.loads(pickle.dumps(device.compile("axpy", language={language!r})))
    with pytest.raises(rt.CompileError, match="no axpy"):
        device.compile("other", language={language!r})
    with pytest.raises(rt.UnsupportedError, match={language!r}):
        device.compile(AXPY_SOURCE)
    with pytest.raises(rt.UnsupportedError, match={language!r}):
        rt.device("cpu").compile("axpy", language={language!r})
    with pytest.raises(rt.ArgumentError, match="unknown language"):
        device.compile("axpy", language="fortran")
    with pytest.warns(RuntimeWarning, match="lacks compile"):
        print(y.numpy().tolist(), rt.device(require="compile").type != device.type)
    """
    assert run_with_compiler(backend, tmp_path, script, f"compile_{language}") == "[2.0, 4.0, 6.0, 8.0] True"


def test_a_compiler_is_of_no_use_without_the_module_calls(tmp_path):
    found = capabilities("mars", build(with_compiler("mars"), tmp_path))["compile"]
    assert (found["level"], found["reason"]) == ("unsupported", "the library has no hcModuleLoadData")


def test_a_missing_compiler_is_named(tmp_path):
    found = capabilities("amd", build(INSTALLS["amd"], tmp_path))["compile"]
    assert (found["level"], "hiprtc was not found" in found["reason"]) == ("unsupported", True)

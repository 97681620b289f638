"""What a runtime that is unlike CUDA's needs of the interface, and where its devices rank."""

import pytest

import infinirt_core as rt
from infinirt_core.cli import main
from tests.support import install_plugin, run_script

KERNELS = """
from infinirt_core.plugin import KernelInfo, LoadedModule
@hookimpl
def module_load(image): return LoadedModule(1, image)
@hookimpl
def module_unload(): pass
@hookimpl
def kernel_lookup(declared):
    print([(param.size, *param.kinds) for param in declared])
    return KernelInfo(1, max_threads=4096, max_block=(4096, 8, 128), max_grid=(100, 70_000, 1))
@hookimpl
def launch(grid, block): print(grid, block)
"""


@pytest.fixture
def install(tmp_path):
    main(["new-plugin", "toy", str(tmp_path / "scaffold")])
    scaffold = (tmp_path / "scaffold/infinirt_toy.py").read_text()
    return lambda name, hooks="": install_plugin(tmp_path, name, scaffold + hooks)


def probing(fields):
    return f"@hookimpl\ndef probe(): return [DeviceInfo('card', {fields})]\n"


def test_a_plugin_learns_its_arguments_and_sets_its_own_limits(install, tmp_path):
    install("toy", KERNELS)
    script = """
    import pytest
    device = rt.device("toy")
    stream, kernel = device.stream(), device.load(b"image").kernel("f", rt.In, "int16", "float64")
    arguments = device.zeros(1), 1, 1.0
    stream.launch(kernel, (1, 70_000), 4096, *arguments)
    stream.launch(kernel, 100, (1, 1, 128), *arguments)
    for grid, block in ((101, 1), ((1, 1, 2), 1), (1, (1, 9)), (1, (4096, 8, 128))):
        with pytest.raises(rt.ArgumentError):
            stream.launch(kernel, grid, block, *arguments)
    """
    assert run_script(script, path=[tmp_path]).splitlines() == [
        "[(8, 'pointer'), (2, 'integer'), (8, 'float')]",
        "(1, 70000, 1) (4096, 1, 1)",
        "(100, 1, 1) (1, 1, 128)",
    ]


def test_a_plugin_adds_a_capability_only_under_a_dotted_name(install, tmp_path):
    claiming = "from infinirt_core.plugin import Capability\n@hookimpl\ndef capabilities(): return {%r: Capability()}"
    install("toy", claiming % "toy.tensor_cores")
    script = "print(rt.device(require='toy.tensor_cores'), [*map(str, rt.devices('toy.tensor_cores'))])"
    assert run_script(script, path=[tmp_path], env={"CUDA_VISIBLE_DEVICES": ""}) == "toy:0 ['toy:0']"
    install("typo", claiming % "grahp")
    script = "import pytest\nwith pytest.raises(rt.PluginError, match='grahp'): rt.device('typo')"
    run_script(script, path=[tmp_path])


def test_an_accelerator_is_not_passed_over_in_silence(install, tmp_path):
    install("toy", KERNELS + probing("verified=True"))
    script = """
        import pytest
        with pytest.warns(RuntimeWarning, match="using cpu:0, since .*toy:0 lacks"):
            assert rt.device(require={"host_access": "native", "compile": "native"}).type == "cpu"
        assert rt.device("cpu", require="compile").type == "cpu"
    """
    run_script(script, path=[tmp_path])


def test_devices_are_listed_by_what_they_can_do(cpu):
    assert rt.devices(require="host_access") == [cpu]
    assert rt.devices(require=["host_access", "acme.tensor_cores"]) == []
    with pytest.raises(rt.UnsupportedError, match="its plugin has no such capability"):
        rt.device(require="acme.tensor_cores")
    with pytest.raises(rt.ArgumentError, match="unknown capability"):
        rt.devices(require="grahp")


def test_the_default_device_goes_by_rank_and_not_by_name(install, tmp_path):
    script = "print(rt.device() is rt.devices()[0], *[each.type for each in rt.devices() if each.type != 'nvidia'])"
    install("a_toy")
    install("b_silent", probing(""))
    install("c_runtime", KERNELS + probing("verified=True, is_accelerator=False"))
    assert run_script(script, path=[tmp_path]) == "True cpu a_toy b_silent c_runtime"
    install("x_older", KERNELS + probing(""))
    install("y_card", probing("is_accelerator=True"))
    assert run_script(script, path=[tmp_path]).startswith("True x_older y_card cpu ")
    install("z_verified", probing("verified=True, is_accelerator=True"))
    assert run_script(script, path=[tmp_path]).startswith("True z_verified x_older y_card cpu ")


LANGUAGES = """
from infinirt_core.plugin import Capability, unsupported
@hookimpl
def capabilities():
    return {
        "compile": unsupported("toy has no CUDA C"),
        "compile_toy_c": Capability(),
        "compile_toy_asm": Capability(),
        "compile_toy_ir": unsupported("this SDK has no toy-opt"),
    }
"""
COMPILER = """
@hookimpl
def module_compile(source, options, language):
    return LoadedModule(1, " ".join([language, *options, source]).encode())
"""


def test_a_plugin_adds_languages(install, tmp_path):
    install("toy", KERNELS + LANGUAGES + COMPILER)
    script = """
    import pickle, pytest
    device = rt.device(require="compile_toy_c")
    assert rt.devices(require="compile_toy_asm") == [device] == [rt.device("toy")]
    module = device.compile("add", language="toy_c", defines={"N": 4})
    assert module.image == pickle.loads(pickle.dumps(module)).image == b"toy_c -DN=4 add"
    assert device.compile("mul", language="toy_asm").image == b"toy_asm mul"
    device.stream().launch(module.kernel("add", "int32"), 2, 3, 7)
    for language, reason in {"cuda": "no CUDA C", "toy_ir": "no toy-opt", "bang_c": "not offer"}.items():
        with pytest.raises(rt.UnsupportedError, match=reason):
            device.compile("add", language=language)
    for language in ("fortran", "options", "", None, ["toy_c"]):
        with pytest.raises(rt.ArgumentError, match="unknown language .*; toy:0 compiles toy_c, toy_asm"):
            device.compile("add", language=language)
    with pytest.raises(rt.ArgumentError, match="cpu:0 compiles cuda"):
        rt.device("cpu").compile("add", language="toy_c")
    """
    printed = run_script(script, path=[tmp_path], env={"CUDA_VISIBLE_DEVICES": ""})
    assert printed.splitlines()[-1] == "(2, 1, 1) (3, 1, 1)"


def test_a_language_needs_the_hooks_that_compile_it(install, tmp_path):
    install("toy", KERNELS + LANGUAGES)
    script = (
        "import pytest\nwith pytest.raises(rt.PluginError, match='toy_c.*module_compile'): rt.device('toy')"
    )
    run_script(script, path=[tmp_path])

"""The names that the plugin interface has promised. A minor version may add to them, and remove none."""

import ast
import re
from importlib import import_module

import pytest
from packaging.specifiers import SpecifierSet

from infinirt_core.plugin.distributions import _is_plainly_met
from tests.support import ROOT, run_script

PROMISED = {
    "plugin": """
        ALIGNMENT GATHER_ROWS INTERFACE_VERSION LEGACY_STREAM MAX_RANK SLOT_BYTES Activation CallRole Capability
        ConditionalOp CopyOp DeviceInfo Dim3 EventOp FillOp ForeignOp GraphPass HostOp KernelInfo KernelOp
        KernelVariant Level LoadedModule MemcpyKind NativeCalls NativeGraph NodePatch Op ParamInfo Step TracedCall
        Tracing Wait hookimpl unsupported""",
    "plugin.errors": """
        ArgumentError ArgumentTypeError CaptureError CheckError ClosedError CompileError DeviceError DeviceLostError
        DeviceMismatchError DeviceNotFoundError Error HostFunctionError IncompatiblePluginError InvalidIndexError
        LibraryNotFoundError OutOfMemoryError PluginError ResourceLimitError StateError Uncapturable
        UnsupportedError WaitTimeoutError""",
    "plugin.library": """
        Api.{address,call,error,get,get_float,get_last,get_pair,has,lacking,status,symbol,text}
        Library.{address,call,companions,file,function,identity,need,refuse_look_alikes,ships_with}
        Search.{candidates} file_identity is_whole_elf loaded_file open_library""",
    "plugin.cache": "bare_code cache_dir cached_build cached_outputs digest_of_files read_entry write_entry",
    "plugin.arrays": "ArrayInfo Backend Captured Following GraphDevice Memory Run WarmUp Watcher",
    "plugin.callbacks": "call_back",
    "plugin.patching": "replacing",
    "backends.cudalike": """
        HIPRTC Card CudaLike DriverApi NodeLayouts Rtc Runtime Search asked_params layout param_of_size
        GraphCalls.{add_edges,add_nodes,add_other,create}""",
    "backends.rtc": "Compiler.{compile} Source VendorCompiler.{image,path} compiler_beside find_nvrtc source_of",
    "backends.ptx": """
        DIRECTIVE LABEL WAIT analyse compile_unit global_accesses read_ptx unit_in
        Address.{base,offset} Analysis.{is_on_chip,params_behind}
        Function.{body,code,directives,head,is_kernel,name,params}
        Module.{functions,header,items,kernels,needs}
        Program.{compile,home_of,kernel,loaded_as,units,variable}
        Statement.{call,guard,has_result,modifiers,name,opcode,operands,results,sources,spaces,text}
        Unit.{code,describe,digest,instance,is_exact,kernels,parsed,ptx}
        Variable.{alignment,mentions,name,size,text}""",
}


def members_by_name(module):
    return dict(re.findall(r"(\w+)(?:\.\{(.*?)\})?", PROMISED[module]))


def has_member(cls, name):
    return hasattr(cls, name) or name in (
        *getattr(cls, "__dataclass_fields__", ()),
        *cls.__init__.__code__.co_names,
    )


@pytest.mark.parametrize("module", PROMISED)
def test_no_promised_name_is_gone_and_none_is_exported_unpromised(module):
    imported, promised = import_module(f"infinirt_core.{module}"), members_by_name(module)
    assert [name for name in promised if not hasattr(imported, name)] == []
    assert set(getattr(imported, "__all__", promised)) == set(promised)
    for name, members in promised.items():
        cls = getattr(imported, name)
        assert [member for member in re.findall(r"\w+", members) if not has_member(cls, member)] == [], name


@pytest.mark.parametrize("module", ["backends.cudalike", "backends.rtc", "backends.ptx"])
def test_the_manual_lists_what_the_shared_backends_export(module):
    page = (ROOT / "docs/hooks.md").read_text()
    section = page.partition(f"### infinirt_core.{module}\n")[2].partition("\n#")[0]
    assert [name for name in members_by_name(module) if not re.search(rf"`{name}\b", section)] == []


def test_our_plugins_import_only_promised_names():
    promised = {f"infinirt_core.{module}.{name}" for module in PROMISED for name in members_by_name(module)}
    promised |= {f"infinirt_core.{module}" for module in PROMISED}
    paths = [*ROOT.glob("plugins/*/infinirt_*/**/*.py"), *ROOT.glob("examples/opencl/infinirt_*/*.py")]
    imported = {
        f"{node.module}.{alias.name}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("infinirt_core.")
        for alias in node.names
    }
    assert "infinirt_core.backends.ptx.Program" in imported
    assert imported - promised == set()


def test_a_package_imports_only_the_module_of_the_name_that_is_used():
    script = """
    import sys
    from infinirt_core.backends import ptx, rtc
    def loaded(): return [name.rpartition(".")[2] for name in sys.modules if name.startswith((ptx.__name__ + ".", rtc.__name__ + "."))]
    print(loaded(), ptx.LABEL, loaded(), hasattr(ptx, "absent"))
    """
    assert run_script(script) == "[] label ['syntax'] False"


def test_the_quick_check_of_a_requirement_agrees_with_packaging():
    cores = [
        "0.2.0",
        "0.3",
        "0.3.0.dev0",
        "0.3.0rc1",
        "0.3.0",
        "0.3.1+local",
        "0.10.0",
        "1.0.0.dev0",
        "1.3.0",
        "1!0.3",
    ]
    for specifier in (">=0.2", ">=0.3", "~=0.3", "~=0.3.dev0", "~=0.3.0", "~=0.4", "~=1.0", ">=0.2,<0.3"):
        accepted = {core for core in cores if _is_plainly_met(f"infinirt-core{specifier}", core)}
        assert accepted <= set(SpecifierSet(specifier).filter(cores, prereleases=True)), specifier


def test_our_plugins_cap_the_core_in_a_form_that_is_quick_to_check():
    (core,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)
    for project in (*ROOT.glob("plugins/*/pyproject.toml"), ROOT / "examples/opencl/pyproject.toml"):
        (requirement,) = re.findall(r'"(infinirt-core~=.*?)"', project.read_text())
        assert _is_plainly_met(requirement, core), project

import subprocess

import pytest

import infinirt_core as rt
from tests.support import run_script

DRIVER = """
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int* version) { return *version = VERSION, STATUS == 34 ? 34 : 0; }
int cuGetErrorName(int code, const char** name) { return 0; }
int cuGetErrorString(int code, const char** text) { return 0; }
"""


def warnings_over_driver(folder, version=12080, status=0, has_plugin=True, is_present=True):
    """What is said as a program asks for any device, and then for the CPU, where `cuInit` returns `status`."""
    library = folder / "libcuda.so.1"
    if is_present:
        command = ["gcc", "-shared", f"-DVERSION={version}", f"-DSTATUS={status}", "-xc", "-", "-o", library]
        subprocess.run(command, input=DRIVER, text=True, check=True)
    script = f"""
    import warnings
    from infinirt_core.plugin.distributions import claims
    if not {has_plugin}:
        del claims()["nvidia"]
    with warnings.catch_warnings(record=True) as said:
        assert rt.device() is rt.device("cpu")
    for each in said:
        print(each.filename, each.message)
    """
    return run_script(script, env={"INFINIRT_NVIDIA_LIBRARY": str(library)}).splitlines()


def test_the_default_is_an_accelerator_if_there_is_one():
    found = rt.devices()
    assert found[-1].type == "cpu"
    assert rt.device() is found[0]


@pytest.mark.parametrize("name", ["cpu", "cpu:0", " CPU : 0 "])
def test_names_are_taken_as_users_write_them(cpu, name):
    assert rt.device(name) is cpu


def test_devices_are_picked_by_what_they_can_do(cpu):
    assert rt.device(require="host_access") is cpu
    assert rt.device(prefer=["host_access"]) is cpu
    assert rt.device("cpu", prefer="early_launch") is cpu
    with pytest.raises(rt.UnsupportedError, match=r"cpu:0 lacks async_alloc \(it is emulated"):
        rt.device(require={"async_alloc": "native"})


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"has_plugin": False}, "infinirt-nvidia is not installed"),
        ({"version": 10020}, "CUDA 10.2, and 11.3 is needed"),
        ({"status": 803}, "CUDA error 803"),
    ],
)
def test_a_driver_that_goes_unused_is_named(machine, reason, tmp_path):
    (warning,) = warnings_over_driver(tmp_path, **machine)
    assert warning.startswith("<string> using cpu:0, since NVIDIA's driver")
    assert reason in warning


@pytest.mark.parametrize(
    "machine",
    [
        pytest.param({"is_present": False}, id="no driver"),
        pytest.param({"is_present": False, "has_plugin": False}, id="no driver or plugin"),
        pytest.param({"status": 34}, id="link stub"),
        pytest.param({"status": 100}, id="no GPU is visible"),
    ],
)
def test_nothing_is_said_where_there_is_no_gpu(machine, tmp_path):
    assert warnings_over_driver(tmp_path, **machine) == []


def test_importing_loads_no_plugin_and_no_numpy():
    script = """
    import re, sys
    print([name for name in sys.modules if re.match("numpy|cuda|infinirt_nvidia|.*backends", name)])
    """
    assert run_script(script) == "[]"

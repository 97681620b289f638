"""The OpenCL example, installed, on two of PoCL's devices. `try.sh` runs this file."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from infinirt_core.conformance.fixtures import QUICK_VARIABLE
from tests.opencl.faults import FAULTS
from tests.support import run_python, run_script

WITHOUT_HOST_FUNCTIONS = ("streams.py", "@hook\ndef host_call", "def host_call")
with_and_without_host_functions = pytest.mark.parametrize(
    "lack", [(), (WITHOUT_HOST_FUNCTIONS,)], ids=["host functions", "no host functions"]
)


@pytest.fixture(autouse=True)
def two_devices(monkeypatch, tmp_path):
    monkeypatch.setenv("POCL_DEVICES", "cpu cpu")
    monkeypatch.setenv("INFINIRT_CACHE_DIR", str(tmp_path / "cache"))


def check(folder, edits, is_quick):
    """Run the kit on an edited copy of the example, which hides the installed one."""
    package = shutil.copytree(Path(find_spec("infinirt_opencl").origin).parent, folder / "infinirt_opencl")
    for name, old, new in edits:
        text = (package / name).read_text()
        assert text.count(old) == 1
        (package / name).write_text(text.replace(old, new))
    env = {QUICK_VARIABLE: "1" if is_quick else ""}
    return run_python("-m", "infinirt_core", "check", "opencl:1", path=[folder], env=env, timeout=280)


@with_and_without_host_functions
def test_it_passes_the_kit(tmp_path, lack):
    done = check(tmp_path, lack, False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert run_script("print(rt.device('opencl:1').capabilities['graph'].level)") == "native"


@with_and_without_host_functions
@pytest.mark.parametrize("fault", FAULTS)
def test_the_kit_finds_a_planted_fault(tmp_path, fault, lack):
    test, *edits = FAULTS[fault]
    done = check(tmp_path, [*edits, *lack], "32_bits" not in test)
    assert done.returncode == 1
    assert f"::{test} FAILED" in next(line for line in done.stdout.splitlines() if " FAILED" in line)


def test_it_has_its_own_limits_capability_and_rank():
    script = """
    device = rt.device(require="opencl.float64")
    source = '''typedef long count;
    extern "C" __global__ void mark(int* out, count value) { out[blockIdx.y * blockDim.z + threadIdx.z] = value; }'''
    out = device.zeros(70_000 * 128, "int32")
    device.stream().launch(device.compile(source).kernel("mark", rt.Out, "int64"), (1, 70_000), (1, 1, 128), out, 7)
    print(device, (out.numpy() == 7).all(), *rt.devices()[-3:])
    """
    assert run_script(script) == "opencl:0 True cpu:0 opencl:0 opencl:1"

"""PyTorch on other vendors' devices."""

import pytest

from tests.support import ROOT, run_python, run_script
from tests.vendors.standins import HERE, INSTALLS, build
from tests.vendors.support import NO_GPU


@pytest.fixture
def env(tmp_path):
    pytest.importorskip("torch", "2.11")
    return build(INSTALLS["ascend"], tmp_path) | NO_GPU


def test_our_work_ends_before_torch_npu_resets_the_device(env):
    script = """
    import time, torch, torch_npu
    stream = rt.device("ascend").wrap_stream(torch.npu.current_stream())
    stream.call(lambda: (time.sleep(0.1), print("done")))
    """
    assert run_script(script, env=env, path=[HERE / "python"]) == "done"


@pytest.mark.parametrize("imported", ["torch_npu", "transfer_to_npu"])
def test_torch_npu(imported, env):
    checks = ROOT / "tests/vendors/torch_npu_checks.py"
    done = run_python(
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "-p",
        imported,
        "-W",
        "error::pytest.PytestUnraisableExceptionWarning",
        checks,
        env=env,
        path=[HERE / "python"],
    )
    assert done.returncode == 0, done.stdout + done.stderr

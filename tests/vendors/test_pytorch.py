"""PyTorch on other vendors' devices."""

import pytest

from tests.support import ROOT, run_python
from tests.vendors.standins import HERE, INSTALLS, build
from tests.vendors.support import NO_GPU


def test_torch_npu(tmp_path):
    pytest.importorskip("torch", "2.11")
    env = build(INSTALLS["ascend"], tmp_path) | NO_GPU
    checks = ROOT / "tests/vendors/torch_npu_checks.py"
    done = run_python(
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "-W",
        "error::pytest.PytestUnraisableExceptionWarning",
        checks,
        env=env,
        path=[HERE / "python"],
    )
    assert done.returncode == 0, done.stdout + done.stderr

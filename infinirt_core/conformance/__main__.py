"""The child process of `infinirt check`: `native|emulated DEVICE IMAGE`.

The `native` run uses all that the plugin claims. If it fails, the `emulated` run shows whether the device
works with its native graphs left off.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from pathlib import Path

import pytest

import infinirt_core as rt
from infinirt_core._api.for_kit import has_unverified_graphs
from infinirt_core.conformance.fixtures import IMAGE_VARIABLE
from infinirt_core.plugin.discovery import load_plugin
from infinirt_core.plugin.trust import TRUST_VARIABLE, record_check


class _Session:
    """Gives the kit its device, and records the outcome as it goes, since a hang leaves no later chance."""

    def __init__(self, device: rt.Device, keeps_record: bool) -> None:
        self._device = device
        self._keeps_record = keeps_record
        self._failure = ""
        self.launched_kernels = False

    @pytest.fixture
    def device(self) -> rt.Device:
        return self._device

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._record(f"{item.name} did not finish")

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self.launched_kernels |= "axpy" in getattr(item, "fixturenames", ())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not self._failure:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._failure = f"{report.head_line}: {crash.message.splitlines()[0] if crash else 'failed'}"

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._record("" if exitstatus == 0 else "it was interrupted")

    def _record(self, failure: str) -> None:
        if self._keeps_record:
            plugin = load_plugin(self._device.type)
            record_check(plugin, self._device.index, self._failure or failure, self.launched_kernels)


def main(graphs: str, name: str, image: str) -> int:
    # The parent sends this at its timeout. pytest redirects standard error, so the stacks go to a copy.
    faulthandler.register(signal.SIGTERM, os.dup(sys.stderr.fileno()), chain=True)
    is_native = graphs == "native"
    os.environ[TRUST_VARIABLE] = name.partition(":")[0] if is_native else ""
    os.environ[IMAGE_VARIABLE] = image
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    try:
        device = rt.device(name)
    except rt.Error as error:
        if is_native:
            print(f"infinirt: {error}", file=sys.stderr)
        return 1
    on_trial = has_unverified_graphs(device)
    if not is_native:
        if not on_trial:
            return 1
        print(f"\n{device.capabilities['graph'].reason}\nChecking again with emulated graphs.")
    print(f"{device} ({device.name})", flush=True)
    folder = Path(__file__).parent
    options = ["-c", os.devnull, "--rootdir", str(folder), "--noconftest", "-p", "no:cacheprovider"]
    options += ["-v", "-rfEs", "--tb=short", "--no-header", "--maxfail=5", "--import-mode=importlib"]
    session = _Session(device, is_native and on_trial)
    status = pytest.main([*options, str(folder / "suite.py")], [session])
    if status == 0 and is_native and device.capabilities["kernels"] and not session.launched_kernels:
        outcome = "its graphs stay emulated" if on_trial else "its kernels are untested"
        print(f"No kernel was launched on {device}, so {outcome}. Give the check an image with --kernels.")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

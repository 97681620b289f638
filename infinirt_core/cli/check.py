"""Run the conformance kit on a backend. Passing it turns on native graphs that are not yet verified."""

from __future__ import annotations

import argparse
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from infinirt_core.plugin.discovery import plugin_names
from infinirt_core.plugin.errors import ArgumentError, UnsupportedError
from infinirt_core.plugin.survey import plugins_named

_SECONDS_TO_END = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="such as amd for each of its devices, or amd:1 for one")
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds that a device's run may take (%(default)s)"
    )
    parser.add_argument(
        "--kernels",
        type=Path,
        metavar="IMAGE",
        help="the kit's axpy.cu and probes.cu as one image, for a backend that cannot compile them",
    )


def run(options: argparse.Namespace) -> int:
    if find_spec("pytest") is None:
        raise UnsupportedError("the conformance kit needs pytest: install infinirt-core's `check` extra")
    if not 0 < options.timeout < 1e6:
        raise ArgumentError(f"--timeout must be a positive number of seconds, not {options.timeout}")
    if options.kernels and not options.kernels.is_file():
        raise ArgumentError(f"--kernels: {options.kernels} is not a file")
    outcomes = {name: _check(name, options) for name in _device_names(options.backend.strip().lower())}
    if len(outcomes) > 1:
        for name, passed in outcomes.items():
            print(name, "passed" if passed else "FAILED")
    print(options.backend, "passed" if all(outcomes.values()) else "FAILED")
    return 0 if all(outcomes.values()) else 1


def _device_names(name: str) -> list[str]:
    """List a backend's devices. Pass any other name on to the child process, which reports the error."""
    count = len(plugins_named([name])[0].devices) if name in plugin_names() else 0
    return [f"{name}:{index}" for index in range(count)] or [name]


def _check(device: str, options: argparse.Namespace) -> bool:
    passed = _run_child("native", device, options)
    if not passed:
        _run_child("emulated", device, options)
    return passed


def _run_child(graphs: str, device: str, options: argparse.Namespace) -> bool:
    """Run the tests in a child process, since a vendor's library may crash, or hang beyond interruption."""
    command = [sys.executable, "-m", "infinirt_core.conformance", graphs, device, str(options.kernels or "")]
    with subprocess.Popen(command) as child:
        try:
            status = child.wait(options.timeout)
        except subprocess.TimeoutExpired:
            print(f"\nthe check was stopped after {options.timeout:g} seconds, here:", flush=True)
            child.terminate()  # It prints each thread's stack as it ends.
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_END)
            return False
        finally:
            child.kill()
    if status < 0:
        print(f"\nthe check crashed with signal {-status}", flush=True)
    return status == 0

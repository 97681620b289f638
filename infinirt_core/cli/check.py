"""Run the conformance kit on a backend. Passing it turns on native graphs that are not yet verified."""

from __future__ import annotations

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from infinirt_core.plugin.errors import ArgumentError, UnsupportedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="such as cpu, or nvidia:1")
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds that a run may take (%(default)s)"
    )
    parser.add_argument(
        "--kernels",
        type=Path,
        metavar="IMAGE",
        help="the kit's axpy.cu as a compiled image, for a backend that loads kernels but cannot compile",
    )


def run(options: argparse.Namespace) -> int:
    if find_spec("pytest") is None:
        raise UnsupportedError("the conformance kit needs pytest: install infinirt-core's `check` extra")
    if not 0 < options.timeout < 1e6:
        raise ArgumentError(f"--timeout must be a positive number of seconds, not {options.timeout}")
    if options.kernels and not options.kernels.is_file():
        raise ArgumentError(f"--kernels: {options.kernels} is not a file")
    if _run_child("native", options):
        print(f"{options.backend} passed")
        return 0
    _run_child("emulated", options)
    print(f"{options.backend} FAILED")
    return 1


def _run_child(graphs: str, options: argparse.Namespace) -> bool:
    """A child process, because a vendor's library may crash, or hang where nothing can interrupt it."""
    command = [sys.executable, "-m", "infinirt_core.conformance", graphs, options.backend]
    try:
        status = subprocess.run([*command, str(options.kernels or "")], timeout=options.timeout).returncode
    except subprocess.TimeoutExpired:
        print(f"\nthe check was stopped after {options.timeout:g} seconds", flush=True)
        return False
    if status < 0:
        print(f"\nthe check crashed with signal {-status}", flush=True)
    return status == 0

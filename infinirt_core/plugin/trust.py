"""Whether native graphs that never ran on their hardware have passed `infinirt check` on this machine.

An exported symbol proves nothing: some cards refuse capture, and some hang in it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from infinirt_core.plugin.records import DeviceInfo

if TYPE_CHECKING:
    from pathlib import Path

TRUST_VARIABLE = "INFINIRT_TRUST_GRAPHS"

_PASSED = "passed"
_FAILED = "failed: "


def graph_doubt(backend: str, info: DeviceInfo) -> str:
    """Why the device's native graphs should not be used, or nothing if they may be."""
    if backend in os.environ.get(TRUST_VARIABLE, "").lower().replace(",", " ").split():
        return ""
    verdict = ""
    with suppress(OSError):
        verdict = _verdict_file(backend, info).read_text(errors="replace")
    if verdict.startswith(_FAILED):
        return f"native graphs failed `infinirt check {backend}` here ({verdict.removeprefix(_FAILED)})"
    if verdict != _PASSED:
        return f"native graphs are not verified on hardware, and `infinirt check {backend}` turns them on"
    return ""


def record_check(backend: str, info: DeviceInfo, failure: str) -> None:
    """Keep the outcome of a check. An empty `failure` is a pass."""
    path = _verdict_file(backend, info)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.write_text(_FAILED + failure if failure else _PASSED)


def _verdict_file(backend: str, info: DeviceInfo) -> Path:
    from infinirt_core.plugin.cache import entry_path

    # A home folder may be shared by many machines.
    return entry_path(["checked", backend, info.name, info.software, os.uname().nodename])

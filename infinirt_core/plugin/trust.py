"""Whether native graphs that never ran on their hardware have passed `infinirt check` on this machine.

An exported symbol proves nothing: some cards refuse capture, and some hang in it.
"""

from __future__ import annotations

import os

from infinirt_core.plugin.records import DeviceInfo

TRUST_VARIABLE = "INFINIRT_TRUST_GRAPHS"

_PASSED = "passed"
_FAILED = "failed: "


def graph_doubt(backend: str, info: DeviceInfo) -> str:
    """Why the device's native graphs should not be used, or nothing if they may be."""
    if backend in os.environ.get(TRUST_VARIABLE, "").lower().replace(",", " ").split():
        return ""
    from infinirt_core.plugin.cache import read_entry  # It is slow to import, and verified devices need none.

    verdict = b"".join(read_entry(_key(backend, info)) or ()).decode()
    if verdict.startswith(_FAILED):
        return f"native graphs failed `infinirt check {backend}` here ({verdict.removeprefix(_FAILED)})"
    if verdict != _PASSED:
        return f"native graphs are not verified on hardware, and `infinirt check {backend}` turns them on"
    return ""


def record_check(backend: str, info: DeviceInfo, failure: str) -> None:
    """Keep the outcome of a check. An empty `failure` is a pass."""
    from infinirt_core.plugin.cache import write_entry

    write_entry(_key(backend, info), [(_FAILED + failure if failure else _PASSED).encode()])


def _key(backend: str, info: DeviceInfo) -> list[str]:
    # A home folder may be shared by many machines.
    return ["checked", backend, info.name, info.software, os.uname().nodename]

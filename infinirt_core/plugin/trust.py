"""Whether native graphs that never ran on their hardware have passed `infinirt check` on this machine.

An exported symbol proves nothing: some cards refuse capture, and some hang in it.
"""

from __future__ import annotations

import os

from infinirt_core.plugin.discovery import PluginInfo

TRUST_VARIABLE = "INFINIRT_TRUST_GRAPHS"

_PASSED = "passed"
_PASSED_WITHOUT_KERNELS = "passed without kernels"
_FAILED = "failed: "


def graph_doubt(plugin: PluginInfo, index: int, has_kernels: bool) -> str:
    """Return the reason not to use a device's native graphs, or "" if there is none."""
    trusted = os.environ.get(TRUST_VARIABLE, "").lower().replace(",", " ").split()
    if plugin.devices[index].verified or plugin.name in trusted:
        return ""
    from infinirt_core.plugin.cache import read_entry  # It is slow to import, and verified devices need none.

    verdict = b"".join(read_entry(_key(plugin, index)) or ()).decode()
    command = f"infinirt check {plugin.name}:{index}"
    if verdict.startswith(_FAILED):
        return f"native graphs failed `{command}` here ({verdict.removeprefix(_FAILED)})"
    if verdict == _PASSED_WITHOUT_KERNELS and has_kernels:
        return f"the check launched no kernel, and `{command} --kernels IMAGE` turns native graphs on"
    if verdict not in (_PASSED, _PASSED_WITHOUT_KERNELS):
        return f"native graphs are not verified on hardware, and `{command}` turns them on"
    return ""


def record_check(plugin: PluginInfo, index: int, failure: str, launched_kernels: bool) -> None:
    """Keep the outcome of a check. An empty `failure` is a pass."""
    from infinirt_core.plugin.cache import write_entry

    passed = _PASSED if launched_kernels else _PASSED_WITHOUT_KERNELS
    write_entry(_key(plugin, index), [(_FAILED + failure if failure else passed).encode()], is_precious=True)


def _key(plugin: PluginInfo, index: int) -> list[str]:
    info = plugin.devices[index]
    # A home folder may be shared by many machines.
    device = [os.uname().nodename, str(index), info.name, info.software]
    return ["checked", plugin.name, plugin.distribution, plugin.version, *device]

"""Lists the plugins without loading them into this process.

Probing starts a vendor's driver, which then fails in every forked child, and it may crash or hang. So
plugins that are not in use yet are probed by another Python.
"""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from infinirt_core.plugin.discovery import (
    PluginInfo,
    load_plugin,
    loaded_plugins,
    plugin_names,
    unusable_plugin,
)

PATIENCE_SECONDS = 60

_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as survey; survey._report(sys.argv[1])"
_surveyed: dict[str, PluginInfo] = {}


def plugins() -> list[PluginInfo]:
    """Return a `PluginInfo` for every installed plugin. One that fails is listed too, with the reason.

    Its `status` is `ready`, `no-library`, `no-device`, `broken` or `incompatible`. Plugins that are not in
    use yet are probed in a child process, so this process may still fork.
    """
    return plugins_named(plugin_names())


def plugins_named(names: list[str]) -> list[PluginInfo]:
    loaded = loaded_plugins()
    while unknown := [name for name in names if name not in loaded and name not in _surveyed]:
        _survey(unknown)
    return [loaded.get(name) or _surveyed[name] for name in names]


def _survey(names: list[str]) -> None:
    """Learn of one plugin or more. The first that the child did not report on is what ended it."""
    import pickle
    import subprocess

    command = [sys.executable, "-c", _CHILD, "\n".join(names), *map(str, sys.path)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_SECONDS
        )
        output, fate = done.stdout, f"it ended the process that probed it, with status {done.returncode}"
    except subprocess.TimeoutExpired as expired:
        output, fate = expired.stdout or b"", f"it did not answer in {PATIENCE_SECONDS} seconds"
    for line in output.splitlines():
        if line.startswith(b"plugin "):
            plugin = pickle.loads(bytes.fromhex(line.split()[1].decode()))
            _surveyed[plugin.name] = plugin
    if silent := [name for name in names if name not in _surveyed]:
        _surveyed[silent[0]] = unusable_plugin(silent[0], "broken", fate)


def _report(names: str) -> None:
    import pickle

    for name in names.splitlines():
        plugin = replace(load_plugin(name), hooks={}, cause=None)
        print("\nplugin", pickle.dumps(plugin).hex(), flush=True)
    os._exit(0)

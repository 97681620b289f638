"""Finds plugins through their entry points, and loads each only when it is asked for.

An entry point names the plugin, or a callable that returns it. That may raise `LibraryNotFoundError` first,
which spares a machine without the vendor's library the rest of the work.
"""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from importlib_metadata import EntryPoint, distributions

from infinirt_core.plugin.binding import Hook, bind_plugin
from infinirt_core.plugin.errors import (
    DeviceNotFoundError,
    IncompatiblePluginError,
    LibraryNotFoundError,
    PluginError,
)
from infinirt_core.plugin.hookspecs import PROJECT
from infinirt_core.plugin.records import DeviceInfo

Status = Literal["ready", "no-library", "no-device", "broken", "incompatible"]

_FAILURES: tuple[tuple[type[BaseException], Status], ...] = (
    (LibraryNotFoundError, "no-library"),
    (DeviceNotFoundError, "no-device"),
    (IncompatiblePluginError, "incompatible"),
    (BaseException, "broken"),
)


@dataclass(frozen=True)
class PluginInfo:
    """An installed plugin, and why it cannot be used if it cannot."""

    name: str
    status: Status
    reason: str
    devices: tuple[DeviceInfo, ...] = ()
    hooks: dict[str, Hook] = field(default_factory=dict, repr=False, compare=False)
    cause: BaseException | None = field(default=None, repr=False, compare=False)


_loaded: dict[str, PluginInfo] = {}
_loading = threading.RLock()


def _unlock_in_child() -> None:
    global _loading
    _loading = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def plugin_names() -> list[str]:
    return sorted(_entry_points())


def loaded_plugins() -> dict[str, PluginInfo]:
    return dict(_loaded)


def load_plugin(name: str) -> PluginInfo:
    with _loading:
        if name not in _loaded:
            # What a plugin sees if it asks for itself while it is being imported.
            _loaded[name] = PluginInfo(name, "broken", "it asked for devices while it was being loaded")
            try:
                _loaded[name] = _probe(name)
            except KeyboardInterrupt:
                del _loaded[name]
                raise
        return _loaded[name]


@cache
def _entry_points() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    # A folder that is missing would be tried as a zip file, which takes longer than the whole scan.
    for distribution in distributions(path=[folder for folder in sys.path if os.path.exists(folder or ".")]):
        for entry in distribution.entry_points.select(group=PROJECT):
            found.setdefault(entry.name.lower(), []).append(entry)
    return found


def _choose_entry(name: str) -> EntryPoint:
    entries = _entry_points()[name]
    if len({entry.value for entry in entries}) == 1:
        return entries[0]
    # A distribution that is on the path twice counts once, as it is first found.
    claimants = {entry.dist.name if entry.dist else entry.value: entry for entry in reversed(entries)}
    if len(claimants) == 1:
        return entries[0]
    variable = f"INFINIRT_PLUGIN_{name.upper().replace('-', '_')}"
    if chosen := claimants.get(os.environ.get(variable, "").strip()):
        return chosen
    raise PluginError(f"{' and '.join(sorted(claimants))} claim this name; set {variable} to the one to use")


def _probe(name: str) -> PluginInfo:
    try:
        plugin = _choose_entry(name).load()
        hooks = bind_plugin(plugin() if callable(plugin) else plugin, name)
        devices = tuple(hooks["probe"]())
        if not devices:
            raise DeviceNotFoundError("its library sees no device")
    except (Exception, SystemExit) as error:
        status = next(status for kind, status in _FAILURES if isinstance(error, kind))
        expected = isinstance(error, (DeviceNotFoundError, PluginError))
        return PluginInfo(name, status, str(error) if expected else repr(error), cause=error)
    return PluginInfo(name, "ready", ", ".join(device.name for device in devices), devices, hooks)

"""Finds plugins through their entry points, and loads each only when it is asked for.

An entry point names the plugin, or a callable that returns it. That may raise `LibraryNotFoundError` first,
which spares a machine without the vendor's library the rest of the work.
"""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field, replace
from typing import Literal

from infinirt_core.plugin.binding import Hook, bind_plugin
from infinirt_core.plugin.distributions import check_core_version, choose_claim, claims, shadowed_by
from infinirt_core.plugin.errors import (
    DeviceNotFoundError,
    IncompatiblePluginError,
    LibraryNotFoundError,
    PluginError,
)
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
    """An installed plugin, and why it cannot be used if it cannot.

    `distribution` and `version` say which package it is. `shadows` lists the others that claim its name.
    """

    name: str
    status: Status
    reason: str
    devices: tuple[DeviceInfo, ...] = ()
    hooks: dict[str, Hook] = field(default_factory=dict, repr=False, compare=False)
    cause: BaseException | None = field(default=None, repr=False, compare=False)
    distribution: str = ""
    version: str = ""
    shadows: tuple[str, ...] = ()


_loaded: dict[str, PluginInfo] = {}
_loading = threading.RLock()


def _unlock_in_child() -> None:
    global _loading
    _loading = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def plugin_names() -> list[str]:
    return sorted(claims())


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


def unusable_plugin(name: str, status: Status, reason: str, cause: BaseException | None = None) -> PluginInfo:
    return _with_origin(PluginInfo(name, status, reason, cause=cause))


def _with_origin(plugin: PluginInfo) -> PluginInfo:
    try:
        claim = choose_claim(plugin.name)
    except PluginError:
        return plugin
    return replace(plugin, distribution=claim.distribution, version=claim.version, shadows=shadowed_by(claim))


def _probe(name: str) -> PluginInfo:
    try:
        claim = choose_claim(name)
        check_core_version(claim)
        plugin = claim.entry.load()
        hooks = bind_plugin(plugin() if callable(plugin) else plugin, name)
        devices = tuple(hooks["probe"]())
        if not devices:
            raise DeviceNotFoundError("its library sees no device")
    except (Exception, SystemExit) as error:
        status = next(status for kind, status in _FAILURES if isinstance(error, kind))
        expected = isinstance(error, (DeviceNotFoundError, PluginError))
        reason = str(error) if expected else repr(error)
        # It is kept for good, and its frames lead to those of the program's call, with all that they hold.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        return unusable_plugin(name, status, reason, error)
    return _with_origin(PluginInfo(name, "ready", ", ".join(each.name for each in devices), devices, hooks))

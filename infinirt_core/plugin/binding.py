"""Validates a plugin through pluggy, and binds its hooks so that a call skips pluggy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pluggy

from infinirt_core.plugin.errors import IncompatiblePluginError, PluginError
from infinirt_core.plugin.hookspecs import HOOK_GROUPS, INTERFACE_VERSION, PROJECT, RequiredHooks

Hook = Callable[..., Any]

REQUIRED_HOOKS = tuple(name for name in vars(RequiredHooks) if not name.startswith("_"))


def bind_plugin(plugin: object, name: str) -> dict[str, Hook]:
    """Return a backend's hooks."""
    hooks = bind_hooks(plugin, name, HOOK_GROUPS)
    if "native_calls" not in hooks:
        check_required(hooks)
    return hooks


def bind_hooks(plugin: object, name: str, groups: Iterable[type]) -> dict[str, Hook]:
    """Return the plugin's hooks, each taking all of its spec's arguments by position."""
    _check_version(plugin)
    manager = pluggy.PluginManager(PROJECT)
    for group in groups:
        manager.add_hookspecs(group)
    try:
        manager.register(plugin, name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise PluginError(str(error)) from error
    return {
        caller.name: _adapt(caller.name, caller.spec.argnames, caller.get_hookimpls()[0])
        for caller in manager.get_hookcallers(plugin) or ()
        if caller.spec is not None
    }


def bind_device(hooks: dict[str, Hook], index: int) -> dict[str, Hook]:
    """Open a device, and return the hooks with `device` filled in."""
    device = hooks["open_device"](index)
    return {name: partial(hook, device) for name, hook in hooks.items()}


def check_required(hooks: Iterable[str]) -> None:
    if missing := sorted(set(REQUIRED_HOOKS).difference(hooks)):
        raise PluginError(f"required hooks are missing: {', '.join(missing)}")


def _check_version(plugin: object) -> None:
    version = getattr(plugin, "interface_version", None)
    if version is None:
        raise PluginError(f"it states no interface_version; this core has {INTERFACE_VERSION}")
    major, minor = version
    if major != INTERFACE_VERSION[0] or minor > INTERFACE_VERSION[1]:
        raise IncompatiblePluginError(
            f"it needs plugin interface {major}.{minor}, and this core has "
            f"{INTERFACE_VERSION[0]}.{INTERFACE_VERSION[1]}"
        )


def _adapt(name: str, offered: tuple[str, ...], implementation: pluggy.HookImpl) -> Hook:
    if implementation.kwargnames:
        raise PluginError(f"hook {name} has default arguments, which pluggy's versions treat differently")
    function: Hook = implementation.function
    if implementation.argnames == offered:
        return function
    positions = [offered.index(argument) for argument in implementation.argnames]
    return lambda *arguments: function(*[arguments[position] for position in positions])

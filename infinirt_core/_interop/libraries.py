# cython: annotation_typing=False, binding=True
"""Array libraries' plugins. Each is loaded only once the program has imported its library."""

from __future__ import annotations

import sys
import threading
import warnings
from typing import Any

from infinirt_core._engine.shutdown import finish_before_earlier_handlers
from infinirt_core.plugin.binding import bind_hooks
from infinirt_core.plugin.distributions import LIBRARIES, check_core_version, choose_claim, claims
from infinirt_core.plugin.errors import PluginError


class LibraryPlugin:
    """A plugin's hooks, as attributes. An optional one that it lacks gives None."""

    def __init__(self, name: str, hooks: dict[str, Any]) -> None:
        from infinirt_core.plugin.arrays import Following
        from infinirt_core.plugin.library_hooks import LIBRARY_HOOK_GROUPS, ArrayHooks, GraphHooks

        names = {group: {each for each in vars(group) if each[0] != "_"} for group in LIBRARY_HOOK_GROUPS}
        self.name, self.captures = name, not names[GraphHooks].isdisjoint(hooks)
        # One that has no watcher cannot tell when its work goes to a stream outside a capture.
        self.is_watched = "watch_capture" in hooks
        required = names[ArrayHooks] | names[GraphHooks] if self.captures else names[ArrayHooks]
        if missing := sorted(required - hooks.keys()):
            raise PluginError(f"required hooks are missing: {', '.join(missing)}")
        vars(self).update(dict.fromkeys(set().union(*names.values()), _nothing), **hooks)
        self.base: type = self.array_type()
        self.rules = self.following() or Following()
        if (dlpack_type := self.resets_at_exit()) is not None:
            finish_before_earlier_handlers(dlpack_type)

    def __getattr__(self, hook: str) -> Any:
        raise AttributeError(hook)


def _nothing(*arguments: object) -> None:
    pass


# The libraries that have a plugin and are still to be imported, and the plugins in the order of loading.
_waiting: list[str] | None = None
_loaded: list[LibraryPlugin] = []
# The one hook of each library of models. Those have no arrays, and so are not among the others.
_graphed_types: list[Any] = []
_loading = threading.RLock()


def loaded_libraries() -> list[LibraryPlugin]:
    """The plugins of the libraries imported so far. The list only grows, and must not be changed."""
    global _waiting
    if _waiting is None:
        _waiting = list(claims(LIBRARIES))
    for name in _waiting:
        if name in sys.modules:
            _load(name)
    return _loaded


def _load(name: str) -> None:
    global _waiting
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        return
    with _loading:
        if _waiting is None or name not in _waiting:
            return
        try:
            hooks = _hooks_of(name)
            if hooks.keys() == {"graphed_type"}:
                _graphed_types.append(hooks["graphed_type"])
            else:
                _loaded.append(LibraryPlugin(name, hooks))
        except Exception as error:
            warnings.warn(f"infinirt's plugin for {name} cannot be used: {error!r}", RuntimeWarning, 2)
        _waiting = [each for each in _waiting if each != name]


def _hooks_of(name: str) -> dict[str, Any]:
    from infinirt_core.plugin.library_hooks import LIBRARY_HOOK_GROUPS

    claim = choose_claim(name, LIBRARIES)
    check_core_version(claim)
    return bind_hooks(claim.entry.load(), name, LIBRARY_HOOK_GROUPS)


def graphed_type_for(function: object) -> type | None:
    """The subclass of `Graphed` that a library of models has for one of them."""
    loaded_libraries()
    return next(filter(None, [hook(function) for hook in _graphed_types]), None)


def library_of(array_type: type) -> LibraryPlugin | None:
    for library in loaded_libraries():
        if issubclass(array_type, library.base):
            return library
    return None

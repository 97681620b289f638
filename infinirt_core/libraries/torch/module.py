"""What `rt.graphed` gives for a module: another of its class, which shares its attributes."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from infinirt_core import Graphed
from infinirt_core.libraries.torch import compat

_MEMBERS = frozenset({name for name in vars(Graphed) if not name.startswith("_")} | {"__wrapped__"})
# The graphed classes for each module's class, by the methods that they take from their `Graphed`. They refer
# to that class, so their instances alone keep them.
_classes: WeakKeyDictionary[type, dict[tuple[str, ...], ref[type]]] = WeakKeyDictionary()


class GraphedModule:
    """A mixin that comes before the module's own class. `graphed` is the `Graphed` that takes the calls."""

    __slots__ = ()
    graphed: Graphed

    def __init_subclass__(cls, **options: object) -> None:
        """Skip the hook of the module's class, which may keep a registry of the program's subclasses."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A parametrisation gives this object a class of its own, which the plain module then lacks.
        if _is_traced() or "graphed" not in vars(type(self)):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return self.graphed(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name not in _MEMBERS:
                raise
        return getattr(self.graphed, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return wrap_graphed(deepcopy(self.graphed, memo))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return wrap_graphed, (self.graphed,)

    def _replicate_for_data_parallel(self) -> Any:
        return compat.replicate(self.graphed.__wrapped__)


Graphed.register(GraphedModule)


def _is_traced() -> bool:
    """Whether Dynamo, `torch.export` or FX is tracing the caller."""
    return bool(torch.compiler.is_compiling() or compat.is_fx_tracing())


def _call_plainly(graphed: Graphed, /, *args: Any, **kwargs: Any) -> Any:
    return graphed.__wrapped__(*args, **kwargs)


# Dynamo traces this in the place of the engine.
compat.trace_instead(Graphed.__call__, _call_plainly)


def wrap_graphed(graphed: Any) -> Any:
    module = graphed.__wrapped__
    if isinstance(module, GraphedModule):
        module = module.graphed.__wrapped__
    if not isinstance(module, torch.nn.Module):
        return None
    own, methods = type(module), getattr(type(graphed), "methods", ())
    known = _classes.setdefault(own, {})
    if (cls := known[methods]() if methods in known else None) is None:
        members = {"__slots__": ("graphed",), "__module__": own.__module__, "__qualname__": own.__qualname__}
        taken = {name: _taken_from_graphed(own, name) for name in methods}
        cls = type(own)(own.__name__, (GraphedModule, own), members | taken)  # type: ignore[misc]
        known[methods] = ref(cls)
    twin = object.__new__(cls)
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "graphed", graphed)
    return twin


def _taken_from_graphed(own: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(own, name))  # Callers look at its signature.
    def method(self: GraphedModule, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.graphed, name)(*args, **kwargs)

    return method


def forward_of(function: Any) -> Callable[..., Any] | None:
    if not isinstance(function, torch.nn.Module):
        return function if isinstance(getattr(function, "__self__", None), torch.nn.Module) else None
    return getattr(compat.uncompiled(function), "forward", function)  # type: ignore[no-any-return]


def first_weight(function: object) -> list[Any]:
    """Return a list of the first weight of a module or of a method's module, or an empty list."""
    module = getattr(function, "__self__", function)
    is_module = isinstance(module, torch.nn.Module)
    return list(islice(chain(module.parameters(), module.buffers()), 1)) if is_module else []  # type: ignore[attr-defined]

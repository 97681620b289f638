"""Views of a model, which share its attributes and override some of its methods for one request.

Nothing is set on the model itself, so other threads may use it meanwhile.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, ref

# The classes of views, by the model's class. Each refers to that class, and so is held only weakly.
_classes: WeakKeyDictionary[type, dict[type, ref[type]]] = WeakKeyDictionary()


class View:
    """A mixin that comes before the model's class. A subclass annotates the `_view_` attributes it gets."""

    __slots__ = ()
    _view_model: Any

    def __init_subclass__(cls, **options: object) -> None:
        """Skip the hook of the model's class, which may keep a registry of the program's subclasses."""

    def get_compiled_call(self, *args: Any, **kwargs: Any) -> Any:
        """Ask the model itself, since transformers keeps the result there, and it must not hold a view."""
        return self._view_model.get_compiled_call(*args, **kwargs)


def view_of(model: Any, kind: type[View], **attributes: Any) -> Any:
    own = type(model)
    known = _classes.setdefault(own, {})
    attributes = {f"_view_{name}": each for name, each in (attributes | {"model": model}).items()}
    if (cls := known[kind]() if kind in known else None) is None:
        members = {"__slots__": tuple(attributes), "__module__": own.__module__}
        cls = type(own)(own.__name__, (kind, own), members | {"__qualname__": own.__qualname__})  # type: ignore[misc]
        known[kind] = ref(cls)
    view: Any = object.__new__(cls)
    for name, value in (attributes | {"__dict__": vars(model)}).items():
        object.__setattr__(view, name, value)
    return view


def replaced(wrapper: Any, model: Any, view: Any) -> Any:
    """Return `wrapper` with `view` in the place of the `model` inside it, or None if that is not there.

    The modules on the way are shallow copies.
    """
    if wrapper is model:
        return view
    for name, child in wrapper._modules.items():
        if child is not None and (inner := replaced(child, model, view)) is not None:
            twin = object.__new__(type(wrapper))
            vars(twin).update(vars(wrapper), _modules={**wrapper._modules, name: inner})
            return twin
    return None

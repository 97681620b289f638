"""The compiled parts of a graphed function: its call, and its binding to an instance."""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING, Any

from infinirt_core._graphed.lookup import Lookup

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.method import are_frames_intercepted, copy_call_slot

    from infinirt_core import cython_types as cython
else:
    import cython


class Bindable:
    if not cython.compiled:
        _engine: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if are_frames_intercepted():  # The subclass's Python frame tells a compiler to skip the engine's.
            return type(self).__call__(self, *args, **kwargs)
        return Lookup.call(self._engine, args, kwargs)

    def __get__(self, instance: object, owner: object) -> Any:
        """Bind in compiled code: Dynamo 2.11 would call a Python `__get__` for an instance's attribute."""
        return self if instance is None else GraphedMethod(self, instance)


def call_natively(cls: Any) -> None:
    """Route a subclass's calls past its Python `__call__`, which only tracers need and which adds 20%."""
    copy_call_slot(cls, Bindable)


class GraphedMethod:
    """A bound method whose `prepare`, `profile` and `find_nan` also get the instance."""

    def __init__(self, function: Any, instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        return self.__func__.__doc__ if name == "__doc__" else object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            return MethodType(self.__func__.__wrapped__, self.__self__)
        found = getattr(self.__func__, name)
        return MethodType(found, self.__self__) if name in ("prepare", "profile", "find_nan") else found

    def __eq__(self, other: Any) -> bool:
        return type(other) is GraphedMethod and (other.__func__, id(other.__self__)) == self._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__func__.__name__)

    def __repr__(self) -> str:
        return f"<graphed method {self.__func__.__qualname__} of {self.__self__!r}>"

    def _identity(self) -> tuple[Any, int]:
        return self.__func__, id(self.__self__)

"""Arguments that a graph gets at each launch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, CaptureError


class Param:
    """Stands for a scalar or a tensor in a captured call: `graph.launch(stream, name=value)`.

    It has no value while the capture goes on, so testing it, comparing it with a value, and arithmetic on it
    raise `ArgumentTypeError`. Two of one name are equal. A `name` that is no identifier raises
    `ArgumentError`.
    """

    __slots__ = ("_name",)
    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise ArgumentError(f"a parameter's name must be a Python identifier, not {name!r}")
        self._name = name

    @property
    def name(self) -> str:
        """The keyword by which a launch gives its value."""
        return self._name

    def __repr__(self) -> str:
        return f"Param(name={self._name!r})"

    def __hash__(self) -> int:
        return hash((Param, self._name))

    def __eq__(self, other: object) -> bool:
        return self._name == other._name if isinstance(other, Param) else self._refuse()

    def _refuse(self, *operands: object, **options: object) -> NoReturn:
        raise ArgumentTypeError(
            f"{self} has no value until the graph is launched; pass it as it is to a kernel, a copy, "
            "a host function or an eager segment, or make it an ordinary argument"
        )

    __bool__ = __int__ = __float__ = __index__ = __round__ = __array__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __pos__ = __abs__ = __invert__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __divmod__ = _refuse
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rdivmod__ = _refuse


def outside_a_capture(param: Param) -> CaptureError:
    return CaptureError(f"{param} has a value only in a graph, and this stream is not capturing")


def params_in(arguments: tuple[Any, ...]) -> tuple[tuple[int, str], ...]:
    """The position and name of each `Param`."""
    return tuple([(place, each.name) for place, each in enumerate(arguments) if isinstance(each, Param)])


def filled_in(arguments: tuple[Any, ...], values: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple([values[each.name] if isinstance(each, Param) else each for each in arguments])

"""Checks, at each call, that the state which a graph was captured in has not changed.

A check keeps alive none of the user's containers, objects or views, so that those can be seen to be dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cython.cimports.libc.string import memcmp

from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.guards import Reach as Reach
    from cython.cimports.infinirt_core._graphed.guards import (
        cell_contents,
        class_dict,
        closure_of,
        globals_of,
    )

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.pytree import frozen

ABSENT = object()
_ABSENT = cython.declare(object, ABSENT)


class Check:
    """The value is this very object."""

    if not cython.compiled:
        reach: int
        step: Any

    def __init__(self, expected: object) -> None:
        self.expected: Any = expected

    def holds(self, value: Any) -> cython.bint:
        return value is self.expected


class Equal(Check):
    def __init__(self, expected: object) -> None:
        self.expected, self.key = expected, frozen(expected)

    def holds(self, value: Any) -> cython.bint:
        return value is self.expected or (type(value) is type(self.expected) and frozen(value) == self.key)


class Fingerprint(Check):
    """`function` gives the same for it."""

    def __init__(self, value: object, function: Callable[[Any], object]) -> None:
        self.expected, self.function = (type(value), function(value)), function

    def holds(self, value: Any) -> cython.bint:
        return type(value) is self.expected[0] and self.function(value) == self.expected[1]


class SameView(Check):
    def __init__(self, region: Region) -> None:
        self.expected, self.allocation = region._dtype, region._allocation
        self.offset, self.nbytes = region._offset, region.nbytes
        if region._dtype is not None:
            self.layout = cython.cast(TensorRegion, region)._at

    def holds(self, value: Any) -> cython.bint:
        if not isinstance(value, Region):
            return False
        region: Region = cython.cast(Region, value)
        if region._allocation is not self.allocation or region._dtype is not self.expected:
            return False
        if region._offset != self.offset or region.nbytes != self.nbytes:
            return False
        return region._dtype is None or (
            cython.cast(TensorRegion, region)._has_shape(self.layout.rank, self.layout.shape)
            and memcmp(
                cython.cast(TensorRegion, region)._at.strides, self.layout.strides, 8 * self.layout.rank
            )
            == 0
        )


class Alike(Check):
    """A container, object or function of the same type, whose contents pass their checks."""

    def __init__(self, value: object) -> None:
        self.expected, self.identity, self.attribute_count = type(value), 0, -1
        self.items: list[Check] | None = None
        self.parts: list[Check] = []

    def holds(self, value: Any) -> cython.bint:
        part: Check
        own: Any = None
        if type(value) is not self.expected:
            return False
        if self.identity and self.identity != cython.cast(cython.size_t, cython.cast(cython.p_void, value)):
            return False
        if self.attribute_count >= 0:
            own = cython.cast(object, class_dict(value)) if isinstance(value, type) else value.__dict__
            if len(own) != self.attribute_count:
                return False
        for part in self.parts:
            if not part.holds(_reached(value, own, part)):
                return False
        return self.items is None or self.items_hold(value)

    def items_hold(self, value: Any) -> cython.bint:
        items: list[Any] = cython.cast(list, self.items)
        place: cython.Py_ssize_t = 0
        if len(value) * (2 if isinstance(value, dict) else 1) != len(items):
            return False
        try:
            if isinstance(value, dict):
                for key, item in value.items():
                    if not (
                        cython.cast(Check, items[place]).holds(key)
                        and cython.cast(Check, items[place + 1]).holds(item)
                    ):
                        return False
                    place += 2
            else:
                for item in value:
                    if not cython.cast(Check, items[place]).holds(item):
                        return False
                    place += 1
        except (IndexError, RuntimeError):  # Another thread is changing it.
            return False
        return True


class Guard:
    """`checks` has one for a tuple of the function, then one for each root."""

    def __init__(self, checks: list[Any]) -> None:
        self.checks = checks

    def holds(self, function: object, roots: list[Any]) -> cython.bint:
        place: cython.Py_ssize_t
        for place in range(len(roots)):
            if not cython.cast(Check, self.checks[place + 1]).holds(roots[place]):
                return False
        return cython.cast(Check, self.checks[0]).holds(function)


def reached(value: object, reach: cython.int, step: object) -> Any:
    """What a check would get from its parent's value, or `ABSENT`."""
    part: Check = Check(None)
    part.reach, part.step = cython.cast(Reach, reach), step
    return _reached(value, vars(value) if reach == Reach.OWN_ATTRIBUTE else None, part)


@cython.cfunc
def _reached(value: Any, own: Any, part: Check) -> object:
    if part.reach == Reach.OWN_ATTRIBUTE:
        return cython.cast(dict, own).get(part.step, _ABSENT)
    if part.reach == Reach.CELL:
        contents = cell_contents(cython.cast(tuple, closure_of(value))[part.step])
        return _ABSENT if contents == cython.NULL else cython.cast(object, contents)
    if part.reach == Reach.GLOBAL:
        return cython.cast(dict, globals_of(value)).get(part.step, _ABSENT)
    if part.reach == Reach.CLASS_ATTRIBUTE:
        return cython.cast(dict, class_dict(value)).get(part.step, _ABSENT)
    if part.reach == Reach.REFERENT:
        return value()
    return part.step if part.reach == Reach.CONSTANT else getattr(value, part.step, _ABSENT)

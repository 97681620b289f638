"""Argument checks that the objects share."""

from __future__ import annotations

from numbers import Real
from operator import index
from time import monotonic
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.libc.limits import LLONG_MAX
from cython.cimports.libc.math import INFINITY

from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython


def wrong_type(value: object, what: str, expected: str) -> cython.int:
    raise ArgumentTypeError(f"{what} must be {expected}, not {type(value).__name__}")


def as_int(value: Any, what: str, lowest: cython.longlong, highest: cython.longlong) -> cython.longlong:
    overflow: cython.int = 0
    if type(value) is not int:
        try:
            value = index(value)
        except TypeError:
            wrong_type(value, what, "an integer")
    number: cython.longlong = PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
    if overflow or not lowest <= number <= highest:
        if lowest == 0 and value < 0:
            raise ArgumentError(f"{what} must not be negative, got {value}")
        raise ArgumentError(f"{what} is out of range: {value} is not from {lowest} to {highest}")
    return number


def as_size(value: object, what: str) -> cython.longlong:
    return as_int(value, what, 0, LLONG_MAX)


def as_lengths(value: Any) -> Any:
    """A shape or a grid as a tuple or a list. It may be one length, or a host array of them."""
    if isinstance(value, (tuple, list)):
        return value
    if type(value) is not int and getattr(value, "ndim", 0) == 1 and hasattr(value, "tolist"):
        return value.tolist()
    return (value,)


def deadline_after(timeout: Any) -> cython.double:
    if timeout is None:
        return float(INFINITY)
    if not isinstance(timeout, Real):
        wrong_type(timeout, "timeout", "a number of seconds")
    if not float(timeout) >= 0:
        raise ArgumentError(f"timeout must not be negative, got {timeout}")
    return monotonic() + float(timeout)

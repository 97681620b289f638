"""Reads the `dims`, `buckets` and `pad` options, and finds the tensors that their paths name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from infinirt_core._engine.checks import as_int, wrong_type
from infinirt_core.plugin.errors import ArgumentError

# An argument's name, and then attributes, keys and indices, all as text.
Path: TypeAlias = tuple[str, ...]

EDGE = "edge"
ANY_STEP = "*"
_STEP = re.compile(r"""\[\s*(['"])(.*?)\1\s*\]|([^.\[\]]+)""")
_AXIS = re.compile(r"\s*([^\W\d]\w*)\s*(?:\+\s*(\d+)\s*)?")


class Axis(NamedTuple):
    """An axis whose length is that of the dimension `name`, plus `extra`."""

    name: str
    extra: int

    def __str__(self) -> str:
        return f"{self.name}+{self.extra}" if self.extra else self.name


# For each of a tensor's first axes: its dimension, its fixed length, or None.
Axes: TypeAlias = tuple[Axis | int | None, ...]


def read_sizes(given: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(given, Iterable):
        wrong_type(given, "a dimension's buckets", "a list of lengths")
    return tuple(sorted({as_int(each, "a bucket", 1, 1 << 62) for each in given}))


def read_dims(dims: Mapping[str, Any]) -> dict[Path, Axes]:
    if not isinstance(dims, Mapping):
        wrong_type(dims, "dims", 'a mapping such as {"ids": ("B", "T")}')
    return {path: _read_axes(axes, path) for path, axes in _flattened(dims)}


def read_pads(pad: object) -> dict[Path, Any]:
    pads: dict[Path, Any] = dict(_flattened(pad)) if isinstance(pad, Mapping) else {(ANY_STEP,): pad}
    for path, value in pads.items():
        if isinstance(value, str) and value.strip().lower() == EDGE:
            pads[path] = EDGE
        elif not isinstance(value, Number) and not hasattr(value, "__float__"):
            wrong_type(value, "a value of pad", f'a number or "{EDGE}"')
    return pads


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Yield each path and value of a table. A nested mapping, or a list of axes' tuples, extends the path."""
    for text, value in table.items():
        yield from _inside(read_path(text), value)


def read_path(text: object) -> Path:
    steps = [found[2] if found[1] else found[3].strip() for found in _STEP.finditer(str(text))]
    if not steps or not isinstance(text, str):
        raise ArgumentError(f"{text!r} is not an argument's name, or a path such as 'batch.ids'")
    return tuple(steps)


def _inside(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    is_list = isinstance(value, (tuple, list))
    if is_list and any(isinstance(each, (tuple, list, Mapping)) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for step, item in value.items():
            yield from _inside((*path, str(step)), item)
    else:
        yield path, value


def _read_axes(given: Any, path: Path) -> Axes:
    axes: list[Axis | int | None] = []
    if not isinstance(given, (tuple, list)):
        given = [] if given is None else [given]
    for axis in given:
        if isinstance(axis, str) and (found := _AXIS.fullmatch(axis)):
            axes.append(Axis(found[1], int(found[2] or 0)))
        elif axis is None or (type(axis) is int and axis >= 0):
            axes.append(axis)
        else:
            raise ArgumentError(
                f"dims gives {text_of(path)} the axis {axis!r}; an axis is a name such as 'B', a sum such as "
                "'B+1', or None or a number for a fixed one"
            )
    return tuple(axes)


def text_of(path: Path) -> str:
    return path[0] + "".join(f".{step}" if step.isidentifier() else f"[{step}]" for step in path[1:])


def matches(pattern: Path, path: Path) -> bool:
    steps = zip(pattern, path, strict=False)
    return len(pattern) == len(path) and all(wanted in (step, ANY_STEP) for wanted, step in steps)


def closest(table: Mapping[Path, Any], path: Path) -> Path | None:
    """Return the pattern that fits a path best: the longest prefix of it, with the fewest wildcards."""
    leading = [pattern for pattern in table if matches(pattern, path[: len(pattern)])]
    return max(leading, key=lambda pattern: (len(pattern), -pattern.count(ANY_STEP)), default=None)

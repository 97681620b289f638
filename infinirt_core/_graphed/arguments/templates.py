"""The arguments and results of eager functions, in a form that a replay can compare and fill in."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from infinirt_core._graphed.arguments.pytree import Leaves, leaves_of, rebuilt
from infinirt_core._graphed.state.kinds import Kind, kind_of
from infinirt_core.plugin.errors import Uncapturable


@dataclass
class Template:
    """A value with markers in the place of its arrays and objects. Templates are compared by `key`."""

    key: list[Any]
    value: Any = field(compare=False)
    # None if `value` is the result itself, and not a copy with markers.
    markers: list[object] | None = field(compare=False)

    @property
    def is_unique(self) -> bool:
        return type(self.key[-1]) is object

    def filled(self, parts: Sequence[Any]) -> Any:
        if self.markers is None:
            return self.value
        return rebuilt(self.value, dict(zip(map(id, self.markers), parts, strict=True)))

    def __repr__(self) -> str:
        return "" if self.markers else f"{self.value!r:.60}"


def template_of(value: object, leaves: Leaves, parts: Sequence[Any]) -> Template:
    markers = {id(each): object() for each in parts}
    return Template(leaves.key, rebuilt(value, dict(markers)), list(markers.values()))


def distinct(values: list[Any]) -> list[Any]:
    return list({id(each): each for each in values}.values())


def taken_apart(box: list[Any]) -> list[Any]:
    """Split the result in `box` into its arrays and a `Template`. `box` holds our only reference to it.

    If no copy could stand for the result, its template equals no other.
    """
    try:
        leaves = None if _has_shared_container(box) else leaves_of(box[0])
    except Uncapturable:
        leaves = None
    if leaves is None:
        return [[], Template([object()], box[0], None)]
    arrays = distinct(leaves.tensors)
    template = template_of(box[0], leaves, arrays)
    template.key += [object() for each in leaves.roots if kind_of(each) not in (Kind.CLASS, Kind.HANDLE)]
    return [arrays, None if box[0] is None else template]


def _has_shared_container(box: list[Any]) -> bool:
    """Whether anything outside `box` refers to a mutable container in it, or to a tuple that has one."""
    mutable = set(leaves_of(box[0]).containers or ())
    found, references = {id(box): box}, Counter[int]()
    pending = [box] if mutable else []
    while pending:
        for inner in gc.get_referents(pending.pop()):
            is_holder = type(inner) is dict or (isinstance(inner, tuple) and leaves_of(inner).containers)
            if is_holder or id(inner) in mutable:
                references[id(inner)] += 1
                if id(inner) not in found:
                    pending.append(found.setdefault(id(inner), inner))
    # A new list in the place of `box` shows how many references the counting itself takes.
    inner, found[id(box)] = None, []
    own, *counts = map(sys.getrefcount, found.values())
    return any(count > own + inside for count, inside in zip(counts, references.values(), strict=True))


def put_together(parts: list[Any]) -> Any:
    arrays, template = parts
    return None if template is None else template.filled(arrays)

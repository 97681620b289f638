"""Arguments that a graph gets at each launch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infinirt_core.plugin.errors import ArgumentError, CaptureError

# The optimiser sees a tensor parameter as one byte at an address that no memory has.
FIRST_PLACEHOLDER = 1 << 63

_placeholders: dict[str, int] = {}
_numbers = itertools.count()


@dataclass(frozen=True)
class Param:
    """Stands for a scalar or a tensor in a captured launch or copy: `graph.launch(stream, name=value)`."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ArgumentError(f"a parameter's name must be a Python identifier, not {self.name!r}")

    @property
    def placeholder(self) -> int:
        return _placeholders.setdefault(self.name, FIRST_PLACEHOLDER + next(_numbers))

    def outside_a_capture(self) -> CaptureError:
        return CaptureError(f"{self} has a value only in a graph, and this stream is not capturing")


def filled_in(arguments: tuple[Any, ...], values: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple([values[each.name] if isinstance(each, Param) else each for each in arguments])

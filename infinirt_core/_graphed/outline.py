"""Tells whether the result of a padded call can be cut back to the real rows."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple


class Outline(NamedTuple):
    """A result without its values: the key of its leaves, and its tensors' shapes."""

    key: list[Any]
    shapes: list[tuple[int, ...]]

    def cut_obstacle(self, rows: int, whole: Container[int], other: tuple[Outline, int] | None = None) -> str:
        """Why the result for so many rows does not follow the batch. `other` is that for another number."""
        if other is not None and (other[0].key != self.key or len(other[0].shapes) != len(self.shapes)):
            return "the function returns a value that depends on the batch's length, which padding changes"
        for place, shape in enumerate(self.shapes):
            follows = shape[:1] == (rows,) and (not other or other[0].shapes[place] == (other[1], *shape[1:]))
            if place not in whole and not follows:
                return (
                    f"output {place} has shape {shape} for a batch of {rows}, and no row for "
                    f"each of the batch's; pass whole=[{place}] to have it returned as it is"
                )
        return ""

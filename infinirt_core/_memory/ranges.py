"""Best-fit bookkeeping of free address ranges, which are split when taken and joined when given back."""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython


class FreeRanges:
    """The free ranges of some segments. None may start at zero, which `take` returns when none fits."""

    def __init__(self) -> None:
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}
        self.starts_of: dict[int, dict[int, None]] = {}
        self.sizes: list[int] = []
        self.segments: dict[int, int] = {}

    def add_segment(self, start: int, size: int) -> None:
        """Add a segment, none of which is free yet."""
        self.segments[start] = size

    def remove_empty_segment(self, start: int) -> bool:
        """Forget a segment if all of it is free, and say whether it was."""
        if start not in self.size_at or self.size_at[start] != self.segments.get(start):
            return False
        self.remove(start)
        del self.segments[start]
        return True

    def take(self, size: cython.size_t) -> cython.size_t:
        place: cython.Py_ssize_t = bisect_left(self.sizes, size)
        if place == len(self.sizes):
            return 0
        starts = self.starts_of[self.sizes[place]]
        start: cython.size_t = starts.popitem()[0]
        found: cython.size_t = self.remove(start)
        if found > size:
            self.insert(start + size, found - size)
        return start

    def give_back(self, start: cython.size_t, size: cython.size_t) -> cython.int:
        if start + size in self.size_at and start + size not in self.segments:
            size += self.remove(start + size)
        if start in self.start_before and start not in self.segments:
            start = self.start_before[start]
            size += self.remove(start)
        return self.insert(start, size)

    def insert(self, start: Any, size: Any) -> cython.int:
        spare: dict[int, Any] = {}  # Made first: that can run the garbage collector, and so other threads.
        if self.starts_of.setdefault(size, spare) is spare:
            insort(self.sizes, size)
        self.starts_of[size][start] = None
        self.size_at[start], self.start_before[start + size] = size, start
        return 0

    def remove(self, start: Any) -> cython.size_t:
        size = self.size_at.pop(start)
        starts: dict[int, Any] = self.starts_of[size]
        starts.pop(start, None)
        del self.start_before[start + size]
        if not starts:
            del self.starts_of[size], self.sizes[bisect_left(self.sizes, size)]
        return size

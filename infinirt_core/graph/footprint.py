"""The addresses that some work touches, for quick questions about overlap."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, combinations

from infinirt_core.device.work import WRITE, Touch


class _Ranges:
    def __init__(self, ranges: set[tuple[int, int]]) -> None:
        ordered = sorted(ranges)
        self._lows = [low for low, _ in ordered]
        self._highest = list(accumulate([high for _, high in ordered], max))

    def meets(self, low: int, high: int) -> bool:
        before = bisect_left(self._lows, high)
        return before > 0 and self._highest[before - 1] > low


class Footprint:
    def __init__(self, touches: Iterable[Touch]) -> None:
        touches = list(touches)
        self.is_touched = _Ranges({(touch.low, touch.high) for touch in touches}).meets
        self.is_written = _Ranges({(touch.low, touch.high) for touch in touches if touch.mode & WRITE}).meets

    def conflicts(self, accesses: Sequence[tuple[int, int, bool]]) -> bool:
        """Whether any (low, high, writes) overlaps the footprint or another of them, with a write."""
        for low, high, writes in accesses:
            if (self.is_touched if writes else self.is_written)(low, high):
                return True
        for first, second in combinations(accesses, 2):
            if (first[2] or second[2]) and first[0] < second[1] and second[0] < first[1]:
                return True
        return False

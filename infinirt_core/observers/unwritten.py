"""Finds reads of device memory that nothing has written."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from infinirt_core.device.memory import Memory
from infinirt_core.device.work import READ, WRITE, Touch
from infinirt_core.plugin.errors import CheckError


class Unwritten:
    """A kernel may use any part of a view, so a read counts only if no byte of it was written."""

    def __init__(self) -> None:
        # For each allocation made while checking, the bounds of its written ranges, in order.
        self._written: WeakKeyDictionary[Memory, list[int]] = WeakKeyDictionary()

    def allocated(self, memory: Memory) -> None:
        if not memory.host:
            self._written[memory] = []

    def access(self, owners: Iterable[object], touches: list[Touch], who: str) -> None:
        tracked = [
            each
            for each in owners
            if isinstance(each, Memory) and each in self._written and not each.is_pinned_down
        ]
        found = [
            (touch, each)
            for touch in touches
            for each in tracked
            if 0 <= touch.low - each.address < each.nbytes
        ]
        for touch, memory in found:
            bounds = self._written[memory]
            place = bisect_right(bounds, touch.low)
            if touch.mode & READ and place % 2 == 0 and place == bisect_left(bounds, touch.high):
                through = f" through argument {touch.param}" if touch.param >= 0 else ""
                raise CheckError(f"{who} reads{through} a part of {memory} that was never written")
        for touch, memory in found:
            if touch.mode & WRITE:
                bounds = self._written[memory]
                first, last = bisect_left(bounds, touch.low), bisect_right(bounds, touch.high)
                bounds[first:last] = [touch.low] * (first % 2 == 0) + [touch.high] * (last % 2 == 0)

    def lose_sight_of(self, owners: Iterable[object]) -> None:
        for owner in owners:
            if isinstance(owner, Memory):
                self._written.pop(owner, None)

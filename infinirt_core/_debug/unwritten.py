"""Finds reads of device memory that nothing has written."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from infinirt_core._engine.work import READ, WRITE, ByteAccess
from infinirt_core._memory.allocation import Allocation
from infinirt_core.plugin.errors import CheckError


class Unwritten:
    """Tracks written ranges. A kernel may use any part of a view, so one written byte excuses a read."""

    def __init__(self) -> None:
        # For each allocation made while checking, the bounds of its written ranges, in order.
        self._written: WeakKeyDictionary[Allocation, list[int]] = WeakKeyDictionary()

    def allocated(self, allocation: Allocation) -> None:
        if not allocation.is_host:
            self._written[allocation] = []

    def access(self, accesses: Iterable[ByteAccess], who: str) -> None:
        found = [
            (each, each.owner)
            for each in accesses
            if each.is_in_memory and isinstance(each.owner, Allocation) and each.owner in self._written
            and not (each.owner.has_escaped or each.owner.is_host_written)
        ]  # fmt: skip
        for access, allocation in found:
            bounds = self._written[allocation]
            place = bisect_right(bounds, access.low)
            if access.mode & READ and place % 2 == 0 and place == bisect_left(bounds, access.high):
                through = f" through argument {access.param}" if access.param >= 0 else ""
                raise CheckError(f"{who} reads{through} a part of {allocation} that was never written")
        for access, allocation in found:
            if access.mode & WRITE:
                bounds = self._written[allocation]
                first, last = bisect_left(bounds, access.low), bisect_right(bounds, access.high)
                # An even place is outside every written range, so the new bound stays.
                ends = (access.low, first), (access.high, last)
                bounds[first:last] = [bound for bound, place in ends if place % 2 == 0]

    def lose_sight_of(self, owners: Iterable[object]) -> None:
        for owner in owners:
            if isinstance(owner, Allocation):
                self._written.pop(owner, None)

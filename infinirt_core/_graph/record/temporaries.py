"""Places a capture's temporaries.

Any allocation in a capture may be kept, so each gets memory of its own. Nothing runs, though, so one that is
dropped can give that memory back at once. Its nodes hold only offsets, and at the end it gets room in an
arena.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from typing import Any

from infinirt_core._engine.lifetimes import Owner
from infinirt_core._engine.work import Work
from infinirt_core._graph.record.pool import Arena, GraphPool
from infinirt_core._graph.recording import join_points
from infinirt_core._memory.allocation import Allocation, Scope
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.ranges import FreeRanges

_ALIGNMENT = 256
# Temporaries that share memory cannot run side by side. So without a pool, this much is not shared.
_UNSHARED_BYTES = 16 << 20


class Temporaries:
    """One capture's temporaries. `resources` is its table of what nodes use; `disowned` were freed in it."""

    def __init__(self, allocator: Allocator, resources: dict[Owner, Any], has_pool: bool) -> None:
        self.scope = Scope()
        self.scope.dropped = []
        self.disowned: set[Allocation] = set()
        self._allocator = allocator
        self._resources = resources
        self._unshared_room = 0 if has_pool else _UNSHARED_BYTES
        self._dead: list[Allocation] = []
        self._released: set[Allocation] = set()

    def disown(self, allocation: Allocation) -> None:
        self.disowned.add(allocation)
        self._dead.append(allocation)

    def release_dropped(self, may_release: bool) -> None:
        """Note the dropped allocations, and free their blocks unless a native capture has their addresses."""
        dropped = self.scope.dropped or []
        while dropped:
            if (allocation := dropped.pop()) in self._resources:
                self._dead.append(allocation)
        while may_release and self._dead:
            if not self._can_move(allocation := self._dead.pop()):
                continue
            if allocation.nbytes <= self._unshared_room:
                self._unshared_room -= max(allocation.nbytes, _ALIGNMENT)
            else:
                del self._resources[allocation]
                allocation.give_up_block()
                self._released.add(allocation)

    def _can_move(self, allocation: Allocation) -> bool:
        is_dead = allocation.views == 0 if allocation.resource is not None else allocation in self.disowned
        is_only_ours = allocation.scope is self.scope and allocation.is_only_in_one_capture
        # Work outside the capture that has used a block has left its mark in `epoch`.
        is_unused = allocation in self._resources and not self._resources[allocation].epoch
        return is_dead and is_only_ours and is_unused

    def place(self, works: list[Work], after: list[Any], pool: GraphPool | None, kept: list[Any]) -> bool:
        """Give addresses to the released ones, add their arenas to `kept`, and say if there were any."""
        if not self._released:
            return False
        lives: dict[Allocation, list[int]] = {}
        for index, work in enumerate(works):
            for access in work.accesses:
                if access.owner in self._released:
                    lives.setdefault(access.owner, [index, index])[1] = index
        self._released.clear()
        # An eager segment may launch another graph of the pool, which would overwrite what is live then.
        segments = [index for index, work in enumerate(works) if work.kind == "eager"] if pool else []
        shared: dict[Allocation, tuple[int, int]] = {}
        private: dict[Allocation, tuple[int, int]] = {}
        for allocation, (first, last) in lives.items():
            is_shared = pool and bisect_left(segments, first) == bisect_left(segments, last + 1)
            (shared if is_shared else private)[allocation] = first, last
        joins = [index for index, is_join in enumerate(join_points(after)) if is_join]
        for group in filter(None, (shared, private)):
            offsets, nbytes = _pack(group, joins)
            make_arena = pool._arena_for if pool and group is shared else Arena
            arena = make_arena(self._allocator, nbytes)
            kept += arena, arena.block
            for allocation, offset in offsets.items():
                allocation.address = arena.block.address + offset
        return True


def _pack(
    lives: Mapping[Allocation, tuple[int, int]], joins: Sequence[int]
) -> tuple[dict[Allocation, int], int]:
    """Each temporary's offset, and the bytes of all. Room is reused only after all streams have met."""
    room, offsets, extent = FreeRanges(), {}, 0
    room.give_back(_ALIGNMENT, 1 << 62)
    live: list[tuple[int, int, int]] = []
    for allocation, (first, last) in lives.items():
        while live and live[0][0] < first:
            room.give_back(*heappop(live)[1:])
        size = max(-(-allocation.nbytes // _ALIGNMENT), 1) * _ALIGNMENT
        start = room.take(size)
        if (place := bisect_left(joins, last)) < len(joins):
            heappush(live, (joins[place], start, size))
        offsets[allocation] = start - _ALIGNMENT
        extent = max(extent, offsets[allocation] + size)
    return offsets, extent

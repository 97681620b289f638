# cython: annotation_typing=False, binding=True
"""PyTorch's caching allocator: pools of it for graphs, and its log."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize, ref

import torch

from infinirt_core.libraries.torch import compat

_MOST_ENTRIES = 1 << 20
_FIRST = "first"


class Pool:
    """Memory that is given to no work outside the captures which use it, until the pool is dropped."""

    def __init__(self, index: int) -> None:
        self.id, self._index = tuple(torch.cuda.graph_pool_handle()), index
        # Counts the captures that left a block of the pool in a cache, where older graphs may overwrite it.
        self.generation = 0
        # Each beginning counts as a user. A `MemPool` would free its memory in its destructor, and so spoil
        # any capture that is under way then.
        compat.begin_pool(index, self.id)
        compat.end_pool(index, self.id)
        finalize(self, compat.release_pool, index, self.id).atexit = False
        pools[self.id] = self

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A block in which this thread's allocations come from the pool."""
        compat.begin_pool(self._index, self.id)
        try:
            yield
        finally:
            compat.end_pool(self._index, self.id)
            compat.release_pool(self._index, self.id)


# The pools that live, by their ids.
pools: WeakValueDictionary[tuple[int, ...], Pool] = WeakValueDictionary()
_shared_pools: WeakKeyDictionary[object, ref[Pool]] = WeakKeyDictionary()


def pool_beside(ours: object, index: int, room: int = 0) -> Pool:
    """Return PyTorch's pool for one of ours, or if `ours` is None, a new one. Its graphs keep it alive.

    With `room`, the pool is always new, and has one free block of that size for the current stream.
    """
    pool = _shared_pools[ours]() if ours is not None and ours in _shared_pools and not room else None
    if pool is None:
        pool = Pool(index)
    if room:
        with pool.in_use():
            torch.UntypedStorage(room, device=torch.device("cuda", index))
    if ours is not None:
        _shared_pools[ours] = ref(pool)
    return pool


@dataclass
class Allocations:
    """`by_tag` has each allocation's address and size, by its tag, or is None if the log lost entries."""

    by_tag: dict[str, list[tuple[int, int]]] | None
    segments: list[dict[str, Any]]


class AllocationLog:
    """Tells which blocks this thread was given under each tag, an operation's hidden temporaries among them.

    The allocator has one log. We turn it on while any of these is open, unless the program has done so.
    """

    _lock = threading.Lock()
    _numbers = itertools.count()
    _users = 0
    _was_off = False

    def __init__(self, device: Any) -> None:
        self._device = device
        self._prefix = f"infinirt {next(self._numbers)} "

    @contextmanager
    def open(self) -> Iterator[AllocationLog]:
        shared, self._outer_tag = AllocationLog, compat.allocation_tag()
        with shared._lock:
            if not shared._users and not compat.is_history_on():
                compat.record_history(
                    context=None,
                    stacks="python",
                    max_entries=_MOST_ENTRIES,
                    global_record_annotations=True,  # Another thread may be the one that turns it off.
                    skip_actions=["free_requested", "free_completed"],
                )
                shared._was_off = True
            shared._users += 1
        try:
            self.tag(_FIRST)
            with compat.without_modes():
                torch.empty(1, device=self._device)
            self.untag()
            yield self
        finally:
            self.untag()
            with shared._lock:
                shared._users -= 1
                if shared._was_off and not shared._users:
                    compat.record_history(None)
                    shared._was_off = False

    def tag(self, tag: object) -> None:
        compat.set_allocation_tag(f"{self._prefix}{tag}")

    def untag(self) -> None:
        compat.set_allocation_tag(self._outer_tag)

    def read(self) -> Allocations:
        snapshot, start = compat.allocator_snapshot(), len(self._prefix)
        by_tag: dict[str, list[tuple[int, int]]] = {}
        for entry in snapshot["device_traces"][self._device.index]:
            if entry["action"] == "alloc" and entry["user_metadata"].startswith(self._prefix):
                by_tag.setdefault(entry["user_metadata"][start:], []).append((entry["addr"], entry["size"]))
        segments = [each for each in snapshot["segments"] if each["device"] == self._device.index]
        return Allocations(by_tag if _FIRST in by_tag else None, segments)

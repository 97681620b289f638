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

_MOST_ENTRIES = 1 << 20
_FIRST = "first"


class Pool:
    """Memory that is given to no work outside the captures which use it, until the pool is dropped."""

    def __init__(self, index: int) -> None:
        self.id, self._index = tuple(torch.cuda.graph_pool_handle()), index
        # Each beginning counts as a user. A `MemPool` would free its memory in its destructor, and so spoil
        # any capture that is under way then.
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, self.id)
        torch._C._cuda_endAllocateToPool(index, self.id)
        finalize(self, torch._C._cuda_releasePool, index, self.id).atexit = False
        pools[self.id] = self

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Take this thread's allocations."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self.id)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self._index, self.id)
            torch._C._cuda_releasePool(self._index, self.id)


# The pools that live, by their ids.
pools: WeakValueDictionary[tuple[int, ...], Pool] = WeakValueDictionary()
_shared_pools: WeakKeyDictionary[object, ref[Pool]] = WeakKeyDictionary()


def pool_beside(ours: object, index: int) -> Pool:
    """PyTorch's part of one of our pools, or a pool for one graph. The graphs keep it alive."""
    pool = _shared_pools[ours]() if ours is not None and ours in _shared_pools else None
    if pool is None:
        pool = Pool(index)
    if ours is not None:
        _shared_pools[ours] = ref(pool)
    return pool


@dataclass
class Allocations:
    """`by_tag` has the address and size of each. It is None if the log is not whole."""

    by_tag: dict[str, list[tuple[int, int]]] | None
    segments: list[dict[str, Any]]


class AllocationLog:
    """Tells which blocks this thread was given under each tag, an operation's hidden temporaries among them.

    The allocator has one log. It is turned on while any of these is open, unless the program has done that.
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
        shared, self._outer_tag = AllocationLog, torch._C._cuda_getMemoryMetadata()
        with shared._lock:
            if not shared._users and not torch._C._cuda_isHistoryEnabled():
                torch.cuda.memory._record_memory_history(
                    context=None,
                    stacks="python",
                    max_entries=_MOST_ENTRIES,
                    skip_actions=["free_requested", "free_completed"],
                )
                shared._was_off = True
            shared._users += 1
        try:
            self.tag(_FIRST)
            with torch._C._DisableTorchDispatch():
                torch.empty(1, device=self._device)
            self.untag()
            yield self
        finally:
            self.untag()
            with shared._lock:
                shared._users -= 1
                if shared._was_off and not shared._users:
                    torch.cuda.memory._record_memory_history(None)
                    shared._was_off = False

    def tag(self, tag: object) -> None:
        torch._C._cuda_setMemoryMetadata(f"{self._prefix}{tag}")

    def untag(self) -> None:
        torch._C._cuda_setMemoryMetadata(self._outer_tag)

    def read(self) -> Allocations:
        snapshot, start = torch.cuda.memory._snapshot(), len(self._prefix)
        by_tag: dict[str, list[tuple[int, int]]] = {}
        for entry in snapshot["device_traces"][self._device.index]:
            if entry["action"] == "alloc" and entry["user_metadata"].startswith(self._prefix):
                by_tag.setdefault(entry["user_metadata"][start:], []).append((entry["addr"], entry["size"]))
        segments = [each for each in snapshot["segments"] if each["device"] == self._device.index]
        return Allocations(by_tag if _FIRST in by_tag else None, segments)

"""The stream and the memory of a pool's captures."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import cupy

from infinirt_core.libraries.cupy.arrays import unowned
from infinirt_core.plugin.arrays import Backend

_lanes: WeakValueDictionary[tuple[int, int], CupyLane] = WeakValueDictionary()
_lock = threading.Lock()


class Loan:
    """A token that lives as long as the program has an array in its `block`."""

    def __init__(self, block: Any) -> None:
        self.block = block


class CupyLane:
    """The stream and the temporaries that a pool's graphs share. CuPy reuses blocks by stream.

    The graphs never overlap. The lane `is_spoilt` while the program has `kept` a block that they overwrite.
    """

    def __init__(self, backend: Backend, owner: object) -> None:
        self.stream, self._owner = backend.device.stream(name="CuPy's capture"), owner
        self.lock, self.kept = threading.RLock(), WeakSet[Loan]()
        # A pool frees its idle segments when the device is full, and graphs still use those.
        self.segments: list[Any] = []
        segments = self.segments

        def grow(nbytes: int) -> Any:
            segments.append(segment := cupy.cuda.Memory(nbytes))
            return cupy.cuda.MemoryPointer(segment, 0)

        self._pool = cupy.cuda.MemoryPool(grow)

    @property
    def is_spoilt(self) -> bool:
        return bool(self.kept)

    def lend_again(self, array: Any) -> Any:
        """Return the same view for an eager function in a replay, so that it shows if that keeps it."""
        self.kept.add(loan := Loan(self.segments))
        return unowned(array, loan)

    def lend(self, loans: WeakValueDictionary[int, Loan], nbytes: int) -> Any:
        """Allocate for CuPy, and note the block's loan by its address."""
        block = self._pool.malloc(nbytes)
        if not nbytes:
            return block
        loan = loans[block.ptr] = Loan(block)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, nbytes, loan, block.device_id), 0)


def lane_for(backend: Backend, pool: object) -> CupyLane:
    backend.collect()
    with _lock:
        if (lane := _lanes.get(key := (backend.index, id(pool)))) is None or lane.is_spoilt:
            lane = _lanes[key] = CupyLane(backend, pool)
        return lane

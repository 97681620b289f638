"""Lends slots to requests, and bounds the memory of the idle ones."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import ref

import torch

from infinirt_transformers.request import DecodingRequest
from infinirt_transformers.slots import Slot

_MOST_IDLE, _HOST_BYTES = 16, 1 << 30


class _Idle(NamedTuple):
    slot: Slot
    nbytes: int


class SlotPool:
    """The idle slots. The one that was used last stays whatever its size, until a request needs another.

    `misses` rises with each slot that the pool has to make, and falls with each that it finds.
    """

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes, self.misses = max_bytes, 0
        # The last used comes first. A finaliser may replace the list at any time, with no lock.
        self._idle: list[_Idle] = []
        self._weight: ref[Any] | None = None
        self._lock = threading.Lock()

    def take(self, request: DecodingRequest, shape: Hashable) -> Slot:
        """Return an idle slot for a request of this `shape`, however its last one ended, or a new slot."""
        key = request.kind, request.cache_length, shape
        self._follow(request.model)
        with self._lock:
            found = next((each for each in self._idle if each.slot.key == key), None)
            self._idle = [each for each in self._idle if each is not found]
            self.misses = self.misses + 1 if found is None else max(self.misses - 1, 0)
            if found is None:
                self._idle = self._within_limits(self._idle, request.device)
        return Slot(key, request.cache_length) if found is None else found.slot

    def give_back(self, slot: Slot, device: Any) -> None:
        if device.type != "cpu":  # The next request may be on another stream.
            torch.get_device_module(device).current_stream(device).synchronize()
        with self._lock:
            idle = [_Idle(slot, slot.nbytes()), *self._idle]
            self._idle = self._within_limits(idle, device) or idle[:1]

    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._idle)

    def clear(self) -> None:
        self._idle = []

    def _follow(self, model: Any) -> None:
        """Drop the slots when the weights' memory goes, as when the model moves to another device."""
        pool = ref(self)

        def drop(_: object) -> None:
            if (alive := pool()) is not None:
                alive.clear()

        self._weight = ref(next(model.parameters()).untyped_storage(), drop)

    def _within_limits(self, idle: list[_Idle], device: Any) -> list[_Idle]:
        room = self._max_bytes
        if room is None and device.type == "cpu":
            room = _HOST_BYTES
        elif room is None:
            room = torch.get_device_module(device).get_device_properties(device).total_memory // 8
        totals = accumulate(each.nbytes for each in idle[:_MOST_IDLE])
        return idle[: sum(total <= room for total in totals)]

"""The host arrays that queued downloads will write. The host must not use one before its download lands."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections import deque
from math import inf

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue


class PendingDownloads:
    """Disjoint spans of addresses, in order, each with the last fence of each queue that writes it.

    `fences` is empty when no download is pending.
    """

    def __init__(self) -> None:
        self._lows: list[int] = []
        self._highs: list[int] = []
        self.fences: list[dict[Queue, Handle]] = []
        # For each queue, oldest first: the calls that cover a download, an address in it, and its fence.
        self._in_order: dict[Queue, deque[tuple[int, int, Handle]]] = {}
        self._lock = threading.RLock()

    def add(self, low: int, high: int, queue: Queue) -> None:
        """Note that the queue's work so far writes these addresses."""
        point = queue.submissions
        if (fence := queue.fence()) is None:
            return
        self.forget_finished()
        with self._lock:
            met = self._meeting(low, high)
            fences = {each: last for fences in self.fences[met] for each, last in fences.items()}
            self._lows[met] = [min([low, *self._lows[met]])]
            self._highs[met] = [max([high, *self._highs[met]])]
            self.fences[met] = [fences | {queue: fence}]
            self._in_order.setdefault(queue, deque()).append((point, low, fence))

    def await_range(self, low: int, high: int) -> None:
        for queue in tuple(self._in_order):
            queue.poll()
        self.forget_finished()
        with self._lock:
            awaited = [pair for fences in self.fences[self._meeting(low, high)] for pair in fences.items()]
        for queue, fence in awaited:
            queue.await_fence(fence, inf)

    def forget_finished(self) -> None:
        with self._lock:
            for queue, downloads in tuple(self._in_order.items()):
                while downloads and downloads[0][0] <= queue.settled:
                    _, address, fence = downloads.popleft()
                    met = self._meeting(address, address + 1)
                    for fences in self.fences[met]:
                        if fences.get(queue) is fence:
                            del fences[queue]
                        if not fences:
                            del self._lows[met], self._highs[met], self.fences[met]
                if not downloads:
                    del self._in_order[queue]

    def _meeting(self, low: int, high: int) -> slice:
        return slice(bisect_right(self._highs, low), bisect_left(self._lows, high))

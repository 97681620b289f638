"""Finds kernels that write outside what they declared.

The kernel runs on private copies of its arguments, with guard bytes around them, and what it may write is
copied back. So other streams' work on the bytes next to its views is never taken for its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from infinirt_core.device.array_pieces import Array
from infinirt_core.device.buffer import Buffer, byte_view
from infinirt_core.device.dtype import as_dtype
from infinirt_core.device.memory import Memory, borrow
from infinirt_core.device.queue import Queue
from infinirt_core.device.tensor import TensorView, strided_view
from infinirt_core.device.work import WRITE, Touch, Work
from infinirt_core.plugin.errors import CheckError
from infinirt_core.plugin.ops import KernelOp

_GUARD_BYTES = 4096
_GUARD_BYTE = 0xA7
_ALIGNMENT = 256


class _Copy:
    """Views that overlap, in one piece of device memory, and the host's pictures of it before and after."""

    def __init__(self, queue: Queue, work: Work, touches: list[Touch]) -> None:
        device = queue.driver.device
        self.touches = touches
        self.low, high = touches[0].low, max(touch.high for touch in touches)
        self.start = _GUARD_BYTES + self.low % _ALIGNMENT
        nbytes = self.start + high - self.low + _GUARD_BYTES
        self.private, self.before, self.after = (
            device.alloc(nbytes),
            device.alloc_host(nbytes),
            device.alloc_host(nbytes),
        )
        is_host = any(
            each.host and 0 <= self.low - each.address < each.nbytes
            for each in work.owners
            if isinstance(each, Memory)
        )
        self.original = byte_view(
            borrow(queue.driver, work.resources, self.low, high - self.low, is_host, False),
            self.low,
            high - self.low,
        )
        self.shift = self.private._address + self.start - self.low

    def copy_in(self, queue: Queue) -> None:
        transfers = queue.driver.device._transfers
        transfers.fill(queue, self.private, _GUARD_BYTE)
        transfers.copy(queue, self.private[self.start : self.start + self.original.nbytes], self.original)
        transfers.copy(queue, self.before, self.private)

    def copy_out(self, queue: Queue) -> None:
        transfers = queue.driver.device._transfers
        transfers.copy(queue, self.after, self.private)
        for touch in self.touches:
            if touch.mode & WRITE:
                transfers.copy(queue, _view(self.original, touch, 0), _view(self.private, touch, self.shift))

    def fault(self) -> str:
        changed = np.asarray(self.before) != np.asarray(self.after)
        for touch in self.touches:
            if touch.mode & WRITE:
                self._bytes_of(changed, touch)[...] = False
        if not changed.any():
            return ""
        for touch in self.touches:
            if self._bytes_of(changed, touch).any():
                return f"writes to argument {touch.param}, which is declared In"
        address = self.low + int(changed.argmax()) - self.start
        nearest = min(self.touches, key=lambda touch: max(touch.low - address, address - touch.high))
        offset, span = address - nearest.low, nearest.high - nearest.low
        return f"writes outside argument {nearest.param}, at byte {offset} of a view that spans {span}"

    def _bytes_of(self, picture: Array, touch: Touch) -> Array:
        address, itemsize, shape, strides = _layout(touch)
        steps = [*(stride * itemsize for stride in strides), 1]
        return np.ndarray((*shape, itemsize), bool, picture, self.start + address - self.low, steps)


class GuardedLaunch:
    """Redirects `work`, which must be a kernel of known reach. Its own copies must not be observed."""

    def __init__(self, queue: Queue, work: Work, who: str) -> None:
        assert isinstance(work.op, KernelOp)
        self._who = who
        self._copies = [_Copy(queue, work, group) for group in _overlapping(work.touches)]
        self.nbytes = sum(each.private.nbytes for each in self._copies)
        slots = memoryview(bytearray(work.op.arguments)).cast("Q")
        for copy in self._copies:
            copy.copy_in(queue)
            for touch in copy.touches:
                slots[touch.param] += copy.shift
        work.op = replace(work.op, arguments=slots.tobytes())
        work.resources = [*work.resources, *(each.private._memory.use() for each in self._copies)]

    def copy_out(self, queue: Queue) -> None:
        for copy in self._copies:
            copy.copy_out(queue)
            del copy.private, copy.original
        self.queue, self.fence = queue, queue.fence()

    def is_done(self) -> bool:
        return self.fence is None or self.queue.driver.event_done(self.fence.value)

    def finding(self) -> CheckError | None:
        faults = filter(None, (copy.fault() for copy in self._copies))
        return next((CheckError(f"{self._who} {fault}") for fault in faults), None)


def _overlapping(touches: list[Touch]) -> Iterator[list[Touch]]:
    group: list[Touch] = []
    for touch in sorted((touch for touch in touches if touch.low >= 0), key=lambda touch: touch.low):
        if group and touch.low >= max(each.high for each in group):
            yield group
            group = []
        group.append(touch)
    if group:
        yield group


def _layout(touch: Touch) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    return touch.layout or (touch.low, 1, (touch.high - touch.low,), (1,))


def _view(buffer: Buffer, touch: Touch, shift: int) -> TensorView:
    address, itemsize, shape, strides = _layout(touch)
    return strided_view(buffer._memory, address + shift, as_dtype(f"uint{8 * itemsize}"), shape, strides)

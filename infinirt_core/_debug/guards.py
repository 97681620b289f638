"""Finds kernels that write outside what they declared.

The kernel runs on private copies of its arguments, with guard bytes around them, and what it may write is
copied back. So other streams' work on the bytes next to its views is never taken for its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from infinirt_core._debug.inner import with_inner_checks
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import WRITE, ByteAccess, KernelWork
from infinirt_core._memory.layout import blank_tensor
from infinirt_core._memory.region import Region, borrowed_span
from infinirt_core._transfer.pieces import Array
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import CheckError

_GUARD_BYTES = 4096
_GUARD_BYTE = 0xA7
_ALIGNMENT = 256


class _GuardedCopy:
    """Views that overlap, in one piece of device memory, and the host's pictures of it before and after."""

    def __init__(self, transfers: Transfers, accesses: list[ByteAccess]) -> None:
        self._transfers = transfers
        self.accesses = [access.at(None, access.address) for access in accesses]
        self.low, span = accesses[0].low, max(access.high for access in accesses) - accesses[0].low
        self.start = _GUARD_BYTES + self.low % _ALIGNMENT
        nbytes = self.start + span + _GUARD_BYTES
        self.private, self.before, self.after = (
            transfers.temporary(nbytes, is_host) for is_host in (False, True, True)
        )
        owners: list[Any] = [access.owner for access in accesses if access.owner is not None]
        resources, is_host = [owner.resource for owner in owners], any(owner.is_host for owner in owners)
        self.original = borrowed_span(transfers.context, resources, self.low, self.low + span, is_host)

    def redirected(self) -> list[ByteAccess]:
        return [
            each.at(self.private._allocation, self.start + each.address - self.low) for each in self.accesses
        ]

    def copy_in(self, queue: Queue) -> None:
        self._transfers.fill(queue, self.private, _GUARD_BYTE)
        inside = self.private._part(self.start, self.original.nbytes)
        self._transfers.copy(queue, inside, self.original, False)
        self._transfers.copy(queue, self.before, self.private, False)

    def copy_out(self, queue: Queue) -> None:
        self._transfers.copy(queue, self.after, self.private, False)
        for access in self.accesses:
            if access.mode & WRITE:
                offset = access.address - self.low
                sides = _view(self.original, offset, access), _view(self.private, self.start + offset, access)
                self._transfers.copy(queue, *sides, False)

    def fault(self) -> str:
        changed = np.asarray(self.before._bytes()) != np.asarray(self.after._bytes())
        for access in self.accesses:
            if access.mode & WRITE:
                self._bytes_of(changed, access)[...] = False
        if not changed.any():
            return ""
        for access in self.accesses:
            if self._bytes_of(changed, access).any():
                return f"writes to argument {access.param}, which is declared In"
        address = self.low + int(changed.argmax()) - self.start
        nearest = min(self.accesses, key=lambda access: max(access.low - address, address - access.high))
        offset, span = address - nearest.low, nearest.high - nearest.low
        return f"writes outside argument {nearest.param}, at byte {offset} of a view that spans {span}"

    def _bytes_of(self, picture: Array, access: ByteAccess) -> Array:
        itemsize, shape, strides = _layout(access)
        steps = [*(stride * itemsize for stride in strides), 1]
        return np.ndarray((*shape, itemsize), bool, picture, self.start + access.address - self.low, steps)


class GuardedLaunch:
    """Runs `work`, which must be a kernel of known reach. Its own copies must not be observed."""

    def __init__(self, transfers: Transfers, queue: Queue, work: KernelWork, who: str) -> None:
        self._who = who
        self._copies = [_GuardedCopy(transfers, group) for group in _overlapping(work.accesses)]
        self.nbytes = sum(each.private.nbytes for each in self._copies)
        accesses = [access for access in work.accesses if not access.is_in_memory]
        for copy in self._copies:
            copy.copy_in(queue)
            accesses += copy.redirected()
        queue.run(with_inner_checks(transfers, work.redirected(tuple(accesses))))
        for copy in self._copies:
            copy.copy_out(queue)
            del copy.private, copy.original
        self.queue, self.fence = queue, queue.fence()
        for access in work.accesses:
            if access.mode & WRITE and (home := getattr(access.owner, "home_stream", 0)):
                queue.lead(home)

    def is_done(self) -> bool:
        return self.fence is None or self.queue.has_reached(self.fence)

    def finding(self) -> CheckError | None:
        faults = filter(None, (copy.fault() for copy in self._copies))
        return next((CheckError(f"{self._who} {fault}") for fault in faults), None)


def _overlapping(accesses: tuple[ByteAccess, ...]) -> Iterator[list[ByteAccess]]:
    group: list[ByteAccess] = []
    for access in sorted((each for each in accesses if each.is_in_memory), key=lambda each: each.low):
        if group and access.low >= max(each.high for each in group):
            yield group
            group = []
        group.append(access)
    if group:
        yield group


def _layout(access: ByteAccess) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return access.layout or (1, (access.high - access.low,), (1,))


def _view(region: Region, offset: int, access: ByteAccess) -> Any:
    itemsize, shape, strides = _layout(access)
    dtype = next(each for each in DataType if each.itemsize == itemsize)
    return blank_tensor()._lay_over(region._allocation, offset, dtype, shape, strides)

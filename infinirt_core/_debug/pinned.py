"""Finds pinned memory that the host changes under a queued copy.

A copy counts as queued until the program has waited for it, so that the finding does not depend on timing.
"""

from __future__ import annotations

import ctypes
import gc
import types
import zlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from infinirt_core._debug.races import Clock
from infinirt_core._engine.context import Context
from infinirt_core._engine.host_call import HostWork
from infinirt_core._engine.queue import QueueOwner
from infinirt_core._engine.work import WRITE, CopyWork, Work
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import CheckError
from infinirt_core.plugin.records import MemcpyKind

_MOST_OBJECTS_SEARCHED = 20_000
_EVERYWHERE = (0, 1 << 64)
_FROM_HOST = (MemcpyKind.HOST_TO_DEVICE, MemcpyKind.HOST_TO_HOST)
# The search stops at these: they lead to all of a device's memory, which no function means to write.
_OWN_STATE = (type, types.ModuleType, Context, Allocator, Transfers, QueueOwner)


class _Pending(NamedTuple):
    lane: Hashable
    tick: int
    low: int
    high: int
    checksum: int = 0
    who: str = ""
    keep: object = None


class PinnedReads:
    def __init__(self) -> None:
        self._reads: list[_Pending] = []
        self._writes: list[_Pending] = []

    def submitted(self, lane: Hashable, tick: int, work: Work, who: str) -> None:
        pinned = [each for each in work.accesses if getattr(each.owner, "is_host", False)]
        written = [(each.low, each.high) for each in pinned if each.mode & WRITE]
        if isinstance(work, HostWork) and not work.accesses:
            written += _reach(work)
        if work.opaque and work.kind == "kernel":
            written.append(_EVERYWHERE)
        for low, high in written:
            self._reads = [read for read in self._reads if read.high <= low or high <= read.low]
            self._writes.append(_Pending(lane, tick, low, high))
        if isinstance(work, CopyWork) and work.direction in _FROM_HOST:
            source = work.accesses[1]
            low, high, keep = source.low, source.high, source.owner and source.owner.resource
            if not any(write.low < high and low < write.high for write in self._writes):
                self._reads.append(_Pending(lane, tick, low, high, _checksum(low, high), who, keep))

    def host_knows(self, clock: Clock) -> None:
        done = [read for read in self._reads if read.tick <= clock.get(read.lane, 0)]
        self._reads, self._writes = (
            [each for each in pending if each.tick > clock.get(each.lane, 0)]
            for pending in (self._reads, self._writes)
        )
        for read in done:
            if _checksum(read.low, read.high) != read.checksum:
                raise CheckError(
                    f"the host changed the pinned memory that {read.who} reads, before waiting for it"
                )


def _checksum(low: int, high: int) -> int:
    return zlib.crc32((ctypes.c_char * (high - low)).from_address(low))


def _reach(call: HostWork) -> list[tuple[int, int]]:
    """The memory that a host function has some way to, and so may be meant to write."""
    found, seen, pending = [], set[int](), [call.function, *call.args]
    while pending:
        if id(item := pending.pop()) in seen or isinstance(item, _OWN_STATE):
            continue
        seen.add(id(item))
        if len(seen) > _MOST_OBJECTS_SEARCHED:
            return [_EVERYWHERE]
        if isinstance(item, Region):
            found.append((item._low, item._high))
        elif isinstance(item, (np.ndarray, memoryview)):
            found.append(byte_bounds(np.asarray(item)))
        elif isinstance(item, types.FunctionType):
            named = [item.__globals__[name] for name in item.__code__.co_names if name in item.__globals__]
            pending += [*named, item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            pending += gc.get_referents(item)
    return found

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

from infinirt_core.device.device import Device
from infinirt_core.device.host_call import HostCall
from infinirt_core.device.memory import Region
from infinirt_core.device.stream import Stream
from infinirt_core.device.work import WRITE, Work
from infinirt_core.observers.races import Clock
from infinirt_core.plugin.errors import CheckError
from infinirt_core.plugin.ops import CopyOp
from infinirt_core.plugin.records import MemcpyKind

_MOST_OBJECTS_SEARCHED = 20_000
_EVERYWHERE = (0, 1 << 64)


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
        pinned = [owner for owner in work.owners if getattr(owner, "host", False)]
        written = [touch[:2] for touch in work.touches if touch.mode & WRITE] if pinned else []
        if work.opaque and not work.touches:
            written += [
                bounds for call in work.resources if isinstance(call, HostCall) for bounds in _reach(call)
            ]
        if work.opaque and work.kernel is not None:
            written.append(_EVERYWHERE)
        for low, high in written:
            self._reads = [read for read in self._reads if read.high <= low or high <= read.low]
            self._writes.append(_Pending(lane, tick, low, high))
        op = work.op
        if isinstance(op, CopyOp) and op.direction in (MemcpyKind.HOST_TO_DEVICE, MemcpyKind.HOST_TO_HOST):
            low, high = op.src, op.src + op.nbytes
            if not any(write.low < high and low < write.high for write in self._writes):
                self._reads.append(_Pending(lane, tick, low, high, _checksum(low, high), who, work.resources))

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


def _reach(call: HostCall) -> list[tuple[int, int]]:
    """The memory that a host function has some way to, and so may be meant to write."""
    found, seen, pending = [], set[int](), [call.function, *call.args]
    while pending:
        if id(item := pending.pop()) in seen or isinstance(item, (type, types.ModuleType, Device, Stream)):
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

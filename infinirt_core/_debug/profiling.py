"""Times a replay's nodes, several times if what it writes can be put back in between."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf
from statistics import median
from typing import NamedTuple

from infinirt_core._engine.work import READ, WRITE, ByteAccess, copy_work, foreign_access
from infinirt_core._graph.nodes import describe
from infinirt_core._graph.profile import Profile
from infinirt_core._graph.replay.segments import Replay
from infinirt_core._graph.replay.timed import TimedReplay
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import OutOfMemoryError
from infinirt_core.plugin.records import MemcpyKind

_Range = tuple[int, int]


class _TouchedRange(NamedTuple):
    span: _Range
    mode: int
    is_host: bool


class _Unrepeatable(Exception):
    """A second run could do something that one launch does not. Its text says why."""


def profile(replay: Replay, runs: int) -> Profile:
    """Time a replay's nodes `runs` times, or once if it cannot be undone. Memory ends as after a launch."""
    recording, queue = replay.recording, replay.queue
    recording.context.need("timing")
    timed = TimedReplay(recording)
    try:
        snapshot = _Snapshot(replay)
    except _Unrepeatable as reason:
        return Profile(recording, _node_times(replay, timed), 1, None, str(reason))
    start, end = queue.handles.event(True), queue.handles.event(True)
    node_times, replay_times = [], []
    for _ in range(runs):
        snapshot.restore()
        node_times.append(_node_times(replay, timed))
    for _ in range(runs):
        snapshot.restore()
        queue.mark(start)
        replay.launch()
        queue.mark(end)
        queue.wait(inf)
        replay_times.append(queue.driver.elapsed(start.value, end.value) * 1e3)
    medians = list(map(median, zip(*node_times, strict=True)))
    return Profile(recording, medians, runs, median(replay_times), "")


def _node_times(replay: Replay, timed: TimedReplay) -> list[float]:
    timed.launch(replay.stream, replay.queue, replay.values)
    replay.queue.wait(inf)
    overhead = timed.overhead()
    return [max(end - start - overhead, 0.0) for start, end in timed.spans()]


class _Snapshot:
    """A copy, on the device, of the bytes that a replay both reads and writes."""

    def __init__(self, replay: Replay) -> None:
        self._queue = replay.queue
        uses = list(_uses(replay))
        if _updated([use for use in uses if use.is_host]):
            raise _Unrepeatable("it updates pinned memory, which others may be watching")
        self._ranges = _updated([use for use in uses if not use.is_host])
        nbytes = sum(high - low for low, high in self._ranges)
        try:
            self._block = replay.recording.transfers.allocator.take(max(nbytes, 1))
        except OutOfMemoryError:
            reason = f"there is no room for a copy of the {nbytes} bytes that it updates"
            raise _Unrepeatable(reason) from None
        self._copy(is_saving=True)

    def restore(self) -> None:
        self._copy(is_saving=False)

    def _copy(self, is_saving: bool) -> None:
        saved = self._block.address
        for low, high in self._ranges:
            dst, src = (saved, low) if is_saving else (low, saved)
            sides = foreign_access(dst, high - low, WRITE), foreign_access(src, high - low, READ)
            self._queue.hold(self._block)
            self._queue.run(copy_work(*sides, MemcpyKind.DEVICE_TO_DEVICE))
            saved += high - low


def _uses(replay: Replay) -> Iterator[_TouchedRange]:
    recording = replay.recording
    if recording.prologues:
        raise _Unrepeatable("each replay draws new random numbers")
    for index, work in enumerate(recording.works):
        try:
            if work.kind == "host" or (work.opaque and work.kind != "event"):
                raise _Unrepeatable(work.opaque or "it is a host function")
            yield from filter(None, (_use_of(access, replay) for access in work.accesses))
        except _Unrepeatable as reason:
            raise _Unrepeatable(f"{describe(recording, index)} cannot be undone: {reason}") from None


def _use_of(access: ByteAccess, replay: Replay) -> _TouchedRange | None:
    owner: object = access.owner
    span = (access.low, access.high) if access.is_in_memory else None
    if isinstance(access.symbol, str) and (value := replay.values[access.symbol]) is not None:
        region = value if isinstance(value, Region) else getattr(value, "view", None)
        if not isinstance(region, Region):
            raise _Unrepeatable(f"its parameter {access.symbol!r} is not one of our tensors")
        owner = whole = region._allocation
        span = min(region._low, whole.address), max(region._high, whole.address + whole.nbytes)
    elif access.symbol is not None and owner is not None and access.mode & WRITE:
        raise _Unrepeatable("it may write its module's variables")
    is_host = getattr(owner, "is_host", False)
    if access.mode & WRITE and getattr(owner, "is_watched", False) and not is_host:
        raise _Unrepeatable("it writes shared memory, which others may be watching")
    return span and _TouchedRange(span, access.mode, is_host)


def _updated(uses: list[_TouchedRange]) -> list[_Range]:
    """The bytes that are both read and written. A second run writes the same to all others as the first."""
    read, written = (_merged(use.span for use in uses if use.mode & mode) for mode in (READ, WRITE))
    return list(_common(read, written))


def _merged(ranges: Iterable[_Range]) -> list[_Range]:
    """Ranges that only touch stay apart, since a copy cannot span two of the driver's allocations."""
    merged: list[_Range] = []
    for low, high in sorted(set(ranges)):
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return merged


def _common(first: list[_Range], second: list[_Range]) -> Iterator[_Range]:
    """The intersection of two sorted lists of ranges, which are used up."""
    while first and second:
        low, high = max(first[-1][0], second[-1][0]), min(first[-1][1], second[-1][1])
        if low < high:
            yield low, high
        (first if first[-1][0] == low else second).pop()

"""Finds accesses with no order between them, by vector clocks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from infinirt_core._engine.work import WRITE, ByteAccess
from infinirt_core._graph.nodes import describe
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.errors import CheckError

Clock: TypeAlias = dict[Hashable, int]


class _FixedAccess(NamedTuple):
    """An access with its addresses fixed, which keeps no memory alive."""

    symbol: object
    low: int
    high: int
    mode: int
    address: int
    layout: tuple[int, tuple[int, ...], tuple[int, ...]] | None


def join(clock: Clock, other: Clock) -> Clock:
    for lane, tick in other.items():
        clock[lane] = max(tick, clock.get(lane, 0))
    return clock


class RaceDetector:
    """For each lane (a stream), its latest access of each kind to each range, oldest first."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, dict[_FixedAccess, tuple[int, str]]] = {}

    def add(self, lane: Hashable, clock: Clock, accessed: Iterable[ByteAccess], who: str) -> None:
        """Advance the lane's clock, unless something that it is not ordered after conflicts."""
        uses = [
            _FixedAccess(each.symbol, each.low, each.high, each.mode, each.address, each.layout)
            for each in accessed
            if each.is_in_memory or (each.mode and each.symbol is not None)
        ]
        for other, accesses in self._lanes.items():
            known = clock.get(other, 0)
            for earlier, (tick, first) in reversed(accesses.items()):
                if tick <= known:
                    break
                for use in uses:
                    if (use.mode | earlier.mode) & WRITE and overlap(use, earlier):
                        raise CheckError(
                            f"{who} {_verb(use)} what {first} {_verb(earlier)}, and nothing orders them"
                        )
        clock[lane] = clock.get(lane, 0) + 1
        accesses = self._lanes.setdefault(lane, {})
        for use in uses:
            accesses.pop(use, None)
            accesses[use] = clock[lane], who

    def forget(self, low: int, high: int) -> None:
        """Drop the accesses to a new allocation's memory, which is given out only once they are done."""
        for accesses in self._lanes.values():
            for use in [use for use in accesses if use.low < high and low < use.high]:
                del accesses[use]

    def forget_until(self, clock: Clock) -> None:
        """Drop what all later work is ordered after."""
        for lane, accesses in list(self._lanes.items()):
            known = clock.get(lane, 0)
            self._lanes[lane] = {use: (tick, who) for use, (tick, who) in accesses.items() if tick > known}
            if not self._lanes[lane]:
                del self._lanes[lane]


def check_forks(recording: Recording) -> None:
    """Raise if the streams of a capture raced."""
    accesses, clocks, lanes, ends = RaceDetector(), list[Clock](), list[int](), set[int]()
    for place, (work, after) in enumerate(zip(recording.works, recording.after, strict=True)):
        clock: Clock = {}
        for index in after:
            join(clock, clocks[index])
        extended = next((index for index in after if index in ends), None)
        ends = (ends - {extended}) | {place}
        lanes.append(place if extended is None else lanes[extended])
        accesses.add(lanes[-1], clock, work.accesses, f"captured {describe(recording, place)}")
        clocks.append(clock)


def overlap(first: _FixedAccess, second: _FixedAccess) -> bool:
    if first.symbol is not None or second.symbol is not None:
        return first.symbol == second.symbol
    if first.high <= second.low or second.high <= first.low:
        return False
    if first.layout is None and second.layout is None:
        return True
    return bool(np.shares_memory(_shadow(first), _shadow(second)))


def _shadow(use: _FixedAccess) -> Any:
    """An array at an access's addresses, which is never read."""
    itemsize, shape, strides = use.layout or (1, (use.high - use.low,), (1,))
    steps = tuple(stride * itemsize for stride in strides)
    interface = {"data": (use.address, True), "typestr": f"|V{itemsize}", "shape": shape, "strides": steps}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _verb(use: _FixedAccess) -> str:
    if use.symbol is not None and not isinstance(use.symbol, str):
        return "uses, in its module's variables,"
    return "writes" if use.mode & WRITE else "reads"

"""Finds accesses with no order between them, by vector clocks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from infinirt_core.device.work import WRITE, Touch
from infinirt_core.plugin.errors import CheckError

if TYPE_CHECKING:
    from infinirt_core.graph.nodes import Node

Clock: TypeAlias = dict[Hashable, int]


def join(clock: Clock, other: Clock) -> Clock:
    for lane, tick in other.items():
        clock[lane] = max(tick, clock.get(lane, 0))
    return clock


class Accesses:
    """For each lane (a stream), its latest access of each kind to each range, oldest first."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, dict[Touch, tuple[int, str]]] = {}

    def add(self, lane: Hashable, clock: Clock, touches: Iterable[Touch], who: str) -> None:
        """Advance the lane's clock, unless something that it is not ordered after conflicts."""
        touches = [touch._replace(param=-1) for touch in touches]
        for other, accesses in self._lanes.items():
            known = clock.get(other, 0)
            for earlier, (tick, first) in reversed(accesses.items()):
                if tick <= known:
                    break
                for touch in touches:
                    if (touch.mode | earlier.mode) & WRITE and overlap(touch, earlier):
                        raise CheckError(
                            f"{who} {_verb(touch)} what {first} {_verb(earlier)}, and nothing orders them"
                        )
        clock[lane] = clock.get(lane, 0) + 1
        accesses = self._lanes.setdefault(lane, {})
        for touch in touches:
            accesses.pop(touch, None)
            accesses[touch] = clock[lane], who

    def forget(self, low: int, high: int) -> None:
        """The allocator hands memory out again only when all work on it is done."""
        for accesses in self._lanes.values():
            for touch in [touch for touch in accesses if touch.low < high and low < touch.high]:
                del accesses[touch]

    def forget_until(self, clock: Clock) -> None:
        """Drop what all later work is ordered after."""
        for lane, accesses in list(self._lanes.items()):
            self._lanes[lane] = {
                touch: seen for touch, seen in accesses.items() if seen[0] > clock.get(lane, 0)
            }
            if not self._lanes[lane]:
                del self._lanes[lane]


def check_forks(nodes: Sequence[Node]) -> None:
    """Raise if the streams of a capture raced."""
    accesses, clocks, lanes, ends = Accesses(), list[Clock](), list[int](), set[int]()
    for node in nodes:
        clock: Clock = {}
        for index in node.after:
            join(clock, clocks[index])
        extended = next((index for index in node.after if index in ends), None)
        ends = ends - {extended} | {node.index}
        lanes.append(node.index if extended is None else lanes[extended])
        accesses.add(lanes[-1], clock, node.work.touches, f"captured {node}")
        clocks.append(clock)


def overlap(first: Touch, second: Touch) -> bool:
    if first.high <= second.low or second.high <= first.low:
        return False
    return not (first.layout or second.layout) or bool(
        np.shares_memory(_Shadow(first).array, _Shadow(second).array)
    )


class _Shadow:
    """An array at a touch's addresses, which is never read."""

    def __init__(self, touch: Touch) -> None:
        address, itemsize, shape, strides = touch.layout or (touch.low, 1, (touch.high - touch.low,), (1,))
        steps = tuple(stride * itemsize for stride in strides)
        self.__array_interface__ = {
            "data": (address, True),
            "typestr": f"|V{itemsize}",
            "shape": shape,
            "strides": steps,
        }

    @property
    def array(self) -> Any:
        return np.asarray(self)


def _verb(touch: Touch) -> str:
    if touch.low < 0:
        return "uses, in its module's variables,"
    return "writes" if touch.mode & WRITE else "reads"

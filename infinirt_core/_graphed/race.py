"""Times a graph against the plain call, where copying in and out may cost more than a replay saves.

The race times the program's own calls, so nothing runs an extra time, and nothing is waited for.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from infinirt_core.plugin.arrays import GraphDevice

# A graph is in doubt if it has so few nodes, or copies so many bytes for each.
FEW_NODES, BYTES_PER_NODE = 4, 64 << 10
# An eager segment, or autograd's part, costs a replay up to so many times what all else on the host does.
_SEGMENT_WEIGHT = 8
# The first replays choose the graph's schedule, and are not timed, unless the copies far outweigh that.
_UNTIMED, _MANY_TIMES = 12, 64
_IS_PLAIN = (False, True) * 3
_MARGIN = 1.05


def race_for(entry: Any, is_librarys: bool) -> Race | None:
    """Return a race if a graph copies much, or is a library's and too short to pay for its Python code."""
    recording = entry.graph._use()
    nodes = len(recording.works)
    weight = entry.copied_bytes() / (BYTES_PER_NODE * max(nodes, 1))
    segments = sum(work.kind == "eager" for work in recording.works) + (entry.condition is not None)
    is_short = is_librarys and nodes <= FEW_NODES * (1 + segments * _SEGMENT_WEIGHT)
    if not (recording.context.capabilities["timing"] and (weight >= 1 or is_short)):
        return None
    return Race(1 if weight >= _MANY_TIMES else _UNTIMED)


class _TimedCall(NamedTuple):
    is_plain: bool
    start: Any
    end: Any
    host_seconds: float


class Race:
    def __init__(self, untimed: int) -> None:
        self._turn = -untimed
        self._runs: list[_TimedCall] = []

    def next_turn(self) -> bool | None:
        """Return whether this call is plain, as all are until the verdict, or None before the race."""
        self._turn += 1
        if self._turn <= 0:
            return None
        return self._turn > len(_IS_PLAIN) or _IS_PLAIN[self._turn - 1]

    def time(self, device: GraphDevice, is_plain: bool, call: Callable[[], Any]) -> Any:
        if self._turn > len(_IS_PLAIN):
            return call()
        start, end = (device.device.event(timing=True) for _ in range(2))
        device.on_current_stream(lambda stream: stream.record(start))
        began = perf_counter()
        result = call()
        spent = perf_counter() - began
        device.on_current_stream(lambda stream: stream.record(end))
        self._runs.append(_TimedCall(is_plain, start, end, spent))
        return result

    def verdict(self) -> str | None:
        """Return why the plain call is better, "" if it is not, or None while timed calls are running."""
        if self._turn < len(_IS_PLAIN) or not all(run.end.query() for run in self._runs):
            return None
        # Calls back to back go at the pace of the device or of the host, whichever is slower.
        times: dict[bool, list[float]] = {False: [], True: []}
        for run in self._runs:
            times[run.is_plain].append(max(run.start.elapsed_time(run.end) * 1e3, run.host_seconds * 1e6))
        replay, plain = min(times[False], default=0.0), min(times[True], default=0.0)
        if not plain or replay <= plain * _MARGIN:
            return ""
        return (
            f"a replay and its copies take {replay:,.0f} µs, and the plain call {plain:,.0f}; name large "
            "arguments in `static`, or graph more at once"
        )

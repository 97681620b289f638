"""Chooses between the optimised and the captured schedule by timing the user's own first launches.

Both leave the same bytes, so nothing runs an extra time, and nothing is waited for.
"""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue
from infinirt_core._graph.replay.program import Program
from infinirt_core.plugin.errors import Error

_OPTIMISED, _CAPTURED = 0, 1
_TURNS = (_OPTIMISED, _CAPTURED, _CAPTURED, _OPTIMISED) * 2
# A gain within the timers' noise does not count.
_MARGIN = 0.99
_NOISE_MICROSECONDS = 1.5


class _Run(NamedTuple):
    side: int
    queue: Queue
    start: Handle
    end: Handle
    host_microseconds: float


class Trial:
    def __init__(self, optimised: Program, captured: Program) -> None:
        self._programs = optimised, captured
        self._runs: list[_Run] = []

    def run(self, queue: Queue) -> None:
        """Launch one of the two, timed if more times are needed."""
        if len(self._runs) >= len(_TURNS):
            self._programs[_OPTIMISED].run(queue)
            return
        side = _TURNS[len(self._runs)]
        start, end = (queue.handles.event(True) for _ in range(2))
        queue.mark(start)
        began = perf_counter()
        self._programs[side].run(queue)
        spent = perf_counter() - began
        queue.mark(end)
        self._runs.append(_Run(side, queue, start, end, spent * 1e6))

    def outcome(self) -> tuple[Program, str] | None:
        """The faster program and a sentence on it, once all timed launches have finished."""
        if len(self._runs) < len(_TURNS):
            return None
        last = self._runs[-1]
        try:
            if not last.queue.has_reached(last.end):
                return None
        except Error as error:
            last.queue.fail(error, 0, False)
            return None
        optimised, captured = (
            min(self._microseconds(run) for run in self._runs if run.side == side)
            for side in (_OPTIMISED, _CAPTURED)
        )
        if optimised + _NOISE_MICROSECONDS < captured * _MARGIN:
            verdict = f"replayed as optimised: {optimised:.1f} µs against {captured:.1f} as captured"
            return self._programs[_OPTIMISED], verdict
        verdict = f"replayed as captured: {captured:.1f} µs against {optimised:.1f} as optimised"
        return self._programs[_CAPTURED], verdict

    def _microseconds(self, run: _Run) -> float:
        """Launches back to back go at the pace of the device or of the host, whichever is slower."""
        on_device: float = run.queue.driver.elapsed(run.start.value, run.end.value) * 1e3
        return max(on_device, run.host_microseconds)

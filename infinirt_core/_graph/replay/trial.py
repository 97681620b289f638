"""Chooses among a graph's schedules by timing the user's own first launches.

All leave the same bytes, so nothing runs an extra time, and nothing is waited for.
"""

from __future__ import annotations

from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue
from infinirt_core._graph.replay.program import Program
from infinirt_core.plugin.errors import Error

OPTIMISED, BRANCHED, CAPTURED = "as optimised", "in parallel branches", "as captured"
_MOST_ROUNDS = 4
# The captured order wins a near tie.
_MARGIN = 0.99
# Times that spread by less than this, or than this share of themselves, are steady. On an idle GPU, the
# launches of a small graph spread by up to 10 µs, and further rounds would only slow them.
_STEADY_MICROSECONDS, _STEADY_SHARE = 10.0, 0.03


class _TimedLaunch(NamedTuple):
    schedule: str
    queue: Queue
    start: Handle
    end: Handle
    host_microseconds: float

    def microseconds(self) -> float:
        """Launches back to back go at the pace of the device or of the host, whichever is slower."""
        on_device: float = self.queue.driver.elapsed(self.start.value, self.end.value) * 1e3
        return max(on_device, self.host_microseconds)


class Trial:
    """A round times each of the `programs` four times. If noise could have decided it, another follows."""

    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = programs
        self._turns = [*programs, *reversed(list(programs))] * 2
        self._launches: list[_TimedLaunch] = []
        self._times: dict[str, list[float]] = {schedule: [] for schedule in programs}
        self._rounds = 0

    def run(self, queue: Queue) -> None:
        """Launch one of the programs, timed if the round needs more times."""
        if len(self._launches) >= len(self._turns):
            self._programs[OPTIMISED].run(queue)
            return
        schedule = self._turns[len(self._launches)]
        start, end = (queue.handles.event(True) for _ in range(2))
        queue.mark(start)
        began = perf_counter()
        self._programs[schedule].run(queue)
        spent = perf_counter() - began
        queue.mark(end)
        self._launches.append(_TimedLaunch(schedule, queue, start, end, spent * 1e6))

    def outcome(self) -> tuple[Program, str] | None:
        """The fastest program and a sentence on it, or None until that is known."""
        if not self._finish_round():
            return None
        best = {schedule: min(times) for schedule, times in self._times.items()}
        first, second, *_ = sorted(best, key=lambda each: best[each] * (_MARGIN if each == CAPTURED else 1))
        noise = max(_median(self._times[each]) - best[each] for each in (first, second))
        bearable = max(best[second] - best[first], _STEADY_MICROSECONDS, _STEADY_SHARE * best[first])
        if noise > bearable and self._rounds < _MOST_ROUNDS:
            return None
        others = ", and ".join(f"{time:.1f} {each}" for each, time in best.items() if each != first)
        return self._programs[first], f"replayed {first}: {best[first]:.1f} µs against {others}"

    def _finish_round(self) -> bool:
        """Collect the round's times, if all of its launches are done."""
        launches = self._launches
        if len(launches) < len(self._turns):
            return False
        last = launches[-1]
        try:
            if not last.queue.has_reached(last.end):
                return False
        except Error as error:
            last.queue.fail(error, 0, False)
            return False
        self._launches = []
        self._rounds += 1
        for launch in launches:
            self._times[launch.schedule].append(launch.microseconds())
        return True


def _median(times: list[float]) -> float:
    """Importing `statistics` for this would add milliseconds to `import infinirt_core`."""
    ordered = sorted(times)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2

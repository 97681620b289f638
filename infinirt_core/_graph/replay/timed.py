"""Replays a recording as captured, with a timing event before and after each node."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import Work
from infinirt_core._graph.control import EventWork
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.executable import Executable, launch

# So many events come first with nothing between them, to learn what an event itself takes.
_IDLE_STAMPS = 4


class TimedReplay:
    """Whoever launches it must hold the recording's locks. A launch overwrites the times of the last.

    `first` is the event before all the nodes.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._context = context = recording.context
        self._works: list[Work] = []
        self._after: list[tuple[int, ...]] = []
        self._stamps: dict[int, Handle] = {}
        entry = self._stamp(())
        for _ in range(_IDLE_STAMPS - 1):
            entry = self._stamp((entry,))
        # Elsewhere the graph is cut at each event, so its branches run one after another.
        keeps_branches = "graph_events" in context.native
        self._spans: list[tuple[int, int]] = []
        for work, after in zip(recording.works, recording.after, strict=True):
            earlier = [self._spans[index] for index in after] if keeps_branches else self._spans[-1:]
            start = self._join([end for _, end in earlier] or [entry])
            self._works.append(work)
            self._after.append((start,))
            self._spans.append((start, self._stamp((len(self._works) - 1,))))
        self.first = self._stamps[entry]
        timed = Recording(recording.transfers, recording.name)
        timed.set_nodes(self._works, self._after)
        timed.native, timed.prologues, timed.keep_alive = recording.native, recording.prologues, recording
        timed.is_instrumented = True
        self._executable = Executable(timed, False)

    def launch(self, stream: object, queue: Queue, values: dict[str, Any]) -> None:
        launch(self._executable, stream, queue, values)

    def spans(self) -> list[tuple[float, float]]:
        """Once a launch has finished: each node's start and end, in microseconds after `first`."""
        times = {index: self._microseconds(self.first, stamp) for index, stamp in self._later_stamps()}
        return [(times[start], times[end]) for start, end in self._spans]

    def overhead(self) -> float:
        """Once a launch has finished: the microseconds that a node with no work would seem to take."""
        idle = [self._stamps[index] for index in range(_IDLE_STAMPS)]
        return min(self._microseconds(*pair) for pair in pairwise(idle))

    def _later_stamps(self) -> list[tuple[int, Handle]]:
        return list(self._stamps.items())[_IDLE_STAMPS - 1 :]

    def _microseconds(self, start: Handle, end: Handle) -> float:
        return self._context.driver.elapsed(start.value, end.value) * 1e3

    def _join(self, stamps: list[int]) -> int:
        return stamps[0] if len(stamps) == 1 else self._stamp(tuple(stamps))

    def _stamp(self, after: tuple[int, ...]) -> int:
        self._stamps[len(self._works)] = handle = self._context.handles.event(True)
        self._works.append(EventWork(handle))
        self._after.append(after)
        return len(self._works) - 1

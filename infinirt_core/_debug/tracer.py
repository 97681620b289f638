"""Writes the Trace Event format: a process for each device and the host, and a lane for each stream."""

from __future__ import annotations

import json
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from infinirt_core._engine.context import contexts
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import Work
from infinirt_core._graph.nodes import Node, calling_line, source_of
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.segments import Replay
from infinirt_core._graph.replay.timed import TimedReplay
from infinirt_core.plugin.errors import ArgumentError
from infinirt_core.plugin.hookspecs import hookimpl

_HOST = "host"
# Spans that wait to be timed, and so events that exist, before the finished ones are looked for.
_BACKLOG = 1024
# Each timed replay that is kept for another launch keeps its graph's memory too.
_MOST_IDLE = 16


class _Labels(threading.local):
    def __init__(self) -> None:
        self.open: list[str] = []


_labels = _Labels()
_tracers: list[TraceWriter] = []


@contextmanager
def labelled(text: str) -> Iterator[None]:
    start = perf_counter()
    _labels.open.append(text)
    try:
        yield
    finally:
        _labels.open.pop()
        for tracer in tuple(_tracers):
            tracer.add_on_host(text, start, {})


class _TimedSpan(NamedTuple):
    queue: Queue
    name: str
    details: dict[str, str]
    start: Handle
    end: Handle
    # The replays whose nodes were timed in it.
    timed: list[TimedReplay]


class TraceWriter:
    def __init__(self, path: str | os.PathLike[str], shows_nodes: bool) -> None:
        self._path = Path(path)
        self._shows_nodes = shows_nodes
        # Timed replays whose times have been read, so that they can be launched again.
        self._idle: deque[TimedReplay] = deque(maxlen=_MOST_IDLE)
        self._began = perf_counter()
        self._events: list[dict[str, Any]] = []
        self._numbers: dict[object, int] = {}
        self._spans: deque[_TimedSpan] = deque()
        # For each device, an event and the host's time when it was reached.
        self._origins: dict[Driver, tuple[Handle, float]] = {}
        self._lock = threading.RLock()

    def __enter__(self) -> TraceWriter:
        try:
            self._path.open("a").close()  # Now, and not after the work that was to be traced.
        except OSError as error:
            raise ArgumentError(f"the trace cannot be written: {error}") from error
        _tracers.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _tracers.remove(self)
        try:
            self._time_spans(wait=True)
        finally:
            self._idle.clear()
            self._path.write_text(json.dumps({"traceEvents": self._events, "displayTimeUnit": "ns"}))

    @hookimpl(wrapper=True, tryfirst=True)
    def submit(self, queue: Queue, work: Work) -> Generator[None, bool, bool]:
        with self._span(queue, work.label, source_of(work), []):
            return (yield)

    @hookimpl(wrapper=True, tryfirst=True)
    def replay(self, replay: Replay) -> Generator[None, bool, bool]:
        recording, timed, launched = replay.recording, None, list[TimedReplay]()
        can_time = recording.context.capabilities["timing"] and not recording.unreadable_reason
        if self._shows_nodes and can_time and recording.works:
            timed = self._timed_replay(recording)
            replay.launch = partial(
                _launch_timed, timed, replay.stream, replay.queue, replay.values, launched
            )
        with self._span(replay.queue, f"graph of {len(recording.works)} nodes", recording.name, launched):
            outcome = yield
        if timed is not None and not launched:  # Another observer has run the replay in its own way.
            with self._lock:
                self._idle.append(timed)
        return outcome

    def _timed_replay(self, recording: Recording) -> TimedReplay:
        with self._lock:
            self._time_spans(wait=False)
            if timed := next((each for each in self._idle if each.recording is recording), None):
                self._idle.remove(timed)
        return timed or TimedReplay(recording)

    def add_on_host(self, name: str, start: float, details: dict[str, str]) -> None:
        thread = threading.current_thread()
        self._add(_HOST, thread.ident, thread.name, name, start, perf_counter() - start, details)

    @contextmanager
    def _span(self, queue: Queue, name: str, source: object, timed: list[TimedReplay]) -> Iterator[None]:
        details = {"source": str(source or calling_line())}
        if _labels.open:
            details["label"] = " / ".join(_labels.open)
            name = f"{_labels.open[-1]}: {name}"
        if not contexts[queue.driver].capabilities["timing"]:
            began = perf_counter()
            yield
            self.add_on_host(f"queueing {name} on {queue.name}", began, details)
            return
        self._origin(queue.driver)
        start = _stamp(queue)
        yield
        self._spans.append(_TimedSpan(queue, name, details, start, _stamp(queue), timed))
        if len(self._spans) > _BACKLOG:
            self._time_spans(wait=False)

    def _origin(self, driver: Driver) -> tuple[Handle, float]:
        with self._lock:
            if driver not in self._origins:
                event = _stamp(contexts[driver].transfer_queue)
                contexts[driver].transfer_queue.drain(inf)
                self._origins[driver] = event, perf_counter()
            return self._origins[driver]

    def _time_spans(self, wait: bool) -> None:
        with self._lock:
            while self._spans:
                queue, name, details, start, end, timed = self._spans[0]
                driver = queue.driver
                if not queue.has_reached(end):
                    if not wait:
                        return
                    queue.await_fence(end, inf)
                origin, host_time = self._origins[driver]
                offset = driver.elapsed(origin.value, start.value) / 1e3
                length = driver.elapsed(start.value, end.value) / 1e3
                self._add(driver.name, queue, queue.name, name, host_time + offset, length, details)
                for replay in timed:
                    delay = driver.elapsed(start.value, replay.first.value) / 1e3
                    self._add_nodes(queue, replay.recording, host_time + offset + delay, replay.spans())
                self._idle += timed
                self._spans.popleft()

    def _add_nodes(
        self, queue: Queue, recording: Recording, began: float, spans: list[tuple[float, float]]
    ) -> None:
        """Add a span for each node and each run of a label. Nodes that ran side by side get more lanes."""
        lanes: list[list[Node]] = []
        for index in sorted(range(len(spans)), key=spans.__getitem__):
            lane = next((lane for lane in lanes if spans[lane[-1].index][1] <= spans[index][0]), None)
            if lane is None:
                lanes.append(lane := [])
            lane.append(Node(recording, index))
        for number, lane in enumerate(lanes):
            key = (queue, number) if number else queue
            lane_name = f"{queue.name}, branch {number}" if number else queue.name
            for name, first, last, details in _slices(lane):
                start, end = spans[first.index][0] / 1e6, spans[last.index][1] / 1e6
                self._add(queue.driver.name, key, lane_name, name, began + start, end - start, details)

    def _add(
        self,
        process: str,
        lane: object,
        lane_name: str,
        name: str,
        start: float,
        seconds: float,
        details: dict[str, str],
    ) -> None:
        with self._lock:
            pid = self._number(process, "process_name", process, None)
            tid = self._number((process, lane), "thread_name", lane_name, pid)
            times = {"ts": round((start - self._began) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
            self._events.append({"ph": "X", "name": name, "pid": pid, "tid": tid, **times, "args": details})

    def _number(self, key: object, kind: str, name: str, pid: int | None) -> int:
        if key not in self._numbers:
            self._numbers[key] = number = len(self._numbers) + 1
            self._events.append(
                {"ph": "M", "name": kind, "pid": pid or number, "tid": number, "args": {"name": name}}
            )
        return self._numbers[key]


def _launch_timed(
    timed: TimedReplay, stream: object, queue: Queue, values: dict[str, Any], launched: list[TimedReplay]
) -> None:
    timed.launch(stream, queue, values)
    launched[:] = [timed]


def _slices(nodes: list[Node], depth: int = 0) -> Iterator[tuple[str, Node, Node, dict[str, str]]]:
    """The name, first and last node and details of each label and node of a lane, outer ones first."""
    for labels, run in groupby(nodes, lambda node: node.labels[depth : depth + 1]):
        members = list(run)
        if labels:
            yield labels[0], members[0], members[-1], {}
            yield from _slices(members, depth + 1)
            continue
        for node in members:
            label = " / ".join(node.labels)
            details = {"node": str(node.index), "source": str(node.source or ""), "label": label}
            yield node.label, node, node, {key: text for key, text in details.items() if text}


def _stamp(queue: Queue) -> Handle:
    event = queue.handles.event(True)
    queue.mark(event)
    return event

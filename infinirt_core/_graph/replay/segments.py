"""Replays a recording in pieces: cut where the launching thread has work to do, or call by call."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import partial
from itertools import groupby
from typing import Any

from infinirt_core._engine.param import filled_in
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import GRID_X
from infinirt_core._graph.control import ConditionalWork, EagerWork, EventWork, run_while_set
from infinirt_core._graph.recording import Recording


class Replay:
    """A launch as the observers get it. `launch` queues it, and `call_by_call` submits its nodes in turn.

    A wrapper may put its own `launch` there.
    """

    def __init__(
        self,
        stream: object,
        queue: Queue,
        recording: Recording,
        values: dict[str, Any],
        launch: Callable[[], object],
        call_by_call: Callable[[], object],
    ) -> None:
        self.stream, self.queue, self.recording, self.values = stream, queue, recording, values
        self.launch, self.call_by_call = launch, call_by_call


def _is_cut(native: Container[str], work: Any) -> bool:
    if work.kind == "event":
        return "graph_events" not in native
    needs = ("graph_grids" if place <= GRID_X else "graph_params" for place, _ in work.params)
    return work.kind == "eager" or not all(need in native for need in needs)


def has_cuts(recording: Recording) -> bool:
    native = recording.context.native
    return any(_is_cut(native, work) for work in recording.works if work.params or work.kind == "event")


def split(recording: Recording, native: Container[str]) -> list[Recording | int]:
    """The graphs, and the indices of the single nodes, that make up a replay with these capabilities."""
    parts: list[Recording | int] = []
    works = recording.works
    for are_cuts, run in groupby(range(len(works)), lambda index: _is_cut(native, works[index])):
        indices = list(run)
        parts += indices if are_cuts else [segment_of(recording, indices[0], indices[-1] + 1)]
    return parts


def segment_of(whole: Recording, first: int, end: int) -> Recording:
    segment = Recording(whole.transfers, f"nodes {first} to {end - 1} of {whole.name}")
    after = [
        tuple(index - first for index in earlier if index >= first) for earlier in whole.after[first:end]
    ]
    segment.set_nodes(whole.works[first:end], after)
    segment.native, segment.keep_alive = whole.native, whole
    segment.labels, segment.is_instrumented = whole.labels and whole.labels[first:end], whole.is_instrumented
    if whole.fixed:
        segment.fixed = {index - first for index in range(first, end) if index in whole.fixed}
    return segment


def submit_nodes(recording: Recording, stream: object, queue: Queue, values: Mapping[str, Any]) -> None:
    """Make the recorded calls again, one after another."""
    for work in recording.works:
        queue.hold(recording)
        submit_node(recording, stream, queue, values, work)


def submit_node(
    recording: Recording, stream: object, queue: Queue, values: Mapping[str, Any], work: Any
) -> None:
    if isinstance(work, EagerWork):
        work.method(stream, *filled_in(work.args, values))
    elif isinstance(work, EventWork):
        work.record_on(queue)
    elif isinstance(work, ConditionalWork) and queue.recorder is not None:
        queue.submit(ConditionalWork(work.flag, work.body, work.loops, work.body_values(values)))
    elif isinstance(work, ConditionalWork):
        body = partial(submit_nodes, work.body, stream, queue, work.body_values(values))
        run_while_set(recording.transfers, queue, work.flag, work.loops, body)
    elif work.params:
        work.kernel._submit_with(queue, work, values)
    else:
        queue.submit(work)

"""Replays a recording in pieces: cut where the launching thread has work to do, or call by call."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import Any

from infinirt_core._engine.param import filled_in
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import GRID_X
from infinirt_core._graph.control import ConditionalWork, EagerWork, run_while_set
from infinirt_core._graph.recording import Recording


def _is_cut(recording: Recording, index: int) -> bool:
    work, native = recording.works[index], recording.context.native
    needs = ("graph_grids" if place <= GRID_X else "graph_params" for place, _ in work.params)
    return work.kind == "eager" or not all(need in native for need in needs)


def has_cuts(recording: Recording) -> bool:
    return any(_is_cut(recording, index) for index, work in enumerate(recording.works) if work.params)


def split(recording: Recording) -> list[Recording | int]:
    """The graphs, and the indices of the single nodes, that make up a replay."""
    parts: list[Recording | int] = []
    for are_cuts, run in groupby(range(len(recording.works)), partial(_is_cut, recording)):
        indices = list(run)
        parts += indices if are_cuts else [_segment(recording, indices[0], indices[-1] + 1)]
    return parts


def _segment(whole: Recording, first: int, end: int) -> Recording:
    segment = Recording(whole.transfers, f"nodes {first} to {end - 1} of {whole.name}")
    after = [
        tuple(index - first for index in earlier if index >= first) for earlier in whole.after[first:end]
    ]
    segment.set_nodes(whole.works[first:end], after)
    segment.native, segment.keep_alive = whole.native, whole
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
    elif isinstance(work, ConditionalWork) and queue.recorder is not None:
        queue.submit(ConditionalWork(work.flag, work.body, work.loops, work.body_values(values)))
    elif isinstance(work, ConditionalWork):
        body = partial(submit_nodes, work.body, stream, queue, work.body_values(values))
        run_while_set(recording.transfers, queue, work.flag, work.loops, body)
    elif work.params:
        work.kernel._submit_with(queue, work, values)
    else:
        queue.submit(work)

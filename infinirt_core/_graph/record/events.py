"""Turns a capture's records of events into nodes.

Most records only fork and join streams, and must cost a replay nothing. Which ones the program can use
afterwards is known only at the capture's end, so their nodes are put in then.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from infinirt_core._engine.work import Work
from infinirt_core._graph.control import EventWork
from infinirt_core._graph.record.native import NativeCapture, Place, indices_at
from infinirt_core._graph.recording import Recording


class EventRecord(NamedTuple):
    """One record of an event. `mark` is its number among the orderings, and `count` the nodes before it.

    With no `place`, it comes after all the nodes.
    """

    event: Any
    mark: int
    count: int  # type: ignore[assignment]
    place: Place | None
    labels: tuple[str, ...]
    source: tuple[str, int]


def add_events(
    recording: Recording,
    kept: list[Any],
    works: Sequence[Work],
    orderings: list[Any],
    native: NativeCapture | None,
    is_graphed: bool,
) -> None:
    """Add a node for each record that the program can observe. `kept` has `EventRecord`s' fields."""
    followed = {mark for _, _, mark, is_record, _ in orderings if not is_record}
    records = _visible_records([EventRecord(*each) for each in kept], works, followed, is_graphed)
    obstacle = native and native.obstacle_to_events(recording)
    if records and not obstacle:
        _add_nodes(recording, records, native)
    for record in records:
        if obstacle:
            record.event._stay_out_of_graph(obstacle)
            continue
        if native is not None:  # A library refuses to use an event whose latest record went into a capture.
            recording.context.transfer_queue.mark(record.event._join_graph())
        if is_graphed:  # `prepare` replays nothing.
            record.event._resume()


def _visible_records(
    records: Sequence[EventRecord], works: Sequence[Work], followed: set[int], keeps_joins: bool
) -> list[EventRecord]:
    """The records that the program can tell of after a replay, or in one of its eager segments.

    With `keeps_joins`, an event that only joined streams is recorded at the end, where it holds no node back.
    """
    visible, next_count = [], dict[Any, int]()
    for record in reversed(records):
        end = next_count.get(record.event)
        next_count[record.event] = record.count
        is_seen = end is None or any(work.kind == "eager" for work in works[record.count : end])
        if is_seen and (record.event.timing or record.mark not in followed):
            visible.append(record)
        elif keeps_joins and end is None:
            visible.append(record._replace(place=None))
    return visible[::-1]


def _add_nodes(recording: Recording, records: Sequence[EventRecord], native: NativeCapture | None) -> None:
    """Put each event right after the nodes that it waits for, and before all that follow those."""
    waiting: dict[int, list[tuple[frozenset[int], EventRecord]]] = {}
    for record in records:
        earlier = (
            _last_nodes(recording) if record.place is None else frozenset(indices_at(record.place, native))
        )
        waiting.setdefault(max(earlier, default=-1), []).append((earlier, record))
    nodes = _Nodes()
    for index in range(-1, len(recording.works)):
        if index >= 0:
            labels = recording.labels[index] if recording.labels else ()
            nodes.moved.append(nodes.add(recording.works[index], frozenset(recording.after[index]), labels))
        for earlier, record in waiting.get(index, ()):
            work = EventWork(record.event._join_graph(), record.event, record.source)
            nodes.events.setdefault(index, {})[earlier] = nodes.add(work, earlier, record.labels)
    recording.set_nodes(nodes.works, nodes.after)
    recording.labels = nodes.labels if recording.labels else None
    recording.fixed = recording.fixed and {nodes.moved[index] for index in recording.fixed}
    recording.can_replay_native = False


def _last_nodes(recording: Recording) -> frozenset[int]:
    return frozenset(range(len(recording.works))).difference(*recording.after)


class _Nodes:
    """The new list of nodes. `moved` has each old node's index in it."""

    def __init__(self) -> None:
        self.works: list[Work] = []
        self.after: list[tuple[int, ...]] = []
        self.labels: list[tuple[str, ...]] = []
        self.moved: list[int] = []
        # The latest event that waits for each set of old nodes, by the last node of that set.
        self.events: dict[int, dict[frozenset[int], int]] = {}

    def add(self, work: Work, earlier: frozenset[int], labels: tuple[str, ...]) -> int:
        after = {self.moved[index] for index in earlier}
        for last in earlier or (-1,):
            for awaited, event in self.events.get(last, {}).items():
                if awaited <= earlier:
                    after -= {self.moved[index] for index in awaited}
                    after.add(event)
        self.works.append(work)
        self.after.append(tuple(sorted(after)))
        self.labels.append(labels)
        return len(self.works) - 1

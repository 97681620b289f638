"""The backend's own capture of the same calls, which sees other libraries' work too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import Work
from infinirt_core._graph.record.declared import ForeignSpan
from infinirt_core._graph.record.operations import OperationNodes, adopt
from infinirt_core._graph.record.read_native import read_native_graph
from infinirt_core._graph.recording import Recording
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import Error, ResourceLimitError, UnsupportedError
from infinirt_core.plugin.ops import FillOp

if TYPE_CHECKING:
    from infinirt_core.plugin.arrays import LibraryWork, Watcher

_PLACEHOLDER_KINDS = {"eager", "conditional", "event"}

Place: TypeAlias = "tuple[Sequence[int], Sequence[int] | None]"
"""Some nodes of a capture: the indices of our own, and all of them as native nodes if those can be told."""


class NativeCapture:
    """A backend's capture. It `is_exposed` if another library has a stream, and is then read back."""

    def __init__(self, transfers: Transfers, origin: Queue, is_exposed: bool) -> None:
        self._transfers, self._context, self._driver = transfers, transfers.context, origin.driver
        self._origin = origin
        # The stream on which the backend's capture began, which may be a library's.
        self._root = origin.handle
        self._is_exposed = is_exposed
        self._is_open = False
        # Our own work by its native node, where the backend can tell which that is.
        can_read = is_exposed and {"capture_tail", "graph_read"} <= self._driver.hooks.keys()
        self._ours: dict[int, tuple[int, Work]] | None = {} if can_read else None
        self._tells_tails = can_read and "capture_tails" in self._driver.hooks
        # Once the graph is read back, the index of each native node, and of each of ours by its first index.
        self._indices: dict[int, int] = {}
        self._own_indices: dict[int, int] = {}
        self._count = 0
        self._events: dict[int, Handle] = {}
        self._guard = ExitStack()
        self._kept: list[object] = []
        self._watchers: list[Watcher] = []
        self.declared: list[ForeignSpan] = []

    @staticmethod
    def is_needed_for_forks(recording: Recording) -> bool:
        """Whether only a native capture could give the backend this graph's branches."""
        context = recording.context
        can_capture = "foreign_capture" in context.native and _can_replay(recording)
        return can_capture and "graph_build" not in context.driver.hooks

    def begin(self, expects_foreign_work: bool, watchers: Sequence[Watcher]) -> None:
        if expects_foreign_work and "capture_guard" in self._driver.hooks:
            pools = self._guard.enter_context(self._driver.call("capture_guard"))
            self._kept.append(self._context.handles.own_until_idle("", pools))
        self._is_open = True
        self._watchers = list(watchers) if expects_foreign_work else []
        self._root = max([watcher.begin_native() for watcher in self._watchers], default=0) or self._root
        if self._root == self._origin.handle:
            self._driver.begin_capture(self._root)
        self._link(self._root, self._origin.handle)

    def _link(self, first: int, second: int) -> None:
        if first != second:
            event = self._events[-1] = self._context.handles.event(False)
            self._driver.record_in_context(event.value, first)
            self._driver.wait_event(second, event.value)

    def _end_capture(self) -> int:
        with suppress(Error):  # Ending a spoilt capture raises too.
            self._link(self._origin.handle, self._root)
        return self._driver.end_capture(self._root)

    def tail(self, queue: Queue) -> int:
        """The last native node on a stream, or zero if that cannot be told."""
        return 0 if self._ours is None else int(self._driver.call("capture_tail", queue.handle))

    def tails(self, queues: Iterable[Queue]) -> list[int] | None:
        """The last native nodes on some streams, or None if they cannot be told."""
        if not self._tells_tails:
            return None
        return [node for queue in queues for node in self._driver.call("capture_tails", queue.handle)]

    def obstacle_to_events(self, recording: Recording) -> str:
        """Why no event can be put among the finished recording's nodes, if none can."""
        if recording.unreadable_reason or self._tells_tails or "foreign" not in recording.kinds:
            return recording.unreadable_reason
        return "the backend cannot tell which of other libraries' nodes it follows"

    def catch_up(self, works: Sequence[Work], queues: Sequence[Queue], orderings: Sequence[Any]) -> None:
        """Make the calls so far. Each ordering is the count of nodes before it, then `order`'s arguments."""
        for count, *ordering in [*orderings, (len(works),)]:
            while self._count < count:
                self.add(queues[self._count], works[self._count])
            if ordering:
                self.order(*ordering)

    def add(self, queue: Queue, work: Work) -> None:
        if work.kind not in _PLACEHOLDER_KINDS:
            self._driver.issue(work.op(), queue.handle)
        elif self._ours is not None:
            # A node that never runs keeps the work's place among other libraries' nodes.
            self._kept.append(block := self._transfers.allocator.take(1))
            self._driver.issue(FillOp(block.address, 0, 1), queue.handle)
        if self._ours is not None:
            self._ours[self._driver.call("capture_tail", queue.handle)] = self._count, work
        self._count += 1

    def order(self, queue: Queue, mark: int, is_record: bool, event: Handle | None) -> None:
        if is_record:
            self._events[mark] = event or self._context.handles.event(False)
            self._driver.record_in_context(self._events[mark].value, queue.handle)
        else:
            self._driver.wait_event(queue.handle, self._events[mark].value)

    def end(self, recording: Recording) -> None:
        try:
            graph = self._end_capture()
        except Error as error:
            self._is_open = False
            if self._is_exposed or not isinstance(error, ResourceLimitError):
                raise
            return  # Our own nodes are all there is, and they can be captured again when there is room.
        self._is_open = False
        recording.native = self._context.handles.own("graph_destroy", graph)
        recording.can_replay_native = _can_replay(recording)
        if self._is_exposed:
            self._guard.close()
            recording.keep_alive = self._kept
            self._read_back(recording)
        if recording.unreadable_reason and not recording.can_replay_native:
            raise UnsupportedError(
                f"{recording.name} cannot have parameters, conditionals or eager segments: "
                f"{recording.unreadable_reason}"
            )

    def discard(self, queues: Sequence[Queue]) -> None:
        """End the capture, if `end` did not. After an interruption, this may be called again."""
        if self._is_open:
            with suppress(Error):
                for queue in queues[1:]:
                    self.order(queue, -1, True, None)
                    self.order(self._origin, -1, False, None)
            with suppress(Error):
                self._context.handles.own("graph_destroy", self._end_capture())
            self._is_open = False
        self._end_watchers(False)
        with suppress(Error):
            self._guard.close()

    def _read_back(self, recording: Recording) -> None:
        works, arguments_of = self._end_watchers(True), partial(self._driver.call, "node_arguments")
        spans = [[OperationNodes(span, work, arguments_of) for span in work.spans] for work in works]
        every_span = [*(span for each in spans for span in each), *self.declared]
        self._indices = read_native_graph(recording, self._ours, every_span)
        ours = (self._ours or {}).items()
        self._own_indices = {own: self._indices[node] for node, (own, _) in ours if node in self._indices}
        for work, own in zip(works, spans, strict=True):
            adopt(recording, work)
            is_described = sum(span.count for span in own) + work.breaks >= len(recording.works)
            work.is_whole = is_described and not recording.unreadable_reason

    def _end_watchers(self, has_succeeded: bool) -> list[LibraryWork]:
        works = []
        while self._watchers:
            if (work := self._watchers.pop().end_native(has_succeeded)) is not None:
                works.append(work)
        return works


def indices_at(place: Place, capture: NativeCapture | None) -> Sequence[int]:
    """Where a place's nodes are in the finished recording."""
    own, native = place
    if capture is None or not capture._indices:
        return own
    if native is not None:
        return [capture._indices[node] for node in native]
    return [capture._own_indices[index] for index in own]


def _can_replay(recording: Recording) -> bool:
    return not recording.param_names and recording.kinds.isdisjoint(_PLACEHOLDER_KINDS)

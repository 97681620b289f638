"""Records the work of a stream, and of the streams that it forks, under the same rules on every backend."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, NoReturn
from weakref import WeakSet

from infinirt_core.device.checks import wrong_type
from infinirt_core.device.queue import Queue, active_captures
from infinirt_core.device.upkeep import collect
from infinirt_core.device.work import EagerOp
from infinirt_core.graph.conditional import conditional_work
from infinirt_core.graph.foreign import read_native_graph
from infinirt_core.graph.graph import Graph
from infinirt_core.graph.nodes import Node, Recording, Source, calling_line
from infinirt_core.graph.pool import GraphPool
from infinirt_core.plugin.errors import (
    ArgumentError,
    CaptureError,
    Error,
    ResourceLimitError,
    UnsupportedError,
)
from infinirt_core.plugin.ops import ConditionalOp, FillOp

if TYPE_CHECKING:
    from infinirt_core.device.memory import Memory, Region
    from infinirt_core.device.resource import Handle, Owner
    from infinirt_core.device.stream import Stream
    from infinirt_core.device.work import Mark, Work
    from infinirt_core.graph.program import Turnstile

MAX_NODES = 1_000_000


class StreamCaptureMode(str, Enum):
    """Which threads must keep to a capture's streams while it lasts: all, the one that began it, or none."""

    GLOBAL = "global"
    THREAD_LOCAL = "thread_local"
    RELAXED = "relaxed"


@dataclass
class _Lane:
    """A stream in the capture. `seen` counts, for each stream, the calls that this one is ordered after."""

    began: Source
    tail: tuple[int, ...] = ()
    calls: int = 1
    seen: dict[Queue, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Mark:
    recorder: Capture
    tail: tuple[int, ...]
    seen: dict[Queue, int]


class Capture:
    """What `Stream.capture` returns: a context manager that gives the `Graph`."""

    def __init__(self, stream: Stream, mode: str, pool: GraphPool | None, foreign_work: bool | None) -> None:
        if pool is not None and not isinstance(pool, GraphPool):
            wrong_type(pool, "pool", "a GraphPool")
        self._stream, self._pool = stream, pool
        self.origin = stream._use()
        self._mode = _read_mode(mode)
        self._driver = self.origin.driver
        capabilities = stream.device.capabilities
        self._is_native = bool(capabilities["foreign_capture"])
        # Where the host is the device, no other library queues work on streams.
        self._is_emulated = not (self._is_native or capabilities["host_access"])
        self._tracks_nodes = self._is_native and {"capture_tail", "graph_read"} <= self._driver.hooks.keys()
        self._expects_foreign_work = foreign_work is not False
        self._lanes: dict[Queue, _Lane] = {}
        self._was_begun = self._native_is_open = False
        self._reset()

    def _reset(self) -> None:
        self._nodes: list[Node] = []
        self._native_nodes: dict[int, Node] = {}
        self._owners: set[Owner] = set()
        self._events: list[Handle] = []
        self._common: tuple[Mark, int] | None = None
        self._failure: Error | None = None
        self._graph: Graph | None = None
        self._is_shared = self._is_in_a_body = False
        self._allocated: WeakSet[Memory] = WeakSet()
        self._turnstiles: set[Turnstile] = set()
        self._guard = ExitStack()
        self._guarded: Handle | None = None

    def __enter__(self) -> Graph:
        return self.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.end()
            return
        first = self._failure
        self._abort()
        if first is not None and first is not error and isinstance(error, Exception):
            raise first

    def begin(self) -> Graph:
        self._driver.usable()
        if self.origin.recorder is not None:
            self.origin.recorder.forbid(f"beginning another capture on {self.origin.name}")
        collect(self._driver)
        if self._was_begun:
            raise CaptureError("a capture is used once; call `Stream.capture` again")
        self._was_begun = True
        self._thread = threading.get_ident()
        self._began = calling_line()
        self._graph = graph = Graph()
        try:
            active_captures().append(self)
            self._admit(self.origin)
            if self._is_native:
                self._native_is_open = True
                self._driver.call("capture_begin", self.origin.handle)
        except BaseException:
            self._abort()
            raise
        return graph

    def end(self) -> Graph:
        """Finish the capture, whatever happened in it, and return the graph or raise the first failure."""
        try:
            graph = self._graph
            if graph is None:
                raise CaptureError("the capture has already ended")
            if self._failure is not None:
                raise self._failure
            self._check_joined()
            graph._finish(self._recording())
        finally:
            self._abort()
        return graph

    def _recording(self) -> Recording:
        name = f"the graph captured at {self._began}"
        recording = Recording(
            self._driver,
            name,
            self._nodes,
            list(self._owners),
            stream=self._stream,
            allocated=self._allocated,
        )
        recording.native_is_whole = not any(node.work.again for node in self._nodes)
        if self._is_native:
            self._end_native(recording)
        if recording.hidden and not recording.native_is_whole:
            raise UnsupportedError(
                f"{name} cannot have parameters, conditionals or eager segments: {recording.hidden}"
            )
        if self._pool is not None:
            self._turnstiles.add(self._pool._take_in(recording))
        recording.turnstiles = tuple(sorted(self._turnstiles, key=id))
        return recording

    def _end_native(self, recording: Recording) -> None:
        self._native_is_open = False
        try:
            recording.native = self._driver.own(
                "graph_destroy", self._driver.call("capture_end", self.origin.handle)
            )
        except ResourceLimitError:
            if self._is_shared:
                raise
            return  # Our own nodes are all there is, and they can be captured again when there is room.
        if self._is_shared:
            self._guard.close()
            recording.lender = self._guarded
            read_native_graph(recording, self._native_nodes if self._tracks_nodes else None)

    def _check_joined(self) -> None:
        seen = self._lanes[self.origin].seen
        for queue, lane in self._lanes.items():
            if queue is not self.origin and seen.get(queue, 0) < lane.calls:
                raise CaptureError(
                    f"{queue.name} was forked at {lane.began} and its work was never joined: "
                    f"make {self.origin.name} wait for an event recorded after it"
                )

    def _abort(self) -> None:
        """Let every stream go. After a good end, nothing else is left to undo."""
        try:
            if self._native_is_open:
                self._native_is_open = False
                self._discard_native()
        finally:
            for queue in self._lanes:
                queue.attach(None)
            self._lanes = {}
            with suppress(ValueError):
                active_captures().remove(self)
            with suppress(Error):
                self._guard.close()
            self._reset()

    def _discard_native(self) -> None:
        with suppress(Error):
            for queue in self._lanes.keys() - {self.origin}:
                event = self._new_event()
                self._driver.record(event, queue.handle)
                self._driver.wait_event(self.origin.handle, event)
        with suppress(Error):
            self._driver.call("graph_destroy", self._driver.call("capture_end", self.origin.handle))

    def _new_event(self) -> int:
        if not self._is_native:
            return 0
        self._events.append(self._driver.event(False))
        return self._events[-1].value

    def _admit(self, queue: Queue) -> None:
        self._lanes[queue] = _Lane(calling_line())
        queue.attach(self)
        if queue.shared:
            self.expose(queue)

    def _spoil(self, error: Error) -> NoReturn:
        self._failure = self._failure or error
        raise error

    # What streams call.

    def add(self, queue: Queue, work: Work) -> None:
        lane = self._lanes[queue]
        if self._is_in_a_body:
            self.forbid(f"using {queue.name} in a conditional's body, which is given its own stream,")
        if len(self._nodes) == MAX_NODES:
            self._spoil(ResourceLimitError(f"a graph has at most {MAX_NODES:,} nodes"))
        node = Node(len(self._nodes), work, lane.tail, calling_line())
        if self._is_native and (self._tracks_nodes or work.again is None):
            try:
                is_plain = not isinstance(work.op, (EagerOp, ConditionalOp))
                self._driver.issue(work.op if is_plain else self._stand_in(work), queue.handle)
                if self._tracks_nodes:
                    self._native_nodes[self._driver.call("capture_tail", queue.handle)] = node
            except Error as error:
                self._spoil(error)
        self._nodes.append(node)
        lane.tail = (node.index,)
        lane.calls += 1
        for owner in work.owners:
            if owner not in self._owners:
                owner.captures += 1
                self._owners.add(owner)

    def _stand_in(self, work: Work) -> FillOp:
        """A native node that never runs, and keeps the work's place among other libraries' nodes."""
        byte = self._driver.device.alloc(1)
        work.resources.append(byte._memory.use())
        return FillOp(byte.ptr, 0, 1)

    def add_conditional(
        self, queue: Queue, flag: Region, body: Callable[[Stream], object], loops: bool
    ) -> None:
        inner = self._driver.device.stream(name="body")
        self._is_in_a_body = True
        try:
            with inner.capture(self._mode, foreign_work=self._expects_foreign_work) as graph:
                body(inner)
        finally:
            self._is_in_a_body = False
        self.take_turns(graph._use().turnstiles)
        self.add(queue, conditional_work(flag, graph, loops))

    def allocated(self, memory: Memory) -> None:
        self._allocated.add(memory)

    def take_turns(self, turnstiles: tuple[Turnstile, ...]) -> None:
        self._turnstiles.update(turnstiles)

    def mark(self, queue: Queue, event: int) -> Mark:
        lane = self._lanes[queue]
        if self._is_native:
            self._driver.record(event, queue.handle)
        return _Mark(self, lane.tail, {**lane.seen, queue: lane.calls})

    def follow(self, queue: Queue, mark: Mark, event: int) -> None:
        assert isinstance(mark, _Mark)
        is_new = queue.recorder is None
        if is_new:
            self._admit(queue)
        elif queue.recorder is not self:
            self.forbid(f"joining {queue.name}, which is in another capture,")
        if self._is_native:
            self._driver.wait_event(queue.handle, event)
        lane = self._lanes[queue]
        lane.tail = tuple(sorted({*lane.tail, *mark.tail}))
        for other, calls in mark.seen.items():
            lane.seen[other] = max(calls, lane.seen.get(other, 0))
        if is_new and self._common is not None:
            self.follow(queue, *self._common)

    def share_origin(self) -> None:
        event = self._new_event()
        self._common = self.mark(self.origin, event), event
        for queue in self._lanes.keys() - {self.origin}:
            self.follow(queue, *self._common)

    def expose(self, queue: Queue) -> None:
        if self._expects_foreign_work and self._is_emulated:
            reason = self._driver.device.capabilities["foreign_capture"].reason
            self._spoil(
                CaptureError(
                    f"the raw handle of {queue.name} is shared, and emulated capture cannot see other "
                    f"libraries' work ({reason}); if there is none, pass foreign_work=False"
                )
            )
        if (
            not self._is_shared
            and self._expects_foreign_work
            and self._is_native
            and "capture_guard" in self._driver.hooks
        ):
            kept = self._guard.enter_context(self._driver.call("capture_guard"))
            self._guarded = self._driver.own_until_quiet("", kept)
        self._is_shared = True

    def disown(self, owner: Owner) -> None:
        self._owners.discard(owner)

    def uses(self, owner: Owner) -> bool:
        return owner in self._owners

    def is_active(self) -> bool:
        return self._graph is not None

    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def restricts_this_thread(self) -> bool:
        if self._mode is StreamCaptureMode.THREAD_LOCAL:
            return self.is_on_this_thread()
        return self._mode is StreamCaptureMode.GLOBAL

    def forbid(self, action: str) -> NoReturn:
        self._spoil(
            CaptureError(f"{calling_line()}: {action} is not allowed in the capture begun at {self._began}")
        )


def _read_mode(mode: object) -> StreamCaptureMode:
    try:
        return StreamCaptureMode(mode.strip().lower() if isinstance(mode, str) else mode)
    except ValueError:
        raise ArgumentError(
            f"unknown capture mode {mode!r}; use one of {', '.join(StreamCaptureMode)}"
        ) from None

"""Records the work of a stream, and of the streams that it forks, under the same rules on every backend."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import ref

from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.infinirt_core._graph.collector import (
    hide_from_collector,
    pause_collector,
    resume_collector,
)

from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.lifetimes import Handle, Owner
from infinirt_core._engine.queue import Queue, WorkSink
from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core._graph.lock import ReplayLock
from infinirt_core._graph.nodes import calling_line, describe_work
from infinirt_core._graph.record.declared import DeclaredSpan
from infinirt_core._graph.record.native import NativeCapture
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graph.record.site import Site
from infinirt_core._graph.record.temporaries import Temporaries
from infinirt_core._graph.record.uploads import Uploads
from infinirt_core._graph.recording import Recording
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import ArgumentError, CaptureError, Error, ResourceLimitError, Uncapturable

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.plugin.arrays import Watcher
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import _captures
    from infinirt_core._graph.record.lines import locate_caller

MAX_NODES = 1_000_000


class StreamCaptureMode(str, Enum):
    """Which threads must keep to a capture's streams while it lasts: all, the one that began it, or none."""

    GLOBAL = "global"
    THREAD_LOCAL = "thread_local"
    RELAXED = "relaxed"


_MODES = cython.declare(dict, {mode.value: mode for mode in StreamCaptureMode})


class Mark:
    """The place in a capture where an event was recorded."""

    if not cython.compiled:
        recorder: Any
        number: int
        tail: tuple[int, ...]
        seen: dict[Queue, int]


class _CapturedStream:
    if not cython.compiled:
        file: str
        line: int
        tail: tuple[int, ...]
        calls: int
        seen: dict[Queue, int]


class Capture(WorkSink):
    """Records its queues' calls, as their `OpenCapture`.

    The backend captures too, but only once another library could add work.
    """

    def __init__(
        self, stream: Any, queue: Queue, transfers: Transfers, mode: Any, pool: Any, foreign_work: Any
    ) -> None:
        if pool is not None and not isinstance(pool, GraphPool):
            wrong_type(pool, "pool", "a GraphPool")
        self.origin = queue
        self.mode = _read_mode(mode)
        self.expects_foreign_work = foreign_work is not False
        self.is_in_a_body = self.has_host_views = self._was_begun = self._is_active = self._is_exposed = False
        self.is_graphed = self.has_forks = False
        self.watchers: list[Watcher] | None = None
        self._stream, self._transfers, self._pool = stream, transfers, pool
        self._failure: Error | None = None
        self._streams: dict[Queue, _CapturedStream] = {}
        self._works: list[Work] = []
        self._after: list[tuple[int, ...]] = []
        self._queues: list[Queue] = []
        self._orderings: list[Any] = []
        self._records: list[Any] | None = None
        self._empty_waits: list[Any] | None = None
        self.labels: tuple[str, ...] = ()
        self._label_changes: list[Any] | None = None
        self._resources: dict[Owner, Any] = {}
        self._kept: list[Any] = []
        self._fixed: set[int] | None = None
        self._turns: dict[ReplayLock, Any] = {}
        self._common: Mark | None = None
        self._temporaries: Temporaries | None = None
        self._native: NativeCapture | None = None
        self._uploads: Uploads | None = None
        self._max_nodes = MAX_NODES

    def _begin(self) -> cython.int:
        line: cython.int = 0
        self.origin.driver.usable()
        if self.origin.recorder is not None:
            self.origin.recorder.forbid(f"beginning another capture on {self.origin.name}")
        self._transfers.context.collect()
        if self._was_begun:
            raise CaptureError("a capture is used once; call `Stream.capture` again")
        self._began = f"{locate_caller(cython.address(line))}:{line}"
        self._thread = PyThread_get_thread_ident()
        self._was_begun = self._is_active = True
        try:
            _captures.append(self)
            libraries = loaded_libraries()
            self._library_count = len(libraries)
            if self.watchers is None:
                self.watchers = [each for library in libraries if (each := library.watch_capture())]
            for watcher in self.watchers:
                watcher.begin(Site(self, self._stream.device, self._pool))
            self._admit(self.origin)
        except BaseException:
            self._abort()
            raise
        return 0

    def _end(self) -> Recording:
        """Finish the capture in any case, and return the recording or raise the first failure."""
        was_collecting: cython.bint = pause_collector()
        try:
            if not self._is_active:
                raise CaptureError("the capture has already ended")
            if self._failure is not None:
                raise self._failure
            if len(self._streams) > 1:
                self._check_joined()
            if self._uploads is not None:
                self._uploads.check()
            if self._is_exposed:
                self._check_watched()
            recording = self._recording()  # Cython would leak a returned one if `_abort` raised.
        finally:
            if was_collecting:
                resume_collector()
            self._abort()
        return recording

    def _recording(self) -> Recording:
        context = self._transfers.context
        recording: Recording = Recording(self._transfers, f"the graph captured at {self._began}")
        recording.stream, recording.fixed = self._stream, self._fixed
        recording.set_nodes(self._works, self._after)
        pool_lock = None if self._pool is None else self._pool._lock_for(context)
        # A graph that it includes has its own temporaries in that pool's memory.
        pool = None if pool_lock in self._turns else self._pool
        if self._native is not None:
            self._native.end(recording)
        if self._records is not None or self._label_changes is not None or self._empty_waits is not None:
            self._annotate(recording)
        if self._temporaries is not None:
            recording.scope = self._temporaries.scope
            if self._native is None or (pool is not None and not recording.unreadable_reason):
                self._temporaries.release_dropped(True)
                if self._temporaries.place(recording.works, recording.after, pool, self._kept):
                    recording.can_replay_native = False
        if self._native is None and len(self._streams) > 1 and NativeCapture.is_needed_for_forks(recording):
            self._capture_natively().end(recording)
        recording.owners = list(self._resources)
        if self._temporaries is not None and self._temporaries.disowned:
            recording.owners = [each for each in self._resources if each not in self._temporaries.disowned]
        recording.set_resources([*self._resources.values(), *self._kept])
        recording.own_lock = ReplayLock()
        locks = [recording.own_lock, *self._turns, *recording.locks]
        if pool_lock is not None and pool is not None:
            locks.append(pool_lock)
        recording.locks = tuple(sorted(locks, key=id) if len(locks) > 1 else locks)
        return recording

    def _annotate(self, recording: Recording) -> cython.int:
        """Give its nodes their labels, and add a node for each event that the program can still use."""
        if self._label_changes is not None:
            from infinirt_core._graph.record.labels import labels_of_nodes

            recording.labels = labels_of_nodes(self._label_changes, len(recording.works), self._native)
        kept = [(event, *rest) for weak, *rest in self._records or () if (event := weak()) is not None]
        for awaited, reason in self._empty_waits or ():
            if awaited() is not None:  # The program may record the event before a later call.
                for event, *_ in kept:
                    event._resume()
                self.refuse(reason)
        if kept:
            from infinirt_core._graph.record.events import add_events

            add_events(recording, kept, self._works, self._orderings, self._native, self.is_graphed)
        return 0

    def _check_joined(self) -> None:
        stream: _CapturedStream
        seen = self._origins_stream.seen
        for queue, stream in self._streams.items():
            if queue is not self.origin and seen.get(queue, 0) < stream.calls:
                raise CaptureError(
                    f"{queue.name} was forked at {stream.file}:{stream.line}, and {self._last_on(queue)} was "
                    f"never joined: make {self.origin.name} wait for an event recorded after it"
                )

    def _last_on(self, queue: Queue) -> str:
        for index in range(len(self._works) - 1, -1, -1):
            if self._queues[index] is queue:
                return f"its work up to {describe_work(index, self._works[index])}"
        return "its work"

    def _check_watched(self) -> None:
        for library in loaded_libraries()[self._library_count :]:
            if library.current_stream(self._transfers.context.dlpack_type, self._transfers.context.index):
                raise CaptureError(
                    f"{library.name} was imported inside the capture, so its memory could not be kept for "
                    "the graph; import it beforehand"
                )

    def _abort(self) -> cython.int:
        """Let every stream go. Ctrl-C can land only in Python code, so none runs in the last part."""
        queue: Queue
        try:
            if self._native is not None or self.watchers:
                try:
                    self._let_others_go()
                except KeyboardInterrupt:
                    self._let_others_go()
                    raise
        finally:
            for queue in self._streams:
                queue.recorder = None
            if self._is_active and self in _captures:
                _captures.remove(self)
            if self._temporaries is not None:
                self._temporaries.scope.dropped = None
            self._is_active = False
            # An event's mark keeps the capture alive, which must not keep the graph's memory too.
            self._streams, self._resources, self._turns = {}, {}, {}
            self._works, self._after, self._queues, self._orderings, self._kept = [], [], [], [], []
            self._stream = self._pool = self._common = self._failure = self._records = None
            self._label_changes = self._empty_waits = None
            self._temporaries = self._native = self._uploads = self.watchers = None
        return 0

    def _let_others_go(self) -> None:
        try:
            if self._native is not None:
                self._native.discard(list(self._streams))
        finally:
            for watcher in self.watchers or ():
                watcher.end()

    def _admit(self, queue: Queue) -> cython.int:
        stream: _CapturedStream = _CapturedStream.__new__(_CapturedStream)
        stream.file = locate_caller(cython.address(stream.line))
        stream.tail, stream.calls, stream.seen = (), 1, {}
        self._streams[queue] = stream
        if queue is self.origin:
            self._origins_stream = stream
        else:
            self.has_forks = True
        queue.attach(self)
        if queue.is_shared:
            self.expose(queue)
        return 0

    def _capture_natively(self) -> NativeCapture:
        if self._temporaries is not None:
            self._temporaries.place(self._works, self._after, None, self._kept)
        self._native = NativeCapture(self._transfers, self.origin, self._is_exposed)
        self._native.begin(self._is_exposed and self.expects_foreign_work, self.watchers or ())
        self._native.catch_up(self._works, self._queues, self._orderings)
        return self._native

    def _spoil(self, error: Error) -> NoReturn:
        self._failure = self._failure or error
        raise error

    # What streams call.

    def add(self, queue: Queue, work: Work) -> cython.int:
        access: ByteAccess
        stream: _CapturedStream = self._origins_stream if queue is self.origin else self._streams[queue]
        is_new: cython.bint = work.file is None
        if self.is_in_a_body:
            self.forbid(f"using {queue.name} in a conditional's body, which is given its own stream,")
        if len(self._works) >= self._max_nodes:
            self._spoil(ResourceLimitError(f"a graph has at most {MAX_NODES:,} nodes"))
        for access in work.accesses:
            owner: Owner | None = access.owner
            # An included graph's dead temporaries have no resource of their own.
            if owner is not None and owner not in self._resources and (is_new or owner.resource is not None):
                self._resources[owner] = owner.use()
                owner.captures += 1
        if is_new:
            work.file = locate_caller(cython.address(work.line))
        if self._native is not None:
            try:
                self._native.add(queue, work)
            except Error as error:
                self._spoil(error)
        tail = (len(self._works),)
        hide_from_collector(tail)
        hide_from_collector(work.accesses)
        self._works.append(work)
        self._after.append(stream.tail)
        self._queues.append(queue)
        stream.tail = tail
        stream.calls += 1
        return 0

    def include(
        self, queue: Queue, recording: Recording, keeps_order: bool, submit: Callable[[Work], None]
    ) -> None:
        """Record a replay of another graph, with its branches. `submit` queues one of its nodes."""
        stream: _CapturedStream = self._streams[queue]
        self.take_turn(queue, recording)
        tails: list[Any] = []
        outer_labels = self.labels
        start, ends = stream.tail, set(range(len(recording.works)))
        for index, after in enumerate(recording.after):
            if self._native is None:  # A native capture has them in a line.
                stream.tail = _joined([tails[earlier] for earlier in after]) or start
            ends.difference_update(after)
            first = len(self._works)
            if recording.labels is not None:
                self.set_labels(outer_labels + recording.labels[index])
            submit(recording.works[index])
            tails.append(stream.tail)
            if keeps_order or (recording.fixed and index in recording.fixed):
                self._fixed = self._fixed or set()
                self._fixed.update(range(first, len(self._works)))
        if self._native is None:
            stream.tail = _joined([tails[index] for index in ends]) or start
        self.set_labels(outer_labels)
        self.end_turn(queue, recording)

    def take_turn(self, queue: Queue, recording: Recording) -> None:
        """Before another graph's nodes, follow the last included graph that shares one of its locks."""
        self._kept += recording.resources
        for lock in recording.locks:
            last_queue, last_end = self._turns.get(lock, (queue, None))
            if last_queue is not queue:
                self.follow(queue, last_end)

    def end_turn(self, queue: Queue, recording: Recording) -> None:
        self._turns.update(dict.fromkeys(recording.locks, (queue, self.mark(queue, None))))

    def mark(self, queue: Queue, event: Handle | None) -> Mark:
        stream: _CapturedStream = self._streams[queue]
        mark: Mark = Mark.__new__(Mark)
        mark.recorder, mark.number, mark.tail = self, len(self._orderings), stream.tail
        mark.seen = {**stream.seen, queue: stream.calls}
        self._order(queue, mark.number, event)
        return mark

    def record(self, queue: Queue, event: object, native: Handle) -> Mark:
        """As `mark`, for the program's own event, which may become a node."""
        stream: _CapturedStream = self._streams[queue]
        line: cython.int = 0
        file = locate_caller(cython.address(line))
        place = stream.tail, None if self._native is None else self._native.tails([queue])
        if self._records is None:
            self._records = []
        elif self._records[-1][0]() is None:  # Most events are dropped at once.
            self._records.pop()
        number = len(self._orderings)
        self._records.append((ref(event), number, len(self._works), place, self.labels, (file, line)))
        return self.mark(queue, native)

    def wait_outside(self, event: object, is_recorded: bool) -> None:
        """Refuse a wait for an event from outside the capture, unless that was never recorded."""
        capture: Capture
        for capture in tuple(_captures):  # type: ignore[assignment]
            # A conditional's body has a capture of its own.
            if capture.is_graphed and (capture is self or capture._thread == self._thread):
                reason = f"{calling_line()}: it waits for an event that it has not recorded itself"
                if is_recorded:
                    capture.refuse(reason)
                capture._empty_waits = [*(capture._empty_waits or ()), (ref(event), reason)]
        if is_recorded:
            self.forbid("waiting for an event that was recorded outside the capture")

    def set_labels(self, labels: tuple[str, ...]) -> None:
        """Give `labels` to the nodes that are added from now on."""
        if self._is_active and labels != self.labels:
            own = (len(self._works) - 1,) if self._works else ()
            place = own, None if self._native is None else self._native.tails(self._streams)
            if self._label_changes is None:
                self._label_changes = []
            self._label_changes.append((place, labels))
            self.labels = labels

    def follow(self, queue: Queue, mark: Mark) -> cython.int:
        """Make a stream wait for a mark, drawing it into the capture if it is outside."""
        is_new = queue.recorder is None
        if is_new:
            self._admit(queue)
        elif queue.recorder is not self:
            self.forbid(f"joining {queue.name}, which is in another capture,")
        self._order(queue, mark.number, None)
        stream: _CapturedStream = self._streams[queue]
        stream.tail = _joined([stream.tail, mark.tail])
        for other, calls in mark.seen.items():
            stream.seen[other] = max(calls, stream.seen.get(other, 0))
        if is_new and self._common is not None:
            self.follow(queue, self._common)
        return 0

    def _order(self, queue: Queue, mark: cython.Py_ssize_t, event: Handle | None) -> cython.int:
        is_record = mark == len(self._orderings)
        self._orderings.append((len(self._works), queue, mark, is_record, event))
        if self._native is not None:
            self._native.order(queue, mark, is_record, event)
        return 0

    def share_origin(self) -> None:
        """Make every stream of the capture, present and future, follow the origin's work so far."""
        self._common = self.mark(self.origin, None)
        for queue in list(self._streams)[1:]:
            self.follow(queue, self._common)

    def expose(self, queue: Queue) -> None:
        context = self._transfers.context
        if self._native is not None or context.has_host_access:
            return  # Where the host is the device, no other library queues work on streams.
        capability = context.capabilities["foreign_capture"]
        if capability:
            self._is_exposed = True
            try:
                self._capture_natively()
            except Error as error:
                self._spoil(error)
        elif self.expects_foreign_work:
            message = (
                f"the raw handle of {queue.name} is shared, and emulated capture cannot see other "
                f"libraries' work ({capability.reason}); if there is none, pass foreign_work=False"
            )
            self._spoil(CaptureError(message))

    def keep(self, owner: Owner) -> None:
        if owner not in self._resources:
            self._resources[owner] = owner.use()
            owner.captures += 1

    def begin_span(self, queue: Queue, accesses: tuple[ByteAccess, ...]) -> DeclaredSpan:
        """Begin a stretch of other libraries' work that touches only `accesses`."""
        for access in accesses:
            if access.owner is not None:
                self.keep(access.owner)
        return DeclaredSpan(accesses, calling_line(), self._native.tail(queue) if self._native else 0)

    def end_span(self, queue: Queue, span: DeclaredSpan) -> None:
        if self._native is not None and queue.recorder is self:
            span.last = self._native.tail(queue)
            self._native.declared.append(span)

    def refuse(self, reason: str) -> NoReturn:
        """Stop another library from doing what no replay would repeat."""
        if self.is_graphed:
            raise Uncapturable(reason)
        self._spoil(CaptureError(f"{reason}, which no replay of the capture begun at {self._began} would do"))

    def before_allocation(self) -> Any:
        if self._temporaries is None:
            self._temporaries = Temporaries(
                self._transfers.allocator, self._resources, self._pool is not None
            )
        self._temporaries.release_dropped(self._native is None)
        return self._temporaries.scope

    def disown(self, owner: Any) -> None:
        """Keep an allocation that was just closed as the graph's own."""
        if owner in self._resources:
            self.before_allocation()
            self._temporaries.disown(owner)  # type: ignore[union-attr]

    def watch_upload(self, array: Any) -> None:
        if self._uploads is None:
            self._uploads = Uploads()
        self._uploads.add(array, calling_line())

    def uses(self, owner: Owner) -> bool:
        return owner in self._resources

    def is_active(self) -> bool:
        return self._is_active

    def is_on_this_thread(self) -> bool:
        return bool(PyThread_get_thread_ident() == self._thread)

    def restricts_this_thread(self) -> bool:
        if self.mode is StreamCaptureMode.THREAD_LOCAL:
            return self.is_on_this_thread()
        return self.mode is StreamCaptureMode.GLOBAL

    def forbid(self, action: str) -> NoReturn:
        message = f"{calling_line()}: {action} is not allowed in the capture begun at {self._began}"
        self._spoil(CaptureError(message))


def _joined(tails: list[Any]) -> tuple[int, ...]:
    return tails[0] if len(tails) == 1 else tuple(sorted(set().union(*tails)))


@cython.cfunc
def _read_mode(mode: Any) -> Any:
    known = (_MODES.get(mode) or _MODES.get(mode.strip().lower())) if isinstance(mode, str) else None
    if known is None:
        raise ArgumentError(f"unknown capture mode {mode!r}; use one of {', '.join(StreamCaptureMode)}")
    return known

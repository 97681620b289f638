"""Points in a stream's work."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from infinirt_core._api.lookup import device_of
from infinirt_core._engine.context import Context
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue, raise_failure_in
from infinirt_core.plugin.errors import CaptureError, ClosedError, DeviceMismatchError, StateError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core._api.device import Device
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import admit_outside_captures
    from infinirt_core._engine.checks import deadline_after, wrong_type
    from infinirt_core._engine.queue import current_observers

_STALE = "this event was last recorded in a capture that has ended"
_NO_NODE = (
    "and no replay records it: that capture failed, or waited for the event itself; "
    "record another event beside it, for use outside"
)


class Event:
    """Orders streams, and if `timing` is true, times them. One that was never recorded counts as reached.

    If it is recorded in a capture, and you still hold it at the end, each replay records it. An event with no
    `timing` that the capture itself waits for only joins the capture's streams. Queued work and graphs keep
    an event alive.
    """

    def __init__(self, context: Context, timing: cython.bint) -> None:
        self._context = context
        self._native: Handle | None = context.handles.event(timing)
        self._queue: Queue | None = None
        self._point = 0
        self._mark: Any = None
        self._why_stale = _NO_NODE
        self._extension: Handle | None = None
        self._is_shared = self._is_awaited = self._is_replayed = False
        self.timing = timing

    @property
    def device(self) -> Device:
        """The device that made it."""
        return device_of[self._context]

    @property
    def handle(self) -> int:
        """The backend's own handle, for other libraries. Keep the event alive while they use it."""
        self._is_shared = True
        if self._mark is not None and self._mark.recorder.is_active():
            self._mark.recorder.expose(self._mark.recorder.origin)
        return self._use(self._context.driver).value

    def query(self) -> cython.bint:
        """Say whether the work before the latest record is done. It raises as `synchronize` does."""
        native = self._admit_wait("querying an event")
        done = self._queue is None or self._queue.has_reached(native)
        if done:
            self._reached()
        return done

    @cython.annotation_typing(False)
    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work before the latest record, for at most `timeout` seconds.

        It raises `WaitTimeoutError` after that, and any failure of the work. It raises `CaptureError` if a
        capture forbids the wait, and for a captured event that no replay has recorded.
        """
        self._await_record(deadline_after(timeout))
        if self._queue is not None:
            self._queue.is_idle()
        self._reached()

    def __await__(self) -> Generator[Any, None, None]:
        """Wait in asyncio for the work before the latest record."""
        return self._awaited(False)

    def _awaited(self, is_streams_own: bool) -> Generator[Any, None, None]:
        from infinirt_core._engine.awaiting import reached, relayed  # asyncio is slow to import.

        native = self._admit_wait("waiting for an event")
        if self._is_replayed:
            native = relayed(self._context, native)
        else:
            self._is_awaited = True
        return reached(self._queue, native, self._point, self, is_streams_own).__await__()

    @cython.annotation_typing(False)
    def elapsed_time(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`.

        It raises `StateError` unless both were made with `timing` and were recorded.
        """
        if not isinstance(end, Event):
            wrong_type(end, "end", "an Event")
        later = cython.cast(Event, end)
        start: Handle = self._use(self._context.driver)
        stop: Handle = later._use(self._context.driver)
        if not (self.timing and later.timing):
            raise StateError("both events must be made with `Device.event(timing=True)`")
        self._await_record(deadline_after(None))
        self._reached()
        later._await_record(deadline_after(None))
        later._reached()
        if self._queue is None or later._queue is None:
            raise StateError("both events must be recorded before they are timed")
        return self._context.driver.elapsed(start.value, stop.value)

    def close(self) -> None:
        """Give the event up. Work that is already queued, and graphs that record it, go on working."""
        self._native = None

    def _use(self, driver: Driver) -> Handle:
        if self._native is None:
            raise ClosedError("the event was closed")
        if driver is not self._context.driver:
            raise DeviceMismatchError(
                f"an event of {self._context.driver.name} cannot be used on {driver.name}"
            )
        return self._native

    def _record_on(self, queue: Queue) -> cython.int:
        native: Handle = self._use(queue.driver)
        if self._is_awaited:
            native = self._native = self._context.handles.event(self.timing)
            self._is_awaited = False
        capture: Any = queue.recorder
        if capture is not None:
            if self._is_shared:
                capture.expose(queue)
            self._mark, self._why_stale = capture.record(queue, self, native), _NO_NODE
            return 0
        self._context.driver.usable()
        queue.mark(native)
        self._is_replayed = False
        return self._recorded(queue)

    def _recorded(self, queue: Queue) -> cython.int:
        self._mark = self._extension = None
        self._queue, self._point = queue, queue.submissions
        if queue.is_diverted():
            current_observers().event_recorded(queue=queue, event=self)
        return 0

    # What graphs call.

    def _join_graph(self) -> Handle:
        """Become a node, and return the handle that it records."""
        self._why_stale = "and no launch of its graph has recorded it since"
        return self._native or self._context.handles.event(self.timing)

    def _stay_out_of_graph(self, reason: str) -> None:
        self._why_stale = f"and no replay can record it: {reason}"

    def _resume(self) -> None:
        """Stand for the latest record before a capture again, unless timed: that time may be lost."""
        if self._queue is not None:
            if self.timing:
                return
            self._extension = self._queue.fence_after(self._point)
        self._mark = None

    def _record_if_open(self, queue: Queue) -> None:
        if self._native is not None:
            self._record_on(queue)

    def _replayed(self, queue: Queue, native: Handle) -> None:
        """Learn that the queue's latest call, a graph's launch, records `native` for it."""
        if self._native is not None:
            self._native, self._is_replayed, self._is_awaited = native, True, False
            self._recorded(queue)

    def _extend(self, queue: Queue) -> None:
        """If its latest record is on the queue, make waits for it cover the later work there too."""
        if self._native is None or self._mark is not None or self._queue is not queue:
            return
        if not self.timing:
            self._record_on(queue)
            return
        extension: Handle = self._context.handles.event(False)
        queue.mark(extension)
        self._recorded(queue)
        self._extension = extension

    def _hold_back(self, queue: Queue) -> cython.int:
        """Make later work on the queue wait for this event."""
        native: Handle = self._use(queue.driver)
        if self._mark is not None:
            if not self._mark.recorder.is_active():
                raise CaptureError(f"{_STALE}, {self._why_stale}")
            self._mark.recorder.follow(queue, self._mark)
        elif queue.recorder is not None:
            capture: Any = queue.recorder
            capture.wait_outside(self, self._queue is not None)
        elif self._queue is not None:
            self._context.driver.usable()
            queue.follow(native if self._extension is None else self._extension)
            queue.depend_on(self._queue, self._point)
            if queue.is_diverted():
                current_observers().event_followed(queue=queue, event=self)
        return 0

    def _await_record(self, deadline: cython.double) -> cython.int:
        native: Handle = self._admit_wait("waiting for an event")
        queue: Queue | None = self._queue
        if queue is not None and not queue.has_reached(native):
            queue.await_fence(native, deadline)
        return 0

    def _reached(self) -> cython.int:
        if (observers := current_observers()) is not None:
            observers.host_waited(driver=self._context.driver, point=self)
        queue: Queue | None = self._queue
        if queue is not None and (queue.failure is not None or queue.upstream):
            raise_failure_in({queue: self._point})
        return 0

    def _admit_wait(self, action: str) -> Handle:
        self._context.driver.usable()
        if self._mark is not None:
            if self._mark.recorder.is_active():
                self._mark.recorder.forbid(action)
            raise CaptureError(f"{_STALE}, {self._why_stale}")
        admit_outside_captures(action)
        native: Handle = self._use(self._context.driver)
        return native if self._extension is None else self._extension


def as_event(value: object) -> Event:
    if not isinstance(value, Event):
        wrong_type(value, "event", "an Event")
    return cython.cast(Event, value)

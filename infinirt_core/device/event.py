"""Points in a stream's work."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from infinirt_core.device.driver import Driver
from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Handle
from infinirt_core.device.work import Mark
from infinirt_core.plugin.errors import CaptureError, ClosedError, DeviceMismatchError, StateError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.checks import wrong_type
    from infinirt_core.device.device import Device
    from infinirt_core.device.queue import admit_outside_captures, current_observers, deadline_after
else:
    import cython

_STALE = "this event was last recorded in a capture that has ended; record it again"


class Event:
    """Orders streams, and with `timing`, times them. One that was never recorded counts as reached."""

    def __init__(self, driver: Driver, timing: cython.bint) -> None:
        self._driver = driver
        self._native: Handle | None = driver.event(timing)
        self._queue: Queue | None = None
        self._mark: Mark | None = None
        self.timing = timing

    @property
    def device(self) -> Device:
        return self._driver.device

    @property
    def handle(self) -> int:
        """The backend's own handle."""
        return self._use(self._driver).value

    def query(self) -> bool:
        """Say whether the work before the latest record is done."""
        native = self._admit_wait("querying an event")
        done = self._queue is None or self._driver.event_done(native.value)
        if done:
            self._reached()
        return done

    @cython.annotation_typing(False)
    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work before the latest record, for at most `timeout` seconds."""
        deadline = deadline_after(timeout)
        native = self._admit_wait("waiting for an event")
        queue = self._queue
        if queue is not None:
            if not self._driver.event_done(native.value):
                self._driver.await_event(native.value, deadline)
            queue.is_idle()
        self._reached()

    def __await__(self) -> Generator[Any, None, None]:
        """Wait in asyncio for the work before the latest record."""
        from infinirt_core.device.awaiting import reached

        return reached(self).__await__()

    @cython.annotation_typing(False)
    def elapsed_time(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`."""
        if not isinstance(end, Event):
            wrong_type(end, "end", "an Event")
        later = cython.cast(Event, end)
        handles = self._use(self._driver), later._use(self._driver)
        if not (self.timing and later.timing):
            raise StateError("both events must be made with `Device.event(timing=True)`")
        self.synchronize()
        later.synchronize()
        if self._queue is None or later._queue is None:
            raise StateError("both events must be recorded before they are timed")
        return float(self._driver.call("event_elapsed", handles[0].value, handles[1].value))

    def close(self) -> None:
        self._native = None

    def _use(self, driver: Driver) -> Handle:
        if self._native is None:
            raise ClosedError("the event was closed")
        if driver is not self._driver:
            raise DeviceMismatchError(f"an event of {self._driver.name} cannot be used on {driver.name}")
        return self._native

    def _record_on(self, queue: Queue) -> cython.int:
        native: Handle = self._use(queue.driver)
        if queue.recorder is not None:
            self._mark = queue.recorder.mark(queue, native.value)
            return 0
        self._driver.usable()
        queue.mark(native)
        self._mark = None
        self._queue = queue
        if queue.is_diverted():
            current_observers().event_recorded(queue=queue, event=self)
        return 0

    def _hold_back(self, queue: Queue) -> cython.int:
        """Make later work on the queue wait for this event."""
        native: Handle = self._use(queue.driver)
        if self._mark is not None:
            if not self._mark.recorder.is_active():
                raise CaptureError(_STALE)
            self._mark.recorder.follow(queue, self._mark, native.value)
        elif self._queue is not None:
            if queue.recorder is not None:
                queue.recorder.forbid("waiting for an event that was recorded outside the capture")
            self._driver.usable()
            queue.follow(native)
            if queue.is_diverted():
                current_observers().event_followed(queue=queue, event=self)
        return 0

    def _reached(self) -> cython.int:
        if (observers := current_observers()) is not None:
            observers.host_waited(driver=self._driver, point=self)
        return self._driver.raise_failure()

    def _admit_wait(self, action: str) -> Handle:
        self._driver.usable()
        if self._mark is not None:
            if self._mark.recorder.is_active():
                self._mark.recorder.forbid(action)
            raise CaptureError(_STALE)
        admit_outside_captures(action)
        return self._use(self._driver)

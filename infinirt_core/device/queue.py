"""A native stream, and what its unfinished work keeps alive.

Work takes hold of its resources between `submitting` and `submitted`. Holds gather in a batch; a fence
(an event) closes the batch, which is dropped once the fence is reached.
"""

from __future__ import annotations

import threading
from collections import deque
from numbers import Real
from time import monotonic
from typing import TYPE_CHECKING, Any

from cython.cimports.libc.math import INFINITY

from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Handle, Resource
from infinirt_core.device.work import Recorder, Work
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, CaptureError, Error

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

BATCH_SIZE = cython.declare(cython.Py_ssize_t, 256)
SPARE_STREAMS = cython.declare(cython.Py_ssize_t, 64)

_last_epoch = cython.declare(cython.ulonglong, 0)
_captures: list[Recorder] = []
_observers = cython.declare(object, None)


def active_captures() -> list[Recorder]:
    return _captures


def current_observers() -> Any:
    """The hooks of `observing`, or None while nothing observes."""
    return _observers


def set_observers(hooks: Any) -> None:
    global _observers
    _observers = hooks


def admit_outside_captures(action: str) -> cython.int:
    """Raise if a capture forbids this thread to act on the device outside it."""
    if _captures:
        for capture in tuple(_captures):
            if capture.restricts_this_thread():
                capture.forbid(action)
    return 0


def deadline_after(timeout: object) -> cython.double:
    if timeout is None:
        return float(INFINITY)
    if not isinstance(timeout, Real):
        raise ArgumentTypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not float(timeout) >= 0:
        raise ArgumentError(f"timeout must not be negative, got {timeout}")
    return monotonic() + float(timeout)


class Queue:
    """It outlives its `Stream` until its work is done."""

    def __init__(self, driver: Driver, name: str, high_priority: cython.bint, borrowed: Any = None) -> None:
        """`borrowed` is the handle of another library's stream, and the object that keeps that alive."""
        self.driver = driver
        self.name = name
        spare = driver.spare_streams
        if borrowed is not None:
            self.handle: int = borrowed[0]
            self.native = borrowed[1]
        elif high_priority or len(driver.queues) > SPARE_STREAMS:
            self.handle = driver.call("stream_create", high_priority)
            self.native = driver.own("stream_destroy", self.handle)
        else:
            self.handle = spare.pop() if spare else driver.call("stream_create", False)
            self.native = Handle(self.handle, spare, self.handle)
        self.recorder: Recorder | None = None
        self.shared = borrowed is not None
        self.calls_under_way = 0
        self.submissions = self.fenced = self.settled = 0
        self.batches: deque[tuple[Handle, list[Resource]]] = deque()
        # Keeps other threads' fences and queries out of a capture that is beginning.
        self.lock = threading.RLock()
        self.held: list[Resource] = []
        self.take_held()
        driver.queues.append(self)

    def take_held(self) -> list[Resource]:
        global _last_epoch
        fresh: list[Resource] = []
        held, self.held = self.held, fresh
        _last_epoch += 1
        self.epoch: int = _last_epoch
        return held

    def hold(self, resource: Resource | None) -> cython.int:
        if resource is not None and resource.epoch != self.epoch:
            resource.epoch = self.epoch
            self.held.append(resource)
        return 0

    def submitting(self, resource: Resource | None) -> cython.int:
        """Begin a call that queues work. It may release the GIL, so until it ends no hold is let go."""
        self.hold(resource)
        self.calls_under_way += 1
        self.driver.has_room = (
            self.submissions - self.settled < cython.cast(cython.size_t, BATCH_SIZE) and not self.shared
        )
        return 0

    def submitted(self) -> cython.int:
        self.calls_under_way -= 1
        self.submissions += 1
        if self.shared and self.driver.backlog is not None:
            self.driver.catch_up(self.handle)
        if len(self.held) >= BATCH_SIZE:
            self.poll()
        return 0

    def admit(self, action: str) -> cython.int:
        """Raise unless work may be queued now."""
        self.driver.usable()
        if _captures and self.recorder is None:
            admit_outside_captures(f"{action} on {self.name}, which is outside the capture,")
        if self.shared and self.recorder is None and self.driver.is_capturing(self.handle):
            raise CaptureError(
                f"another library is capturing {self.name}, and its graph would not keep our memory alive; "
                "capture with `Stream.capture`, which takes that library's work too"
            )
        return 0

    def admit_wait(self, action: str) -> cython.int:
        if self.recorder is not None:
            self.recorder.forbid(f"{action} on {self.name}")
        return self.admit(action)

    def is_diverted(self) -> cython.bint:
        """Whether work must be described and go through `submit`."""
        return self.recorder is not None or _observers is not None

    def submit(self, work: Work) -> None:
        if self.recorder is not None:
            self.recorder.add(self, work)
        elif _observers is not None:
            _observers.submit(queue=self, work=work)
        else:
            self.run(work)

    def run(self, work: Work) -> None:
        self.submitting(None)
        try:
            for resource in work.resources:
                self.hold(resource)
            self.driver.issue(work.op, self.handle)
        finally:
            self.submitted()

    def copy(
        self,
        target: Resource | None,
        dst: cython.size_t,
        source: Resource | None,
        src: cython.size_t,
        nbytes: cython.size_t,
        kind: cython.int,
    ) -> cython.int:
        self.hold(source)
        self.submitting(target)
        try:
            return self.driver.copy(dst, src, nbytes, kind, self.handle)
        finally:
            self.submitted()

    def follow(self, event: Handle) -> cython.int:
        """Hold later work back until the event's latest record is reached."""
        self.submitting(event)
        try:
            return self.driver.wait_event(self.handle, event.value)
        finally:
            self.submitted()

    def mark(self, event: Handle) -> cython.int:
        self.submitting(event)
        try:
            return self.driver.record(event.value, self.handle)
        finally:
            self.submitted()

    def attach(self, recorder: Recorder | None) -> None:
        with self.lock:
            if recorder is not None:
                self.fence()
            self.recorder = recorder

    def fence(self) -> Handle | None:
        """Return an event that is reached when all work so far is done, or None if it is known to be."""
        driver: Driver = self.driver
        with self.lock:
            is_capturing = self.recorder is not None or (self.shared and driver.is_capturing(self.handle))
            if not is_capturing and (self.submissions != self.fenced or self.shared):
                fence: Handle = driver.event(False)
                submissions: cython.ulonglong = self.submissions
                held = [] if self.calls_under_way else self.take_held()
                try:
                    driver.record(fence.value, self.handle)
                    self.batches.append((fence, held))
                except BaseException:
                    self.held.extend(held)
                    raise
                self.fenced = submissions
            return self.batches[-1][0] if self.batches else None

    def retire(self) -> cython.bint:
        """Drop the batches that are done, and say whether that was all of them."""
        done = []  # Dropped at the end, since destructors may run any code.
        with self.lock:
            while self.batches and self.driver.event_done(self.batches[0][0].value):
                done.append(self.batches.popleft())
            if self.batches:
                return False
            self.settled = self.fenced
        return self.settled == self.submissions

    def poll(self) -> bool:
        """Let go of what is done, without waiting or raising, and say whether no work is left."""
        if self.submissions == self.settled and not self.shared:
            return True
        if not self.lock.acquire(blocking=False):
            return False
        try:
            if self.is_idle():
                return True
            if self.submissions != self.fenced:
                self.fence()
            return self.retire()
        except Error as failure:
            self.driver.defer(failure)
            return False
        finally:
            self.lock.release()

    def is_idle(self) -> cython.bint:
        return self.settle(False)

    def settle(self, patiently: cython.bint) -> cython.bint:
        """Say whether all work is done, and if so let go of what it held."""
        submissions: cython.ulonglong = self.submissions
        if submissions == self.settled and not self.shared:
            return True
        with self.lock:
            driver: Driver = self.driver
            if self.recorder is not None or (self.shared and driver.is_capturing(self.handle)):
                return False
            if not (driver.stream_done_soon(self.handle) if patiently else driver.stream_done(self.handle)):
                return False
            is_latest = submissions == self.submissions and not self.calls_under_way
            if is_latest and (submissions != self.settled or self.batches):
                self.fenced = self.settled = submissions
                held = self.take_held()
                self.batches.clear()
                del held
        return True

    def drain(self, deadline: cython.double) -> cython.int:
        """Wait for the work queued so far."""
        if not self.settle(True):
            self.await_fence(self.fence(), deadline)
        return 0

    def await_fence(self, fence: Handle | None, deadline: cython.double) -> None:
        if fence is not None:
            self.driver.await_event(fence.value, deadline)
            self.retire()

    def await_oldest(self) -> bool:
        """Wait for the oldest batch, and say whether there was one."""
        with self.lock:
            fence = self.batches[0][0] if self.batches else None
        self.await_fence(fence, INFINITY)
        return fence is not None

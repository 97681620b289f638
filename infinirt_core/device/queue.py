"""A native stream, and what its unfinished work keeps alive.

Work takes hold of a resource just after it is queued. Holds gather in a batch; a fence (an event)
closes the batch, which is dropped once the fence is reached.
"""

from __future__ import annotations

import threading
from collections import deque
from numbers import Real
from time import monotonic

import cython
from cython.cimports.libc.math import INFINITY

from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Handle, Resource
from infinirt_core.device.work import Recorder, Work
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, Error

BATCH_SIZE = cython.declare(cython.Py_ssize_t, 256)

_last_epoch = cython.declare(cython.ulonglong, 0)
_captures: list[Recorder] = []


def active_captures() -> list[Recorder]:
    return _captures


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

    def __init__(self, driver: Driver, name: str, high_priority: cython.bint) -> None:
        self.driver = driver
        self.name = name
        self.native = driver.own("stream_destroy", driver.call("stream_create", high_priority))
        self.handle = self.native.value
        self.recorder: Recorder | None = None
        self.shared = False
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

    def submitted(self) -> cython.int:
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
        return 0

    def admit_wait(self, action: str) -> cython.int:
        if self.recorder is not None:
            self.recorder.forbid(f"{action} on {self.name}")
        return self.admit(action)

    def submit(self, work: Work) -> None:
        if self.recorder is not None:
            self.recorder.add(self, work)
            return
        self.driver.issue(work.op, self.handle)
        for resource in work.resources:
            self.hold(resource)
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
            if self.recorder is None and (self.submissions != self.fenced or self.shared):
                spare = driver.spare_fences
                event = spare.pop() if spare else driver.call("event_create", False)
                fence: Handle = Handle(event, spare, event)
                submissions: cython.ulonglong = self.submissions
                held = self.take_held()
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
        if self.submissions == self.settled:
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
        submissions: cython.ulonglong = self.submissions
        if submissions == self.settled and not self.shared:
            return True
        with self.lock:
            if self.recorder is not None or not self.driver.stream_done(self.handle):
                return False
            if submissions == self.submissions and (submissions != self.settled or self.batches):
                self.fenced = self.settled = submissions
                held = self.take_held()
                self.batches.clear()
                del held
        return True

    def drain(self, deadline: cython.double) -> cython.int:
        """Wait for the work queued so far."""
        if not self.is_idle():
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

"""A native stream, and what its unfinished work keeps alive."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from cython.cimports.libc.math import INFINITY

from infinirt_core._engine.captures import OpenCapture
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.failures import Failure
from infinirt_core._engine.handles import Handles
from infinirt_core._engine.lifetimes import Handle, Owner, Resource
from infinirt_core._engine.lock import Lock
from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core.plugin.errors import CaptureError, ClosedError, DeviceLostError, Error, WaitTimeoutError
from infinirt_core.plugin.records import LEGACY_STREAM

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._engine.lifetimes import SEVERAL_QUEUES

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import _captures, admit_outside_captures
    from infinirt_core._engine.checks import wrong_type
    from infinirt_core._engine.work import WRITE

BATCH_SIZE = cython.declare(cython.Py_ssize_t, 256)
FENCES_BETWEEN_POLLS = cython.declare(cython.Py_ssize_t, 64)
MOST_UPSTREAM = cython.declare(cython.Py_ssize_t, 64)

_last_epoch = cython.declare(cython.ulonglong, 0)
_observers: Any = None
# What other libraries' graphs use of ours, by the function that says whether such a graph is gone.
_loans: dict[Callable[[], bool], dict[Owner, Resource]] = {}
_CAPTURABLE_ACTIONS = cython.declare(tuple, ("a launch", "a copy", "a fill"))


def current_observers() -> Any:
    """The observers' hooks, or None while nothing observes."""
    return _observers


def set_observers(hooks: Any) -> None:
    global _observers
    _observers = hooks


def end_loans() -> cython.int:
    """Let go of what was kept for other libraries' graphs that are gone."""
    for is_gone in tuple(_loans):
        if is_gone():
            _loans.pop(is_gone, {}).clear()  # Its queue may still refer to it.
    return 0


class Queue:
    """A native stream, with references to everything that its unfinished work uses.

    `Stream` is the user's handle; the queue survives until that work ends. A call takes hold of its resources
    between `begin_call` and `end_call`. Holds gather in a batch, which an event (a fence) closes, and which
    is dropped once that is reached.
    """

    def __init__(self, handles: Handles, name: str, high_priority: cython.bint, borrowed: Any = None) -> None:
        """`borrowed` is the handle of another library's stream, and the object that keeps that alive."""
        self.driver: Driver = handles.driver
        self.handles = handles
        self.name = name
        if borrowed is None:
            self.native: Any = handles.stream(high_priority)
            self.handle: int = self.native.value
        else:
            self.handle, self.native = borrowed
        self.recorder: OpenCapture | None = None
        self.is_shared = borrowed is not None
        self.loan: dict[Owner, Resource] | None = None
        self.calls_under_way = 0
        self.submissions = self.fenced = self.settled = self.unmarked = 0
        self.batches: deque[tuple[Handle, int, list[Resource]]] = ()  # type: ignore[assignment]
        self.lock = Lock.__new__(Lock)
        self.failure: Failure | None = None
        self.upstream: dict[Queue, int] = {}
        self.take_held()
        self.number: int = self.epoch

    def take_held(self) -> list[Resource]:
        global _last_epoch
        fresh: list[Resource] = []
        held: list[Resource] = self.held
        self.held: list[Resource] = fresh
        _last_epoch += 1
        self.epoch: int = _last_epoch
        return held

    def hold(self, resource: Resource | None) -> cython.int:
        if resource is not None and resource.epoch != self.epoch:
            resource.epoch = self.epoch
            is_ours: cython.bint = resource.holder == 0 or resource.holder == self.number
            resource.holder = self.number if is_ours else cython.cast(cython.longlong, SEVERAL_QUEUES)
            self.held.append(resource)
        return 0

    def begin_call(self, resource: Resource | None) -> cython.int:
        """Begin a call that queues work. The call may release the GIL, so no hold is let go until it ends."""
        self.hold(resource)
        self.calls_under_way += 1
        self.driver.has_room = (
            self.submissions - self.settled < cython.cast(cython.size_t, BATCH_SIZE) and not self.is_shared
        )
        return 0

    def end_call(self) -> cython.int:
        self.calls_under_way -= 1
        self.submissions += 1
        if self.is_shared and self.driver.backlog is not None:
            self.driver.catch_up(self.handle)
        if len(self.held) >= BATCH_SIZE:
            self.poll()
        return 0

    def admit(self, action: str) -> cython.int:
        """Raise unless work may be queued now."""
        if (lost := self.driver.lost) is not None:
            message = f"{action} on {self.name} was refused, since the device cannot be used any more: {lost}"
            raise DeviceLostError(message, code=lost.code, text=lost.text)
        self.driver.usable()
        if self.is_shared:
            if self.recorder is None and self.driver.is_capturing(self.handle):
                return self.join_foreign_capture(action)
            self.loan = None
        if _captures and self.recorder is None:
            admit_outside_captures(f"{action} on {self.name}, which is outside the capture,")
        return 0

    def join_foreign_capture(self, action: str) -> cython.int:
        if action not in _CAPTURABLE_ACTIONS or "capture_loan" not in self.driver.hooks:
            self.refuse_in_foreign_capture(action)
        self.loan = _loans.setdefault(self.driver.call("capture_loan", self.handle), {})
        return 0

    def refuse_in_foreign_capture(self, action: str) -> NoReturn:
        raise CaptureError(
            f"another library is capturing {self.name}, and its graph could not repeat {action}; "
            "capture with `Stream.capture`, which takes that library's work too"
        )

    def lend_to_foreign_graph(self, work: Work) -> cython.int:
        access: ByteAccess
        if work.kind == "host":
            self.refuse_in_foreign_capture("a host function")
        loan: dict[Owner, Resource] = cython.cast(dict, self.loan)
        for access in work.accesses:
            if access.owner is not None and access.owner not in loan:
                loan[access.owner] = access.owner.use()
                access.owner.captures += 1
        return work.issue(self.driver, self.handle)

    def admit_wait(self, action: str) -> cython.int:
        if self.recorder is not None:
            self.recorder.forbid(f"{action} on {self.name}")
        return self.admit(action)

    def is_diverted(self) -> cython.bint:
        """Whether work must be described and go through `submit`."""
        return self.recorder is not None or _observers is not None or self.loan is not None

    def is_in_any_capture(self) -> cython.bint:
        """Whether one of our captures takes its work, or another library's does."""
        return self.recorder is not None or (self.is_shared and self.driver.is_capturing(self.handle))

    def submit(self, work: Work) -> cython.int:
        """Give work to the capture, to the observers, or to the device."""
        access: ByteAccess
        may_overwrite: cython.bint = not self.is_diverted()
        for access in work.accesses:
            if access.owner is not None and access.owner.needs_care:
                overwrites: cython.bint = may_overwrite and access.is_whole and access.mode & WRITE != 0
                access.owner.before_use(self.number if overwrites else 0)
        if self.recorder is not None:
            cython.cast(WorkSink, self.recorder).add(self, work)
        elif self.loan is not None:
            self.lend_to_foreign_graph(work)
        elif _observers is not None:
            _observers.submit(queue=self, work=work)
        else:
            self.run(work)
        return 0

    def run(self, work: Work) -> cython.int:
        """Queue work on the device. Whoever runs a graph's work must make the queue hold that graph."""
        access: ByteAccess
        self.begin_call(None)
        try:
            for access in work.accesses:
                if access.owner is not None:
                    self.hold(access.owner.use() if work.file is None else access.owner.resource)
            work.queue_on(self)
        finally:
            self.end_call()
        for access in work.accesses:
            if access.owner is not None and access.owner.needs_care and access.may_write():
                access.owner.after_write(self)
        return 0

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
        self.begin_call(target)
        try:
            return self.driver.copy(dst, src, nbytes, kind, self.handle)
        finally:
            self.end_call()

    def fill(
        self, target: Resource | None, dst: cython.size_t, byte: cython.int, nbytes: cython.size_t
    ) -> cython.int:
        self.begin_call(target)
        try:
            return self.driver.fill(dst, byte, nbytes, self.handle)
        finally:
            self.end_call()

    def follow(self, event: Handle) -> cython.int:
        """Hold later work back until the event's latest record is reached."""
        self.prepare_to_block()
        self.begin_call(event)
        try:
            return self.driver.wait_event(self.handle, event.value)
        finally:
            self.end_call()

    def mark(self, event: Handle) -> cython.int:
        self.begin_call(event)
        try:
            return self.driver.record(event.value, self.handle)
        finally:
            self.end_call()

    def lead(self, stream: cython.size_t) -> None:
        """Make later work on another library's stream wait for ours so far."""
        if stream == LEGACY_STREAM:
            stream = self.driver.calls.default_stream or 0
        if stream != self.handle and not self.driver.is_capturing(stream) and (fence := self.fence()):
            self.driver.wait_event(stream, fence.value)
            self.driver.catch_up(stream)

    def attach(self, recorder: OpenCapture | None) -> cython.int:
        self.lock.acquire()
        try:
            if recorder is not None:
                self.fence()
            self.recorder = recorder
        finally:
            self.lock.release()
        return 0

    def fence(self) -> Handle | None:
        """Return an event that is reached when all work so far is done, or None if it is known to be."""
        self.lock.acquire()
        try:
            if not self.is_in_any_capture() and (self.submissions != self.fenced or self.is_shared):
                if type(self.batches) is tuple:  # type: ignore[comparison-overlap]
                    self.batches = deque()
                fence: Handle = self.handles.event(False)
                submissions: cython.ulonglong = self.submissions
                held = [] if self.calls_under_way else self.take_held()
                try:
                    self.driver.record(fence.value, self.handle)
                    self.batches.append((fence, submissions, held))
                except BaseException:
                    self.held.extend(held)
                    raise
                self.fenced = submissions
                if len(self.batches) % FENCES_BETWEEN_POLLS == 0:
                    self.poll()
            return self.batches[-1][0] if self.batches else None
        finally:
            self.lock.release()

    def fence_after(self, point: cython.ulonglong) -> Handle | None:
        """As `fence`, for the first `point` calls: the earliest event that covers them."""
        if point <= self.settled:
            return None
        self.lock.acquire()
        try:
            for fence, covered, _ in self.batches:
                if covered >= point:
                    return fence
        finally:
            self.lock.release()
        return self.fence()

    def prepare_to_block(self) -> cython.int:
        """Fence the latest replay before a call that may block the stream, so that its waiters go on."""
        if self.unmarked > self.fenced:
            self.fence()
        return 0

    def has_reached(self, event: Handle) -> cython.bint:
        """Whether an event that was recorded on this queue is reached."""
        if _hides_events(self):
            return False
        try:
            return self.driver.event_done(event.value)
        except Error as error:
            self.fail(error, 0, True)
            raise

    def retire(self) -> cython.bint:
        """Drop the batches that are done, and say whether no work is left."""
        done = []  # Dropped at the end, since destructors may run any code.
        self.lock.acquire()
        try:
            while self.batches and self.has_reached(self.batches[0][0]):
                _, self.settled, _ = batch = self.batches.popleft()
                done.append(batch)
            return not self.batches and self.settled == self.submissions
        finally:
            self.lock.release()

    def poll(self) -> cython.bint:
        """Let go of what is done, without waiting or raising, and say whether no work is left."""
        if self.submissions == self.settled and not self.is_shared:
            return True
        if not self.lock.try_acquire():
            return False
        try:
            if self.is_idle():
                return True
            if self.submissions != self.fenced:
                self.fence()
            return self.retire()
        except Error as error:
            self.fail(error, 0, False)
            return False
        finally:
            self.lock.release()

    def is_idle(self) -> cython.bint:
        return self.settle(False)

    def settle(self, patiently: cython.bint) -> cython.bint:
        """Say whether all work is done, and if so let go of what it held."""
        submissions: cython.ulonglong = self.submissions
        if submissions == self.settled and not self.is_shared:
            return True
        self.lock.acquire()
        try:
            driver: Driver = self.driver
            if self.is_in_any_capture():
                return False
            try:
                done = driver.stream_done_soon(self.handle) if patiently else driver.stream_done(self.handle)
            except Error as error:
                self.fail(error, 0, True)
                raise
            if not done:
                return False
            is_latest = submissions == self.submissions and not self.calls_under_way
            if is_latest and (submissions != self.settled or self.batches):
                self.fenced = self.settled = submissions
                held = self.take_held()
                if self.batches:
                    self.batches.clear()
                del held
        finally:
            self.lock.release()
        return True

    def drain(self, deadline: cython.double) -> cython.int:
        """Wait for the work queued so far."""
        if not self.settle(True):
            self.await_fence(self.fence(), deadline)
        return 0

    def await_fence(self, fence: Handle | None, deadline: cython.double) -> None:
        """Wait for an event that was recorded on this queue."""
        if fence is None:
            return
        if _hides_events(self) and self.driver.is_capturing(self.handle):
            raise CaptureError(
                f"{self.driver.name} cannot wait for earlier work on {self.name} in its capture"
            )
        try:
            self.driver.await_event(fence.value, deadline)
        except WaitTimeoutError:
            raise WaitTimeoutError(f"work on {self.name} was still running at the timeout") from None
        except Error as error:
            self.fail(error, 0, True)
            raise
        self.retire()

    def await_oldest(self) -> bool:
        """Wait for the oldest batch, and say whether there was one."""
        self.lock.acquire()
        try:
            fence = self.batches[0][0] if self.batches and not _hides_events(self) else None
        finally:
            self.lock.release()
        self.await_fence(fence, INFINITY)
        return fence is not None

    def wait(self, deadline: cython.double) -> cython.int:
        """The stream's own wait: as `drain`, and it raises any failure of that work."""
        if self.submissions == self.settled and not self.is_shared:
            return self.waited()
        try:
            self.drain(deadline)
        except Error as error:
            if self.failure is None or isinstance(error, WaitTimeoutError):
                raise
            self._outlast_failure(deadline)
        return self.waited()

    def _outlast_failure(self, deadline: float) -> None:
        """A backend may tell of a failure while the later work still runs."""
        try:
            self.await_fence(self.fence(), deadline)
        except WaitTimeoutError:
            raise
        except Error:
            return  # The error is in `failure`, or every later call raises it.

    def waited(self) -> cython.int:
        """Tell the observers that the program has waited for all the work, and raise any failure of it."""
        if _observers is not None:
            _observers.host_waited(driver=self.driver, point=self)
        if self.failure is not None:
            failure, self.failure = self.failure, None
            raise failure.error()
        if self.upstream:
            upstream, self.upstream = self.upstream, {}
            raise_failure_in(upstream)
        return 0

    def fail(self, error: Error, point: int, is_reported: bool) -> None:
        """Keep an error of its work for its next wait. `point` is zero if the call is not known."""
        failure = self.failure
        if self.driver.lost is error and is_reported:
            return  # Every later call raises it.
        if failure is None or (failure.is_reported and not failure.includes(error)):
            self.failure = Failure(error, point, is_reported)
        elif failure.includes(error):
            failure.is_reported = is_reported
        else:
            failure.add(error)

    def depend_on(self, other: Queue, point: cython.ulonglong) -> cython.int:
        """Note that its results now rest on the first `point` calls of another queue."""
        if other is self:
            return 0
        if len(self.upstream) >= MOST_UPSTREAM and other not in self.upstream:
            for queue in tuple(self.upstream):
                if queue.failure is None and queue.settled == queue.submissions and not queue.upstream:
                    self.upstream.pop(queue, None)
        self.upstream[other] = max(point, cython.cast(cython.ulonglong, self.upstream.get(other, 0)))
        return 0


@cython.cfunc
def _hides_events(queue: Queue) -> cython.bint:
    """Whether asking about one of its events could spoil a capture."""
    if (queue.recorder is None and not queue.is_shared) or queue.driver.calls.queries_in_capture:
        return False
    return queue.is_in_any_capture()


class WorkSink:
    """The base of a capture, through which a queue adds each node with a C call."""

    def add(self, queue: Queue, work: Work) -> cython.int:
        raise NotImplementedError


class QueueOwner:
    """The base of the public `Stream`. Graphs take one of these, so that they need not know streams."""

    if not cython.compiled:
        _queue: Queue
        _claim: Handle | None

    def _use(self) -> Queue:
        if self._claim is None:
            raise ClosedError(f"{self._queue.name} was closed")
        return self._queue


def queue_of(stream: object) -> Queue:
    if not isinstance(stream, QueueOwner):
        wrong_type(stream, "stream", "a Stream")
    return cython.cast(QueueOwner, stream)._use()


def raise_failure_in(points: dict[Queue, int]) -> None:
    """Raise a failure among so many calls of each queue, or of work that those wait for.

    The failure stays with its own stream, whose wait raises it too.
    """
    queue: Queue
    pending, seen = [points], set()
    while pending:
        points = pending.pop()
        for queue, point in tuple(points.items()):
            if queue.settled < point:
                queue.poll()  # A backend may tell of a failure only when its stream is asked.
            if (failure := queue.failure) is not None and failure.point <= point <= failure.last_point:
                failure.is_reported, failure.last_point = True, min(failure.last_point, queue.submissions)
                points.pop(queue, None)
                raise failure.error()
            if queue not in seen:
                seen.add(queue)
                pending.append(queue.upstream)

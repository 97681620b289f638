"""Makes replays take turns, across threads and streams."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.lock import Lock
from infinirt_core._engine.queue import Queue

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.queue import current_observers


@cython.no_gc
@cython.cclass
class ReplayLock(Lock):
    """Runs what is queued between `enter` and `leave` after the last such work, on whichever stream.

    The lock records no event while the stream stays the same, or while all its replays are of one native
    executable, which the backend orders itself.
    """

    def __init__(self) -> None:
        self.last_program = self.last_point = 0
        self.last_queue: Queue | None = None
        self.event: Handle | None = None
        self.is_marked = self.always_marks = False

    def enter(self, queue: Queue, program: cython.ulonglong) -> cython.int:
        """Wait for the turn. `program` is the number of a native executable, or zero for any other work."""
        self.acquire()
        if self.last_queue is not queue and self.last_queue is not None:
            try:
                if self.depth > 1:
                    self.order(self.last_queue, self.last_queue.submissions, queue)
                elif program == 0 or program != self.last_program:
                    self.always_marks = self.always_marks or not self.is_marked
                    self.order(self.last_queue, self.last_point, queue)
            except BaseException:
                self.release()
                raise
        if self.depth == 1:
            self.last_queue, self.last_program, self.is_marked = queue, program, False
        return 0

    def leave(self, queue: Queue) -> cython.int:
        self.last_point = queue.unmarked = queue.submissions
        # Another library may make a shared stream block, unseen.
        must_mark: cython.bint = self.always_marks or (queue.is_shared and not self.last_program)
        if self.last_queue is queue and (self.depth > 1 or not must_mark):
            self.release()
            return 0
        try:
            if self.depth > 1:
                self.order(queue, queue.submissions, self.last_queue)  # type: ignore[arg-type]
            else:
                if self.event is None:
                    self.event = queue.handles.event(False)
                queue.mark(self.event)
                self.is_marked = True
                if (observers := current_observers()) is not None:
                    observers.event_recorded(queue=queue, event=self)
        finally:
            self.release()
        return 0

    def order(self, earlier: Queue, point: cython.ulonglong, later: Queue) -> cython.int:
        event: Handle | None = self.event if self.is_marked else earlier.fence_after(point)
        if event is not None:
            later.follow(event)
        if (observers := current_observers()) is not None:
            if not self.is_marked:
                observers.event_recorded(queue=earlier, event=self)
            observers.event_followed(queue=later, event=self)
        return 0


def enter_locks(locks: tuple[Any, ...], queue: Queue, program: cython.ulonglong) -> cython.int:
    """Enter all of them in order, or else none."""
    entered: cython.Py_ssize_t
    for entered in range(len(locks)):
        try:
            cython.cast(ReplayLock, locks[entered]).enter(queue, program)
        except BaseException:
            leave_locks(locks, entered, queue)
            raise
    return 0


def leave_locks(locks: tuple[Any, ...], entered: cython.Py_ssize_t, queue: Queue) -> cython.int:
    """Every lock is left, even if leaving one fails."""
    while entered:
        entered -= 1
        try:
            cython.cast(ReplayLock, locks[entered]).leave(queue)
        except BaseException:
            leave_locks(locks, entered, queue)
            raise
    return 0

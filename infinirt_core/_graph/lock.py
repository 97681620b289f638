"""Makes replays take turns, across threads and streams."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.pythread import (
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.lock import acquire_within

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.queue import current_observers

SIGNAL_MICROSECONDS = cython.declare(cython.longlong, 20_000)


@cython.no_gc
@cython.cclass
class ReplayLock:
    """Runs what is queued between `enter` and `leave` after the last such work, on whichever stream.

    A backend orders the replays of one native executable itself. So a graph that has only one pays for no
    event, until another program is launched on another stream.
    """

    def __init__(self, always_marks: cython.bint) -> None:
        self.mutex = PyThread_allocate_lock()
        if self.mutex == cython.NULL:
            raise MemoryError
        self.thread = self.depth = self.last_program = 0
        self.last_queue: Queue | None = None
        self.event: Handle | None = None
        self.is_marked, self.always_marks = False, always_marks

    def __dealloc__(self) -> None:
        if self.mutex != cython.NULL:
            PyThread_free_lock(self.mutex)

    def enter(self, queue: Queue, program: cython.ulonglong) -> cython.int:
        """`program` is the number of a native executable, or zero for any other work."""
        if self.depth and self.thread == PyThread_get_thread_ident():
            if queue is not self.last_queue:
                self.order(self.last_queue, queue)  # type: ignore[arg-type]
            self.depth += 1
            return 0
        is_held: cython.bint = PyThread_acquire_lock(self.mutex, 0)
        while not is_held:
            PyErr_CheckSignals()
            with cython.nogil:
                is_held = acquire_within(self.mutex, SIGNAL_MICROSECONDS, 0) == 1
        try:
            last: Queue | None = self.last_queue
            if last is not None and last is not queue and (program == 0 or program != self.last_program):
                self.always_marks = self.always_marks or not self.is_marked
                self.order(last, queue)
        except BaseException:
            PyThread_release_lock(self.mutex)
            raise
        self.thread, self.depth = PyThread_get_thread_ident(), 1
        self.last_queue, self.last_program, self.is_marked = queue, program, False
        return 0

    def leave(self, queue: Queue) -> cython.int:
        try:
            if self.depth > 1:
                if queue is not self.last_queue:
                    self.order(queue, self.last_queue)  # type: ignore[arg-type]
            elif self.always_marks or self.last_program == 0:
                if self.event is None:
                    self.event = queue.handles.event(False)
                queue.mark(self.event)
                self.is_marked = True
                if (observers := current_observers()) is not None:
                    observers.event_recorded(queue=queue, event=self)
        finally:
            self.depth -= 1
            if self.depth == 0:
                PyThread_release_lock(self.mutex)
        return 0

    def order(self, earlier: Queue, later: Queue) -> cython.int:
        event: Handle | None = self.event if self.is_marked else None
        if event is None and earlier.submissions != earlier.settled:
            event = earlier.fence()
        if event is not None:
            later.follow(event)
        if (observers := current_observers()) is not None:
            if not self.is_marked:
                observers.event_recorded(queue=earlier, event=self)
            observers.event_followed(queue=later, event=self)
        return 0

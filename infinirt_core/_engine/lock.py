"""A re-entrant lock that costs a few instructions while no other thread wants it."""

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

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._engine.lock import acquire_within

    from infinirt_core import cython_types as cython
else:
    import cython

SIGNAL_MICROSECONDS = cython.declare(cython.longlong, 20_000)


@cython.no_gc
@cython.cclass
class Lock:
    """A fair lock for threads that hold the GIL: one that releases it goes behind those that wait."""

    if not cython.compiled:
        handover: cython.p_void
        waiters: int
        thread: int
        depth: int

    def __dealloc__(self) -> None:
        if self.handover != cython.NULL:
            PyThread_free_lock(self.handover)

    def try_acquire(self) -> cython.bint:
        thread: cython.size_t = PyThread_get_thread_ident()
        is_free: cython.bint = self.depth == 0 and self.waiters == 0
        if not (is_free or (self.depth and self.thread == thread)):
            return False
        self.thread = thread
        self.depth += 1
        return True

    def acquire(self) -> cython.int:
        if self.try_acquire():
            return 0
        if self.handover == cython.NULL:
            self.handover = PyThread_allocate_lock()
            if self.handover == cython.NULL:
                raise MemoryError
            PyThread_acquire_lock(self.handover, 0)
        has_turn: cython.bint = False
        self.waiters += 1
        try:
            while not has_turn:
                PyErr_CheckSignals()
                with cython.nogil:
                    has_turn = acquire_within(self.handover, SIGNAL_MICROSECONDS, 0) == 1
        finally:
            self.waiters -= 1
            if not (has_turn or self.waiters):  # The turn may have been passed to nobody.
                PyThread_acquire_lock(self.handover, 0)
        self.thread, self.depth = PyThread_get_thread_ident(), 1
        return 0

    def release(self) -> None:
        self.depth -= 1
        if self.depth == 0 and self.waiters:
            PyThread_release_lock(self.handover)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()

cimport cython
from cpython.pythread cimport PyThread_type_lock
from infinirt_core._engine.lifetimes cimport Handle
from infinirt_core._engine.queue cimport Queue, current_observers

cdef extern from "pythread.h":
    int acquire_within "PyThread_acquire_lock_timed"(PyThread_type_lock, long long microseconds, int) nogil


@cython.final
cdef class ReplayLock:
    # The GIL guards these fields. `handover` is released only to pass the turn to one of the `waiters`.
    cdef PyThread_type_lock handover
    cdef Py_ssize_t waiters
    # The thread that is inside, and how many times it has entered.
    cdef unsigned long thread
    cdef Py_ssize_t depth
    # The queue and the program of the latest replay, or of the outermost one under way.
    cdef Queue last_queue
    cdef unsigned long long last_program
    # How many of that queue's calls lead up to the latest replay's end.
    cdef unsigned long long last_point
    cdef Handle event
    # Whether `event` marks the end of the latest replay, and whether every replay is to be marked.
    cdef bint is_marked, always_marks
    cdef object __weakref__

    cdef int enter(self, Queue queue, unsigned long long program) except -1
    cdef int await_turn(self) except -1
    cdef void step_out(self) noexcept
    cdef int leave(self, Queue queue) except -1
    cdef int order(self, Queue earlier, unsigned long long point, Queue later) except -1


cdef int enter_locks(tuple locks, Queue queue, unsigned long long program) except -1
cdef int leave_locks(tuple locks, Py_ssize_t entered, Queue queue) except -1

cimport cython
from cpython.pythread cimport PyThread_type_lock

cdef extern from "pythread.h":
    int acquire_within "PyThread_acquire_lock_timed"(PyThread_type_lock, long long microseconds, int) nogil


@cython.no_gc
cdef class Lock:
    # The GIL guards these fields. `handover` is released only to pass the turn to one of the `waiters`.
    cdef PyThread_type_lock handover
    cdef Py_ssize_t waiters
    # The thread that is inside, and how many times it has entered.
    cdef unsigned long thread
    cdef Py_ssize_t depth

    cdef bint try_acquire(self) noexcept
    cdef int acquire(self) except -1
    cdef void release(self) noexcept

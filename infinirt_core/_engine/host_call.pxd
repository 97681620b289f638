cimport cython
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Keep
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport Work


cdef class HostWork(Work):
    # The driver, which lives for ever. A reference would be cleared by the garbage collector too soon.
    cdef void* driver
    cdef readonly object function
    cdef readonly tuple args
    # For each run that is queued, oldest first: its queue, and its place among that queue's calls.
    cdef object runs
    # How many of the driver's `host_functions` are its own.
    cdef Py_ssize_t unfinished

    cpdef op(self)
    cpdef int issue(self, Driver driver, size_t stream) except -1
    cdef int queue_on(self, queue) except -1
    cdef int expect(self, Queue queue) except -1
    cdef int withdraw(self) except -1
    cdef void count(self, Py_ssize_t change) noexcept

cimport cython
from infinirt_core._engine.captures cimport _captures, capture_on_this_thread
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Keep, Owner, Resource
from infinirt_core._engine.queue cimport _observers
from infinirt_core._memory.allocator cimport Allocator, Block, Shelf

cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(void*)


@cython.final
cdef class Scope:
    # The allocations that lost their last view since the capture last looked. None once it has ended.
    cdef public list dropped


cdef class Allocation(Owner):
    cdef readonly Context context
    cdef readonly size_t nbytes
    cdef readonly bint is_host, is_readonly
    # Whether its address is known to something that the core cannot see.
    cdef public bint has_escaped
    # Whether it holds bytes that no recorded work wrote.
    cdef public bint is_host_written
    # Whether another party, such as the host or another process, may watch it while work runs.
    cdef public bint is_watched
    # Whether it is an ordinary host array that a download writes.
    cdef public bint is_downloaded_to
    # Whether its block is borrowed: some queue's unfinished work may still use it for an earlier allocation.
    cdef bint is_provisional
    # Whether it holds a reference to itself until it is closed, as what `malloc` returns does.
    cdef bint is_kept
    # The other library's stream that it was imported from, or zero.
    cdef readonly size_t home_stream
    # How many regions there are on it.
    cdef readonly Py_ssize_t views
    # The scope of the capture that it was made in, if any.
    cdef readonly Scope scope
    # An object that is dropped when it is closed or loses its last view, for others to watch.
    cdef public object lease
    cdef object __weakref__

    cpdef int stay_put(self) except -1
    cpdef Resource escape(self)
    cpdef tuple export(self)
    cpdef close(self)
    cdef int before_use(self, long long overwriting_queue) except -1
    cdef int after_write(self, queue) except -1
    cdef int let_go(self) except -1


cpdef Allocation allocate(Allocator allocator, size_t nbytes)
cpdef Allocation borrow(Context context, lender, size_t address, size_t nbytes, bint is_host, bint is_readonly)

cimport cython
from infinirt_core._engine.work cimport WRITE, ByteAccess, Work, access_high, access_low, touches_memory
from infinirt_core._graph.passes.plan cimport PlannedStep

cdef extern from "string.h":
    void* memrchr(const void*, int, size_t)

cdef struct Bound:
    size_t address
    Py_ssize_t rank


@cython.final
cdef class History:
    # An open hash table of every address at which an access starts or ends. Its size is `mask` + 1.
    cdef Bound* bounds
    cdef size_t mask
    # For each rank, whether a segment starts there; and for each group of ranks, whether any does.
    cdef char* starts
    cdef char* starts_in_group
    # For a segment, by the rank where it starts: where the next starts, its last writer, and the readers since.
    cdef Py_ssize_t* ends
    cdef list writers, readers
    # The first rank of each symbol's own segment.
    cdef dict symbols
    # What `add` is gathering: the steps that the new one must follow, if they come from `free_from` on.
    cdef list found
    cdef Py_ssize_t free_from

    cdef Bound* bound(self, size_t address) noexcept
    cdef tuple add(self, PlannedStep step, Work work, Py_ssize_t free_from)
    cdef int access(self, PlannedStep step, Py_ssize_t first, Py_ssize_t end, bint writes) except -1
    cdef int follow(self, PlannedStep step, PlannedStep earlier) except -1
    cdef Py_ssize_t segment_at(self, Py_ssize_t rank) noexcept
    cdef bint split(self, Py_ssize_t segment, Py_ssize_t rank) except -1
    cdef void set_start(self, Py_ssize_t rank, char is_start) noexcept

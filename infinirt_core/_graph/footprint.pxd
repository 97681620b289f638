cimport cython
from infinirt_core._engine.work cimport WRITE, ByteAccess, access_high, access_low, touches_memory
from infinirt_core._memory.region cimport Region, high_of, low_of

cdef struct Span:
    size_t low, high


@cython.final
cdef class _Ranges:
    # Sorted by their starts. Each `high` is the highest end so far.
    cdef Span* spans
    cdef Py_ssize_t count

    cdef bint meets(self, size_t low, size_t high) noexcept


@cython.final
cdef class Footprint:
    cdef _Ranges touched, written
    cdef set written_symbols

    cpdef bint is_written(self, ByteAccess access) except -1
    cpdef bint conflicts(self, list users, list writes) except -1

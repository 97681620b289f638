cimport cython

ctypedef unsigned long long Address

cdef struct Span:
    Address low, high


@cython.final
cdef class _Ranges:
    cdef Span* spans
    cdef Py_ssize_t count

    cdef bint meets(self, Address low, Address high) noexcept


@cython.final
cdef class Footprint:
    cdef _Ranges touched, written

    cpdef bint is_written(self, Address low, Address high) noexcept
    cdef bint conflicts(self, list regions, list writes) except -1

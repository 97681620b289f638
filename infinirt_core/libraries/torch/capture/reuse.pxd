cimport cython

cdef Py_ssize_t _ROUNDING, _LARGEST_SMALL, _TINY, _TINY_REST, _MOST_CANDIDATES, _MOST_RESERVED, _MOST_BITS
cdef tuple _BUDGETS


@cython.final
cdef class _Block:
    cdef object storage, users
    cdef Py_ssize_t size


@cython.final
cdef class HeldBlocks:
    cdef object _device
    cdef dict _untaken, _by_size
    cdef tuple _by_class, _budgets
    cdef list _held, _unused

    @cython.locals(size=Py_ssize_t, is_large=bint, blocks=dict, block=_Block)
    cpdef hold(self, storage, address, Py_ssize_t nbytes, users)

    @cython.locals(block=_Block)
    cdef _release_one(self, Py_ssize_t size, usable)

    @cython.locals(start=size_t, address=size_t, length=size_t)
    cdef _fill_holes(self, Py_ssize_t size, ancestors)

    @cython.locals(block=_Block)
    cdef _Block _release(self, address, bint is_large)


cdef Py_ssize_t _rounded(Py_ssize_t nbytes) noexcept

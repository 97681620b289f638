cimport cython
from infinirt_core._engine.checks cimport as_int, as_lengths
from infinirt_core._memory.allocation cimport Allocation, allocate
from infinirt_core._memory.allocator cimport Allocator
from infinirt_core._memory.region cimport Region, address_of

cdef enum:
    RANKS = 16

cdef struct Layout:
    int rank
    long long itemsize
    long long shape[RANKS]
    long long strides[RANKS]


@cython.no_gc
cdef class TensorRegion(Region):
    cdef Layout _at
    # `shape`, once it has been asked for.
    cdef tuple _shape

    cdef int _set_dtype(self, dtype) except -1
    cdef int _add_axis(self, long long length, long long stride) except -1
    cdef long long _make_dense(self) except -1
    cdef long long _read_shape(self, shape, long long size) except -1
    cdef TensorRegion _settle(self, Allocation allocation, size_t offset)
    cpdef TensorRegion _allocate(self, Allocator allocator, shape, dtype)
    cdef TensorRegion _reinterpret(self, Region region, dtype, shape)
    cdef bint _has_shape(self, int rank, long long* shape) noexcept
    cpdef tuple _layout(self)


cpdef TensorRegion reinterpret(Region region, dtype, shape)

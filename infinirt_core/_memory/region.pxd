cimport cython
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.work cimport ByteAccess
from infinirt_core._memory.allocation cimport Allocation, allocate
from infinirt_core._memory.allocator cimport Allocator


@cython.no_gc
cdef class Region:
    cdef readonly Allocation _allocation
    # The first element, from the allocation's address, and how far the bytes reach below and above it.
    cdef readonly size_t _offset, _below, _above
    cdef readonly object _dtype
    cdef readonly size_t nbytes
    cdef readonly bint is_contiguous

    cdef void _cover(self, Allocation allocation, size_t offset, size_t nbytes) noexcept
    cpdef int _admit(self, Driver driver, bint writes) except -1
    cpdef ByteAccess _access(self, int mode, int param)
    cpdef tuple _layout(self)


cdef inline size_t address_of(Region region) noexcept:
    return region._allocation.address + region._offset


cdef inline size_t low_of(Region region) noexcept:
    return address_of(region) - region._below


cdef inline size_t high_of(Region region) noexcept:
    return address_of(region) + region._above


cdef inline bint overlap(Region first, Region second) noexcept:
    return low_of(first) < high_of(second) and low_of(second) < high_of(first)


cpdef Region byte_view(Allocation allocation, size_t offset, size_t nbytes)
cpdef Region new_region(Allocator allocator, size_t nbytes)

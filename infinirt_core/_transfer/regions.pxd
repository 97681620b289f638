cimport cython
from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.queue cimport Queue, current_observers
from infinirt_core._engine.work cimport NO_PARAM, READ, WRITE, copy_work, fill_work
from infinirt_core._memory.allocator cimport Allocator, Block
from infinirt_core._memory.layout cimport TensorRegion, reinterpret
from infinirt_core._memory.region cimport Region, address_of, new_region, overlap
from infinirt_core._transfer.strided cimport describe_strided, strided_work


cdef class RegionTransfers:
    cdef readonly Context context
    cdef readonly Allocator allocator, pinned_allocator

    cpdef int copy_regions(self, Queue queue, Region dst, Region src) except -1
    cpdef int fill_region(self, Queue queue, Region dst, int byte) except -1
    cpdef Region temporary(self, size_t nbytes, bint is_host)
    cdef int copy_strided(self, Queue queue, Region dst, Region src) except -1

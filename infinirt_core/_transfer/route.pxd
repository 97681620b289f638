cimport cython
from infinirt_core._engine.captures cimport _captures
from infinirt_core._engine.queue cimport Queue, current_observers
from infinirt_core._memory.layout cimport TensorRegion
from infinirt_core._memory.region cimport Region, address_of
from infinirt_core._transfer.regions cimport RegionTransfers
from infinirt_core._transfer.staging cimport download, upload


@cython.final
cdef class Transfers(RegionTransfers):
    cdef object _arrays

    cpdef arrays(self)
    cpdef array_like(self, Region region)
    cpdef read(self, Region region)
    cpdef int copy(self, Queue queue, dst, src, bint are_typed) except -1
    cpdef int fill(self, Queue queue, dst, int byte) except -1
    cpdef bint move_dense(self, Queue queue, Region region, array, bint are_typed, bint is_upload) except -1

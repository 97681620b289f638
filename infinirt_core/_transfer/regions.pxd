cimport cython
from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.queue cimport Queue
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
    cdef bint fill_elements(self, Queue queue, TensorRegion dst, unsigned long long word, bint is_unseen) except -1
    cpdef Region temporary(self, size_t nbytes, bint is_host)
    cdef int copy_strided(self, Queue queue, Region dst, Region src) except -1


cdef inline bint is_direct(Queue queue, Region dst, Region src) noexcept:
    """Whether the driver can be called with no description of the work."""
    return not (queue.is_diverted() or dst._allocation.needs_care or src._allocation.is_provisional)


# This is inline because each C frame around a driver call costs about 20 ns, and a fill is the cheapest call.
cdef inline bint fill_directly(Queue queue, Region dst, int byte) except -1:
    """Queue the fill if it is one driver call, and say whether it was."""
    if not (dst.is_contiguous and dst.nbytes and is_direct(queue, dst, dst)):
        return False
    if dst._allocation.is_host and not dst._allocation.context.has_host_access:
        return False
    dst._admit(queue.driver, True)
    queue.fill(dst._allocation.resource, address_of(dst), byte, dst.nbytes)
    return True

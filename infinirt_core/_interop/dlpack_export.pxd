from infinirt_core._engine.captures cimport _captures, admit_outside_captures, capture_on_this_thread
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.queue cimport Queue, _observers
from infinirt_core._interop.dlpack cimport _DECODED, _NO_ORDERING
from infinirt_core._interop.dlpack_abi cimport DLManagedTensorVersioned, Legacy, Versioned
from infinirt_core._memory.allocation cimport Allocation
from infinirt_core._memory.allocator cimport Block
from infinirt_core._memory.layout cimport TensorRegion
from infinirt_core._memory.region cimport address_of

# The start of an export's memory. The shape and the strides follow it.
cdef struct Exported:
    # The older form is smaller, and takes the same place.
    DLManagedTensorVersioned managed
    # The references that keep the tensor's memory alive.
    void* allocation
    void* resource

ctypedef void (*VersionedDeleter)(Versioned) noexcept nogil
ctypedef void (*LegacyDeleter)(Legacy) noexcept nogil

cpdef lend_address(TensorRegion view)
cpdef export(TensorRegion view, stream, max_version, bint is_copy)
cpdef tuple place_of(TensorRegion view)
cpdef order_before(Context context, bint on_host, stream)

from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.queue cimport (
    Queue, _captures, _observers, admit_outside_captures, capture_on_this_thread, current_observers)
from infinirt_core._interop.exchange cimport exchange_of
from infinirt_core._memory.allocation cimport Allocation, borrow
from infinirt_core._memory.allocator cimport Block
from infinirt_core._memory.layout cimport TensorRegion
from infinirt_core._memory.region cimport address_of

# Each `DataType` by its DLPack code, with its bits in the low byte.
cdef dict _DECODED

cpdef tuple device_for(array)
cpdef lend_address(TensorRegion view)
cpdef TensorRegion import_tensor(Context context, array, Queue queue, TensorRegion blank)
cpdef export(TensorRegion view, stream, max_version, bint is_copy)
cpdef tuple place_of(TensorRegion view)
cpdef order_before(Context context, bint on_host, stream)

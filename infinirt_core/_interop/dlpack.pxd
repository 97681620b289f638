from infinirt_core._engine.captures cimport capture_on_this_thread
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.queue cimport Queue
from infinirt_core._interop.exchange cimport exchange_of
from infinirt_core._memory.allocation cimport Allocation, borrow
from infinirt_core._memory.layout cimport TensorRegion

# Each `DataType` by its DLPack code, with its bits in the low byte.
cdef dict _DECODED
# The `stream` by which a consumer says that it needs no ordering.
cdef object _NO_ORDERING

cpdef tuple device_for(array)
cpdef TensorRegion import_tensor(Context context, array, Queue queue, TensorRegion blank)

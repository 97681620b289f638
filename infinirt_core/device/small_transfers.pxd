from infinirt_core.device.allocator cimport Block, Pool
from infinirt_core.device.memory cimport Region
from infinirt_core.device.queue cimport Queue

cpdef bint upload_small(Queue queue, Region dst, src, Py_ssize_t count) except -1
cpdef bint download_small(Queue queue, dst, Region src, Py_ssize_t count) except -1
cpdef zero_now(Queue queue, Region dst)

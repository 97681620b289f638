from infinirt_core.device.allocator cimport Block, Pool
from infinirt_core.device.memory cimport Region
from infinirt_core.device.queue cimport Queue

cpdef bint upload_dense(Queue queue, Region dst, src, Py_ssize_t count) except -1
cpdef bint download_dense(Queue queue, dst, Region src, Py_ssize_t count) except -1
cpdef upload(Queue queue, Region dst, size_t host, size_t nbytes, pieces)
cpdef download(Queue queue, Region src, size_t host, size_t nbytes, pieces)
cpdef size_t piece_bytes(size_t nbytes) noexcept
cpdef copy_bytes(size_t dst, size_t src, size_t nbytes)
cpdef zero_now(Queue queue, Region dst)

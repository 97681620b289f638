from infinirt_core.device.allocator cimport Pool
from infinirt_core.device.buffer cimport new_buffer
from infinirt_core.device.tensor cimport new_tensor


cdef class Allocating:
    cdef public Pool _pool, _host_pool

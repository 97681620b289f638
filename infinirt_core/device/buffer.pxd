cimport cython
from infinirt_core.device.allocator cimport Pool
from infinirt_core.device.checks cimport as_size, wrong_type
from infinirt_core.device.memory cimport Memory, Region, allocate
from infinirt_core.device.tensor cimport reinterpret


@cython.final
cdef class Buffer(Region):
    pass


cpdef Buffer byte_view(Memory memory, size_t address, size_t nbytes)
cpdef Buffer new_buffer(Pool pool, nbytes)

cimport cython
from infinirt_core._api.tensor cimport TensorView, read_slice
from infinirt_core._engine.checks cimport wrong_type
from infinirt_core._engine.inline_checks cimport as_size
from infinirt_core._memory.allocation cimport Allocation, allocate
from infinirt_core._memory.allocator cimport Allocator
from infinirt_core._memory.region cimport Region, address_of


@cython.final
cdef class Buffer(Region):
    pass


cpdef Buffer buffer_on(Allocation allocation, size_t offset, size_t nbytes)
cdef Buffer new_buffer(Allocator allocator, nbytes)

from infinirt_core._api.buffer cimport new_buffer
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._memory.allocator cimport Allocator


cdef class Allocating:
    cdef public Allocator _allocator, _pinned_allocator

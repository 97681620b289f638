ctypedef int (*WordFn)(size_t, size_t, size_t, size_t, size_t) noexcept

cdef enum:
    # The most bytes of arguments that a CUDA kernel takes, in slots.
    MOST_SLOTS = 4096

ctypedef void* Pointers[MOST_SLOTS]


cdef class GraphCalls:
    cdef object api, kernel_api, layouts
    cdef str prefix
    cdef size_t early_edge, create_fn, add_kernel_fn, add_edges_fn, add_early_edges_fn
    cdef size_t func_offset, grid_offset, block_offset, shared_offset, arguments_offset

    cdef int check(self, object api, int status, str name) except -1

# The first version of CUDA's kernel node parameters, which every driver takes under the plain symbol.
cdef struct KernelNodeParams:
    size_t kernel
    unsigned int grid[3]
    unsigned int block[3]
    unsigned int shared
    void** arguments
    void** extra

ctypedef int (*AddKernelNode)(size_t* node, size_t graph, size_t* after, size_t count, KernelNodeParams*) noexcept
ctypedef int (*WordFn)(size_t, size_t, size_t, size_t, size_t) noexcept

cdef enum:
    # The most bytes of arguments that a CUDA kernel takes, in slots.
    MOST_SLOTS = 4096

ctypedef void* Pointers[MOST_SLOTS]


cdef class GraphCalls:
    cdef object api
    cdef str prefix
    cdef size_t early_edge, create_fn, add_kernel_fn, add_edges_fn, add_early_edges_fn

    cdef int check(self, int status, str name) except -1

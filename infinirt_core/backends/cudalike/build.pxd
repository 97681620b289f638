# The first version of CUDA's kernel node parameters, which every driver takes under the plain symbol.
cdef struct KernelNodeParams:
    size_t kernel
    unsigned int grid[3]
    unsigned int block[3]
    unsigned int shared
    void** arguments
    void** extra

ctypedef int (*AddKernelNode)(size_t* node, size_t graph, size_t* after, size_t count, KernelNodeParams*) noexcept

from infinirt_core.plugin._threads.posix cimport pthread_key_t

cdef enum:
    BARRIER_COUNT = 16
    MESSAGE_BYTES = 1024
    FAULT_COUNT = 1024

ctypedef char Message[MESSAGE_BYTES]

# The barriers of one block. Its code keeps `live`, the count of warps that have not ended.
cdef struct Barriers:
    unsigned int live
    # How many polls in a row have found a barrier shut, and how often one has opened.
    unsigned int stalls, releases
    unsigned int arrived[BARRIER_COUNT]
    unsigned int expected[BARRIER_COUNT]
    unsigned int generation[BARRIER_COUNT]

cdef struct Fault:
    size_t status
    int code
    Message message

ctypedef Fault Faults[FAULT_COUNT]

cdef struct Scratch:
    void* memory
    size_t size

cdef int fail(
    int code, const char* what, const char* detail, unsigned int* geometry, size_t block, size_t thread
) noexcept nogil

# The C signatures that NativeCalls documents.
cdef enum:
    MAX_PARAMS = 256
    MAX_WIDE_BYTES = 4096
    # One for each parameter, the wide ones' bytes, and one for checking mode.
    MAX_SLOTS = MAX_PARAMS + (MAX_WIDE_BYTES >> 3) + 1
    RELAXED_CAPTURE = 2
    # As in `MemcpyKind`.
    HOST_TO_HOST = 0, HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3

ctypedef unsigned long long Slots[MAX_SLOTS]
ctypedef void* SlotPointers[MAX_SLOTS]

cdef struct Launch:
    size_t kernel
    unsigned int grid[3]
    unsigned int block[3]
    unsigned int shared
    unsigned int count
    unsigned long long* slots
    # As in `KernelOp`. A cluster of zeros is none. `wide` points into the kernel's own table.
    unsigned int cluster[3]
    bint cooperative
    const unsigned char* wide
    unsigned int wide_count

cdef inline void begin_launch(Launch* launch, size_t kernel, unsigned long long* slots) noexcept nogil:
    launch.kernel, launch.slots = kernel, slots
    launch.shared = launch.cooperative = launch.wide_count = 0
    launch.cluster[0] = launch.cluster[1] = launch.cluster[2] = 0

cdef inline bint has_attributes(Launch* launch) noexcept nogil:
    return launch.cluster[0] or launch.cooperative

cdef inline bytes slot_bytes(Launch* launch):
    return (<char*>launch.slots)[:launch.count * sizeof(unsigned long long)]

cdef inline int copy_direction(bint to_host, bint from_host) noexcept:
    if from_host:
        return HOST_TO_HOST if to_host else HOST_TO_DEVICE
    return DEVICE_TO_HOST if to_host else DEVICE_TO_DEVICE

ctypedef int (*LaunchFn)(
    size_t, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int,
    unsigned int, size_t, void**, void**) noexcept nogil
# Integer arguments travel in registers, where a callee ignores those that it does not take.
ctypedef size_t Word
ctypedef int (*WordFn)(Word, Word, Word, Word, Word) noexcept nogil
ctypedef int (*GetCurrentFn)(size_t*) noexcept nogil
ctypedef int (*SetCurrentFn)(size_t) noexcept nogil
ctypedef int (*ExchangeModeFn)(int*) noexcept nogil

cdef extern from "sched.h" nogil:
    int sched_yield()

cdef extern from "Python.h":
    void* current_interpreter "PyInterpreterState_Get"()
    void* first_thread "PyInterpreterState_ThreadHead"(void*)
    void* next_thread "PyThreadState_Next"(void*)

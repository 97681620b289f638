# The C signatures that NativeCalls documents.
cdef enum:
    MAX_PARAMS = 256
    RELAXED_CAPTURE = 2

ctypedef unsigned long long Slots[MAX_PARAMS]
ctypedef void* SlotPointers[MAX_PARAMS]

cdef struct Launch:
    size_t kernel
    unsigned int grid[3]
    unsigned int block[3]
    unsigned int shared
    unsigned int count
    unsigned long long* slots

ctypedef int (*LaunchFn)(
    size_t, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int,
    unsigned int, size_t, void**, void**) noexcept nogil
# Integer arguments travel in registers, where a callee ignores those that it does not take.
ctypedef int (*WordFn)(size_t, size_t, size_t, size_t, size_t) noexcept nogil
ctypedef int (*GetCurrentFn)(size_t*) noexcept nogil
ctypedef int (*SetCurrentFn)(size_t) noexcept nogil
ctypedef int (*ExchangeModeFn)(int*) noexcept nogil

cdef extern from "sched.h" nogil:
    int sched_yield()

cdef extern from "Python.h":
    void* current_interpreter "PyInterpreterState_Get"()
    void* first_thread "PyInterpreterState_ThreadHead"(void*)
    void* next_thread "PyThreadState_Next"(void*)

from infinirt_core.plugin._threads.posix cimport ThreadBody
from infinirt_core.plugin._threads.structs cimport Counter

cdef size_t now() noexcept nogil
cdef bint start_thread(ThreadBody body, void* argument) noexcept nogil
cdef void leave_core(size_t core) noexcept nogil
cdef void counter_init(Counter* counter) noexcept nogil
cdef size_t counter_value(Counter* counter) noexcept nogil
cdef size_t counter_advance(Counter* counter) noexcept nogil
cdef bint counter_await(Counter* counter, size_t target, size_t nanoseconds) noexcept nogil

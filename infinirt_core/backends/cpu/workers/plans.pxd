from infinirt_core.backends.cpu.workers.structs cimport Plan

cdef int replay(Plan* plan, size_t ticket, unsigned long long* staged) noexcept nogil

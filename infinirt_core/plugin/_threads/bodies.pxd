from infinirt_core.plugin._threads.structs cimport Function, Task

cdef Function COPY, COPY_UNCACHED, FILL, HOST, STRIDED

cdef void describe(Task* task, Function* function, size_t units) noexcept nogil
cdef void describe_bytes(Task* task, Function* function, size_t dst, size_t source, size_t nbytes) noexcept nogil
cdef void describe_launch(Task* task, Function* function, unsigned int* geometry) noexcept nogil

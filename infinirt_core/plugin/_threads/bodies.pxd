from infinirt_core.plugin._threads.structs cimport Function, Task

# An index for each of `MAX_RANK` axes.
ctypedef long long Position[16]

cdef Function COPY, COPY_UNCACHED, ELEMENT_FILL, FILL, HOST, STRIDED

cdef void repeat_word(char* dst, unsigned long long word, size_t nbytes) noexcept nogil
cdef void describe(Task* task, Function* function, size_t units) noexcept nogil
cdef void describe_bytes(Task* task, Function* function, size_t dst, size_t source, size_t nbytes) noexcept nogil
cdef void describe_launch(Task* task, Function* function, unsigned int* geometry) noexcept nogil

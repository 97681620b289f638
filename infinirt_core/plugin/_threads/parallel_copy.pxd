cpdef int copy_bytes(size_t dst, size_t src, size_t nbytes, bint uncached) except -1
cdef int expect_copy(size_t nbytes) except -1

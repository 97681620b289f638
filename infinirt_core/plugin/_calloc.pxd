from libc.stdlib cimport calloc


# `count` items, all zero, for `free` to release. The spare one keeps an empty array from being NULL.
cdef inline void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError()
    return memory

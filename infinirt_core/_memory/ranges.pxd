cimport cython


@cython.final
cdef class FreeRanges:
    # The size of the free range that starts at each address, and the start of the one that ends at each.
    cdef dict size_at, start_before
    # For each size that some free range has, their starts. `sizes` holds those sizes in order.
    cdef dict starts_of
    cdef list sizes
    # The size of each segment, by its start. Ranges are never joined across segments.
    cdef readonly dict segments

    cpdef size_t take(self, size_t size) except? 0
    cpdef int give_back(self, size_t start, size_t size) except -1
    cdef int insert(self, start, size) except -1
    cdef size_t remove(self, start) except 0

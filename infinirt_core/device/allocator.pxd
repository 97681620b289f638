cimport cython
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.resource cimport Resource

cdef enum:
    SMALL_CLASSES = 129


@cython.final
cdef class Shelf:
    cdef size_t* addresses
    cdef size_t size, count, blocks

    cdef int make_room(self) except -1
    cpdef put(self, size_t address)
    cpdef size_t pop(self) except? 0


@cython.final
cdef class Pool:
    cdef readonly Driver driver
    cdef readonly bint host
    cdef readonly size_t in_use, cached, peak
    cdef size_t draining, budget, quarantined
    cdef dict shelves, sizes
    cdef list addresses, quarantine
    cdef void* small[SMALL_CLASSES]

    cdef Block take(self, size_t nbytes)
    cdef Shelf shelf(self, size_t size)


@cython.final
cdef class Block(Resource):
    cdef void* pool
    cdef void* shelf
    cdef readonly size_t address, size
    cdef bint abandoned
    cdef public bint exported

    cdef void abandon(self) noexcept

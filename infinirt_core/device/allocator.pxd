cimport cython
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.resource cimport Resource


@cython.final
cdef class Pool:
    cdef readonly Driver driver
    cdef readonly bint host
    cdef readonly size_t in_use, cached, peak
    cdef size_t draining, budget
    cdef dict shelves, sizes
    cdef list addresses

    cdef Block take(self, size_t nbytes)


@cython.final
cdef class Block(Resource):
    cdef void* pool
    cdef void* shelf
    cdef size_t address, size
    cdef bint abandoned

    cdef void lend(self, Pool pool, list shelf, size_t address, size_t size) noexcept
    cdef void abandon(self) noexcept

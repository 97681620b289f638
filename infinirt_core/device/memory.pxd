cimport cython
from infinirt_core.device.allocator cimport Block, Pool
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport _captures, current_observers
from infinirt_core.device.resource cimport Owner, Resource


cdef class Memory(Owner):
    cdef readonly Driver driver
    cdef readonly size_t address, nbytes
    cdef readonly bint host, readonly
    cdef public bint is_pinned_down
    cdef bint is_kept
    cdef readonly Py_ssize_t views
    cdef object __weakref__

    cdef void adopt(
        self, Driver driver, Resource resource, size_t address, size_t nbytes, bint host) noexcept
    cpdef tuple export(self)
    cpdef close(self)


cdef class Region:
    cdef readonly Memory _memory
    cdef readonly size_t _address, _low, _high
    cdef readonly object _dtype
    cdef readonly size_t nbytes
    cdef readonly bint is_contiguous

    cdef void _cover(self, Memory memory, size_t address, size_t nbytes) noexcept
    cpdef int _admit(self, Driver driver, bint writes) except -1


cpdef Memory allocate(Pool pool, size_t nbytes)
cpdef Memory borrow(Driver driver, lender, size_t address, size_t nbytes, bint host, bint readonly)

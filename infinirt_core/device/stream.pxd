cimport cython
from infinirt_core.device.checks cimport as_int, wrong_type
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.event cimport Event
from infinirt_core.device.kernel cimport Kernel
from infinirt_core.device.memory cimport Region
from infinirt_core.device.queue cimport Queue, current_observers, deadline_after
from infinirt_core.device.resource cimport Handle
from infinirt_core.device.tensor cimport TensorView
from infinirt_core.device.staging cimport download_dense, upload_dense


@cython.final
cdef class Stream:
    cdef Queue _queue
    cdef Handle _claim

    cpdef Queue _use(self)
    cdef int _launch(self, kernel, grid, block, tuple args, shared) except -1
    cdef bint _copy_bytes(self, Region dst, Region src, size_t nbytes) except -1
    cdef bint _fill_bytes(self, Region dst, int byte, size_t nbytes) except -1
    cdef int _synchronize(self, timeout) except -1
    cdef int _waited(self) except -1


cpdef Stream as_stream(value)
cpdef Event as_event(value)

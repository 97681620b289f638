cimport cython
from infinirt_core.device.abi cimport MAX_PARAMS, Launch
from infinirt_core.device.checks cimport as_int, wrong_type
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.memory cimport Region
from infinirt_core.device.queue cimport Queue
from infinirt_core.device.resource cimport Owner

cdef enum Kind:
    READS = 1
    WRITES = 2
    READS_AND_WRITES = 3
    ANYWHERE = 4
    INTEGER
    FLOAT32
    FLOAT64
    OTHER_SCALAR

cdef struct Slot:
    Kind kind
    long long lowest, highest


@cython.final
cdef class Kernel:
    cdef readonly str name
    cdef readonly tuple params
    cdef readonly object _info
    cdef readonly Owner _module
    cdef Driver _driver
    cdef tuple _labels
    cdef size_t _handle
    cdef unsigned int _max_threads, _max_shared
    cdef Slot* _slots

    cdef int _enqueue(self, Queue queue, grid, block, tuple args, shared) except -1
    cdef int _set_geometry(self, Launch* launch, grid, block, shared) except -1
    cdef int _pack(self, Py_ssize_t index, value, unsigned long long* bits) except -1
    cdef int _enqueue_slowly(self, Queue queue, Launch* launch, tuple args) except -1
    cdef size_t _raw_address(self, Py_ssize_t index, value) except? 0
    cdef _describe(self, Launch* launch, tuple args)

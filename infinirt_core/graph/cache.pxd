cimport cython
from infinirt_core.device.memory cimport Region
from infinirt_core.device.stream cimport Stream
from infinirt_core.device.tensor cimport TensorView
from infinirt_core.graph.entry cimport Entry

cdef enum Role:
    COPIED
    PADDED
    STATIC
    PARAM


cdef class Graphed:
    cdef object _function, _signature, _pad, _static, _params, _whole, _pool, _lock, _entries, _max_bytes
    cdef tuple _names, _roles, _buckets
    cdef bint _reuse_outputs
    cdef Py_ssize_t _arity, _limit, _captures, _replays, _eager, _evictions
    cdef dict __dict__

    cdef object _call(self, tuple args, tuple names, tuple roles, tuple keywords)

cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._graphed.call cimport Call, Role, new_call
from infinirt_core._graphed.entry cimport Entry, Variant
from infinirt_core._graphed.guards cimport Guard


cdef class Graphed:
    cdef object _signature, _pad, _static, _params, _lock, _acquire, _release, _cache, _misses
    # The function alone in a tuple, as its guards take it.
    cdef tuple _function
    # The names and roles of the positional parameters.
    cdef tuple _names, _roles, _buckets
    # The cache's own table.
    cdef dict _variants
    cdef bint _reuse_outputs
    # How many arguments a call needs to skip binding, or -1.
    cdef Py_ssize_t _arity
    cdef unsigned long long _calls, _replays
    cdef dict __dict__

    cdef object _call(self, Call call)
    cdef Entry _find(self, Call call)

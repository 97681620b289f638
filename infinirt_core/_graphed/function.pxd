cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._graphed.call cimport Call, Role, new_call
from infinirt_core._graphed.entry cimport Entry, Variant
from infinirt_core._graphed.guards cimport Guard


cdef class Graphed:
    cdef object _signature, _buckets, _tally, _static, _params, _lock, _acquire, _release, _cache, _misses
    # The function alone in a tuple, as its guards take it.
    cdef tuple _function
    # The names and roles of the positional parameters.
    cdef tuple _names, _roles
    # The cache's own table.
    cdef dict _variants
    cdef bint _reuse_outputs
    # How many arguments a call needs to skip binding, or -1.
    cdef Py_ssize_t _arity
    cdef unsigned long long _calls, _replays
    cdef object _options
    # What takes the calls of a function that computes with another library, and whether that is still to be settled.
    cdef object _library_calls
    cdef bint _is_undecided
    cdef dict __dict__

    cdef Call _as_given(self, tuple args, dict kwargs)
    cdef object _call_library(self, tuple args, dict kwargs)
    cdef object _call(self, Call call)
    cdef Call _bound(self, tuple args, dict kwargs)
    cdef Variant _find(self, Call call)
    cdef Variant _match(self, key, Call call)

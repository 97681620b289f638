cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._engine.lock cimport Lock
from infinirt_core._graphed.arguments.call cimport Call, Role, new_call
from infinirt_core._graphed.arguments.pytree cimport Leaves
from infinirt_core._graphed.arrays cimport Arrays, LibraryArrays
from infinirt_core._graphed.replay cimport Entry, Transfer, CachedGraph
from infinirt_core._graphed.state.guards cimport Guard, Verdict
from infinirt_core._graphed.state.observe cimport Observation, observation_here


cdef class Lookup:
    cdef readonly object function, cache, budget, buckets
    # The callable for a plain call, and a token for the memory that the graphs may share with other functions'.
    cdef public object plain, memory_owner
    cdef readonly Lock lock
    cdef object _signature, _static, _params
    # The names and roles of the positional parameters.
    cdef tuple _names, _roles
    # Whether the function cannot tell how its arguments were passed.
    cdef bint _is_indifferent
    # The cache's table of variants by key, held here to save an attribute lookup.
    cdef dict _variants
    # The `Use` of each class of objects among the arguments.
    cdef readonly dict uses
    # The library that the function computes with, once that is known, and whether our own capture serves it better.
    cdef public LibraryArrays library_arrays
    cdef public bint prefers_own
    # Whether the function's kernels need dense copies of strided arguments. None until a call has had one.
    cdef public object makes_dense
    cdef readonly unsigned long long calls, replays
    # Counts of plain calls: since the last replay, still to make with no lookup, and so made but not yet tallied.
    cdef public unsigned long long misses, skips, skipped
    # The thread that called last, and how many more calls it must make before it counts as the only caller.
    cdef unsigned long caller
    cdef readonly int calls_until_alone

    cpdef object call(self, tuple args, dict kwargs)
    cpdef Call bind(self, tuple args, dict kwargs)
    cpdef bint admit(self, Call call) except -1
    cdef Arrays _family_of(self, Call call)
    cpdef list matching(self, dict variants, Call call)
    cdef list _matching(self, dict variants, Call call)
    cpdef object serve(self, Call call)
    cpdef object replay(self, Entry entry, Call call)
    cpdef object counted(self, result)

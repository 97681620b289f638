cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._graphed.pytree cimport Leaves, new_leaves
from infinirt_core._memory.region cimport Region

cpdef enum Role:
    COPIED
    PADDED
    STATIC
    PARAM


@cython.final
cdef class Call:
    # The arguments, with keyword ones last; each one's name and role; and the keywords.
    cdef readonly tuple args, names, roles, keywords
    cdef readonly Leaves leaves
    cdef readonly Stream stream
    # The leaves' tensors as ours. `ends` has, for each argument, how many of them lie in it or before it.
    cdef readonly list tensors, ends
    # The values of the `Param`s, if there are any.
    cdef readonly dict values
    # The length of the padded tensors, or -1 if there is none, and what it is rounded up to, or zero.
    cdef readonly Py_ssize_t rows, bucket
    # What tells its graphs from others, short of their guards. None for a call that no graph can serve.
    cdef readonly tuple key
    # Why there is no key.
    cdef readonly str obstacle

    cdef int take_apart(self) except -1
    cdef int choose_stream(self) except -1
    cdef int extend_key(self, tuple buckets) except -1
    cdef int make_key(self, tuple buckets) except -1


cdef Call new_call(tuple args, tuple names, tuple roles, tuple keywords)

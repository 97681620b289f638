cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._graphed.pytree cimport Leaves, new_leaves
from infinirt_core._memory.region cimport Region

cpdef enum Role:
    COPIED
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
    # Its `Fit`, if the function has buckets, and that one's lengths.
    cdef object _fit
    cdef readonly tuple lengths
    # What tells its graphs from others, short of their guards. None if its tensors are not for a graph.
    cdef readonly tuple key
    # The places and strides of the tensors that are not contiguous, if there are any.
    cdef readonly tuple strides
    # Why no graph can serve it, or nothing.
    cdef readonly str obstacle

    cdef int take_apart(self) except -1
    cdef int choose_stream(self) except -1
    cpdef fit_to(self, buckets, tuple shapes)
    cdef tuple exact_key(self)
    cdef int make_key(self, buckets) except -1


cdef Call new_call(tuple args, tuple names, tuple roles, tuple keywords)

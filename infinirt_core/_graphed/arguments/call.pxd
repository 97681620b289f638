cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._graphed.arguments.pytree cimport Leaves, new_leaves, rebuilt
from infinirt_core._graphed.state.kinds cimport id_of

cpdef enum Role:
    INPUT
    # An input that `dims` or `pad` names.
    PADDED
    STATIC
    PARAM


@cython.final
cdef class Call:
    # How much of its leaves' key describes the arguments. `admit` adds the rest.
    cdef Py_ssize_t key_length
    # The arguments, with keyword ones last; each one's name and role; and the keywords.
    cdef readonly tuple args, names, roles, keywords
    cdef readonly Leaves leaves
    # Each of the leaves' arrays once, and if one is there twice, the index here of each leaf.
    cdef readonly list arrays, places
    # The values of the `Param`s, if there are any.
    cdef readonly dict values

    # The rest is filled in by the `Arrays` that serve the call, and by the engine.
    cdef public object family
    cdef public Stream stream
    # Whether the function gets dense copies of its strided arguments.
    cdef public bint makes_dense
    # Our views of the arrays, and if those are a library's, the kind of each.
    cdef public list tensors, kinds
    # The device or the library's settings.
    cdef public object context
    # What tells its graphs from others, short of their guards, and with buckets, its copies from others.
    cdef public tuple key
    cdef public object plan_key
    cdef object _fit

    cdef int take_apart(self, function, dict uses) except -1


cdef Call new_call(tuple args, tuple names, tuple roles, tuple keywords)

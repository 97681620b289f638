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
    # The length of the part of `leaves.key` that describes the arguments. `admit` appends the rest.
    cdef Py_ssize_t key_length
    # The arguments, with keyword ones last; each one's name and role; and the keywords.
    cdef readonly tuple args, names, roles, keywords
    cdef readonly Leaves leaves
    # The distinct arrays. If one is passed twice, `places` has each leaf's index among them, and is otherwise None.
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
    # The part of the key that stands for the device, or for the library's settings.
    cdef public object context
    # The cache key, and with buckets, the key of the `Transfer` for the call's real lengths.
    cdef public tuple key
    cdef public object plan_key
    cdef object _fit

    cdef int take_apart(self, function, dict uses) except -1


cdef Call new_call(tuple args, tuple names, tuple roles, tuple keywords)

cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._graphed.state.kinds cimport Kind, frozen, has_attributes, id_of, is_constant, kind_of, native_base

# How an argument is passed, if its class is not a plain record: used in place, or copied as an input.
cpdef enum Use:
    IN_PLACE
    # In place, until a plain call has shown whether their tensors are written.
    ON_TRIAL
    COPIED


@cython.final
cdef class Leaves:
    # The part of the cache key that describes the structure, the types and the constants.
    cdef readonly list key
    cdef readonly list tensors
    # The objects that are used in place, and so are guarded, and those among them whose `Use` is `ON_TRIAL`.
    cdef readonly list roots, on_trial
    # The first stream.
    cdef readonly Stream stream
    # The mutable containers, each with its number, by its id. None while there is none.
    cdef readonly dict containers
    cdef readonly bint has_own_tensors, has_foreign_tensors, has_other_arrays
    # An optional predicate for the values that are state, whatever their kind.
    cdef object is_state
    # Each class's `Use`. If this is None, or while `copies_objects`, every object with tensors is taken apart.
    cdef dict uses
    cdef bint copies_objects
    # If not None, `parts` collects each value and the indices of its tensors, by path. `path` is the current path.
    cdef dict parts
    cdef tuple path
    cdef int depth

    cdef int add(self, value) except -1
    cdef int add_in_place(self, value) except -1
    cdef int add_part(self, step, value) except -1
    cdef int add_container(self, value, Kind kind) except -1
    cdef bint is_copied(self, value) except -1


cdef Leaves new_leaves(dict uses)
cpdef rebuilt(value, dict made)

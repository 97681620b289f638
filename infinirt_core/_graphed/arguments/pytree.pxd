cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._graphed.state.kinds cimport Kind, frozen, has_attributes, id_of, is_constant, kind_of, native_base

# What is done with the objects of a class that is no record.
cpdef enum Use:
    IN_PLACE
    # In place, until a plain call has shown whether their tensors are written.
    ON_TRIAL
    COPIED


@cython.final
cdef class Leaves:
    # All that was found, apart from the tensors and the roots.
    cdef readonly list key
    cdef readonly list tensors
    # What is used in place, and so is followed by a guard, and those of them that are on trial.
    cdef readonly list roots, on_trial
    # The first stream.
    cdef readonly Stream stream
    # The mutable containers, each with its number, by its id. None while there is none.
    cdef readonly dict containers
    cdef readonly bint has_own_tensors, has_foreign_tensors, has_other_arrays
    # Says whether a value is state, whatever its kind. It may be None.
    cdef object is_state
    # Each class's `Use`. Without them, and while `copies_objects`, every object with tensors is taken apart.
    cdef dict uses
    cdef bint copies_objects
    # Unless it is None, it gets each value and the places of its tensors, by its path. `path` is the current one.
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

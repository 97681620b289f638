cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView

cpdef enum Kind:
    # Immutable, and told apart by `frozen`.
    VALUE
    # Told apart by identity: our own objects, such as kernels, and threads' primitives.
    HANDLE
    # As a handle, where a function names it. In an argument it is refused.
    SERVICE
    TENSOR
    BUFFER
    # Another library's array, and one whose bytes Python can read.
    FOREIGN
    HOST_ARRAY
    SEQUENCE
    MAPPING
    SET
    # All its state is in its attributes.
    OBJECT
    # A function, method, class or module.
    CODE
    UNKNOWN
    # Of a class only: its instances are values unless they have attributes.
    ANNOTATED_VALUE


@cython.final
cdef class Leaves:
    # All that was found, apart from the tensors and the roots.
    cdef readonly list key
    cdef readonly list tensors
    # What is used in place, and so is followed by a guard.
    cdef readonly list roots
    # The first stream.
    cdef readonly Stream stream
    # The mutable containers, each with its number, by its id. None while there is none.
    cdef readonly dict containers
    cdef readonly bint has_foreign_tensors, has_host_arrays
    # The ids of objects that count as constants.
    cdef object constants
    # Picks the objects and arrays that are used in place wherever they are found, if any are.
    cdef public object stays_in_place
    # Unless it is None, it gets each value and the places of its tensors, by its path. `path` is the current one.
    cdef public dict parts
    cdef tuple path

    cpdef int add(self, value) except -1
    cpdef int add_in_place(self, value) except -1
    cdef int add_part(self, step, value) except -1
    cdef int add_container(self, value, Kind kind) except -1


cpdef Kind kind_of(value) except *
cpdef frozen(value)
cdef Leaves new_leaves()

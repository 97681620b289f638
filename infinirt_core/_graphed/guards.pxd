cimport cython
from cpython.object cimport PyObject
from infinirt_core._graphed.pytree cimport frozen
from infinirt_core._memory.allocation cimport Allocation
from infinirt_core._memory.layout cimport Layout, TensorRegion
from infinirt_core._memory.region cimport Region

cdef extern from "Python.h":
    PyObject* cell_contents "PyCell_GET"(object)
    PyObject* closure_of "PyFunction_GET_CLOSURE"(object)
    PyObject* globals_of "PyFunction_GET_GLOBALS"(object)
    PyObject* class_dict "infinirt_class_dict"(object)

cdef extern from *:
    """
    #define infinirt_class_dict(cls) (((PyTypeObject*)(cls))->tp_dict)
    """

# How a check gets its value from its parent's.
cpdef enum Reach:
    ATTRIBUTE
    OWN_ATTRIBUTE
    CLASS_ATTRIBUTE
    CELL
    GLOBAL
    REFERENT
    # The value is the step itself.
    CONSTANT


cdef class Check:
    cdef public Reach reach
    cdef public object step
    cdef object expected

    cdef bint holds(self, value) except -1


cdef class Equal(Check):
    cdef object key

    cdef bint holds(self, value) except -1


cdef class Fingerprint(Check):
    cdef object function

    cdef bint holds(self, value) except -1


cdef class SameView(Check):
    cdef Allocation allocation
    cdef size_t offset, nbytes
    cdef Layout layout

    cdef bint holds(self, value) except -1


cdef class Alike(Check):
    # The value's id, or zero if another value that is alike will do.
    cdef public size_t identity
    # How many attributes of its own it has, or -1 if they are not counted.
    cdef public Py_ssize_t attribute_count
    # The checks of its items, in order, and of what else it leads to. A mapping's keys and values alternate.
    cdef public list items, parts

    cdef bint holds(self, value) except -1
    cdef bint items_hold(self, value) except -1


@cython.final
cdef class Guard:
    cdef list checks

    cpdef bint holds(self, function, list roots) except -1

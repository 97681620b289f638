cimport cython
from cpython.object cimport PyObject
from infinirt_core._graphed.state.guards cimport Guard, Node, Read, Via, fetch, path_to
from infinirt_core._graphed.state.kinds cimport (
    Kind, has_attributes, id_of, is_constant, is_iterator, is_mutable_class, is_own_module, is_pythons, is_same,
    kind_of, native_base, slot_for, SLOTS,
)

cdef extern from *:
    """
    #define infinirt_find_in_class(cls, name) _PyType_Lookup((PyTypeObject*)(cls), name)
    #define infinirt_is_interned(value) (PyUnicode_CheckExact(value) && PyUnicode_CHECK_INTERNED(value))
    #define infinirt_may_be_equal(first, second) (!(infinirt_is_interned(first) && infinirt_is_interned(second)))
    """
    # Of two objects that are not one.
    bint may_be_equal "infinirt_may_be_equal"(object, object)
    PyObject* find_in_class "infinirt_find_in_class"(object, object)

# How far a use of a value reaches into it.
cdef enum Depth:
    # Its own items, as a loop takes them.
    SHALLOW
    # All that lies in plain containers, as a native function may read it.
    CONTAINERS
    # Objects' attributes too.
    OBJECTS
    # As far, by infinirt, which takes any library's array in place.
    OWN


cdef class Reads:
    # The node of each object that existed before the call and that it has reached, by the object's id.
    cdef dict nodes
    # The node that was last found for each slot, and a bit for each of 64 parts of it that any known object is in.
    cdef void* recent[SLOTS]
    cdef unsigned long long present[SLOTS]
    cdef list roots, anchors
    # The arrays among those objects, ours and other libraries'.
    cdef readonly list arrays
    # The ids of the arrays and containers that stand for the caller's.
    cdef set inputs
    cdef bint host_is_device
    # The rest of each frozen path by its first name; the frozen objects by their ids; and the frozen attributes.
    cdef dict frozen_paths, frozen
    cdef set frozen_places
    # Set once a value that it read is seen to have been changed by other code.
    cdef readonly str change
    # What gets each use of an array's reported attributes.
    cdef public object on_attribute

    cdef int refuse(self, str reason) except -1
    cdef int meet(self, Node node) except -1
    cdef Node node_of(self, value)
    cdef Node add_node(self, value, Node parent, step)
    cdef Node anchor(self, value, step)
    cdef object know(self, value, Node parent, step)
    cdef Read read(self, Node node, Via via, key, label, step)
    cdef Node attributes_node(self, Node node)
    cdef Node know_class(self, cls)
    cdef object read_class_attribute(self, cls, name)
    cdef int read_attribute(self, value, name) except -1
    cdef bint is_reported(self, value, name, bint is_write) except -1
    cdef int read_descriptor(self, value, Node node, descriptor, name) except -1
    cdef int read_variable(self, Node holder, Via via, key, name) except -1
    cdef bint is_key(self, key, int depth) except -1
    cdef int read_item(self, value, key) except -1
    cdef int read_length(self, value) except -1
    cdef list read_items(self, Node node)
    cdef int consume(self, value, Depth depth) except -1
    cdef int consume_one(self, value, Depth depth, list pending) except -1
    cdef int pin(self, value) except -1
    cdef int freeze(self, name, value) except -1
    cpdef str path_of(self, value)

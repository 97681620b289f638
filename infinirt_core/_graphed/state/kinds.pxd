cimport cython

cdef extern from "Python.h":
    int has_buffer_protocol "PyObject_CheckBuffer"(object)
    int is_iterator "PyIter_Check"(object)

cdef extern from *:
    """
    #define infinirt_traversal_of(cls) ((void*)((PyTypeObject*)(cls))->tp_traverse)
    #define infinirt_is_mutable(cls) (!(((PyTypeObject*)(cls))->tp_flags & Py_TPFLAGS_IMMUTABLETYPE))
    #define infinirt_has_attributes(cls) (((PyTypeObject*)(cls))->tp_dictoffset != 0)
    """
    void* traversal_of "infinirt_traversal_of"(object)
    bint is_mutable_class "infinirt_is_mutable"(object)
    bint has_attributes "infinirt_has_attributes"(object)

cdef enum:
    # The slots of a cache that goes by addresses.
    SLOTS = 4096

cpdef enum Kind:
    RAISES = -1
    # Immutable, and compared by value.
    CONSTANT
    # Python's containers, and their subclasses.
    TUPLE
    LIST
    DICT
    SET
    DEQUE
    # An object with all its state in its attributes.
    OBJECT
    # An object that holds a few fixed parts, as a bound method does.
    WRAPPER
    FUNCTION
    CELL
    # Our own tensor or buffer.
    REGION
    # Another library's array, and one that is used in place wherever it is found.
    ARRAY
    WEIGHT
    # The remaining kinds are told by their identity.
    CLASS
    MODULE
    # One of infinirt's own objects, such as a stream.
    HANDLE
    # An object whose bytes can be read and written, as a NumPy array's can.
    HOST_ARRAY
    # An array of a library that has no plugin.
    UNKNOWN_ARRAY
    # Any other object whose class was written in C.
    NATIVE


cdef inline object id_of(object value):
    return <size_t><void*>value


cdef inline size_t slot_for(object value) noexcept:
    return (<size_t><void*>value >> 4 ^ <size_t><void*>value >> 16) & (SLOTS - 1)


cpdef Kind kind_of(value) except Kind.RAISES
cpdef native_base(cls)
cpdef bint is_own_module(name) except -1
cpdef bint is_pythons(module) except -1
cpdef bint is_constant(value, int depth) except -1
cpdef frozen(value)
cdef bint is_same(first, second) except -1

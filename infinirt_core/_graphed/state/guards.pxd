cimport cython
from cpython.object cimport PyObject
from infinirt_core._graph.collector cimport pause_collector, resume_collector
from infinirt_core._graphed.state.kinds cimport Kind, id_of, is_same, kind_of
from infinirt_core._interop.dlpack_abi cimport DLTensor
from infinirt_core._interop.exchange cimport DLPackExchangeAPI, exchange_of
from infinirt_core._memory.layout cimport TensorRegion
from infinirt_core._memory.region cimport Region

cdef extern from "Python.h":
    PyObject* cell_contents "PyCell_GET"(object)
    PyObject* defaults_of "PyFunction_GET_DEFAULTS"(object)
    PyObject* keyword_defaults_of "PyFunction_GET_KW_DEFAULTS"(object)
    PyObject* code_of "PyFunction_GET_CODE"(object)
    PyObject* look_up "PyDict_GetItemWithError"(object, object) except? NULL
    PyObject** items_of "PySequence_Fast_ITEMS"(object)
    Py_ssize_t size_of "Py_SIZE"(object)
    Py_ssize_t dict_size "PyDict_GET_SIZE"(object)
    object attributes_of "PyObject_GenericGetDict"(object, void*)

cdef extern from *:
    """
    #define infinirt_class_dict(cls) (((PyTypeObject*)(cls))->tp_dict)
    #define infinirt_mro_of(cls) (((PyTypeObject*)(cls))->tp_mro)
    #define infinirt_is_descriptor(value) (Py_TYPE(value)->tp_descr_get != NULL)
    #define infinirt_get(descriptor, owner) (Py_TYPE(descriptor)->tp_descr_get(descriptor, owner, NULL))
    #define infinirt_describe(api, array, tensor) ((api)->dltensor_from_py_object_no_sync(array, tensor) && (PyErr_Clear(), 1))
    #if PY_VERSION_HEX >= 0x030C0000
    #define infinirt_add_dict_watcher(callback) PyDict_AddWatcher((PyDict_WatchCallback)(callback))
    #else
    #define infinirt_add_dict_watcher(callback) ((void)(callback), -1)
    #define PyDict_Watch(watcher, dict) (-1)
    #endif
    """
    PyObject* class_dict "infinirt_class_dict"(object)
    PyObject* mro_of "infinirt_mro_of"(object)
    bint is_descriptor "infinirt_is_descriptor"(object)
    object get_through "infinirt_get"(object, object)
    # This clears the error in C, since a `try` would cost as much as the quick check itself.
    bint describe_or_clear "infinirt_describe"(DLPackExchangeAPI*, object, DLTensor*)
    int add_dict_watcher "infinirt_add_dict_watcher"(void*) except *
    int watch_dict "PyDict_Watch"(int, object) except -1

cdef enum:
    COUNTERS = 16384
    # The words that describe an array of the highest rank.
    LAYOUT_WORDS = 36

# How a read gets a value from its owner.
cpdef enum Via:
    KEY
    INDEX
    LENGTH
    KEYS
    # A class's members that native code could call.
    CALLABLES
    ATTRIBUTES
    MRO
    MEMBER
    CONTENT
    CODE
    DEFAULTS
    KEYWORD_DEFAULTS
    # The rest may run Python code, so a guard makes these reads last, and requires the very same objects.
    GETTER
    CALL
    # All of a container's items, with a mapping's keys and values in turn.
    ITEMS
    # As a call, whose results are compared with `==`.
    FINGERPRINT

cpdef enum Verdict:
    RAISES = -1
    FAILS
    HOLDS
    # An object was replaced, perhaps by an equivalent one, so only the full `match` can tell.
    MOVED


@cython.final
cdef class Read:
    cdef Via via
    # `expected` is a constant or a `Node`, or for ITEMS a list of those.
    cdef object key, expected
    # The address of the value that the read last gave, and while the call is observed, that value.
    cdef void* last
    cdef object found
    # The read's name among its node's reads with the same `via`.
    cdef object label
    cdef bint is_written


@cython.final
cdef class Node:
    # While the call is observed: the object, and a copy of its contents from before the call wrote to it.
    cdef object value, original
    cdef object cls
    cdef Kind kind
    cdef list reads
    # The reads by their labels, if there are many, while the call is observed.
    cdef dict table
    # The node of the object's `__dict__`, and for a class, the names that were looked up in it.
    cdef Node own
    cdef set resolved
    # Whether only the very same object will do, which `holder` then keeps or refers to.
    cdef bint is_pinned, is_weak
    cdef object holder
    # An array's address, type and layout, as words.
    cdef bytes layout
    cdef DLPackExchangeAPI* exchange
    # How the call reached the object: from which node, by which read, and by what name or key.
    cdef Node parent
    cdef Read source
    cdef object step
    cdef bint is_frozen, is_read_whole, is_consumed
    # `bound` is the object that the node stands for in the match whose number is `visit`.
    cdef unsigned long long visit
    cdef void* bound
    # The index of the node's first word in its guard.
    cdef Py_ssize_t first_word

    cdef object held(self)
    cdef bint describe(self) except -1
    cdef bint fits(self, value) except -1
    cdef Py_ssize_t note_words(self, Word* words) except -1
    cdef Verdict recheck(self, value, list late) except Verdict.RAISES


# A word of memory, and what it held when its node last passed.
cdef struct Word:
    size_t* place
    size_t content

cdef struct ArrayCheck:
    void* array
    DLPackExchangeAPI* exchange
    long long* layout
    int length


@cython.final
cdef class Owned:
    cdef object owner
    cdef list steps


@cython.final
cdef class Guard:
    # The nodes of the function and of the arguments that are used in place, and those found elsewhere.
    cdef list roots, anchors
    # Every node that the roots and anchors lead to, parents first.
    cdef list nodes
    # The quick check is bound by cache misses, so it has flat arrays. `owners` has each word's node.
    cdef Word* words
    cdef void** owners
    cdef ArrayCheck* arrays
    # The places of the words that are no dict's counter, and then `word_count`.
    cdef int* others
    # How many changes all watched dicts had had when every word last held.
    cdef size_t change_count
    # `word_count` is -1 after a failed match.
    cdef Py_ssize_t word_count, array_count
    cdef unsigned long long visit
    # The ids of the objects of the last match.
    cdef readonly set taken
    # The node and the read, if any, at which the last match failed.
    cdef Node failed_node
    cdef Read failed_read

    cdef Verdict recheck(self, list roots) except Verdict.RAISES
    cpdef bint match(self, list roots) except -1
    cdef int lay_out(self) except -1
    cdef bint bind(self, expected, value, list pending, set taken) except -1


cdef object fetch(owner, Via via, key)
cdef str path_to(Node node, Read read)

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from infinirt_core._graphed.guards cimport Check
from infinirt_core._graphed.pytree cimport Kind, frozen, kind_of
from infinirt_core._interop.dlpack_abi cimport DLTensor
from infinirt_core._interop.exchange cimport DLPackExchangeAPI, exchange_of

cdef extern from "Python.h":
    Py_ssize_t dict_size "PyDict_GET_SIZE"(PyObject*)
    PyObject** items_of "PySequence_Fast_ITEMS"(PyObject*)
    bint is_dict "PyDict_Check"(PyObject*)
    PyObject* type_of "(PyObject*)Py_TYPE"(PyObject*)

cdef extern from *:
    """
    #if PY_VERSION_HEX >= 0x030C0000
    #define infinirt_add_dict_watcher(callback) PyDict_AddWatcher((PyDict_WatchCallback)(callback))
    #else
    #define infinirt_add_dict_watcher(callback) ((void)(callback), -1)
    #define PyDict_Watch(watcher, dict) (-1)
    #define PyDict_EVENT_DEALLOCATED 0
    #endif
    """
    int add_dict_watcher "infinirt_add_dict_watcher"(void*) except *
    int watch_dict "PyDict_Watch"(int, object) except -1
    int DICT_DEALLOCATED "PyDict_EVENT_DEALLOCATED"

cdef enum:
    MOST_AXES = 8


cdef class SameArray(Check):
    cdef DLPackExchangeAPI* exchange
    cdef readonly size_t address
    # Its device, rank and type.
    cdef DLTensor head
    cdef long shape[MOST_AXES]
    cdef long strides[MOST_AXES]

    cdef bint holds(self, value) except -1


cdef class Snapshot(Check):
    cdef size_t identity
    # Each container, then its items, a dict's keys and values in turn, and then a mark for its end.
    cdef list dicts, lists
    # The count of changes to watched dicts when its own were last seen to be unchanged.
    cdef unsigned long long checked_at
    # Each object below the root, and then its class.
    cdef list objects
    # What is left to other checks: each value with its path. And the path of each object, by its id.
    cdef readonly list others
    cdef readonly dict paths
    cdef readonly set classes
    # The checks of `others`, each with its value as its step.
    cdef public list parts
    cdef object library, is_object, unread, promised

    cdef bint holds(self, value) except -1
    cdef int add_object(self, value, str path) except -1
    cdef int add_container(self, container, str path, bint has_names) except -1
    cdef int add(self, value, str path) except -1

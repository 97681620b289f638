cimport cython
from infinirt_core._graphed.state.effects cimport Effects
from infinirt_core._graphed.state.guards cimport Node, Read, Via, code_of, fetch
from infinirt_core._graphed.state.kinds cimport Kind, has_attributes, id_of, is_own_module, is_pythons, kind_of, native_base
from infinirt_core._graphed.state.natives cimport Rule
from infinirt_core._graphed.state.reads cimport Depth, find_in_class


cdef class Calls(Effects):
    # Whether the call used one of infinirt's streams.
    cdef readonly bint uses_runtime
    # Whether it called an extension that has no plugin.
    cdef readonly bint uses_extensions
    # What gets each function of a library or an extension that is called, and its arguments.
    cdef public object on_native

    cdef int pause(self) except -1
    cdef int before_set_up(self, str what, bint may_wait) except -1
    cdef int before_extension(self, Rule rule) except -1
    cdef int call(self, function, list args, tuple keywords) except -1
    cdef int call_class(self, cls, list args) except -1
    cdef int call_native(self, function, Rule rule, list args, tuple keywords) except -1
    cdef int read_item(self, value, key) except -1
    cdef int read_module(self, name) except -1
    cdef int consume_all(self, list args, Depth depth) except -1
    cdef int call_cache(self, cache, list args, tuple keywords) except -1
    cdef int call_context(self, name, variable) except -1


cdef bint fills_on_lookup(container, key) except -1

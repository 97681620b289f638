cimport cython
from infinirt_core.device.abi cimport WordFn
from infinirt_core.device.kernel cimport Kernel
from infinirt_core.device.memory cimport Region
from infinirt_core.device.queue cimport Queue
from infinirt_core.graph.footprint cimport Footprint
from infinirt_core.graph.program cimport Program

cdef struct Use:
    unsigned long long* slot
    Py_ssize_t value, node

cdef struct Update:
    WordFn function
    size_t a, b, c
    bint is_due


@cython.final
cdef class Bindings:
    cdef readonly frozenset names
    cdef readonly bint is_aliased
    cdef dict places, writes
    cdef list examples
    cdef Footprint footprint
    cdef list written
    cdef unsigned long long* bits

    cdef int bind(self, Queue queue, dict values) except -1


cdef class PatchedProgram(Program):
    cdef Bindings bindings
    cdef Use* uses
    cdef Update* updates
    cdef Py_ssize_t use_count, node_count

    cpdef int run(self, Queue queue) except -1

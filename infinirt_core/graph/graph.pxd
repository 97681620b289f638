cimport cython
from infinirt_core.graph.executable cimport GraphExec


@cython.final
cdef class Graph:
    cdef object _recording
    cdef GraphExec _executable
    cdef bint _is_closed

    cpdef GraphExec _prepared(self)

cimport cython
from infinirt_core._engine.queue cimport queue_of
from infinirt_core._graph.record.capture cimport Capture
from infinirt_core._graph.recording cimport Recording
from infinirt_core._graph.replay.executable cimport Executable


@cython.final
cdef class GraphExec(Executable):
    pass


@cython.final
cdef class Graph:
    # None until its capture has ended well, and once it is closed.
    cdef public Recording _recording
    cdef GraphExec _executable
    cdef tuple _nodes
    cdef bint _is_closed

    cpdef Recording _use(self)
    cpdef GraphExec _prepared(self)


@cython.final
cdef class CaptureBlock(Capture):
    cdef Graph _graph

    cpdef Graph begin(self)
    cpdef Graph end(self)

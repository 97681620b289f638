cimport cython
from infinirt_core.device cimport resource
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport Queue, current_observers
from infinirt_core.device.stream cimport as_stream
from infinirt_core.graph.bindings cimport Bindings
from infinirt_core.graph.program cimport Program, Turnstile


@cython.final
cdef class GraphExec:
    cdef Driver _driver
    cdef Program _program
    cdef readonly object _recording, _plan
    cdef object _trial
    cdef Program _cautious
    cdef Bindings _bindings
    cdef list _parts
    cdef tuple _turnstiles
    cdef Py_ssize_t _aliased_launches
    cdef str _name, _verdict
    cdef unsigned long long _closings_seen

    cdef int _launch(self, stream, dict values) except -1
    cdef int _launch_in_turn(self, stream, Queue queue, dict values, Py_ssize_t passed) except -1
    cdef int _run(self, stream, Queue queue, dict values) except -1

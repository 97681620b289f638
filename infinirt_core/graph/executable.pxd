cimport cython
from infinirt_core.device cimport resource
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport Queue
from infinirt_core.device.stream cimport as_stream
from infinirt_core.graph.program cimport Program


@cython.final
cdef class GraphExec:
    cdef Driver _driver
    cdef Program _program
    cdef readonly object _recording, _plan
    cdef object _trial
    cdef str _name, _verdict
    cdef unsigned long long _closings_seen

    cdef int _launch(self, stream) except -1

cimport cython
from infinirt_core.device.abi cimport Launch
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.event cimport Event
from infinirt_core.device.queue cimport Queue
from infinirt_core.device.resource cimport Handle, Resource


@cython.final
cdef class Turnstile:
    cdef Event event
    cdef Queue last
    cdef object lock
    cdef Py_ssize_t depth

    cdef int enter(self, Queue queue) except -1
    cdef int leave(self, Queue queue) except -1


cdef class Program(Resource):
    cdef Handle native
    cdef object keep

    cpdef int run(self, Queue queue) except -1


cdef class EmulatedProgram(Program):
    cdef list ops
    cdef Launch* launches
    cdef Turnstile turnstile

    cpdef int run(self, Queue queue) except -1

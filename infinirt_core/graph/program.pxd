from infinirt_core.device.abi cimport Launch
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport Queue
from infinirt_core.device.resource cimport Handle, Resource


cdef class Program(Resource):
    cdef Handle native
    cdef object keep

    cpdef int run(self, Queue queue) except -1


cdef class EmulatedProgram(Program):
    cdef list ops
    cdef Launch* launches
    cdef Queue last_queue

    cpdef int run(self, Queue queue) except -1

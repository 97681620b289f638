cimport cython
from infinirt_core._engine.lifetimes cimport Handle, Resource
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport Work


cdef class Program(Resource):
    cdef Handle native
    # All that its nodes use.
    cdef object keep
    # Unique if the backend makes its launches take turns, and else zero.
    cdef unsigned long long number

    cpdef int run(self, Queue queue) except -1


cdef class EmulatedProgram(Program):
    cdef list works

    cpdef int run(self, Queue queue) except -1

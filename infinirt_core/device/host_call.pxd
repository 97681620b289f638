cimport cython
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.resource cimport Resource


@cython.final
cdef class HostCall(Resource):
    cdef void* owner
    cdef Driver driver
    cdef readonly object function
    cdef readonly tuple args

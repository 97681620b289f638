cimport cython
from infinirt_core._engine.checks cimport as_int, wrong_type
from infinirt_core._interop.dlpack_export cimport export, lend_address, place_of
from infinirt_core._memory.layout cimport TensorRegion


@cython.final
cdef class TensorView(TensorRegion):
    cdef TensorView _derived(self)


cdef long long read_slice(item, long long length, Py_ssize_t* start, Py_ssize_t* step) except -1

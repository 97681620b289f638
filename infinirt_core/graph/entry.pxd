cimport cython
from infinirt_core.device.allocator cimport Pool
from infinirt_core.device.queue cimport Queue
from infinirt_core.device.stream cimport Stream
from infinirt_core.device.tensor cimport TensorView, empty_like
from infinirt_core.graph.executable cimport GraphExec
from infinirt_core.graph.footprint cimport Footprint
from infinirt_core.graph.program cimport Turnstile


@cython.final
cdef class Entry:
    cdef readonly set blocks
    cdef GraphExec executable
    cdef Turnstile turnstile
    cdef Pool pool
    cdef size_t gather_kernel
    cdef list inputs, paddings, written, outputs
    cdef object result, whole
    cdef Footprint footprint
    cdef dict views
    cdef Py_ssize_t bucket

    cdef bint is_aliased(self, list tensors) except -1
    cdef object replay(self, Stream stream, list tensors, Py_ssize_t rows, dict values, bint reuse_outputs)

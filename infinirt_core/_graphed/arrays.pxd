cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._engine.queue cimport Queue
from infinirt_core._graphed.arguments.call cimport Call
from infinirt_core._memory.allocation cimport Allocation, allocate, borrow
from infinirt_core._memory.region cimport Region, address_of, byte_view
from infinirt_core._transfer.gather cimport copy_all
from infinirt_core._transfer.route cimport Transfers


cdef class Arrays:
    # The library's plugin, or None for our own tensors.
    cdef readonly object library
    # A graph serves only arguments whose addresses have the captured remainders modulo this.
    cdef readonly size_t alignment

    cpdef bint admit(self, Call call, list key) except -1
    cpdef tuple empty(self, Stream stream, kind, TensorView like)
    cpdef alias(self, base, TensorView view, kind, Py_ssize_t offset, TensorView like)
    cpdef publish(self, kind, array)
    cpdef int copy(self, Stream stream, list pairs) except -1


@cython.final
cdef class LibraryArrays(Arrays):
    cdef object describe_array, new_array, settings

    cdef TensorView view_of(self, tuple info)


cpdef TensorView view_over(Allocation allocation, Py_ssize_t offset, TensorView like, shape, strides)
cpdef Region span_of(Region view)

cimport cython
from infinirt_core.device.allocator cimport Pool
from infinirt_core.device.checks cimport as_int, wrong_type
from infinirt_core.device.memory cimport Memory, Region, allocate

cdef enum:
    RANKS = 16

cdef struct Layout:
    int rank
    long long itemsize
    long long shape[RANKS]
    long long strides[RANKS]


@cython.final
cdef class TensorView(Region):
    cdef Layout _at
    cdef tuple _shape

    cdef object _signature(self, bint any_rows)
    cdef TensorView _derived(self)
    cdef int _add_axis(self, long long length, long long stride) except -1
    cdef TensorView _settle(self, Memory memory, size_t address)


cpdef TensorView strided_view(Memory memory, size_t address, dtype, tuple shape, tuple strides)
cpdef TensorView new_tensor(Pool pool, shape, dtype)
cpdef TensorView empty_like(Pool pool, TensorView model)
cpdef TensorView reinterpret(Region region, dtype, shape)
cdef TensorView blank_view(dtype)
cdef long long read_slice(item, long long length, Py_ssize_t* start, Py_ssize_t* step) except -1
cpdef tuple dense_strides(tuple shape)
cdef long long make_dense(TensorView view) except -1

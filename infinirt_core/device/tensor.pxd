cimport cython
from infinirt_core.device.allocator cimport Pool
from infinirt_core.device.checks cimport as_int, as_size, wrong_type
from infinirt_core.device.memory cimport Memory, Region, allocate


@cython.final
cdef class TensorView(Region):
    cdef readonly tuple shape, strides

    cdef void _arrange(self, dtype, tuple shape, tuple strides) noexcept


cpdef TensorView strided_view(Memory memory, size_t address, dtype, tuple shape, tuple strides)
cpdef TensorView new_tensor(Pool pool, shape, dtype)
cpdef TensorView reinterpret(Region region, dtype, shape)
cdef tuple _as_shape(shape, size_t itemsize, Py_ssize_t size)
cpdef tuple dense_strides(tuple shape)
cpdef TensorView empty_like(Pool pool, TensorView model)

cimport cython


@cython.final
cdef class GraphedMethod:
    cdef readonly object __func__, __self__
    cdef object __weakref__

cimport cython


@cython.final
cdef class GraphedMethod:
    cdef readonly object __func__, __self__
    cdef object __weakref__


cdef class Bindable:
    pass

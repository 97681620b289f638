cimport cython

cdef unsigned long long closings


cdef class Resource:
    cdef unsigned long long epoch


@cython.final
cdef class Keep(Resource):
    cdef object payload


@cython.final
@cython.no_gc
cdef class Handle(Resource):
    cdef readonly size_t value
    cdef list sink
    cdef object entry


@cython.no_gc
cdef class Owner:
    cdef readonly Resource resource
    cdef public bint captured
    cdef readonly object label

    cpdef Resource use(self)
    cpdef close(self)

cimport cython

cdef unsigned long long closings


cdef class Resource:
    cdef readonly unsigned long long epoch


@cython.final
cdef class Keep(Resource):
    cdef readonly object payload


@cython.final
cdef class Handle(Resource):
    cdef readonly size_t value
    cdef void* sink
    cdef void* entry


cdef class Owner:
    cdef readonly Resource resource
    cdef public int captures
    cdef readonly object label

    cpdef Resource use(self)
    cpdef close(self)

cimport cython

cdef unsigned long long closings

cdef enum:
    SEVERAL_QUEUES = -1


cdef class Resource:
    # The batch of work that last took hold of it, or zero if none has.
    cdef readonly unsigned long long epoch
    # The number of the one queue whose work has held it: zero for none, or SEVERAL_QUEUES.
    cdef long long holder


@cython.final
cdef class Keep(Resource):
    cdef readonly object payload


@cython.final
cdef class Handle(Resource):
    cdef readonly size_t value
    cdef void* sink
    cdef void* entry


# A base class needs `no_gc` here too, or Cython gives its subclasses in other modules the collector's costs.
@cython.no_gc
cdef class Owner:
    # None once it is closed.
    cdef readonly Resource resource
    # Where its memory starts. Accesses count from here, so moving it moves them.
    cdef public size_t address
    # How many captures have recorded a use of it.
    cdef public int captures
    # Whether work must call `before_use` and `after_write`. The fast paths decline such an owner.
    cdef readonly bint needs_care
    cdef readonly object label

    cpdef Resource use(self)
    cpdef close(self)
    cdef int before_use(self, long long overwriting_queue) except -1
    cdef int after_write(self, queue) except -1


cdef Handle new_handle(size_t value, list sink, entry)

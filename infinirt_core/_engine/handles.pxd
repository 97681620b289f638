cimport cython
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Handle, new_handle


@cython.final
cdef class Handles:
    cdef Driver driver
    # Events that keep no time, and streams, that nothing uses and that can be given out again.
    cdef list spare_events, spare_streams
    # Pairs of a hook's name and what it is to destroy.
    cdef readonly list to_destroy, to_destroy_when_idle
    cdef bint is_destroying

    cpdef Handle own(self, str destroy, size_t value)
    cpdef Handle event(self, bint timing)
    cdef Handle stream(self, bint high_priority)
    cdef int destroy_dropped(self) except -1
    cdef int destroy(self, list pending) except -1

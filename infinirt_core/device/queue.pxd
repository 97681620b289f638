cimport cython
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.resource cimport Handle, Resource


@cython.final
cdef class Queue:
    cdef readonly Driver driver
    cdef readonly size_t handle
    cdef readonly str name
    cdef readonly object recorder
    cdef public bint shared
    cdef object native
    cdef list held
    cdef Py_ssize_t calls_under_way
    cdef object batches, lock
    cdef unsigned long long epoch, submissions, fenced, settled

    cdef list take_held(self)
    cpdef int hold(self, Resource resource) except -1
    cpdef int submitting(self, Resource resource) except -1
    cpdef int submitted(self) except -1
    cpdef int admit(self, str action) except -1
    cpdef int admit_wait(self, str action) except -1
    cdef bint is_diverted(self) noexcept
    cpdef submit(self, work)
    cpdef run(self, work)
    cdef int copy(self, Resource target, size_t dst, Resource source, size_t src, size_t nbytes, int kind) except -1
    cpdef int follow(self, Handle event) except -1
    cpdef int mark(self, Handle event) except -1
    cpdef Handle fence(self)
    cdef bint retire(self) except -1
    cpdef bint poll(self) except -1
    cpdef bint is_idle(self) except -1
    cdef bint settle(self, bint patiently) except -1
    cpdef await_fence(self, Handle fence, double deadline)
    cpdef int drain(self, double deadline) except -1


cdef list _captures
cpdef current_observers()
cpdef int admit_outside_captures(str action) except -1
cpdef double deadline_after(timeout) except? -1

cimport cython
from infinirt_core._engine.lifetimes cimport Handle
from infinirt_core._engine.lock cimport Lock
from infinirt_core._engine.queue cimport Queue, current_observers


@cython.final
cdef class ReplayLock(Lock):
    # The queue and the program of the latest replay, or of the outermost one under way.
    cdef Queue last_queue
    cdef unsigned long long last_program
    # How many of that queue's calls lead up to the latest replay's end.
    cdef unsigned long long last_point
    cdef Handle event
    # Whether `event` marks the end of the latest replay, and whether every replay is to be marked.
    cdef bint is_marked, always_marks
    cdef object __weakref__

    cdef int enter(self, Queue queue, unsigned long long program) except -1
    cdef int leave(self, Queue queue) except -1
    cdef int order(self, Queue earlier, unsigned long long point, Queue later) except -1


cdef int enter_locks(tuple locks, Queue queue, unsigned long long program) except -1
cdef int leave_locks(tuple locks, Py_ssize_t entered, Queue queue) except -1

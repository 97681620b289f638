cimport cython
from infinirt_core._engine.captures cimport admit_outside_captures
from infinirt_core._engine.checks cimport deadline_after, wrong_type
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Handle
from infinirt_core._engine.queue cimport Queue, current_observers


@cython.final
cdef class Event:
    cdef readonly bint timing
    cdef Context _context
    # None once it is closed.
    cdef Handle _native
    # Where it was last recorded: a queue and how many of its calls, or else a capture's mark.
    cdef Queue _queue
    cdef unsigned long long _point
    cdef object _mark
    # Why it cannot be used, should that mark's capture have ended.
    cdef str _why_stale
    # Whether its latest record is a native graph's, whose next launch will use the same handle.
    cdef bint _is_replayed
    # What waits use in place of a timing event's own record, if that does not cover all that they expect.
    cdef Handle _extension
    # Whether another library has its handle, and whether an await still needs its latest record.
    cdef bint _is_shared, _is_awaited
    cdef object __weakref__

    cpdef bint query(self) except -1
    cdef int _await_record(self, double deadline) except -1
    cdef int _recorded(self, Queue queue) except -1
    cdef Handle _use(self, Driver driver)
    cdef int _record_on(self, Queue queue) except -1
    cdef int _hold_back(self, Queue queue) except -1
    cdef int _reached(self) except -1
    cdef Handle _admit_wait(self, str action)


cdef Event as_event(value)

cimport cython
from infinirt_core.device.checks cimport wrong_type
from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport Queue, admit_outside_captures, current_observers, deadline_after
from infinirt_core.device.resource cimport Handle


@cython.final
cdef class Event:
    cdef readonly bint timing
    cdef Driver _driver
    cdef Handle _native
    cdef Queue _queue
    cdef object _mark, __weakref__

    cdef Handle _use(self, Driver driver)
    cdef int _record_on(self, Queue queue) except -1
    cdef int _hold_back(self, Queue queue) except -1
    cdef int _reached(self) except -1
    cdef Handle _admit_wait(self, str action)

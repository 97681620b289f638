cimport cython
from infinirt_core._api.event cimport Event, as_event
from infinirt_core._engine.checks cimport as_int, as_lengths, deadline_after, wrong_type
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.lifetimes cimport new_handle
from infinirt_core._engine.queue cimport Queue, QueueOwner
from infinirt_core._kernels.launch cimport Launcher
from infinirt_core._memory.region cimport Region
from infinirt_core._transfer.regions cimport fill_directly
from infinirt_core._transfer.route cimport Transfers


@cython.final
cdef class Stream(QueueOwner):
    cdef readonly Transfers _transfers
    cdef bint _is_default

    cdef int _launch(self, kernel, grid, block, tuple args, shared, cluster, cooperative) except -1
    cpdef object _operand(self, value, str what)
    cdef int _synchronize(self, timeout) except -1


cdef Stream as_stream(value)

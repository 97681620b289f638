cimport cython
from infinirt_core._engine cimport lifetimes
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.host_call cimport HostWork
from infinirt_core._engine.lifetimes cimport Owner
from infinirt_core._engine.queue cimport Queue, _observers
from infinirt_core._graph.lock cimport ReplayLock, enter_locks, leave_locks
from infinirt_core._graph.recording cimport Recording
from infinirt_core._graph.replay.arguments cimport Arguments
from infinirt_core._graph.replay.lowering cimport Lowering
from infinirt_core._graph.replay.program cimport Program


cdef class Executable:
    cdef readonly Context _context
    cdef str _name
    # None once it is closed.
    cdef readonly Recording _recording
    cdef bint _optimize
    # It has either one lowering, or parts: each an executable, a node's work, or a conditional and its body.
    cdef Lowering _lowering
    cdef list _parts
    # Each event that the lowering records, with the handle that it uses. None if it records no handle at all.
    cdef list _events
    # The program's events that a launch may record, in any part or body. None if there are none.
    cdef list _all_events
    # The captured order, for launches whose tensor parameters have aliases, and how many there were.
    cdef Lowering _cautious
    cdef Py_ssize_t _aliased_launches
    cdef Arguments _arguments
    # The count of `closings` when it last found all that it uses open.
    cdef unsigned long long _closings_seen

    # The recording's one lock, if a launch needs nothing but that and the program.
    cdef ReplayLock _only_lock

    cdef int _launch(self, stream, Queue queue, dict values) except -1
    cdef int _launch_in_turn(self, Recording recording, stream, Queue queue, dict values) except -1
    cpdef int _run(self, stream, Queue queue, dict values) except -1
    cdef int _run_program(self, Lowering lowering, Queue queue) except -1
    cdef int _extend_events(self, Queue queue) except -1
    cpdef Recording _check_open(self)

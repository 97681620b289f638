cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from infinirt_core._graph.collector cimport pause_collector, resume_collector
from infinirt_core._graphed.state.frames cimport (
    CALL_EVENT, OPCODE_EVENT, RETURN_EVENT, call_tracer, code_in, current_tracer, current_tracer_argument, function_of,
    offset_in, running_frame, running_globals, set_tracer, slot_of,
)
from infinirt_core._graphed.state.guards cimport Node, Via
from infinirt_core._graphed.state.instructions cimport Code, Instructions, only_moves
from infinirt_core._graphed.state.kinds cimport Kind, id_of, is_own_module, is_pythons, kind_of
from infinirt_core._graphed.state.natives cimport Rule
from infinirt_core._graphed.state.reads cimport Depth

# What is done about a step that no replay would repeat. Each stops the call at more than the one before.
cpdef enum Mode:
    # Nothing is watched.
    OFF
    # The call is a plain one, and goes on unwatched.
    PLAIN
    # It is stopped, unless that is set-up.
    AHEAD
    CAPTURE
    # It is stopped before any write, since no plain call has shown that it undoes those.
    FIRST_CAPTURE


@cython.final
cdef class Observation(Instructions):
    cdef Mode mode
    # Why no replay could equal the call, or nothing.
    cdef readonly str obstacle
    # What is called at a plain call's obstacle, where it may wait for another thread.
    cdef public object on_obstacle
    # Whether it is stopped as soon as it uses another library, and whether it was.
    cdef public bint stops_at_libraries
    cdef readonly bint has_met_library
    # What is called before code that may queue work on any stream, and whether there was such. If it
    # `stops_at_extensions`, only a plain call goes on. Libraries with no watcher count unless `are_lenders_led`.
    cdef public object on_extension
    cdef readonly bint has_met_extension
    cdef public bint stops_at_extensions, are_lenders_led
    cdef bint is_running, is_watching
    cdef int refusals
    cdef unsigned long thread
    # The frame that it is paused in, and whether that frame's own instructions end the pause.
    cdef void* paused_in
    # That frame again, if it is of a function that stands in for a library's.
    cdef void* stand_in
    cdef bint is_paused_for_one
    # For each open call back: its frame, and the pause that it interrupts.
    cdef list pauses
    # The module and the name of each function that its library wants unwatched.
    cdef set unwatched
    # The known functions that have each code, by its id.
    cdef dict functions
    # The tracer that was there before, until Python 3.12.
    cdef void* outer_tracer
    cdef object outer_argument

    cdef bint enter(self, code, bint is_start) except -1
    cdef int leave(self) except -1
    cdef int before_instruction(self, code, int offset) except -1
    cdef int start_function(self, function, Code code) except -1
    cdef bint follow_generated(self) except -1
    cdef int stop_watching(self) except -1


cdef Observation observation_here()

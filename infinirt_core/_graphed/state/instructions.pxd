cimport cython
from cpython.object cimport PyObject
from infinirt_core._graphed.state.calls cimport Calls, fills_on_lookup
from infinirt_core._graphed.state.frames cimport height_of, running_builtins, running_globals, slot_of
from infinirt_core._graphed.state.guards cimport Node, Via, fetch
from infinirt_core._graphed.state.kinds cimport SLOTS, Kind, id_of, is_constant, is_same, kind_of, slot_for
from infinirt_core._graphed.state.reads cimport Depth

cdef extern from "Python.h":
    int stack_effect "PyCompile_OpcodeStackEffectWithJump"(int, int, int)

cpdef enum Action:
    # A later Python's, or one that only modules and classes' bodies have.
    UNKNOWN
    # It only moves values, and so runs no other code.
    MOVE
    NOTHING
    CONSUME
    CONSUME_MANY
    CONSUME_PAIRS
    CONSUME_FORMATTED
    ITERATE
    TEST
    IN_PLACE
    OPERATOR
    CONTAINS
    IS
    GET_ITEM
    SET_ITEM
    CHANGE
    GET_ATTRIBUTE
    GET_SUPER_ATTRIBUTE
    SET_ATTRIBUTE
    GET_GLOBAL
    SET_GLOBAL
    GET_CELL
    SET_CELL
    NAME_KEYWORDS
    CALL
    CALL_WITH_KEYWORDS
    CALL_UNPACKING
    ENTER
    MAKE_FUNCTION
    IMPORT
    MATCH_CLASS


@cython.final
cdef class Code:
    cdef object code
    cdef bytes instructions
    cdef tuple names
    # For Python 3.12 and 3.13, how many slots are in use before each instruction.
    cdef list heights
    cdef int first_cell
    # Whether the observed call has made a function of it.
    cdef bint is_made_here
    # Whether its frames are passed over, and whether it has been given to `sys.monitoring`.
    cdef bint is_unwatched, is_instrumented


cdef bint only_moves(Code code, int offset) except -1


cdef class Instructions(Calls):
    # Each `Code` so far, by its code's id.
    cdef dict codes
    # The one that was last found for each slot.
    cdef void* recent_codes[SLOTS]
    cdef tuple keywords
    # The running frame, and how many of its slots are in use.
    cdef void* frame
    cdef int height

    cdef Code code_for(self, code)
    cdef object peek(self, int depth)
    cdef list operands(self, int count)
    cdef int step(self, Code code, int offset) except -1
    cdef int follow(self, Code code, Action action, int count, int argument) except -1
    cdef int follow_import(self, str name) except -1

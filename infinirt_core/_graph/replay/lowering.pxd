cimport cython
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.lifetimes cimport Handle
from infinirt_core._engine.work cimport ByteAccess, KernelWork, Work, touches_memory
from infinirt_core._graph.passes.early_launch cimport block_count
from infinirt_core._graph.passes.plan cimport Plan, PlannedStep
from infinirt_core._graph.recording cimport Recording
from infinirt_core._graph.replay.program cimport EmulatedProgram, Program


@cython.final
cdef class Lowering:
    cdef Recording recording
    cdef Context context
    cdef object arguments
    # The program to launch first, and a sentence on how it came about.
    cdef Program program
    cdef str verdict
    # What the passes made, if they ran, and the timing trial, if there is to be one.
    cdef Plan plan
    cdef object trial

    cdef int lower(self, bint optimize) except -1
    cdef int optimise(self) except -1
    cdef Program as_captured(self)
    cdef Program build(self, Plan plan)
    cdef Handle capture_again(self)
    cdef Handle instantiate(self, Handle graph)

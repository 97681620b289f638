cimport cython
from infinirt_core._engine.work cimport ByteAccess, Work
from infinirt_core._graph.passes.plan cimport Plan, PlannedStep, new_step
from infinirt_core._graph.passes.history cimport History
from infinirt_core._graph.recording cimport Recording, join_points
from infinirt_core._memory.allocation cimport Allocation

cpdef int run(Plan plan) except -1

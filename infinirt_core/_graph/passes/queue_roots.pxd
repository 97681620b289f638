from infinirt_core._engine.work cimport ByteAccess, Work, touches_memory
from infinirt_core._graph.passes.plan cimport Plan, PlannedStep

cpdef int run(Plan plan) except -1

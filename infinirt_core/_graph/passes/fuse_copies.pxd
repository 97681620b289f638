from infinirt_core._engine.work cimport ByteAccess, CopyWork, FillWork, Work, access_address
from infinirt_core._graph.passes.grouping cimport Combiner
from infinirt_core._graph.passes.plan cimport Plan, PlannedStep

cpdef int run(Plan plan) except -1

from infinirt_core._graph.passes.plan cimport Plan, PlannedStep

cpdef int run(Plan plan) except -1

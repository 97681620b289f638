from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.work cimport KernelWork, block_threads, grid_blocks
from infinirt_core._graph.passes.grouping cimport Combiner
from infinirt_core._graph.passes.plan cimport Plan, PlannedStep

cpdef int run(Plan plan) except -1

from infinirt_core._engine.work cimport GRID_X, WRITE, ByteAccess, KernelWork, Work, block_threads, grid_blocks
from infinirt_core._graph.footprint cimport Footprint
from infinirt_core._graph.passes.plan cimport Plan, PlannedStep
from infinirt_core._memory.allocation cimport Allocation

cpdef int run(Plan plan) except -1
cdef size_t block_count(Plan plan, PlannedStep step) except? 0

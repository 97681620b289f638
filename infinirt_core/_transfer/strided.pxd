from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.work cimport READ, WRITE, KernelWork, kernel_work
from infinirt_core._memory.layout cimport RANKS, TensorRegion
from infinirt_core._memory.region cimport address_of

cdef enum:
    HEAD = 6
    SLOT_COUNT = HEAD + 3 * RANKS

cdef int describe_strided(
    Launch* launch, size_t kernel, TensorRegion dst, TensorRegion src, unsigned long long filler) except -1
cdef KernelWork strided_work(size_t kernel, TensorRegion dst, TensorRegion src, unsigned long long filler)

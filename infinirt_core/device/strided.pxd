from infinirt_core.device.queue cimport Queue
from infinirt_core.device.tensor cimport RANKS, TensorView

cdef enum:
    HEAD = 6
    SLOT_COUNT = HEAD + 3 * RANKS

cdef bint copy_strided(Queue queue, TensorView dst, TensorView src) except -1

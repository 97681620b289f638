cimport cython
from infinirt_core._engine.abi cimport Launch
from infinirt_core._engine.queue cimport Queue
from infinirt_core._memory.region cimport Region, address_of
from infinirt_core._transfer.regions cimport RegionTransfers, is_direct

cdef int copy_all(RegionTransfers transfers, Queue queue, list pairs) except -1

from infinirt_core._engine.captures cimport capture_on_this_thread
from infinirt_core._engine.checks cimport wrong_type
from infinirt_core._engine.queue cimport Queue, current_observers
from infinirt_core._memory.layout cimport TensorRegion
from infinirt_core._memory.region cimport Region, address_of
from infinirt_core._transfer.regions cimport is_direct
from infinirt_core._transfer.route cimport Transfers

cpdef bytes element_of(value, dtype)
cpdef int assign(Transfers transfers, Queue queue, dst, value) except -1
cdef int assign_now(Transfers transfers, TensorRegion dst, bytes element) except -1
cpdef int repeat_element(Transfers transfers, Queue queue, TensorRegion dst, bytes element) except -1

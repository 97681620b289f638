cimport cython
from infinirt_core.device.abi cimport Launch
from infinirt_core.device.memory cimport Region
from infinirt_core.device.queue cimport Queue
from infinirt_core.device.stream cimport Stream

cdef int copy_all(Stream stream, size_t kernel, list pairs) except -1

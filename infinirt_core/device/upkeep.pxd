from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport Queue

cpdef await_all(Driver driver, double deadline)
cpdef drain_all(Driver driver, double deadline)

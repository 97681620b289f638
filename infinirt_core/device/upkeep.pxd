from infinirt_core.device.driver cimport Driver
from infinirt_core.device.queue cimport Queue

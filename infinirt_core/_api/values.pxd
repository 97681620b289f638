from infinirt_core._engine.queue cimport Queue, queue_of
from infinirt_core._memory.region cimport Region
from infinirt_core._transfer.route cimport Transfers

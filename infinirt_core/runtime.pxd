from infinirt_core._api.buffer cimport Buffer, new_buffer
from infinirt_core._api.current cimport current_device
from infinirt_core._api.device_calls cimport DeviceCalls
from infinirt_core._api.event cimport Event, as_event
from infinirt_core._api.graph cimport GraphExec
from infinirt_core._api.stream cimport Stream, as_stream
from infinirt_core._engine.checks cimport wrong_type
from infinirt_core._engine.inline_checks cimport as_int, as_size
from infinirt_core._engine.queue cimport Queue
from infinirt_core._memory.allocation cimport Allocation
from infinirt_core._memory.allocator cimport Allocator
from infinirt_core._memory.region cimport Region, byte_view
from infinirt_core._transfer.regions cimport fill_directly

from infinirt_core.device.buffer cimport byte_view
from infinirt_core.device.checks cimport as_int, as_size, wrong_type
from infinirt_core.device.event cimport Event
from infinirt_core.device.memory cimport Region
from infinirt_core.device.stream cimport Stream, as_event, as_stream
from infinirt_core.graph.executable cimport GraphExec
from infinirt_core.device.allocating cimport Allocating
from infinirt_core.device.allocator cimport Pool
from infinirt_core.device.buffer cimport Buffer, new_buffer
from infinirt_core.device.memory cimport Memory
from infinirt_core.device.staging cimport download_dense, upload_dense

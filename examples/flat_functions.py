"""Time an upload and a download with the functions that have the CUDA Runtime's names."""

import numpy as np

from infinirt_core import runtime
from infinirt_core.runtime import MemcpyKind

values, back = np.arange(256, dtype="float32"), np.zeros(256, "float32")
stream, start, end = runtime.stream_create(), runtime.event_create(), runtime.event_create()
memory = runtime.malloc(values.nbytes)

runtime.event_record(start, stream)
runtime.memcpy_async(memory, values, values.nbytes, MemcpyKind.HOST_TO_DEVICE, stream)
runtime.memcpy_async(back, memory, values.nbytes, MemcpyKind.DEVICE_TO_HOST, stream)
runtime.event_record(end, stream)
runtime.stream_synchronize(stream)

assert (back == values).all()
print(f"there and back in {runtime.event_elapsed_time(start, end):.3f} ms")
runtime.free(memory)
runtime.stream_destroy(stream)

"""Other libraries' streams."""

from __future__ import annotations

from typing import Any

from infinirt_core._engine.checks import as_size
from infinirt_core._engine.context import Context
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.libraries import loaded_libraries


def handle_of(context: Context, stream: Any) -> int:
    """The handle of what `Device.wrap_stream` is given."""
    for library in loaded_libraries():
        if (handle := library.stream_handle(stream, context.dlpack_type, context.index)) is not None:
            return int(handle)
    if hasattr(stream, "__cuda_stream__"):
        context.need_cuda()
        return int(stream.__cuda_stream__()[1])
    return as_size(stream, "a stream's handle")


def follow_stream(context: Context, queue: Queue, stream: int) -> None:
    """Hold a queue's later work until that on another library's stream so far is done."""
    event = context.handles.event(False)
    context.driver.expect_default_streams()
    context.driver.record(event.value, stream)
    queue.follow(event)

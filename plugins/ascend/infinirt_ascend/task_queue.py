"""torch_npu's task queue: a host thread hands its operations to AscendCL some time after they return."""

from __future__ import annotations

import os
import sys
from typing import Any


def _torch_npu() -> Any:
    """The module, if it has used a device."""
    module = sys.modules.get("torch_npu")
    npu = getattr(module, "npu", None)
    return module if npu is not None and npu.is_initialized() else None


def flush(index: int, stream: int) -> None:
    """Wait until AscendCL has all that torch_npu has queued on a stream."""
    if (torch_npu := _torch_npu()) is not None:
        # This call empties the current stream's task queue, which by default all streams share.
        current = torch_npu._C._npu_getCurrentRawStream(index)
        if current != stream and os.environ.get("PER_STREAM_QUEUE", "0") != "0":
            torch_npu.npu.synchronize(index)


def finish(index: int) -> None:
    """Wait for all of torch_npu's work on a device."""
    if (torch_npu := _torch_npu()) is not None:
        torch_npu.npu.synchronize(index)

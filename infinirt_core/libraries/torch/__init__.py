"""All that infinirt knows of PyTorch. This module is a `Library`."""

from __future__ import annotations

from typing import Any

from infinirt_core._engine.shutdown import finish_before_earlier_handlers
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.cuda_graphs import native_graph
from infinirt_core.libraries.torch.models import (
    CALLED_METHOD,
    INERT_ATTRIBUTES,
    PART_TABLES,
    forward_of,
    is_handle,
    is_model,
)
from infinirt_core.libraries.torch.tensors import (
    IS_RECENT,
    PLAIN_ARRAYS,
    check_reversed_export,
    current_stream,
    fingerprint_of,
    handle_of,
    layout_of,
    lend,
    plain_holder,
)
from infinirt_core.libraries.torch.watch.recorder import Recorder as watch

NAME = "torch"

if accelerator().resets_devices_at_exit:
    finish_before_earlier_handlers(accelerator().dlpack_type)


def graphed_calls(options: Any, cache: Any, lock: Any) -> Any:
    """None for an older PyTorch, whose work is then captured only on a stream that the function is given."""
    if not IS_RECENT:
        return None
    from infinirt_core.libraries.torch.graphed.calls import Calls

    return Calls(options, cache, lock)


__all__ = [
    "CALLED_METHOD",
    "INERT_ATTRIBUTES",
    "NAME",
    "PART_TABLES",
    "PLAIN_ARRAYS",
    "check_reversed_export",
    "current_stream",
    "fingerprint_of",
    "forward_of",
    "graphed_calls",
    "handle_of",
    "is_handle",
    "is_model",
    "layout_of",
    "lend",
    "native_graph",
    "plain_holder",
    "watch",
]

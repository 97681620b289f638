"""PyTorch's hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from infinirt_core import Graphed
from infinirt_core.libraries.torch import arrays, module, state
from infinirt_core.libraries.torch import settings as torch_settings
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.capture import cuda_graphs, gpu
from infinirt_core.libraries.torch.capture.mode import hide_from_compiler
from infinirt_core.libraries.torch.capture.recorder import Recorder
from infinirt_core.plugin import hookimpl
from infinirt_core.plugin.arrays import Backend, GraphDevice, Watcher

interface_version = (1, 2)

lend = hookimpl(arrays.lend)
memory_of = hookimpl(arrays.memory_of)
current_stream = hookimpl(arrays.current_stream)
stream_handle = hookimpl(arrays.stream_handle)
check_reversed_export = hookimpl(arrays.check_reversed_export)
describe_array = hookimpl(arrays.describe_array)
new_array = hookimpl(arrays.new_array)
view_array = hookimpl(arrays.view_array)
native_graph = hookimpl(cuda_graphs.native_graph)
following = hookimpl(state.following)
fingerprint = hookimpl(state.fingerprint)
hidden_reads = hookimpl(state.hidden_reads)
forward_of = hookimpl(module.forward_of)
wrap_graphed = hookimpl(module.wrap_graphed)
settings = hookimpl(torch_settings.settings)


@hookimpl
def array_type() -> type:
    return torch.Tensor  # type: ignore[no-any-return]


@hookimpl
def from_tensor(tensor: Any) -> Any:
    return torch.from_dlpack(tensor)


@hookimpl
def plain_holder(array_type: type) -> Callable[[Any, int | None, int], object] | None:
    return arrays.plain_holder if array_type in arrays.PLAIN_TYPES else None


@hookimpl
def resets_at_exit() -> int | None:
    return accelerator().dlpack_type if accelerator().resets_devices_at_exit else None


@hookimpl
def watch_capture() -> Watcher:
    return Recorder()


@hookimpl
def graph_device(function: object, arrays: Any, open_backend: Callable[[int, int], Backend]) -> GraphDevice:
    return gpu.gpu_for(arrays or module.first_weight(function), open_backend)


# These run where Dynamo may be waiting for the program's next frame.
for _function in (Graphed.__call__, Graphed.prepare, fingerprint, hidden_reads):
    hide_from_compiler(_function.__code__)

"""PyTorch's hooks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any

import torch

from infinirt_core import Graphed, eager
from infinirt_core.libraries.torch import arrays, compat, holders, module, state, tensors
from infinirt_core.libraries.torch import settings as torch_settings
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.capture import cuda_graphs, gpu
from infinirt_core.libraries.torch.capture.recorder import Recorder
from infinirt_core.libraries.torch.capture.refuser import Refuser
from infinirt_core.plugin import hookimpl
from infinirt_core.plugin.arrays import ArrayInfo, Backend, Following, GraphDevice, Memory, Watcher

interface_version = (1, 2)

lend = hookimpl(arrays.lend)
current_stream = hookimpl(arrays.current_stream)
stream_handle = hookimpl(arrays.stream_handle)
check_reversed_export = hookimpl(arrays.check_reversed_export)
native_graph = hookimpl(cuda_graphs.native_graph)
forward_of = hookimpl(module.forward_of)
wrap_graphed = hookimpl(module.wrap_graphed)


@hookimpl
def array_type() -> type:
    return torch.Tensor  # type: ignore[no-any-return]


@hookimpl
def from_tensor(tensor: Any) -> Any:
    return torch.from_dlpack(tensor)


@hookimpl
def plain_holder(array_type: type) -> Callable[[Any, int | None, int], object] | None:
    return holders.plain_holder if array_type in arrays.PLAIN_TYPES else None


@hookimpl
def resets_at_exit() -> int | None:
    return accelerator().dlpack_type if accelerator().resets_devices_at_exit else None


@hookimpl
def watch_capture() -> Watcher:
    return Recorder() if compat.CAN_WATCH else Refuser()


@hookimpl
def graph_device(function: object, arrays: Any, open_backend: Callable[[int, int], Backend]) -> GraphDevice:
    return gpu.gpu_for(arrays or module.first_weight(function), open_backend)


# pluggy takes no compiled function as a hook.


@hookimpl
def memory_of(array: Any) -> Memory:
    return tensors.memory_of(array)


@hookimpl
def describe_array(array: Any) -> ArrayInfo:
    return tensors.describe_array(array)


@hookimpl
def new_array(kind: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, int]:
    return tensors.new_array(kind, shape, strides)


@hookimpl
def view_array(base: Any, kind: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return tensors.view_array(base, kind, offset, shape, strides)


@hookimpl
def settings() -> Hashable:
    return torch_settings.settings()


@hookimpl
def following() -> Following:
    return state.following()


@hookimpl
def fingerprint(value: Any, host_is_device: bool) -> Callable[[Any], object] | None:
    return state.fingerprint(value, host_is_device)


@hookimpl
def hidden_reads(frame: FrameType) -> Iterable[tuple[str, Any, Any]] | None:
    return state.hidden_reads(frame)


# These run where Dynamo may be waiting for the program's next frame.
for _function in (Graphed.__call__, Graphed.prepare, fingerprint, hidden_reads):
    compat.hide_from_compiler(_function.__code__)
compat.break_graph_at(eager.__call__)

"""Lends tensors and streams to our own work."""

from __future__ import annotations

import threading
from typing import Any

import torch

from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.storages import Tensor
from infinirt_core.plugin import LEGACY_STREAM
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class _Watches(threading.local):
    def __init__(self) -> None:
        self.active: list[Any] = []
        # How many backward passes they have been shown.
        self.backward_passes = 0


# The watches of this thread, innermost last.
watches = _Watches()


def lend(array: Tensor) -> tuple[Tensor, object, int]:
    if array.is_neg() or array.is_conj():
        raise ArgumentError(
            "this tensor is negated or conjugated lazily, so its memory holds other values; "
            "call resolve_neg() or resolve_conj() first"
        )
    is_tracked = array.requires_grad
    if is_tracked and hides_from_autograd(array):
        raise ArgumentError(
            "this Tensor cannot be used in place: autograd would not see that; call detach() first"
        )
    if array.is_sparse:
        return array, None, 0
    # The capsule holds the tensor, whose storage `array.data = ...` swaps for another.
    storage = array.untyped_storage()
    if not storage.nbytes() and array.numel():
        raise ArgumentError(
            "this Tensor has elements but no memory, as after its storage was resized to zero"
        )
    for watch in watches.active:
        watch.note_lent(storage)
    stream = 0
    if not array.is_cpu:
        theirs = accelerator()
        if theirs.has_private_formats and (obstacle := theirs.layout_obstacle(array)):
            raise ArgumentError(f"this Tensor cannot be used in place: {obstacle}")
        stream = theirs.stream_behind(array)
    return array.detach() if is_tracked else array, storage, stream


def hides_from_autograd(tracked: Tensor) -> bool:
    return torch.is_grad_enabled() and not isinstance(tracked, torch.nn.Parameter)


def check_reversed_export(importer: str) -> None:
    """PyTorch aborts the process on such a view."""
    if not importer:
        raise BufferError("while PyTorch is loaded, a view with a negative stride is exported only by DLPack")
    if importer.startswith("torch."):
        raise BufferError(
            "PyTorch has no tensors with negative strides; copy the view into a new tensor first"
        )


def current_stream(dlpack_type: int | None, index: int) -> int:
    theirs = accelerator()
    if dlpack_type != theirs.dlpack_type or not theirs.module.is_initialized():
        return 0
    return theirs.current_handle(index) or LEGACY_STREAM


def stream_handle(stream: Any, dlpack_type: int | None, index: int) -> int | None:
    theirs = accelerator()
    if dlpack_type != theirs.dlpack_type or not isinstance(stream, theirs.module.Stream):
        return None
    if stream.device.index != index:
        raise DeviceMismatchError(f"the stream is of {stream.device}, not of device {index}")
    return theirs.handle_of(stream)

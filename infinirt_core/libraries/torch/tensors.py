"""What DLPack does not tell of a tensor."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from infinirt_core._engine.queue import LEGACY_STREAM
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError

Tensor: TypeAlias = Any
Storage: TypeAlias = Any
# Does copies, each given as dst, src and a size in bytes.
Copy: TypeAlias = Callable[[list[tuple[int, int, int]]], None]

# Since this release the allocator's log can say which operation asked for a block.
IS_RECENT = bool(torch.__version__ >= "2.11")
PLAIN_ARRAYS = (torch.Tensor, torch.nn.Parameter)
_MOST_COMPARED_BYTES = 64 << 10


class _Watches(threading.local):
    def __init__(self) -> None:
        self.active: list[Any] = []


# The watches of this thread, innermost last.
watches = _Watches()


def lend(tensor: Tensor) -> tuple[Tensor, object, int]:
    if tensor.is_neg() or tensor.is_conj():
        raise ArgumentError(
            "this tensor is negated or conjugated lazily, so its memory holds other values; "
            "call resolve_neg() or resolve_conj() first"
        )
    is_tracked = tensor.requires_grad
    if is_tracked and _hides_from_autograd(tensor):
        raise ArgumentError(
            "this Tensor cannot be used in place: autograd would not see that; call detach() first"
        )
    if tensor.is_sparse:
        return tensor, None, 0
    # The capsule holds the tensor, whose storage `tensor.data = ...` swaps for another.
    storage = tensor.untyped_storage()
    if not storage.nbytes() and tensor.numel():
        raise ArgumentError(
            "this Tensor has elements but no memory, as after its storage was resized to zero"
        )
    for watch in watches.active:
        watch.note_lent(storage)
    stream = 0
    if not tensor.is_cpu:
        theirs = accelerator()
        if theirs.has_private_formats and (obstacle := theirs.layout_obstacle(tensor)):
            raise ArgumentError(f"this Tensor cannot be used in place: {obstacle}")
        stream = theirs.stream_behind(tensor)
    return tensor.detach() if is_tracked else tensor, storage, stream


def plain_holder(tensor: Tensor, index: int | None, stream: int) -> object:
    if index is not None and torch._C._cuda_getCurrentRawStream(index) != stream:
        return None
    if tensor.is_neg() or watches.active or (tensor.requires_grad and _hides_from_autograd(tensor)):
        return None
    storage = tensor.untyped_storage()
    return storage if storage.nbytes() else None


def _hides_from_autograd(tracked: Tensor) -> bool:
    return torch.is_grad_enabled() and not isinstance(tracked, torch.nn.Parameter)


def check_reversed_export() -> None:
    """PyTorch aborts the process on such a view, and the protocol does not say who is asking."""
    if sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
        raise BufferError(
            "PyTorch has no tensors with negative strides; copy the view into a new tensor first"
        )


def current_stream(context: Any) -> int:
    theirs = accelerator()
    if context.dlpack_type != theirs.dlpack_type or not theirs.module.is_initialized():
        return 0
    return theirs.current_handle(context.index) or LEGACY_STREAM


def handle_of(stream: Any, context: Any) -> int | None:
    theirs = accelerator()
    if context.dlpack_type != theirs.dlpack_type or not isinstance(stream, theirs.module.Stream):
        return None
    if stream.device.index != context.index:
        raise DeviceMismatchError(f"the stream is of {stream.device}, not of {context.driver.name}")
    return theirs.handle_of(stream)


def fingerprint_of(tensor: Tensor, host_is_device: bool) -> Callable[[Tensor], object] | None:
    if tensor.layout is not torch.strided or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return id
    if hasattr(tensor, "__tensor_flatten__"):
        return _inner_layouts
    return _host_values if tensor.is_cpu and not host_is_device else None


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a strided view of one storage."""
    is_strided = torch.is_tensor(tensor) and tensor.layout is torch.strided and not tensor.is_nested
    return bool(is_strided and not hasattr(tensor, "__tensor_flatten__"))


def is_unused(storage: Storage) -> bool:
    """Whether no tensor is on it any more."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def layout_of(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _inner_layouts(wrapper: Tensor) -> object:
    inner = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
    return [
        (fingerprint_of(each, True) or layout_of)(each) for each in inner if isinstance(each, torch.Tensor)
    ]


def _host_values(tensor: Tensor) -> object:
    """Python can read a host tensor with no operation that a watch would see, as `tolist` does."""
    if not tensor.is_cpu:
        return None
    if tensor.data_ptr() and (span := span_of(tensor)) <= _MOST_COMPARED_BYTES:
        return layout_of(tensor), ctypes.string_at(tensor.data_ptr(), span)
    return layout_of(tensor), tensor.is_inference() or tensor._version


def span_of(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.numel() and (reach + 1) * tensor.element_size())


def view_on(storage: Storage, offset: int, like: Tensor) -> Tensor:
    """A tensor with the type, shape and strides of another, so many bytes into a storage."""
    blank = torch.empty(0, dtype=like.dtype, device=like.device)
    view = blank.set_(storage, offset // like.element_size(), like.shape, like.stride())
    view = view.conj() if like.is_conj() else view
    return torch._neg_view(view) if like.is_neg() else view


def copy_on_host(spans: list[tuple[int, int, int]]) -> None:
    for span in spans:
        ctypes.memmove(*span)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    found = []
    for value in values:
        if type(value) is list or type(value) is tuple:
            if value and type(value[0]) is not int:
                found += tensors_in(value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def replaced(values: Iterable[Any], others: dict[int, Any]) -> list[Any]:
    """An operation's arguments, with others for the tensors whose ids are given."""
    return [replaced(each, others) if type(each) is list else others.get(id(each), each) for each in values]

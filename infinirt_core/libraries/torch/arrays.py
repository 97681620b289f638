"""Lends, describes, makes and views tensors."""

from __future__ import annotations

import io
import pickle
import threading
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch

from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.storages import Tensor, is_dense
from infinirt_core.plugin import LEGACY_STREAM
from infinirt_core.plugin.arrays import ArrayInfo, Memory
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError, Uncapturable

# Since this release the allocator's log can say which operation asked for a block.
IS_RECENT = bool(torch.__version__ >= "2.11")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
AUTOGRAD = "autograd records it; call it under torch.no_grad() or torch.inference_mode()"
_DTYPE_NAMES = {
    each: str(each).removeprefix("torch.") for each in vars(torch).values() if type(each) is torch.dtype
}


class _Watches(threading.local):
    def __init__(self) -> None:
        self.active: list[Any] = []


# The watches of this thread, innermost last.
watches = _Watches()


def lend(array: Tensor) -> tuple[Tensor, object, int]:
    if array.is_neg() or array.is_conj():
        raise ArgumentError(
            "this tensor is negated or conjugated lazily, so its memory holds other values; "
            "call resolve_neg() or resolve_conj() first"
        )
    is_tracked = array.requires_grad
    if is_tracked and _hides_from_autograd(array):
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


def plain_holder(tensor: Tensor, index: int | None, stream: int) -> object:
    if index is not None and torch._C._cuda_getCurrentRawStream(index) != stream:
        return None
    if tensor.is_neg() or watches.active or (tensor.requires_grad and _hides_from_autograd(tensor)):
        return None
    storage = tensor.untyped_storage()
    return storage if storage.nbytes() else None


def _hides_from_autograd(tracked: Tensor) -> bool:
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


class TensorKind(NamedTuple):
    """All that a function can tell of a tensor, beside its layout. `attributes` is the pickle of its own."""

    cls: type
    dtype: Any
    device: Any
    requires_grad: bool
    is_inference: bool
    is_conj: bool
    attributes: bytes


def describe_array(array: Tensor) -> ArrayInfo:
    cls, theirs = type(array), accelerator()
    if (
        cls not in PLAIN_TYPES
        or array.layout is not torch.strided
        or array.is_nested
        or array.is_neg()
        or array.is_quantized
    ):
        raise Uncapturable(f"it takes or returns a {cls.__name__} that is no plain, dense tensor")
    if (requires_grad := array.requires_grad) and torch.is_grad_enabled():
        raise Uncapturable(AUTOGRAD)
    if theirs.has_private_formats and (obstacle := theirs.layout_obstacle(array)):
        raise Uncapturable(f"an argument or a result cannot be copied: {obstacle}")
    dtype, attributes = array.dtype, _pickled(array.__dict__) if array.__dict__ else b""
    kind = TensorKind(
        cls, dtype, array.device, requires_grad, array.is_inference(), array.is_conj(), attributes
    )
    return ArrayInfo(array.data_ptr(), array.shape, array.stride(), dtype.itemsize, _DTYPE_NAMES[dtype], kind)


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """It is asked of all but Python's plain values and containers."""
        is_record = is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
        if not (is_record or isinstance(value, (type, torch.dtype, torch.device, torch.Size))):
            raise Uncapturable(
                f"it takes or returns a tensor with a {type(value).__name__} in its attributes"
            )
        return NotImplemented


def _pickled(attributes: dict[str, Any]) -> bytes:
    try:
        _ValuePickler(file := io.BytesIO()).dump(attributes)
    except (AttributeError, pickle.PicklingError) as error:
        raise Uncapturable(
            f"it takes or returns a tensor whose attributes cannot be copied: {error}"
        ) from None
    return file.getvalue()


def new_array(kind: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Tensor, int]:
    if kind.is_inference != torch.is_inference_mode_enabled():
        with torch.inference_mode(kind.is_inference):
            return new_array(kind, shape, strides)
    array = torch.empty_strided(shape, strides, dtype=kind.dtype, device=kind.device)
    return _finished(array, kind), array.data_ptr()


def view_array(
    base: Tensor, kind: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    start = (base.storage_offset() * base.element_size() + offset) // kind.dtype.itemsize
    with torch.inference_mode(kind.is_inference):
        if base.dtype is kind.dtype and not base.is_conj() and base.is_inference() == kind.is_inference:
            view = base.detach().as_strided(shape, strides, start)  # It shares the base's version.
        else:
            blank = torch.empty(0, dtype=kind.dtype, device=kind.device)
            view = blank.set_(base.untyped_storage(), start, shape, strides)
        return _finished(view.detach(), kind)


def _finished(array: Tensor, kind: TensorKind) -> Tensor:
    array = array.conj() if kind.is_conj else array
    if kind.requires_grad or kind.cls is not torch.Tensor:
        array = torch.Tensor._make_subclass(kind.cls, array, kind.requires_grad)
    if kind.attributes:
        array.__dict__.update(pickle.loads(kind.attributes))
    return array


def memory_of(array: Tensor) -> Memory:
    if not is_dense(array) or torch.nn.parameter.is_lazy(array):
        return 0, 0
    storage = array.untyped_storage()
    return storage.data_ptr(), storage.nbytes()

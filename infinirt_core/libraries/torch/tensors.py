# cython: annotation_typing=False, binding=True
"""Describes, makes and views the tensors that a graphed function takes and returns."""

from __future__ import annotations

import io
import pickle
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.arrays import PLAIN_TYPES
from infinirt_core.libraries.torch.storages import Tensor, has_memory
from infinirt_core.plugin.arrays import ArrayInfo, Memory
from infinirt_core.plugin.errors import Uncapturable

# A named tuple's own constructor is a Python function.
_new_record = tuple.__new__
_DTYPE_NAMES = {
    each: str(each).removeprefix("torch.") for each in vars(torch).values() if type(each) is torch.dtype
}


class TensorKind(NamedTuple):
    """All that a function can tell of a tensor beside its layout. `attributes` is its pickled `__dict__`."""

    cls: type
    dtype: Any
    device: Any
    requires_grad: bool
    is_inference: bool
    is_conj: bool
    is_pinned: bool
    attributes: bytes


def describe_array(array: Tensor) -> ArrayInfo:
    cls, theirs = type(array), accelerator()
    is_strided = cls in PLAIN_TYPES and array.layout is torch.strided and not array.is_nested
    if not is_strided or array.is_neg() or array.is_quantized:
        raise Uncapturable(f"it takes or returns a {cls.__name__} that is no plain, dense tensor")
    if theirs.has_private_formats and (obstacle := theirs.layout_obstacle(array)):
        raise Uncapturable(f"an argument or a result cannot be copied: {obstacle}")
    dtype, attributes = array.dtype, _pickled(array.__dict__) if array.__dict__ else b""
    is_pinned = array.is_cpu and array.is_pinned()
    flags = array.requires_grad, array.is_inference(), array.is_conj(), is_pinned
    kind = cls, dtype, array.device, *flags, attributes
    layout = array.data_ptr(), array.shape, array.stride(), dtype.itemsize, _DTYPE_NAMES[dtype]
    return _new_record(ArrayInfo, (*layout, _new_record(TensorKind, kind)))


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Refuse mutable objects. `pickle` asks this about all but Python's plain values and containers."""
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
            view = base.detach().as_strided(shape, strides, start)  # A view shares the base's version.
        else:
            blank = torch.empty(0, dtype=kind.dtype, device=kind.device)
            view = blank.set_(base.untyped_storage(), start, shape, strides)
        return _finished(view.detach(), kind)


def _finished(array: Tensor, kind: TensorKind) -> Tensor:
    array = array.conj() if kind.is_conj else array
    if kind.requires_grad or kind.cls is not torch.Tensor:
        array = compat.make_subclass(kind.cls, array, kind.requires_grad)
    if kind.attributes:
        array.__dict__.update(pickle.loads(kind.attributes))
    return array


def memory_of(array: Tensor) -> Memory:
    if not has_memory(array):
        return 0, 0
    storage = array.untyped_storage()
    return storage.data_ptr(), storage.nbytes()

# cython: annotation_typing=False, binding=True
"""Finds an operation's tensors, and what they cover of their storages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from infinirt_core.libraries.torch import compat

Tensor: TypeAlias = Any
Storage: TypeAlias = Any
_Tensor, _STRIDED = torch.Tensor, torch.strided
_LAZY = torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer


class TensorLayout(NamedTuple):
    """A tensor's type and axes. `offset` counts elements from the start of a storage or another tensor."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def over(self, storage: Storage, start: int = 0) -> Tensor:
        """Return a tensor with this layout on a storage, with `offset` counted from the byte `start`."""
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, start // self.dtype.itemsize + self.offset, self.shape, self.strides)


class Storages:
    """The storages of a list of arrays that keeps growing, by their addresses."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays, self._count = arrays, 0
        self._by_address: dict[int, Storage] = {}

    def by_address(self) -> dict[int, Storage]:
        for array in self.arrays[self._count :]:
            if has_memory(array):
                storage = array.untyped_storage()
                self._by_address[storage.data_ptr()] = storage
        self._count = len(self.arrays)
        return self._by_address

    def __contains__(self, address: object) -> bool:
        return address in (self._by_address if self._count == len(self.arrays) else self.by_address())


def is_dense(tensor: Tensor) -> bool:
    """Whether a value is a strided tensor on one storage, with or without gaps."""
    is_strided = isinstance(tensor, _Tensor) and tensor.layout is _STRIDED and not tensor.is_nested
    return bool(is_strided and not hasattr(tensor, "__tensor_flatten__"))


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's layout and memory tell all of it, so that it can be made again from those."""
    if type(tensor) not in (_Tensor, torch.nn.Parameter) or not is_dense(tensor):
        return False
    return not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)


def has_memory(tensor: Tensor) -> bool:
    """Whether a value is a dense tensor, and not a lazy module's placeholder."""
    return is_dense(tensor) and not issubclass(type(tensor), _LAZY)


def tensor_count(storage: Storage) -> int:
    """Count the tensors that use a storage."""
    return int(compat.storage_use_count(compat.identity_of(storage)) - 1)


def start_of(tensor: Tensor) -> int:
    """Return the offset of a tensor's first byte in its storage."""
    return int(tensor.storage_offset() * tensor.element_size())


def bytes_of(storage: Storage, start: int, span: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (span,))


def span_of(tensor: Tensor) -> int:
    """Count the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.numel() and (reach + 1) * tensor.element_size())


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among an operation's arguments or results."""
    found = []
    for value in values:
        if type(value) is list or type(value) is tuple:
            if value and type(value[0]) is not int:
                found += tensors_in(value)
        elif issubclass(type(value), _Tensor):
            found.append(value)
    return found


def host_tensor_count(result: Any) -> int:
    return sum([each.is_cpu for each in tensors_in([result])])


def replaced(values: Iterable[Any], others: dict[int, Any]) -> list[Any]:
    """Return an operation's arguments, with the replacement from `others` for each id that it has."""
    return [replaced(each, others) if type(each) is list else others.get(id(each), each) for each in values]

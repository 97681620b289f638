# cython: annotation_typing=False, binding=True
"""Describes a result without its device's values, so that it can be compared, and made again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import memmove, string_at
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from infinirt_core.libraries.torch.storages import Storage, Tensor, TensorLayout, is_plain, start_of

# A larger result on the host is data, which the next call will not repeat.
MOST_HOST_BYTES = 4096


class NoOutline(Exception):
    """The result has a tensor that cannot be made from its layout."""


@dataclass(slots=True)
class _Given:
    """The argument at that `place`, or with a `layout`, a view of it."""

    place: int
    layout: TensorLayout | None


@dataclass(slots=True)
class _New:
    """A tensor on the result's storage of that `number`."""

    number: int
    layout: TensorLayout
    device: Any
    nbytes: int
    contents: bytes | None


@dataclass(slots=True)
class _Constant:
    key: object
    value: object = field(compare=False)


def contents_of(storage: Storage) -> bytes:
    """Return the bytes of a storage on the host."""
    return string_at(storage.data_ptr(), storage.nbytes())


def layout_of(tensor: Tensor, start: int = 0) -> TensorLayout:
    if not is_plain(tensor):
        raise NoOutline
    offset = tensor.storage_offset() - start // tensor.element_size()
    return TensorLayout(tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


def outline_of(value: Any, given: Sequence[Tensor], storages: list[Storage], by_value: bool) -> Any:
    """Return a result's outline, and add its new storages to `storages`. `by_value` includes host bytes."""
    if isinstance(value, (list, tuple)):
        items = [outline_of(each, given, storages, by_value) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, torch.Tensor):
        # Text tells the zeros apart, and makes a NaN equal itself.
        return _Constant(repr(value) if type(value) in (float, complex) else value, value)
    layout, storage = layout_of(value), value.untyped_storage()
    for place, each in enumerate(given):
        if each is value:
            return _Given(place, None)
    for place, each in enumerate(given):
        if each.untyped_storage() is storage:
            return _Given(place, layout_of(value, start_of(each)))
    if value.requires_grad or (by_value and value.is_cpu and storage.nbytes() > MOST_HOST_BYTES):
        raise NoOutline
    if storage not in storages:
        storages.append(storage)
    contents = contents_of(storage) if by_value and value.is_cpu else None
    return _New(storages.index(storage), layout, storage.device, storage.nbytes(), contents)


def made_from(outline: Any, given: Sequence[Tensor], storages: list[Storage]) -> Any:
    """Return a result with that outline. Each storage that `storages` lacks is allocated, and added to it."""
    if type(outline) is _Constant:
        return outline.value
    if type(outline) is _Given:
        base, layout = given[outline.place], outline.layout
        return base if layout is None else layout.over(base.untyped_storage(), start_of(base))
    if type(outline) is not _New:
        return type(outline)([made_from(each, given, storages) for each in outline])
    if outline.number == len(storages):
        block = torch.empty(outline.nbytes, dtype=torch.uint8, device=outline.device)
        storages.append(block.untyped_storage())
        if outline.contents:
            memmove(storages[-1].data_ptr(), outline.contents, outline.nbytes)
    return outline.layout.over(storages[outline.number])


def describe(outline: Any) -> str:
    if type(outline) is _Constant:
        return repr(outline.value)
    if type(outline) is _Given:
        return "an argument"
    if type(outline) is not _New:
        return ", ".join(filter(None, map(describe, outline)))
    if outline.contents is None:
        return f"shape {outline.layout.shape}"
    return f"{made_from(outline, (), [None] * outline.number).tolist()!s:.60}"


def is_truth(outline: Any) -> bool:
    return type(outline) is _Constant and type(outline.value) is bool


@dataclass(slots=True)
class _Slot:
    place: int


def with_other_tensors(run: Any, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
    """Return a function that makes a `partial`'s call with other tensors. It keeps none of `tensors`."""
    slots = {id(each): _Slot(place) for place, each in enumerate(tensors)}
    arguments = _mapped(lambda each: slots.get(id(each), each), (run.args, [*run.keywords.values()]))
    return partial(_call, run.func, tuple(run.keywords), arguments)


def _call(function: Any, names: tuple[str, ...], arguments: Any, tensors: Sequence[Tensor]) -> Any:
    args, values = _mapped(lambda each: tensors[each.place] if type(each) is _Slot else each, arguments)
    return function(*args, **dict(zip(names, values, strict=True)))


def _mapped(function: Callable[[Any], Any], values: Any) -> Any:
    return type(values)(
        [_mapped(function, each) if type(each) in (list, tuple) else function(each) for each in values]
    )

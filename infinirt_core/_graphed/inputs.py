"""The tensors that stand in for a call's own in its graph."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.call import Call, Role
from infinirt_core._graphed.libraries import as_array_of
from infinirt_core._graphed.pytree import leaves_of, rebuilt
from infinirt_core._interop.producers import package_of
from infinirt_core._memory.region import Region, new_region

# A stand-in with a strided view's strides may span this many times its bytes, or this many bytes.
_MOST_SPREAD, _SMALL_SPAN = 16, 4 << 20


def package_name(array: object) -> str:
    """The library of an array, or nothing for our own."""
    return "" if isinstance(array, TensorView) else package_of(type(array))


def padded_argument(call: Call, place: int) -> str | None:
    """The name of the argument that a tensor is in, if the tensor is padded."""
    argument = bisect_right(call.ends, place)
    return call.names[argument] if call.roles[argument] == Role.PADDED and call.tensors[place].ndim else None


def is_too_spread(span: int, nbytes: int) -> bool:
    return span > max(_SMALL_SPAN, _MOST_SPREAD * nbytes)


def stand_in(tensor: TensorView, rows: int | None, keeps_strides: bool) -> TensorView | None:
    """A new tensor like it, with so many rows. None if its strides cannot be kept."""
    shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
    device = tensor.device
    allocator = device._pinned_allocator if tensor.is_host else device._allocator
    twin = TensorView.__new__(TensorView)
    if tensor.is_contiguous or not keeps_strides:
        twin._allocate(allocator, shape, tensor.dtype)
        return twin
    reaches = [
        stride * (length - 1) * tensor.dtype.itemsize
        for stride, length in zip(tensor.strides, shape, strict=True)
    ]
    span, row_span = (sum(map(abs, reaches[first:])) + tensor.dtype.itemsize for first in (0, 1))
    do_rows_overlap = shape != tensor.shape and abs(tensor.strides[0]) * tensor.dtype.itemsize < row_span
    if do_rows_overlap or is_too_spread(span, tensor.nbytes):
        return None
    below = -sum(min(reach, 0) for reach in reaches)
    twin._lay_over(new_region(allocator, span)._allocation, below, tensor.dtype, shape, tensor.strides)
    return twin


def args_with(call: Call, tensors: Sequence[Any]) -> list[Any]:
    """The call's arguments with other tensors. Only the containers that lead to one are copied."""
    shared = {key for key, (_, each) in (call.leaves.containers or {}).items() if not leaves_of(each).tensors}
    given = iter([
        tensor if tensor is own else as_array_of(package_name(own), tensor)
        for tensor, own in zip(tensors, call.leaves.tensors, strict=True)
    ])  # fmt: skip
    made: dict[int, Any] = {}
    return [
        value if role in (Role.STATIC, Role.PARAM) else rebuilt(value, given, shared, made)
        for value, role in zip(call.args, call.roles, strict=True)
    ]


def overlaps_any(region: Region, others: Iterable[Region]) -> bool:
    return any(region._low < other._high and other._low < region._high for other in others)

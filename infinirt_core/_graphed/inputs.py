"""The tensors that stand in for a call's own in its graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from infinirt_core._api.assigning import element_of
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.dtype import DataType
from infinirt_core._graphed.buckets import Fit, Padding, Shape
from infinirt_core._graphed.call import Call, Role
from infinirt_core._graphed.dims import EDGE
from infinirt_core._graphed.libraries import as_array_of
from infinirt_core._graphed.pytree import leaves_of, rebuilt
from infinirt_core._interop.producers import package_of
from infinirt_core._memory.region import Region, new_region
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

# A stand-in with a strided view's strides may span this many times its bytes, or this many bytes.
_MOST_SPREAD, _SMALL_SPAN = 16, 4 << 20
SPREAD = "an argument's strides cannot be kept"


class Copies(NamedTuple):
    """How a call's tensors get into their stand-ins. All but `targets` hold each copy's dst and then its src.

    The `underlay` is copied first, the `pads` together with the tensors, and the `edges` in turn after them.
    """

    targets: list[TensorView]
    underlay: list[TensorView]
    pads: list[TensorView]
    edges: list[TensorView]


class StandIns:
    """`tensors` have a bucket's shapes. `constants` has a run of each padded one's pad, by its place."""

    def __init__(
        self, tensors: list[TensorView], constants: dict[int, TensorView], keeps_strides: bool
    ) -> None:
        self.tensors, self.constants, self.keeps_strides = tensors, constants, keeps_strides

    def within(self, shapes: Sequence[Shape]) -> StandIns:
        """Those for smaller shapes, in the same memory."""
        return StandIns(list(map(_within, self.tensors, shapes)), self.constants, self.keeps_strides)

    def copies_for(self, fit: Fit) -> Copies:
        copies = Copies(list(map(leading, self.tensors, fit.shapes)), [], [], [])
        for place, padding in enumerate(fit.dimensions.paddings):
            whole, shape = self.tensors[place], fit.shapes[place]
            if padding is None or shape == whole.shape or not whole.nbytes:
                continue
            if padding.value is EDGE and all(shape):
                for added, last in edges_of(shape, padding):
                    copies.edges.extend((whole[added], _repeated(whole[last], whole[added].shape)))
            elif shape[1:] == whole.shape[1:]:
                added_rows = whole[shape[0] :]
                copies.pads.extend((added_rows, _within(self.constants[place], added_rows.shape)))
            else:  # One dense copy costs less than a strided one for each axis.
                copies.underlay.extend((whole, _within(self.constants[place], whole.shape)))
        return copies


def stand_ins_for(call: Call, keeps_strides: bool) -> StandIns | None:
    """None if an argument's strides cannot be kept."""
    tensors: list[TensorView] = []
    constants, fit = {}, call.fit
    for tensor, shape, padding in zip(call.tensors, fit.padded, fit.dimensions.paddings, strict=True):
        is_dense = tensor.is_contiguous or not keeps_strides
        if (twin := dense_like(tensor, shape) if is_dense else _strided_like(tensor, shape, padding)) is None:
            return None
        if padding is not None:
            constants[len(tensors)] = _run_of(padding.value, twin)
        tensors.append(twin)
    return StandIns(tensors, constants, keeps_strides)


def dense_like(tensor: TensorView, shape: Shape) -> TensorView:
    twin = TensorView.__new__(TensorView)
    twin._allocate(_allocator_of(tensor), shape, tensor.dtype)
    return twin


def _strided_like(tensor: TensorView, shape: Shape, padding: Padding | None) -> TensorView | None:
    strides, itemsize = tensor.strides, tensor.dtype.itemsize
    if (span := span_with_strides(shape, strides, itemsize, padding)) is None:
        return None
    below = -sum(min(stride, 0) * (length - 1) for stride, length in zip(strides, shape, strict=True))
    twin, memory = TensorView.__new__(TensorView), new_region(_allocator_of(tensor), span)
    twin._lay_over(memory._allocation, below * itemsize, tensor.dtype, shape, strides)
    return twin


def _allocator_of(tensor: TensorView) -> Any:
    return tensor.device._pinned_allocator if tensor.is_host else tensor.device._allocator


def span_with_strides(shape: Shape, strides: Shape, itemsize: int, padding: Padding | None) -> int | None:
    """The bytes that a view spans. None if its padding could lie on real elements, or it is too spread."""
    if not prod(shape):
        return 0
    padded, span, has_padding = [axis for axis, _, _ in padding.axes] if padding else [], 1, False
    for stride, length, axis in sorted(zip(map(abs, strides), shape, range(len(shape)), strict=True)):
        has_padding = has_padding or (axis in padded and length > 1)
        if has_padding and length > 1 and stride < span:
            return None
        span += stride * (length - 1)
    return span * itemsize if span <= max(_SMALL_SPAN // itemsize, _MOST_SPREAD * prod(shape)) else None


def edges_of(shape: Shape, padding: Padding) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each padded axis in turn: the index of what is added on it, and of the last real slice."""
    for axis, _, _ in padding.axes:
        before, after = (slice(None),) * axis, tuple(map(slice, shape[axis + 1 :]))
        length = shape[axis]
        yield (*before, slice(length, None), *after), (*before, slice(length - 1, length), *after)


def leading(tensor: TensorView, shape: Shape) -> TensorView:
    """The view of its first elements on each axis."""
    return tensor if shape == tensor.shape else tensor[tuple(map(slice, shape))]


def _within(tensor: TensorView, shape: Shape) -> TensorView:
    """A smaller tensor in its memory, which is dense if it is."""
    return _over(tensor, shape, None if tensor.is_contiguous else tensor.strides)


def _repeated(tensor: TensorView, shape: Shape) -> TensorView:
    strides = [
        0 if length == 1 else stride for length, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    return _over(tensor, shape, strides)


def _over(tensor: TensorView, shape: Shape, strides: Sequence[int] | None) -> TensorView:
    view = TensorView.__new__(TensorView)
    view._lay_over(tensor._allocation, tensor._offset, tensor.dtype, shape, strides)
    return view


def _run_of(value: Any, like: TensorView) -> TensorView:
    return like.device.full(like.size, pad_for(value, like.dtype), like.dtype)


def pad_for(value: Any, dtype: str) -> Any:
    """The number to pad a tensor with. It must fit, if `dtype` names a type that we know."""

    # An empty tensor has no edge to repeat.
    number = 0 if value is EDGE else value.item() if hasattr(value, "item") else value
    if dtype == "bool":
        number = bool(number)
    elif "int" in dtype and isinstance(number, float) and number.is_integer():
        number = int(number)
    try:
        if dtype in list(DataType):
            element_of(number, DataType(dtype))
    except (ArgumentError, ArgumentTypeError):
        raise ArgumentError(
            f"a pad of {number} does not fit a tensor of {dtype}; map each argument to its own pad"
        ) from None
    return number


def package_name(array: object) -> str:
    """The library of an array, or nothing for our own."""
    return "" if isinstance(array, TensorView) else package_of(type(array))


def args_with(call: Call, tensors: Sequence[Any]) -> list[Any]:
    """The call's arguments with other tensors. Only the containers that lead to one are copied."""
    shared = {key for key, (_, each) in (call.leaves.containers or {}).items() if not leaves_of(each).tensors}
    given = iter([
        tensor if tensor is own else as_array_of(package_name(own), tensor)
        for tensor, own in zip(tensors, call.leaves.tensors, strict=True)
    ])  # fmt: skip
    made: dict[int, Any] = {}
    return [
        rebuilt(value, given, shared, made) if role == Role.COPIED else value
        for value, role in zip(call.args, call.roles, strict=True)
    ]


def overlaps_any(region: Region, others: Iterable[Region]) -> bool:
    return any(region._low < other._high and other._low < region._high for other in others)

"""The static inputs of a graph, into which each call's arrays are copied."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from math import prod
from typing import Any, NamedTuple

from infinirt_core._api.assigning import element_of
from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arrays import on_host, span_of, view_over
from infinirt_core._graphed.buckets.dims import EDGE
from infinirt_core._graphed.buckets.fit import Padding, Shape
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, Uncapturable

# A static input with a strided view's strides may span this many times its bytes, or this many bytes.
_MOST_SPREAD, _SMALL_SPAN = 16, 4 << 20
_LEAST_SHARED = 1 << 20
# Memory that has been outgrown is replaced by this many times what is needed now.
GROWTH = 1.5
_CHANNELS_LAST = 0, 2, 3, 1


class InputLayout(NamedTuple):
    """A static input's layout. `offset` is how far its address lies past a multiple of the alignment."""

    shape: Shape
    strides: Shape
    offset: int


class InputCopies(NamedTuple):
    """How a call's tensors get into the static inputs, whose unpadded parts are `targets`.

    `as_spans` says which are copied as spans of bytes. The other lists hold each copy's dst and then its src:
    `underlay` is copied first, `pads` together with the tensors, and `edges` in turn after them.
    """

    targets: list[TensorView]
    as_spans: list[bool]
    underlay: list[Any]
    pads: list[Any]
    edges: list[Any]


def layouts_for(call: Call, shapes: Sequence[Shape]) -> list[InputLayout]:
    """Lay out the static inputs with the arguments' strides and alignment, where padding allows.

    Those choose the kernels, and so must be as in a plain call.
    """
    layouts = []
    for tensor, shape, padding in zip(call.tensors, shapes, call.fit.dimensions.paddings, strict=True):
        order: Sequence[int] = range(len(shape))
        if padding is not None and not tensor.is_contiguous and len(shape) == len(_CHANNELS_LAST):
            order = _CHANNELS_LAST if tensor.permute(*_CHANNELS_LAST).is_contiguous else order
        pads_inner_axis = padding is not None and padding.axes[-1].number > 0
        if call.makes_dense:
            layouts.append(InputLayout(shape, dense_strides(shape, range(len(shape))), 0))
        elif padding is not None and (tensor.is_contiguous or order is _CHANNELS_LAST or pads_inner_axis):
            layouts.append(InputLayout(shape, dense_strides(shape, order), 0))
        else:
            layouts.append(InputLayout(shape, tensor.strides, tensor._address % call.family.alignment))
    return layouts


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides of a dense tensor whose axes lie in this `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


class SharedBlock:
    """An array and our view of it, in which the static inputs of several graphs lie."""

    def __init__(self, array: Any, view: TensorView) -> None:
        self.array, self.view = array, view


class StaticInputs:
    """The tensors at fixed addresses that a graph reads, with a call's kinds and the given shapes.

    `tensors` are our views of them, `margins` the bytes that each has spare on either side, and `constants` a
    run of each padded one's pad. They lie in the memory of `larger` inputs, if given. Otherwise large ones
    reuse the blocks in `shared` that fit, and then the inputs `are_shared`.
    """

    def __init__(
        self,
        call: Call,
        device: Any,
        shapes: Sequence[Shape],
        margins: Mapping[int, int],
        larger: StaticInputs | None,
        shared: MutableMapping[object, SharedBlock] | None = None,
    ) -> None:
        self.are_shared, self._held = False, list[SharedBlock]()
        self._family, self._device, self._paddings = call.family, device, call.fit.dimensions.paddings
        self._kinds = call.kinds or list(map(call.family.kind_of, call.arrays))
        self.margins: Mapping[int, int] = dict(margins) if larger is None else larger.margins
        self.blocks: list[Any] = [] if larger is None else larger.blocks
        self.constants: dict[int, TensorView] = {} if larger is None else larger.constants
        self.tensors: list[TensorView] = []
        self.are_on_host = [not device.holds(each) for each in call.arrays]
        for place, (tensor, layout) in enumerate(zip(call.tensors, layouts_for(call, shapes), strict=True)):
            like = view_over(tensor._allocation, 0, tensor, layout.shape, layout.strides)
            start = self.margins.get(place, 0) + layout.offset + like._below
            if larger is None:
                _check_spread(like, padding := self._paddings[place])
                if padding is not None and self.are_on_host[place]:
                    raise Uncapturable("an argument on the host would be padded; leave it out of `dims`")
                count = (start + like._above + self.margins.get(place, 0)) // tensor.dtype.itemsize
                self.blocks.append(self._block_for(call, place, count, shared))
                if padding is not None:
                    self.constants[place] = device.device.full(like.size, _pad_for(padding, like), like.dtype)
            _, block = self.blocks[place]
            block = on_host(block) if self.are_on_host[place] else block
            self.tensors.append(view_over(block._allocation, block._offset + start, like, None, None))

    def _block_for(
        self, call: Call, place: int, count: int, shared: MutableMapping[object, SharedBlock] | None
    ) -> Any:
        tensor, kind = call.tensors[place], self._kinds[place]

        def allocate(count: int) -> Any:
            flat = view_over(tensor._allocation, 0, tensor, (count,), None)
            return self._family.empty(call.stream, kind, flat)

        if shared is None or count * tensor.dtype.itemsize < _LEAST_SHARED:
            return allocate(count)
        if (block := shared.get((place, kind))) is not None and block.view.size >= count:
            self.are_shared = True
        else:
            count = count if block is None else int(count * GROWTH)
            block = shared[place, kind] = SharedBlock(*allocate(count))
        self._held.append(block)
        return block.array, block.view

    def place_of(self, view: TensorView) -> int | None:
        """Return the index of the input in whose block a view begins. An empty view is in none."""
        inside = (place for place, (_, each) in enumerate(self.blocks) if each._low <= view._low < each._high)
        return next(inside, None) if view.nbytes else None

    def arrays(self) -> list[Any]:
        """Return new views of the inputs for the function, so that it shows if the function keeps one."""
        family, made = self._family, []
        for (base, block), kind, tensor in zip(self.blocks, self._kinds, self.tensors, strict=True):
            alias = family.alias(base, block, kind, tensor._offset - block._offset, tensor)
            made.append(family.publish(kind, alias))
        return made

    def copies_for(self, call: Call) -> InputCopies:
        copies = InputCopies([], [], [], [], [])
        for place, (whole, tensor) in enumerate(zip(self.tensors, call.tensors, strict=True)):
            shape, padding = tensor.shape, self._paddings[place]
            copies.targets.append(target := leading(whole, shape))
            # The gaps in one of our own tensors may be other streams' to write.
            is_dense = target._below + target._above == target.nbytes
            is_spanned = is_dense or (self._family.library is not None and shape[1:] == whole.shape[1:])
            copies.as_spans.append(is_spanned and have_same_strides(target, tensor))
            if padding is None or shape == whole.shape or not whole.nbytes:
                continue
            if padding.value is EDGE and all(shape):
                for axis, _, _ in padding.axes:
                    before, after = (slice(None),) * axis, tuple(map(slice, shape[axis + 1 :]))
                    added = whole[(*before, slice(shape[axis], None), *after)]
                    last = whole[(*before, slice(shape[axis] - 1, shape[axis]), *after)]
                    copies.edges.extend((added, _repeated(last, added.shape)) if added.nbytes else ())
            elif shape[1:] == whole.shape[1:]:
                copies.pads.extend(self._padding_copy(place, whole[shape[0] :]))
            else:  # One dense copy costs less than a strided one for each axis.
                copies.underlay.extend(self._padding_copy(place, whole))
        return copies

    def fill_from(self, call: Call) -> None:
        """Copy a call's tensors in, for a dry run or a capture. A replay's `Transfer` does this itself."""
        copies = self.copies_for(call)
        pairs = list(copies.pads)
        for target, tensor, is_span in zip(copies.targets, call.tensors, copies.as_spans, strict=True):
            if tensor.nbytes:
                pairs += (span_of(target), span_of(tensor)) if is_span else (target, tensor)
        edges = [copies.edges[place : place + 2] for place in range(0, len(copies.edges), 2)]
        self._copy_in_turn(copies.underlay, pairs, *edges)

    def _copy_in_turn(self, *batches: list[Any]) -> None:
        self._device.on_current_stream(lambda stream: [self._family.copy(stream, each) for each in batches])

    def fill_like(self, example: Call, is_all_padding: bool) -> None:
        """Copy an example's fixed tensors in. Fill padded ones with their pad, or their first element."""
        pairs: list[Any] = []
        for place, (target, tensor) in enumerate(zip(self.tensors, example.tensors, strict=True)):
            if not target.nbytes:
                continue
            if (padding := self._paddings[place]) is None:
                pairs += span_of(target), span_of(tensor)
            elif (is_all_padding and padding.value is not EDGE) or not tensor.nbytes:
                pairs += self._padding_copy(place, target)
            else:
                pairs += target, _repeated(leading(tensor, (1,) * len(tensor.shape)), target.shape)
        self._copy_in_turn(pairs)

    def _padding_copy(self, place: int, part: TensorView) -> tuple[Any, Any]:
        constants, is_dense = self.constants[place], part._below + part._above == part.nbytes
        source = view_over(constants._allocation, 0, part, part.shape, None)
        return span_of(part) if is_dense else part, source


def leading(tensor: TensorView, shape: Shape) -> TensorView:
    """Return the view of a tensor's first elements on each axis."""
    if shape == tensor.shape:
        return tensor
    return view_over(tensor._allocation, tensor._offset, tensor, shape, tensor.strides)


def have_same_strides(first: TensorView, second: TensorView) -> bool:
    axes = zip(first.shape, first.strides, second.strides, strict=True)
    return all(length == 1 or stride == other for length, stride, other in axes)


def _repeated(tensor: TensorView, shape: Shape) -> TensorView:
    strides = [0 if length == 1 else step for length, step in zip(tensor.shape, tensor.strides, strict=True)]
    return view_over(tensor._allocation, tensor._offset, tensor, shape, strides)


def _check_spread(like: TensorView, padding: Padding | None) -> None:
    """Refuse strides with which an input's padding could lie on real elements, or which spread it too far."""
    padded = [axis.number for axis in padding.axes] if padding else []
    span, has_padding = 1, False
    for stride, length, axis in sorted(zip(map(abs, like.strides), like.shape, itertools.count())):
        has_padding = has_padding or (axis in padded and length > 1)
        if has_padding and length > 1 and stride < span:
            raise Uncapturable("an argument's strides leave no room for its padding")
        span += stride * (length - 1)
    if like.nbytes and span > max(_SMALL_SPAN // like.dtype.itemsize, _MOST_SPREAD * prod(like.shape)):
        raise Uncapturable("an argument is a thin view of a large tensor; pass a dense copy")


def _pad_for(padding: Padding, tensor: TensorView) -> Any:
    """Return the number to pad a tensor with, which must fit its type. An empty one has no edge to repeat."""
    value, dtype = padding.value, tensor.dtype
    number = 0 if value is EDGE else value.item() if hasattr(value, "item") else value
    if dtype == "bool":
        number = bool(number)
    elif "int" in dtype and isinstance(number, float) and number.is_integer():
        number = int(number)
    try:
        element_of(number, dtype)
    except (ArgumentError, ArgumentTypeError):
        raise ArgumentError(
            f"a pad of {number} does not fit a tensor of {dtype}; map each argument to its own pad"
        ) from None
    return number

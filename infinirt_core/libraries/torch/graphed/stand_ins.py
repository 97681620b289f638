"""The tensors that stand in for a call's own in its graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from infinirt_core._graphed.buckets import Lengths, Padding, Shape
from infinirt_core._graphed.dims import EDGE
from infinirt_core._graphed.inputs import SPREAD, edges_of, pad_for, span_with_strides
from infinirt_core.libraries.torch.graphed.arguments import ALIGNMENT, Arguments, Uncapturable
from infinirt_core.libraries.torch.tensors import Copy, Tensor, span_of

_MOST_PLANS = 1024


class _Plan(NamedTuple):
    """For one call's lengths. Each of `targets` is a stand-in's real part: address, span, and any gaps."""

    targets: list[tuple[Tensor, int, int, bool]]
    fills: list[tuple[Tensor, Any]]
    edges: list[tuple[Tensor, Tensor]]


class StandIns:
    """They have the arguments' strides and alignment, since those choose the kernels, or are dense if padded.

    `shapes` are other than the bucket's, and `larger` has memory for them to share.
    """

    def __init__(
        self, arguments: Arguments, copy: Copy, shapes: Sequence[Shape] = (), larger: StandIns | None = None
    ) -> None:
        self._copy = copy
        self.tensors: list[Tensor] = [
            _stand_in(arguments, place, shape, larger and larger.tensors[place])
            for place, shape in enumerate(shapes or arguments.shapes)
        ]
        self._plans: dict[Lengths, _Plan] = {}

    def fill(self, arguments: Arguments) -> None:
        """With equal strides, a tensor goes over as its span of bytes."""
        targets, fills, edges = self._plan_for(arguments)
        spans, strided = [], []
        for place, (target, address, span, has_gaps) in enumerate(targets):
            tensor, dense = arguments.tensors[place], arguments.formats.get(place)
            if dense is None or (not has_gaps and tensor.is_contiguous(memory_format=dense)):
                spans.append((address, tensor.data_ptr(), span))
            else:
                strided.append((target, tensor))
        self._copy(spans)
        if fills or strided or edges:
            with torch.inference_mode():  # Which lets every kind of tensor be written.
                for target, value in fills:
                    target.fill_(value)
                for target, source in strided + edges:
                    target.copy_(source)

    def fill_like(self, example: Arguments, is_all_padding: bool) -> None:
        """Fixed tensors get the example's values. Padded ones are all padding, or all its first element."""
        with torch.inference_mode():
            for place, (target, tensor) in enumerate(zip(self.tensors, example.tensors, strict=True)):
                padding, target = example.pads.get(place), _without_repeats(target)
                if padding is None:
                    target.copy_(_without_repeats(tensor))
                elif is_all_padding and padding.value is not EDGE:
                    target.fill_(_pad_of(padding, target))
                else:
                    target.fill_(tensor[(0,) * tensor.ndim] if tensor.numel() else 0)

    def write_back(self, arguments: Arguments, places: Iterable[int]) -> None:
        targets = self._plan_for(arguments).targets
        with torch.inference_mode():
            for place in places:
                target = _without_repeats(arguments.tensors[place])
                target.copy_(leading(targets[place][0], target.shape))

    def _plan_for(self, arguments: Arguments) -> _Plan:
        if (plan := self._plans.get(arguments.fit.lengths)) is not None:
            return plan
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = _Plan([], [], [])
        for place, (whole, tensor) in enumerate(zip(self.tensors, arguments.tensors, strict=True)):
            shape, padding = tensor.shape, arguments.pads.get(place)
            real = leading(whole, shape)
            has_gaps = shape[1:] != whole.shape[1:] and span_of(real) != real.nbytes
            plan.targets.append((real, real.data_ptr(), span_of(real), has_gaps))
            if padding is None or shape == whole.shape:
                continue
            if padding.value is EDGE and all(shape):
                for added, last in edges_of(shape, padding):
                    plan.edges.append((_without_repeats(whole[added]), _without_repeats(whole[last])))
                continue
            value = _pad_of(padding, whole)
            added_parts = [whole] if has_gaps else [whole[added] for added, _ in edges_of(shape, padding)]
            plan.fills.extend((_without_repeats(each), value) for each in added_parts if each.numel())
        self._plans[arguments.fit.lengths] = plan
        return plan


def leading(tensor: Tensor, shape: Shape) -> Tensor:
    """The view of its first elements on each axis."""
    return tensor if shape == tensor.shape else tensor.as_strided(shape, tensor.stride())


def _stand_in(arguments: Arguments, place: int, shape: Shape, larger: Tensor | None) -> Tensor:
    tensor, memory_format = arguments.tensors[place], arguments.formats.get(place)
    size = tensor.element_size()
    strides, offset = tensor.stride(), tensor.data_ptr() % ALIGNMENT // size
    if memory_format is not None:
        strides, offset = torch.empty(shape, device="meta", memory_format=memory_format).stride(), 0
    if (span := span_with_strides(shape, strides, size, arguments.pads.get(place))) is None:
        raise Uncapturable(SPREAD)
    with torch.inference_mode(tensor.is_inference()):
        memory = tensor.new_empty(offset + span // size) if larger is None else larger
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        twin.__dict__.update(tensor.__dict__)  # Compiled code checks Dynamo's marks.
        return twin.set_(memory.untyped_storage(), offset, shape, strides).requires_grad_(
            tensor.requires_grad
        )


def _pad_of(padding: Padding, tensor: Tensor) -> Any:
    return pad_for(padding.value, str(tensor.dtype).removeprefix("torch."))


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor's own elements, since PyTorch will not write one that repeats them."""
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if length > 1 and not stride:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor

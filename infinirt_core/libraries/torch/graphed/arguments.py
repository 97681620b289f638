"""A call's tensors, and the tensors that stand in for them in its graph."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from infinirt_core._graphed.call import Call, Role
from infinirt_core._graphed.classes import is_library_module
from infinirt_core._graphed.inputs import is_too_spread
from infinirt_core._graphed.pytree import Kind, kind_of, leaves_of, rebuilt
from infinirt_core._graphed.trace import Options
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.graphed.settings import settings
from infinirt_core.libraries.torch.models import is_handle, is_model
from infinirt_core.libraries.torch.tensors import Copy, Tensor, span_of
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD
from infinirt_core.plugin.errors import ArgumentError

# Kernels are chosen, and sums are ordered, by how an address is aligned.
_ALIGNMENT = 16


class Uncapturable(Exception):
    """Says why a call must be a plain one."""


def stays_in_place(value: Any) -> bool:
    """Whether an argument is state, as a weight or a library's cache is, and no input."""
    kind = type(value)
    if kind is torch.Tensor or kind_of(value) not in (Kind.OBJECT, Kind.FOREIGN, Kind.UNKNOWN):
        return False
    if kind is torch.nn.Parameter or is_model(value) or is_handle(value):
        return True
    is_record = isinstance(value, (Mapping, SimpleNamespace)) or is_dataclass(value)
    return kind_of(value) == Kind.OBJECT and is_library_module(kind.__module__) and not is_record


class Arguments:
    """`tensors` has each tensor once, and `places` the index there of each leaf.

    `pads` has, by that index, the value that each padded one's added rows hold.
    """

    __slots__ = "bucket", "call", "key", "pads", "places", "rows", "tensors"

    def __init__(self, call: Call, options: Options) -> None:
        leaves = call.leaves
        if leaves.has_host_arrays or leaves.stream is not None:
            raise Uncapturable("an argument is a host array or a stream")
        self.call = call
        numbers: dict[int, int] = {}
        self.places = [numbers.setdefault(id(each), len(numbers)) for each in leaves.tensors]
        self.tensors: list[Tensor] = leaves.tensors
        if len(numbers) < len(self.places):
            self.tensors = list({id(each): each for each in leaves.tensors}.values())
        self.pads: dict[int, float] = {}
        self.rows = self.bucket = 0
        theirs = accelerator()
        for tensor in self.tensors:
            if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
                raise Uncapturable(f"an argument is a {type(tensor).__name__} that is no plain, dense tensor")
            if tensor.__dict__ and not all("dynamo" in name for name in tensor.__dict__):
                raise Uncapturable("an argument is a tensor with attributes of its own")
            if tensor.is_conj() or tensor.is_neg():
                raise Uncapturable("an argument is conjugated or negated lazily")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Uncapturable(AUTOGRAD)
            if theirs.has_private_formats and (obstacle := theirs.layout_obstacle(tensor)):
                raise Uncapturable(f"an argument cannot be copied: {obstacle}")
        if options.buckets:
            self._choose_bucket(options)
        key = [*leaves.key, *self.places, *self.pads, call.keywords, self.bucket, *settings()]
        for place, tensor in enumerate(self.tensors):
            shape, kind = (
                tensor.shape,
                (tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference()),
            )
            key += (
                shape[1:] if place in self.pads else shape,
                tensor.stride(),
                tensor.data_ptr() % _ALIGNMENT,
                kind,
            )
        self.key = tuple(key)

    def _choose_bucket(self, options: Options) -> None:
        call = self.call
        for leaf, place in enumerate(self.places):
            argument, tensor = bisect_right(call.ends, leaf), self.tensors[place]
            if call.roles[argument] != Role.PADDED or not tensor.ndim:
                continue
            if self.pads and self.rows != len(tensor):
                raise ArgumentError(
                    f"{call.names[argument]} has {len(tensor)} rows and another padded argument "
                    f"{self.rows}; name the arguments to pad in `pad`"
                )
            pad = options.pad
            self.rows, self.pads[place] = (
                len(tensor),
                pad[call.names[argument]] if isinstance(pad, Mapping) else pad,
            )
        if self.pads:
            if (place := bisect_left(options.buckets, self.rows)) == len(options.buckets):
                raise Uncapturable("the batch is above the largest bucket")
            self.bucket = options.buckets[place]

    def values_with(self, tensors: list[Tensor]) -> list[Any]:
        """The call's arguments with other tensors. Only the containers that lead to one are copied."""
        call, leaves = self.call, self.call.leaves
        same = {id(root): root for root in leaves.roots}
        for key, (_, each) in (leaves.containers or {}).items():
            if not leaves_of(each, same).tensors:
                same[key] = each
        given = iter([tensors[place] for place in self.places])
        return [rebuilt(value, given, (), same) for value in call.args]


class StandIns:
    """They have the arguments' strides and alignment, since those choose the kernels."""

    def __init__(self, arguments: Arguments, copy: Copy) -> None:
        self._pads, self._copy = arguments.pads, copy
        self.tensors = [
            _stand_in(tensor, arguments.bucket if place in arguments.pads else None)
            for place, tensor in enumerate(arguments.tensors)
        ]
        # For each count of rows: the address and the span of each one's real rows.
        self._spans: dict[int, list[tuple[int, int]]] = {}

    def fill(self, arguments: Arguments) -> None:
        """With equal strides, a tensor goes over as its span of bytes."""
        rows = arguments.rows
        if rows not in self._spans:
            self._spans[rows] = [(each.data_ptr(), span_of(each)) for each in self._real_rows(rows)]
        pairs = zip(self._spans[rows], arguments.tensors, strict=True)
        self._copy([(address, tensor.data_ptr(), span) for (address, span), tensor in pairs])
        if rows < arguments.bucket:
            with torch.inference_mode():  # Which lets every kind of tensor be written.
                for place, value in self._pads.items():
                    _without_repeats(self.tensors[place][rows:]).fill_(value)

    def write_back(self, arguments: Arguments, places: Iterable[int]) -> None:
        with torch.inference_mode():
            sources = self._real_rows(arguments.rows)
            for place in places:
                _without_repeats(arguments.tensors[place]).copy_(_without_repeats(sources[place]))

    def _real_rows(self, rows: int) -> list[Tensor]:
        return [each[:rows] if place in self._pads else each for place, each in enumerate(self.tensors)]


def _stand_in(tensor: Tensor, rows: int | None) -> Tensor:
    shape, strides = tensor.shape if rows is None else (rows, *tensor.shape[1:]), tensor.stride()
    size = tensor.element_size()
    span = span_of(torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta"))
    do_rows_overlap = shape != tensor.shape and strides[0] * size < span_of(tensor[:1])
    if do_rows_overlap or is_too_spread(span, prod(shape) * size):
        raise Uncapturable("an argument's strides cannot be kept")
    offset = tensor.data_ptr() % _ALIGNMENT // size
    with torch.inference_mode(tensor.is_inference()):
        memory = torch.empty(offset + span // size, dtype=tensor.dtype, device=tensor.device)
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        twin.__dict__.update(tensor.__dict__)  # Compiled code checks Dynamo's marks.
        return twin.set_(memory.untyped_storage(), offset, shape, strides).requires_grad_(
            tensor.requires_grad
        )


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor's own elements, since PyTorch will not write one that repeats them."""
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if length > 1 and not stride:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor

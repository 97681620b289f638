"""A call's tensors, its bucket and its key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch

from infinirt_core._graphed.buckets import Buckets, Padding, Shape, exact_fit
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.classes import is_library_module
from infinirt_core._graphed.pytree import Kind, kind_of, leaves_of, rebuilt
from infinirt_core._graphed.trace import Options
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.graphed.settings import settings
from infinirt_core.libraries.torch.models import is_handle, is_model
from infinirt_core.libraries.torch.tensors import Tensor
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD

# Kernels are chosen, and sums are ordered, by how an address is aligned.
ALIGNMENT = 16
_NO_BUCKETS = exact_fit(())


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

    By that index, `shapes` has the bucket's shapes, `pads` how tensors are padded, and `formats` the memory
    formats of those whose stand-ins are dense.
    """

    __slots__ = "call", "fit", "formats", "key", "pads", "places", "shapes", "tensors"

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
        self.pads: dict[int, Padding] = {}
        self.formats: dict[int, Any] = {}
        self.fit = _NO_BUCKETS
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
        self.shapes: list[Shape] = [each.shape for each in self.tensors]
        if options.buckets is not None:
            self._choose_bucket(options.buckets)
        key = [*leaves.key, *self.places, *self.shapes, call.keywords, *settings()]
        for place, tensor in enumerate(self.tensors):
            key.append(self.formats.get(place) or (tensor.stride(), tensor.data_ptr() % ALIGNMENT))
            key.append((tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference()))
        self.key = tuple(key)

    def _choose_bucket(self, buckets: Buckets) -> None:
        self.fit = fit = self.call.fit_to(buckets, tuple([self.shapes[place] for place in self.places]))
        self.shapes, paddings = self.by_place(fit.padded), self.by_place(fit.dimensions.paddings)
        if (
            len(paddings) < len(self.places)
            and tuple([paddings[each] for each in self.places]) != fit.dimensions.paddings
        ):
            raise Uncapturable("one tensor is passed twice, to be padded in two ways")
        for place, padding in enumerate(paddings):
            if padding is not None:
                self.pads[place] = padding
                if (memory_format := _dense_format(self.tensors[place], padding)) is not None:
                    self.formats[place] = memory_format

    def by_place(self, by_leaf: Sequence[Any]) -> list[Any]:
        """One item for each tensor, from one for each leaf."""
        if len(self.tensors) == len(self.places):
            return list(by_leaf)
        return list(dict(zip(self.places, by_leaf, strict=False)).values())

    def values_with(self, tensors: list[Tensor]) -> list[Any]:
        """The call's arguments with other tensors. Only the containers that lead to one are copied."""
        call, leaves = self.call, self.call.leaves
        same = {id(root): root for root in leaves.roots}
        for key, (_, each) in (leaves.containers or {}).items():
            if not leaves_of(each, same).tensors:
                same[key] = each
        given = iter([tensors[place] for place in self.places])
        return [rebuilt(value, given, (), same) for value in call.args]


def _dense_format(tensor: Tensor, padding: Padding) -> Any:
    """The memory format of its stand-in, or None if that keeps its strides, which only added rows allow."""
    if tensor.is_contiguous():
        return torch.contiguous_format
    if tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return torch.channels_last
    return torch.contiguous_format if padding.axes[-1][0] else None

"""Makes each call's result from the one that was captured."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from infinirt_core._graphed.buckets import Shape
from infinirt_core._graphed.cuts import Outline
from infinirt_core._graphed.pytree import Leaves, Unfollowable, leaves_of, rebuilt
from infinirt_core.libraries.torch.graphed.arguments import Arguments, Uncapturable
from infinirt_core.libraries.torch.graphed.stand_ins import leading
from infinirt_core.libraries.torch.tensors import Copy, Tensor, copy_on_host, span_of, view_on

# A part of a storage is copied from a multiple of this, so that the copy is aligned as it was.
_ALIGNMENT = 256


def take_apart(result: object, shared: Container[int]) -> tuple[Leaves, list[Tensor], Outline]:
    """A result's leaves, each of its tensors once, and its outline. `shared` has the ids of the state."""
    try:
        leaves = leaves_of(result, shared)
    except Unfollowable as error:
        raise Uncapturable(f"it returns result{error.path}: {error.reason}") from None
    tensors = list({id(each): each for each in leaves.tensors}.values())
    are_plain = all(
        type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.layout is torch.strided
        and not each.is_nested
        for each in tensors
    )
    if leaves.has_host_arrays or not are_plain or not all(map(_is_constant_code, leaves.roots)):
        raise Uncapturable("it returns something other than dense tensors and constants")
    return leaves, tensors, Outline(leaves.key, [tuple(each.shape) for each in tensors])


def _is_constant_code(value: object) -> bool:
    return isinstance(value, (type, ModuleType)) or (
        isinstance(value, FunctionType) and not value.__closure__
    )


@dataclass
class _Group:
    """Results that share a storage. One copy of its bytes from `start` to `end` keeps them aliases."""

    start: int
    end: int
    places: list[int]


class Results:
    """A result that is an argument, or a view of one, is the caller's. One that is state is that state.

    Those for which `is_temporary` holds are copied, so that a replay cannot overwrite them.
    """

    def __init__(
        self,
        result: object,
        arguments: Arguments,
        stand_ins: list[Tensor],
        shared: dict[int, Any],
        is_temporary: Callable[[Tensor], bool],
    ) -> None:
        # An argument that is used in place must be seen to be dropped, so a marker takes its place.
        roots = {
            id(each): place
            for place, each in enumerate(arguments.call.leaves.roots)
            if not torch.is_tensor(each)
        }
        markers = {key: object() for key in roots}
        leaves, self._tensors, self.outline = take_apart(result, shared.keys() | roots.keys())
        constants = {each for each in leaves.key if type(each) is int}
        self._kept = constants & shared.keys()
        self._markers = {id(markers[key]): roots[key] for key in constants & roots.keys()}
        numbers = {id(each): place for place, each in enumerate(self._tensors)}
        self._places = [numbers[id(each)] for each in leaves.tensors]
        # Each is a place, an argument's number, and the offset from that, or None for the argument itself.
        self._of_arguments: list[tuple[int, int, int | None]] = []
        self._alone: list[int] = []
        self._groups: list[_Group] = []
        self._stand_ins = stand_ins
        self._sort(stand_ins, is_temporary)
        for places in [[place] for place in self._alone] + [each.places for each in self._groups]:
            self._give_back(places)
        tensors = iter([self._tensors[place] for place in self._places])
        self._template = rebuilt(result, tensors, self._kept, dict(markers))
        self._kept -= roots.keys()

    def _sort(self, stand_ins: list[Tensor], is_temporary: Callable[[Tensor], bool]) -> None:
        inputs = {each.untyped_storage(): number for number, each in enumerate(stand_ins)}
        by_storage: dict[Any, list[int]] = {}
        for place, tensor in enumerate(self._tensors):
            if (number := inputs.get(tensor.untyped_storage())) is not None:
                offset = tensor.data_ptr() - stand_ins[number].data_ptr() if tensor.numel() else 0
                self._of_arguments.append((place, number, None if tensor is stand_ins[number] else offset))
            elif is_temporary(tensor):
                by_storage.setdefault(tensor.untyped_storage(), []).append(place)
        for places in by_storage.values():
            tensors = [self._tensors[place] for place in places]
            if len(places) == 1 and not (tensors[0].is_cpu or tensors[0].is_conj() or tensors[0].is_neg()):
                self._alone += places
            elif tensors := [each for each in tensors if each.numel()]:
                start = min(each.data_ptr() for each in tensors)
                end = max(each.data_ptr() + span_of(each) for each in tensors)
                start -= (start - tensors[0].untyped_storage().data_ptr()) % _ALIGNMENT
                self._groups.append(
                    _Group(start, end, [each for each in places if self._tensors[each].numel()])
                )

    def _give_back(self, places: list[int]) -> None:
        """Keep only the addresses of results that are copied out, so that later captures can reuse them."""
        if not self._tensors[places[0]].is_cuda or not self._tensors[places[0]].numel():
            return
        block = self._tensors[places[0]].untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(block.data_ptr(), block.device, block.nbytes())
        for place in places:
            tensor = self._tensors[place]
            self._tensors[place] = view_on(alias, tensor.data_ptr() - block.data_ptr(), tensor)

    def make(self, arguments: Arguments, shapes: list[Shape] | None, copy: Copy) -> Any:
        """`shapes` are those to cut the tensors to, if the call is shorter than its bucket."""
        tensors, spans = self._tensors[:], []
        packed = self._cut(tensors, shapes, arguments) if shapes or arguments.formats else {}
        for place in self._alone:
            if place in packed:
                continue
            old = tensors[place]
            tensors[place] = new = old.new_empty_strided(old.shape, old.stride())
            spans.append((new.data_ptr(), old.data_ptr(), span_of(old)))
        for group in self._groups:
            if packed and all(place in packed for place in group.places):
                continue
            first, size = tensors[group.places[0]], group.end - group.start
            storage = first.new_empty(size, dtype=torch.uint8).untyped_storage()
            if first.is_cpu:
                copy_on_host([(storage.data_ptr(), group.start, size)])
            else:
                spans.append((storage.data_ptr(), group.start, size))
            for place in group.places:
                tensors[place] = view_on(
                    storage, self._tensors[place].data_ptr() - group.start, tensors[place]
                )
        copy(spans)
        for place, number, offset in self._of_arguments:
            given = arguments.tensors[number]
            if place not in packed:
                tensors[place] = given if offset is None else _view_of_argument(offset, tensors[place], given)
        for place, tensor in packed.items():
            tensors[place] = tensor
        if type(self._template) is torch.Tensor:
            return tensors[0]
        roots = arguments.call.leaves.roots
        made = {marker: roots[place] for marker, place in self._markers.items()}
        return rebuilt(self._template, iter([tensors[place] for place in self._places]), self._kept, made)

    def _cut(
        self, tensors: list[Tensor], shapes: list[Shape] | None, arguments: Arguments
    ) -> dict[int, Tensor]:
        """Cut them, and return copies of those that cannot stay as they lie, by their places.

        A cut on an inner axis leaves gaps that a plain call's result has not. A view of a stand-in has no
        equal in an argument that is laid out otherwise.
        """
        places = set()
        for place, shape in enumerate(shapes or ()):
            whole = tensors[place]
            tensors[place] = part = leading(whole, shape)
            if shape[1:] == whole.shape[1:] and part.is_contiguous():
                continue
            if part.is_contiguous() and whole.is_contiguous():  # Axes of length one have other strides.
                tensors[place] = part.flatten().view(shape)
            elif span_of(part) > part.nbytes and span_of(whole) == whole.nbytes:
                places.add(place)
        for place, number, offset in self._of_arguments:
            given = arguments.tensors[number]
            if offset is None:
                places.discard(place)
            elif number in arguments.formats and not _is_laid_out_as(given, self._stand_ins[number]):
                places.add(place)
        return {place: tensors[place].clone() for place in places}


def _is_laid_out_as(tensor: Tensor, other: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), other.stride(), strict=True)
    return all(length == 1 or stride == others for length, stride, others in axes)


def _view_of_argument(offset: int, like: Tensor, given: Tensor) -> Tensor:
    return view_on(given.untyped_storage(), given.storage_offset() * given.element_size() + offset, like)

# cython: annotation_typing=False, binding=True
"""Follows `.grad`, which autograd sets unseen, and leaves it after a replay as a plain call would.

A graph lends the program the very memory in which it has computed the gradients. The next replay in that pool
overwrites it, so any gradient that the program still has then is moved out first. From then on, the graph
gives copies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import is_
from sys import getrefcount
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.storages import (
    Storage,
    Tensor,
    TensorLayout,
    has_memory,
    is_dense,
    is_plain,
    tensor_count,
)
from infinirt_core.plugin.errors import StateError, Uncapturable

LeafReference: TypeAlias = "int | Callable[[], Tensor | None]"
"""An argument's place, or a weak reference."""


def leaves_at(references: Sequence[LeafReference], arrays: Sequence[Tensor]) -> list[Tensor]:
    return [arrays[each] if isinstance(each, int) else each() for each in references]


def _memory_of(gradient: Tensor) -> object:
    return is_dense(gradient) and (gradient.data_ptr(), gradient.stride(), gradient.requires_grad)


def alias_of(tensor: Tensor) -> Tensor:
    """Return a tensor on the same memory, through a storage that does not own it."""
    storage = tensor.untyped_storage()
    memory = compat.storage_at(storage.data_ptr(), storage.device, storage.nbytes())
    return TensorLayout(tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()).over(
        memory
    )


def placeholder_for(leaf: Tensor) -> Tensor:
    """Return a gradient with no memory, to stand for one that the function drops unread."""
    return torch.zeros((), dtype=leaf.dtype, device=leaf.device).expand(leaf.shape)


@dataclass(slots=True)
class Incoming:
    """A leaf's gradient as a run found it. It `is_dropped` if the call frees it before any branch."""

    leaf: Tensor
    reference: LeafReference
    name: str
    gradient: Any
    storage: Any
    memory: object
    is_used: bool = False
    is_dropped: bool = False


class GradientLog:
    """Notes the gradients that a run finds, weakly. `incoming` has each leaf that it reached, by its id."""

    def __init__(self) -> None:
        self.incoming: dict[int, Incoming] = {}
        self._by_address: dict[int, list[Incoming]] = {}
        self._has_branched = False

    def touch(self, leaf: Tensor, reference: LeafReference, name: str) -> None:
        gradient, found = leaf.grad, Incoming(leaf, reference, name, None, None, None)
        self.incoming[id(leaf)] = found
        if gradient is not None:
            found.gradient, found.memory = ref(gradient), _memory_of(gradient)
            if found.memory:
                found.storage = ref(gradient.untyped_storage())
                self._by_address.setdefault(gradient.untyped_storage().data_ptr(), []).append(found)

    def note_uses(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self._by_address else ():
            if has_memory(tensor) and compat.has_storage(tensor):
                self.note_use(tensor.untyped_storage())

    def note_use(self, storage: Storage) -> None:
        for found in self._by_address.get(storage.data_ptr(), ()):
            found.is_used |= found.storage() is storage

    def note_branch(self) -> None:
        """Note that the call ends, or that its path may now depend on values."""
        for found in () if self._has_branched else self.incoming.values():
            found.is_dropped = found.gradient is not None and found.gradient() is None
        self._has_branched = True

    def dropped(self) -> list[LeafReference]:
        return [each.reference for each in self.incoming.values() if each.is_dropped and not each.is_used]

    def leaves(self) -> list[Tensor]:
        return [each.leaf for each in self.incoming.values()]

    def has_new_ones(self) -> bool:
        return any([_is_replaced(each) and each.leaf.grad is not None for each in self.incoming.values()])


def _is_replaced(found: Incoming) -> bool:
    now = found.leaf.grad
    return now is not None if found.gradient is None else now is None or now is not found.gradient()


def _owner_counts(tensors: list[Tensor], storages: list[int]) -> list[list[int]]:
    """Count Python's and PyTorch's references to each tensor, and the users of each storage's identity."""
    of_tensors = [list(map(count, tensors)) for count in (getrefcount, compat.owner_count)]
    return [*of_tensors, list(map(compat.storage_use_count, storages))]


class HeldGradients:
    """The gradients of some leaves before an eager function, which must neither replace nor keep any."""

    def __init__(self, leaves: list[Tensor]) -> None:
        self._leaves, self._gradients = leaves, [each.grad for each in leaves]
        self._dense = [each for each in self._gradients if each is not None and each.layout is torch.strided]
        self._held = [each.untyped_storage() for each in self._dense]  # The function may set their `data`.
        self._storages = list(map(compat.identity_of, self._held))
        self._counts = _owner_counts(self._dense, self._storages)

    def have_changed(self) -> bool:
        is_same = all(map(is_, self._gradients, [each.grad for each in self._leaves]))
        return not is_same or _owner_counts(self._dense, self._storages) != self._counts


class ExpectedGradients:
    """The `Condition` that the same leaves have gradients, and with `by_address`, that used ones stay put."""

    def __init__(self, log: GradientLog, by_address: bool) -> None:
        found = list(log.incoming.values())
        self._references, self._names = [each.reference for each in found], [each.name for each in found]
        self._expected = [
            None if each.gradient is None else (by_address and each.is_used and each.memory) or True
            for each in found
        ]

    def __call__(self, arrays: Sequence[Tensor]) -> str:
        place = 0
        for leaf in leaves_at(self._references, arrays):
            gradient, expected = None if leaf is None else leaf.grad, self._expected[place]
            if (gradient is None) is not (expected is None):
                was, now = ("None", "a tensor") if expected is None else ("a tensor", "None")
                return f"`{self._names[place]}.grad` is {now}, and was {was}"
            if type(expected) is tuple and _memory_of(gradient) != expected:
                return f"`{self._names[place]}.grad` is another tensor; use zero_grad(set_to_none=False)"
            place += 1
        return ""


def _nobody() -> None:
    return None


class Lender:
    """Tracks the gradients that one pool's graphs have lent. `buffers` take the copies, by leaf id."""

    def __init__(self) -> None:
        self.buffers: dict[int, Tensor] = {}
        # Each storage on loan, with the number of its graph's tensors on it, and that graph's `Gradients`.
        self.lent: list[tuple[ref[Storage], int]] = []
        self.owner: Callable[[], Gradients | None] = _nobody

    def take_back(self) -> None:
        owner, moved = self.owner(), False
        for reference, count in self.lent:
            if (storage := reference()) is not None and tensor_count(storage) > (count if owner else 0):
                move_out(storage)
                moved = True
        self.lent, self.owner = [], _nobody
        if moved and owner is not None:
            owner.give_copies()


_lenders: WeakKeyDictionary[object, ref[Lender]] = WeakKeyDictionary()


def lender_for(pool: object) -> Lender:
    """Return a pool's lender, which lasts as long as its graphs and their warm-ups."""
    lender = (_lenders[pool]() if pool in _lenders else None) or Lender()
    _lenders[pool] = ref(lender)
    return lender


def disown(storage: Storage, pool: object) -> None:
    """Give a block back to its pool, for other graphs' captures. The storage still points at it."""
    compat.free_in_place(compat.identity_of(storage))
    storage.pool = pool


def move_out(storage: Storage) -> None:
    storage.resize_(storage.nbytes())  # This copies it to a new block.
    del storage.pool


@dataclass(slots=True)
class _Left:
    """A gradient that the graph has made. `source` is always in its memory, and `lent` until it is moved."""

    source: Tensor
    lent: Tensor | None


class Gradients:
    """What one graph's replays do to `.grad`. The capture fills it, with `note_stage` and `finish`."""

    def __init__(self, log: GradientLog, lender: Lender) -> None:
        self._log, self._lender = log, lender
        # For each eager function and then for the end: each changed leaf's place, with its gradient or None.
        self._stages: list[list[tuple[int, Any]]] = []
        self._leaves: list[Tensor] = []
        # While these hold, the lent gradients are untouched, and need not be dropped and lent again.
        self._marks: list[Any] = []
        self._is_renewed = False

    def note_stage(self) -> int:
        """Note the gradients at an eager function or at the call's end, and return that stage's number."""
        found = enumerate(self._log.incoming.values())
        earlier = {place for stage in self._stages[-1:] for place, _ in stage}
        self._stages.append(
            [(place, each.leaf.grad) for place, each in found if place in earlier or _is_replaced(each)]
        )
        return len(self._stages) - 1

    def finish(self, dropped: list[Any], is_temporary: Callable[[int], bool], pool: object) -> list[Storage]:
        """Return the storages of the gradients that the graph makes. `note_stage` has seen the call's end."""
        found = list(self._log.incoming.values())
        self._references, self._dropped = [each.reference for each in found], dropped
        made: dict[int, _Left] = {}
        for place, gradient in [(place, each) for place, each in chain(*self._stages) if each is not None]:
            is_bare = type(gradient) is torch.Tensor and is_plain(gradient)
            is_new = is_bare and (is_temporary(gradient.data_ptr()) or not gradient.numel())
            if gradient.requires_grad or not is_new:
                raise Uncapturable(f"it sets `{found[place].name}.grad` to no new, plain tensor")
            made.setdefault(id(gradient), _Left(alias_of(gradient), gradient.detach()))
        self._stages = [
            [(place, None if each is None else made[id(each)]) for place, each in stage]
            for stage in self._stages
        ]
        final = {id(left) for _, left in self._stages[-1]}
        for left in made.values():
            left.lent = left.lent if id(left) in final else None
        lent = [each.lent for each in made.values() if each.lent is not None]
        counts = Counter([each.untyped_storage() for each in lent if each.numel()])
        for storage in counts:
            disown(storage, pool)
        self._loan, self._log = [(ref(each), count) for each, count in counts.items()], None  # type: ignore[assignment]
        self._lent_storages = list(map(compat.identity_of, counts))
        return list(counts)

    def before_launch(self, arrays: Sequence[Tensor]) -> None:
        self._leaves = leaves_at(self._references, arrays)
        is_lender = self._lender.owner() is self
        self._is_renewed = is_lender and bool(self._marks) and self._marks == self._marks_now()
        for leaf in () if self._is_renewed else leaves_at(self._dropped, arrays):
            leaf.grad = None
        if self._references and not self._is_renewed:
            self._lender.take_back()
        self._arrays, self._before = arrays, [leaf.grad for leaf in self._leaves] if self._stages[1:] else []

    def _marks_now(self) -> list[Any]:
        """Return each gradient's identity, version and owners, which show any use of it by the program."""
        gradients = [self._leaves[place].grad for place, _ in self._stages[0]]
        if any([each is None for each in gradients]):
            return []
        marks = [list(map(mark, gradients)) for mark in (id, compat.version_of)]
        return marks + _owner_counts(gradients, self._lent_storages)

    @contextmanager
    def shown_to(self, stage: int, name: str) -> Iterator[None]:
        """A block round an eager function, in which the leaves have the graph's gradients."""
        for place, left in self._stages[stage]:
            self._leaves[place].grad = None if left is None else left.source.detach()
        held = HeldGradients(self._leaves)
        yield
        if held.have_changed():
            raise StateError(f"{name} has replaced or kept a gradient, unlike in its warm-up")

    def after_launch(self) -> None:
        if not self._is_renewed:
            self._set_gradients()
            final = self._stages[0] if len(self._stages) == 1 else []
            is_renewable = len(final) == len(self._dropped) > 0 and all([_is_lent(each) for _, each in final])
            self._marks = self._marks_now() if is_renewable else []
        self._leaves, self._before, self._arrays = [], [], ()

    def _set_gradients(self) -> None:
        leaves, buffers, copies, sources = self._leaves, self._lender.buffers, [], []
        for place, left in self._stages[-1]:
            leaf = leaves[place]
            if left is None or left.lent is not None:
                leaf.grad = None if left is None else left.lent.detach()
                continue
            leaf.grad, buffer, source = None, buffers.get(id(leaf)), left.source
            if buffer is None or tensor_count(buffer.untyped_storage()) > 1 or not _is_like(buffer, source):
                buffer = torch.empty_like(source)
                if not isinstance(self._references[place], int):
                    buffers[id(leaf)] = buffer
            copies.append(buffer)
            sources.append(source)
            leaf.grad = buffer.detach()
        if copies:
            compat.copy_each(copies, sources)
        if self._loan:
            self._lender.lent, self._lender.owner = self._loan, ref(self)

    def give_copies(self) -> None:
        """Stop lending the gradients that were moved out. Their new memory takes later replays' copies."""
        for place, left in self._stages[-1]:
            if left is not None and left.lent is not None and left.lent.data_ptr() != left.source.data_ptr():
                if not isinstance(reference := self._references[place], int):
                    self._lender.buffers[id(reference())] = left.lent
                left.lent, self._marks = None, []
        self._loan = [each for each in self._loan if hasattr(each[0](), "pool")]

    def abandon(self, is_resumed: bool) -> None:
        """Clean up after a replay that stopped. A call that `is_resumed` must find the old gradients."""
        for leaf, before in zip(self._leaves, self._before, strict=False):
            if leaf.grad is not before:
                leaf.grad = before if is_resumed else None if leaf.grad is None else leaf.grad.clone()
        for leaf in leaves_at(self._dropped, self._arrays) if is_resumed else ():
            leaf.grad = placeholder_for(leaf)
        self._leaves, self._before, self._arrays = [], [], ()


def _is_lent(left: _Left | None) -> bool:
    return left is not None and left.lent is not None


def _is_like(buffer: Tensor, source: Tensor) -> bool:
    layouts = [(each.dtype, each.device, each.shape, each.stride()) for each in (buffer, source)]
    return layouts[0] == layouts[1]

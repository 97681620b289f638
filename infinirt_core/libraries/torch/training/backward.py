# cython: annotation_typing=False, binding=True
"""Gives a replay's results a history, whose backward pass is a graphed function too.

The capture's own autograd graph is kept, and with it the saved tensors, which each replay fills anew. A
backward pass differentiates that graph. So the forward graph serves no other call until autograd lets go.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from operator import gt, is_
from typing import Any
from weakref import WeakSet, ref

import torch

from infinirt_core import GraphPool
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.storages import Storage, Tensor, is_dense, is_plain, tensor_count
from infinirt_core.libraries.torch.training.gradients import LeafReference, alias_of, leaves_at
from infinirt_core.libraries.torch.training.interception import run_own_backward, training_watch
from infinirt_core.libraries.torch.training.nodes import Edge, Node, Subgraph, is_python
from infinirt_core.plugin.errors import StateError

# A leaf with up to so many uses gets each one's gradient apart, so that autograd adds them in its own order.
_MOST_PARTS = 8
_PLAIN = bool, int, float, str, type(None), type(...), slice, torch.dtype, torch.device, torch.Tensor


def obstacle_in(node: Node) -> str:
    """Say why a node of autograd's cannot serve one backward pass after another, or return ""."""
    if not is_python(node):
        return ""
    if compat.overwrites_saved_tensors(node):
        return "its compiled backward pass overwrites what it saves; compile it in the graphed call"
    odd = next((name for name, value in vars(node).items() if not _is_constant_or_tensor(value)), "")
    return odd and f"{node.name()} keeps an object in `ctx.{odd}`"


def _is_constant_or_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_constant_or_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


class SavedTensors:
    """The hooks for the tensors that autograd saves in a capture. They check versions at each use."""

    def __init__(self) -> None:
        self._packed: list[Tensor] = []
        # The program's tensors that are saved, their storages, and their versions at the latest replay.
        self._state: list[Callable[[], Tensor]] = []
        self._storages: list[ref[Storage]] = []
        self._versions: list[int] = []
        self._places: dict[int, list[int]] = {}
        # Attention keeps its seeds on the device in a capture, and elsewhere reads them on the host.
        self.seeds: WeakSet[Storage] = WeakSet()

    def pack(self, tensor: Tensor) -> Tensor:
        self._packed.append(packed := tensor.detach())
        return packed

    def unpack(self, packed: Tensor) -> Tensor:
        for place in self._places.get(id(packed), ()):
            if _version_of(self._state[place]()) != self._versions[place]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a tensor of shape {tuple(packed.shape)}"
                )
        if is_dense(packed) and packed.untyped_storage() in self.seeds and not accelerator().is_capturing():
            with compat.without_modes():
                return packed.cpu()
        return packed

    def are_all_seeds_packed(self) -> bool:
        """Whether every seed was saved through these hooks, so that a backward pass finds no other copy."""
        counts = Counter(each.untyped_storage() for each in self._packed if is_dense(each))
        return all(tensor_count(each) <= counts[each] for each in self.seeds)

    def finish(self, state: Sequence[Tensor], refer_to: Callable[[Tensor], Any]) -> None:
        """Stop owning the memory of the `state`, which the graph must not keep alive."""
        by_storage: dict[Storage, list[Tensor]] = {}
        for tensor in state:
            by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
        places: dict[Storage, list[int]] = {}
        for packed in self._packed:
            if is_dense(packed) and (storage := packed.untyped_storage()) in by_storage:
                if storage not in places:
                    places[storage] = [*range(len(self._state), len(self._state) + len(by_storage[storage]))]
                    self._state += map(refer_to, by_storage[storage])
                self._places[id(packed)] = places[storage]
                packed.data = alias_of(packed) if is_plain(packed) else packed
        self._storages = list(map(ref, places))

    def note_replay(self) -> list[Any]:
        """Note the saved tensors' versions at a replay, and return what keeps their memory alive."""
        self._versions = self._now()
        return [each() for each in self._storages]

    def are_unchanged(self) -> bool:
        return self._now() == self._versions

    def _now(self) -> list[int]:
        return [_version_of(each()) for each in self._state]


def _version_of(tensor: Tensor | None) -> int:
    return -1 if tensor is None else compat.version_of(tensor)


class Derivative:
    """A function from the gradients of `outputs` to one for each of `leaves`, in which a leaf may recur.

    The leaves are those whose ids are `wanted`. The work runs on the stream of the capture, which `lock`
    keeps from being captured again meanwhile.
    """

    def __init__(
        self, outputs: list[Tensor], lock: AbstractContextManager[Any], wanted: Container[int]
    ) -> None:
        self.outputs, self.lock, self.__name__ = outputs, lock, "a backward pass"
        graph = Subgraph(outputs)
        self._distinct = [leaf for key, leaf in graph.leaves.items() if key in wanted]
        self._contexts = [(each, dict(vars(each))) for each in graph.nodes if is_python(each)]
        uses = Counter(id(each.leaf) for each in graph.edges if id(each.leaf) in wanted)
        self._edges = [each for each in graph.edges if 1 < uses[id(each.leaf)] <= _MOST_PARTS]
        parted = {id(each.leaf) for each in self._edges}
        self._whole = [place for place, each in enumerate(self._distinct) if id(each) not in parted]
        self.leaves = [self._distinct[each] for each in self._whole] + [each.leaf for each in self._edges]

    def __call__(self, *gradients: Tensor | None) -> list[Tensor | None]:
        parts: list[Tensor | None] = [None] * len(self._edges)
        with self.lock:
            hooks = [
                edge.node.register_hook(partial(_take_part, parts, number, edge))
                for number, edge in enumerate(self._edges)
            ]
            try:
                found = self.of(gradients, self._distinct, False)
            finally:
                for hook in hooks:
                    hook.remove()
        return [found[each] for each in self._whole] + parts

    def of(self, gradients: Sequence[Tensor | None], leaves: list[Tensor], makes_graph: bool) -> Any:
        pairs = [pair for pair in zip(self.outputs, gradients, strict=True) if pair[1] is not None]
        for node, attributes in self._contexts:
            node.__dict__.update({name: _copied(each) for name, each in attributes.items()})
        outputs, given = zip(*pairs, strict=True)
        return run_own_backward(outputs, given, makes_graph, tuple(leaves))


def _copied(value: Any) -> Any:
    return copy(value) if isinstance(value, (list, dict)) else value


def _take_part(parts: list[Any], number: int, edge: Edge, gradients: Any, given: object) -> tuple[Any, ...]:
    parts[number] = gradients[edge.place]
    return (*gradients[: edge.place], None, *gradients[edge.place + 1 :])


class GraphedDerivative:
    """Replays a derivative. One graph lends its results as `.grad`; while those live, another copies."""

    def __init__(self, derivative: Derivative, graph: Callable[..., Any]) -> None:
        self._lending = graph(_WithOwnPool(derivative), True)
        self._copying, self._lock = graph(derivative, False), derivative.lock
        # The results that were lent last, their storages' addresses, and how many owners each had before.
        self._lent: list[Tensor] = []
        self._storages: list[int] = []
        self._counts: list[int] = []

    def __call__(self, *gradients: Tensor | None) -> list[Tensor | None]:
        with self._lock:
            if any(map(gt, map(compat.storage_use_count, self._storages), self._counts)):
                return self._copying(*gradients)  # type: ignore[no-any-return]
            results = self._lending(*gradients)
            lent = [each for each in results if each is not None and each.layout is torch.strided]
            if len(lent) != len(self._lent) or not all(map(is_, lent, self._lent)):
                self._storages = [compat.identity_of(each.untyped_storage()) for each in lent]
            self._lent, self._counts = lent, list(map(compat.storage_use_count, self._storages))
            # Autograd copies a gradient that has another owner.
            return [None if each is None else each.detach() for each in results]


class _WithOwnPool:
    """A derivative whose graph has a pool to itself, so that no other graph overwrites its results."""

    def __init__(self, derivative: Derivative) -> None:
        self._derivative, self._pool, self.__name__ = derivative, GraphPool(), derivative.__name__

    def __call__(self, *gradients: Tensor | None) -> list[Tensor | None]:
        if (watch := training_watch()) is not None:
            watch.training.sharers = self._pool
        return self._derivative(*gradients)


class _Replayed(torch.autograd.Function):  # type: ignore[misc]
    """The node for a replay's results. Its inputs are the program's tensors for the derivative's leaves."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.history, ctx.derivative, ctx.replay, ctx.storages, outputs = call
        ctx.inputs = inputs
        ctx.save_for_backward(ctx.history.lease)
        ctx.set_materialize_grads(False)
        return tuple([each.detach() for each in outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # This raises if an earlier pass has let go of them.
        inputs, storages = ctx.inputs, ctx.storages
        if not compat.keeps_graph():
            ctx.inputs = ctx.storages = None
        if all([each is None for each in gradients]):
            return (None,) * (1 + len(inputs))
        if torch.is_grad_enabled():
            return None, *_differentiable(ctx, gradients, inputs, storages)
        is_batched = not all([each is None or compat.has_storage(each) for each in gradients])
        is_plain_pass = is_batched or not ctx.history.saved.are_unchanged()
        return None, *(ctx.derivative if is_plain_pass else ctx.replay)(*gradients)


def _differentiable(
    ctx: Any, gradients: Sequence[Any], inputs: Sequence[Tensor], storages: Any
) -> list[Tensor | None]:
    """Run a backward pass that has `create_graph`. Later calls of the function then run eagerly."""
    history, derivative = ctx.history, ctx.derivative
    history.is_differentiated_twice = True
    given = [None if each is None else each.detach().requires_grad_(each.requires_grad) for each in gradients]
    real = dict(zip(map(id, (*derivative.leaves, *given)), (*inputs, *gradients), strict=True))
    leaves = list({id(each): each for each in derivative.leaves}.values())
    with derivative.lock:
        found = dict(zip(map(id, leaves), derivative.of(given, leaves, True), strict=True))
    results = [found.pop(id(each), None) for each in derivative.leaves]
    live = [place for place, each in enumerate(results) if each is not None and each.requires_grad]
    if live:
        # A view gives a node to a gradient that is itself a leaf.
        second = Derivative([results[each].view_as(results[each]) for each in live], derivative.lock, real)
        call = history, second, second, storages, second.outputs
        outputs = _Replayed.apply(call, *[real[id(each)] for each in second.leaves])
        for place, output in zip(live, outputs, strict=True):
            results[place] = output
    return results


class ResultHistory:
    """The autograd history that one graph gives its results. It is also that graph's `Condition`."""

    def __init__(self, saved: SavedTensors) -> None:
        self.saved, self.is_differentiated_twice = saved, False
        # Autograd holds this for as long as it would hold the saved tensors.
        self.lease = torch.empty(0, device="cpu")
        self._parts: list[tuple[list[int], Derivative, Any, list[LeafReference]]] = []

    def add(
        self, places: list[int], derivative: Derivative, graph: Any, references: dict[int, LeafReference]
    ) -> None:
        """Add the derivative of the results at `places`. `references` has each leaf's, by its id."""
        inputs = [references[id(each)] for each in derivative.leaves]
        self._parts.append((places, derivative, GraphedDerivative(derivative, graph), inputs))

    def __call__(self, arrays: Sequence[Tensor]) -> str:
        if self.is_differentiated_twice:
            return TWICE
        return BUSY if compat.owner_count(self.lease) > 1 else ""

    def attach(self, outputs: list[Any], arrays: Sequence[Tensor]) -> None:
        storages = self.saved.note_replay()
        with nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            for places, derivative, replay, references in self._parts:
                call = self, derivative, replay, storages, [outputs[each] for each in places]
                attached = _Replayed.apply(call, *leaves_at(references, arrays))
                for place, output in zip(places, attached, strict=True):
                    outputs[place] = output


TWICE = "its backward pass is differentiated again; graph the whole step"
BUSY = "its graphs hold the activations of earlier calls, whose backward passes have not run"


class Spent(torch.autograd.Function):  # type: ignore[misc]
    """The node for a result that the call itself has differentiated, which raises at a second pass."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        raise StateError("Trying to backward through the graph a second time: the graphed call has done so")

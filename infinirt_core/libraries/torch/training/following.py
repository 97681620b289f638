# cython: annotation_typing=False, binding=True
"""Follows autograd through a warm-up or a capture, and finds what a replay could not do alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from infinirt_core import GraphPool
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.arrays import PLAIN_TYPES
from infinirt_core.libraries.torch.storages import Tensor, has_memory, tensors_in
from infinirt_core.libraries.torch.training import optimizers
from infinirt_core.libraries.torch.training.backward import obstacle_in
from infinirt_core.libraries.torch.training.gradients import (
    ExpectedGradients,
    GradientLog,
    LeafReference,
    leaves_at,
    lender_for,
)
from infinirt_core.libraries.torch.training.interception import Interceptor, outside_watch
from infinirt_core.libraries.torch.training.nodes import Subgraph
from infinirt_core.plugin.arrays import Condition, Run
from infinirt_core.plugin.errors import Uncapturable

REPORTED = "grad", "requires_grad", "is_leaf", "grad_fn"
HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
RECORDED = "autograd records it, and {}; call it under torch.no_grad() or torch.inference_mode()"
# A plain call chooses these derivatives' formulas by the values, and under a dispatch mode there is only one.
_CHOSEN_BY_VALUES = "ProdBackward", "CumprodBackward", "MaskedFillBackward1", "LinalgDetBackward"
_OLD_HISTORY = "it differentiates a tensor with a history from before the call; detach that"


@dataclass
class TrainingNotes:
    """What a warm-up tells the capture. `leaves` are the program's leaves that the call differentiates.

    The call `has_history` if a result can be differentiated later, and `sets_gradients` if it uses any
    `.grad`.
    """

    leaves: list[Callable[[], Tensor]] = field(default_factory=list)
    dropped: list[LeafReference] = field(default_factory=list)
    eager_steps: dict[int, bool] = field(default_factory=dict)
    has_backward: bool = False
    has_history: bool = False
    sets_gradients: bool = False
    is_differentiated_twice: bool = False
    # A token for the graphs that may share the capture's memory, unless that is the function's own pool.
    sharers: Any = None


class AutogradFollower(Interceptor):
    """Follows autograd through one run. Unless the device `can_train`, any work of autograd's is an obstacle.

    After `conclude`, `live` and `spent` have the results whose history the call has kept or used up.
    """

    def __init__(self, run: Run, can_train: bool, eager_steps: dict[int, bool]) -> None:
        super().__init__(eager_steps)
        self._run, self._obstacle = run, _obstacle_to(run, can_train)
        self._first_node, self._task = compat.next_node_number(), compat.current_pass()
        self._places = {id(each): place for place, each in enumerate(run.arguments)}
        self._at_start = [(each.requires_grad, each.grad_fn) for each in run.arguments]
        self._borders = [each for each in run.arguments if each.grad_fn is not None]
        self.gradients = GradientLog()
        if any(each.is_cpu for each in run.arguments) and not all(each.is_cpu for each in run.arguments):
            self.gradients.note_branch()  # Python reads those unseen.
        self.has_gradients_on, self.is_recorded = torch.is_grad_enabled(), False
        self.has_backward = self.has_set_up = self.has_numbers = False
        # The program's leaves that the run has differentiated, with their references, by their ids.
        self.leaves: dict[int, tuple[Tensor, LeafReference]] = {}
        self.sharers: object = None
        self.live: list[Tensor] = []
        self.spent: list[Tensor] = []
        self._used_up: set[int] = set()
        self._eager_owners: list[object] = []
        # The arguments that must be leaves, and the leaves that must have no hooks.
        self._leaf_places: set[int] = set()
        self._hookless: list[LeafReference] = []
        run.watch_attributes(self._before_attribute)

    def obstacle_to(self, operation: Any) -> str:
        self.has_gradients_on |= torch.is_grad_enabled()
        self.gradients.note_uses(operation.tensors)
        if not self.depth and compat.current_pass() != self._task:
            return "it runs a backward pass under a dispatch mode, or through a private function"
        if not operation.is_differentiated():
            return ""
        self.is_recorded = True
        return self._obstacle and RECORDED.format(self._obstacle)

    def before_native(self, function: Any, args: list[Any]) -> None:
        """Note the gradients that an extension is given, since it uses them with no operation."""
        if self.gradients.incoming:
            self.gradients.note_uses(tensors_in(args))

    def note_lent(self, storage: Any) -> None:
        self.gradients.note_use(storage)

    def _before_attribute(self, tensor: Tensor, name: str, is_write: bool) -> bool:
        place = self._places.get(id(tensor))
        if name == "grad":
            if self._obstacle or not (tensor.is_leaf and has_memory(tensor)):
                return False
            self._touch(tensor)
            return True
        if place is not None and (is_write or name != "requires_grad"):
            self._leaf_places.add(place)
        return place is not None and is_write and not self._obstacle

    def _touch(self, leaf: Tensor) -> None:
        if id(leaf) not in self.gradients.incoming and (reference := self._reference_to(leaf)) is not None:
            if isinstance(reference, int):
                if leaf.grad is not None:
                    raise Uncapturable("it uses the gradient that an argument has; name that in `static`")
                self._leaf_places.add(reference)
            self.gradients.touch(leaf, reference, self._run.path_of(leaf) or "an argument")

    def _reference_to(self, leaf: Tensor) -> LeafReference | None:
        return self._places[id(leaf)] if id(leaf) in self._places else self._run.observer.reference(leaf)

    def is_eager(self, watch: Any, owner: object) -> bool:
        if self._obstacle:
            return False
        self.has_set_up |= optimizers.is_new(owner)
        if is_eager := super().is_eager(watch, owner):
            self._eager_owners.append(owner)
        return is_eager

    def backward(
        self, watch: Any, run: Callable[[], Any], roots: Any, keeps_graph: bool, accumulates: bool
    ) -> Any:
        self.is_recorded = self.has_backward = True
        try:
            if self._obstacle:
                raise Uncapturable(f"it runs a backward pass, and {self._obstacle}")
            self._before_backward(Subgraph(roots, self._borders), keeps_graph, accumulates)
        except Uncapturable as obstacle:
            return watch.decline(str(obstacle), partial(outside_watch, run))
        return self.run_engine(run)

    def _before_backward(self, graph: Subgraph, keeps_graph: bool, accumulates: bool) -> None:
        for leaf, reference in self._check(graph):
            if not leaf.is_leaf:
                raise Uncapturable(_OLD_HISTORY)
            if isinstance(reference, int):
                self._leaf_places.add(reference)
                self._hookless.append(reference)
            else:
                self.follow_hooks(leaf)
            if accumulates:
                self._touch(leaf)
        self._used_up.update(() if keeps_graph else map(compat.number_of, graph.nodes))

    def follow_hooks(self, leaf: Tensor) -> None:
        for name in HOOKS:
            self._run.observer.guard(leaf, name)

    def _check(self, graph: Subgraph) -> list[tuple[Tensor, LeafReference]]:
        """Refuse a graph that no replay could differentiate alike, and return the program's leaves in it."""
        numbers = range(self._first_node, compat.next_node_number())
        for node in graph.nodes:
            if compat.number_of(node) not in numbers:
                raise Uncapturable(_OLD_HISTORY)
            if node.name().startswith(_CHOSEN_BY_VALUES):
                raise Uncapturable(f"{node.name()} reads values back to the host")
        if any(each.requires_grad and not each.is_leaf for each in self._run.state):
            raise Uncapturable(_OLD_HISTORY)
        for key, leaf in graph.leaves.items():
            if key not in self.leaves and (reference := self._reference_to(leaf)) is not None:
                if type(leaf) not in PLAIN_TYPES or not has_memory(leaf):
                    raise Uncapturable(f"it differentiates a {type(leaf).__name__}, which is no plain tensor")
                self.leaves[key] = leaf, reference
            self.check_leaf(leaf, key in self.leaves)
        return [self.leaves[key] for key in graph.leaves if key in self.leaves]

    def check_leaf(self, leaf: Tensor, is_programs: bool) -> None:
        """In a capture, refuse a leaf that the call has reached unseen. A warm-up cannot tell."""

    def conclude(self, result: object, device: Any) -> None:
        """Check what the call has left, and raise `Uncapturable` if no replay would leave the same."""
        run = self._run
        for each, (required, history) in zip(run.arguments, self._at_start, strict=True):
            is_changed = each.requires_grad != required and (required or self._obstacle)
            if each.grad_fn is not history or is_changed:
                raise Uncapturable("it changes an argument's place in autograd's graph")
        for tensor in list(run.state) if self.has_gradients_on else ():
            if has_memory(tensor) and (tensor.is_floating_point() or tensor.is_complex()):
                run.observer.guard(tensor, "requires_grad")
        for owner in self._eager_owners:
            if read := optimizers.state_read_of(owner, run.observer, device):
                raise Uncapturable(f"it reads {read}; do that outside the call")
        self.gradients.note_branch()
        if not (self.has_gradients_on or self.gradients.incoming):
            return
        arrays = list({id(each): each for each in run.arrays_in(result) if torch.is_tensor(each)}.values())
        self.gradients.note_uses(arrays)
        passed_on = {*self._places, *map(id, run.state)}
        tracked = [each for each in arrays if each.grad_fn is not None and id(each) not in passed_on]
        if tracked and self._obstacle:
            raise Uncapturable(RECORDED.format(self._obstacle))
        self.is_recorded |= bool(tracked)
        if self.is_recorded:
            self._sort_results(tracked, arrays)

    def _sort_results(self, tracked: list[Tensor], arrays: list[Tensor]) -> None:
        graph, spent = Subgraph(tracked, self._borders), 0
        for node in graph.nodes:
            spent |= graph.reached_from[node] if compat.number_of(node) in self._used_up else 0
        for bit, each in enumerate(tracked):
            (self.spent if spent >> bit & 1 else self.live).append(each)
        graph = Subgraph(self.live, self._borders) if spent else graph
        programs = self._check(graph)
        if self.live and self.gradients.incoming:
            raise Uncapturable("it uses gradients, and also returns a tensor with a history; detach that")
        if obstacle := next(filter(None, map(obstacle_in, graph.nodes)), ""):
            raise Uncapturable(obstacle)
        if any(id(each) in graph.leaves and id(each) not in self.leaves for each in arrays):
            raise Uncapturable("it returns a new leaf, and a tensor that is computed from it")
        # Autograd would call the hooks of a leaf that only an unused result leads to.
        groups = graph.groups()
        self._hookless += [each for leaf, each in programs if graph.reached_from[id(leaf)] not in groups]

    def condition(self, by_address: bool, *others: Condition) -> Condition | None:
        if not (self.is_recorded or self.gradients.incoming or self._leaf_places or self.has_numbers):
            return None
        of_leaves = partial(_leaves_difference, sorted(self._leaf_places), self._hookless)
        return partial(_first_difference, (*others, of_leaves, ExpectedGradients(self.gradients, by_address)))

    def notes(self) -> TrainingNotes:
        leaves = [each for _, each in self.leaves.values() if not isinstance(each, int)]
        notes = TrainingNotes(leaves, self.gradients.dropped(), self.eager_steps, self.has_backward)
        notes.has_history, notes.sets_gradients = bool(self.live), bool(self.gradients.incoming)
        # Activations outlast a replay. So do gradients, which only the graphs that know of them overwrite.
        if self.live:
            notes.sharers = GraphPool()
        else:
            notes.sharers = lender_for(self._run.pool) if notes.sets_gradients else self.sharers
        for result in self.live:
            result.grad_fn.register_prehook(partial(_note_order, notes))
        return notes


def _note_order(notes: TrainingNotes, gradients: object) -> None:
    notes.is_differentiated_twice |= torch.is_grad_enabled()


def _obstacle_to(run: Run, can_train: bool) -> str:
    """Say why autograd must not record a run, or return ""."""
    if run.is_ahead:
        return "`prepare` takes no such call"
    if not can_train:
        return "training is replayed only on NVIDIA's GPUs"
    return "its arguments are padded" if run.is_padded else _context_obstacle()


def _context_obstacle() -> str:
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    return "" if compat.saved_tensors_hooks(True) is None else "its caller has hooks for saved tensors"


def _leaves_difference(places: list[int], hookless: list[LeafReference], arrays: Sequence[Tensor]) -> str:
    if not all([arrays[each].is_leaf for each in places]):
        return "an argument has a history from before the call; detach it"
    if any([getattr(each, name, None) for each in leaves_at(hookless, arrays) for name in HOOKS]):
        return "a tensor has a hook that a replay would call otherwise"
    return _context_obstacle()


def _first_difference(conditions: Sequence[Condition], arrays: Sequence[Tensor]) -> str:
    for condition in conditions:
        if difference := condition(arrays):
            return difference
    return ""

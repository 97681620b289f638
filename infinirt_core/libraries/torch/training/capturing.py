# cython: annotation_typing=False, binding=True
"""Autograd's part in a capture, and in the replays of its graph.

The capture differentiates twins of the program's leaves. A leaf's own accumulator may be from an earlier
call, and would then tie the backward pass to that call's stream, which no capture can include.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.storages import Storage, Tensor, has_memory
from infinirt_core.libraries.torch.training.backward import (
    TWICE,
    Derivative,
    ResultHistory,
    SavedTensors,
    Spent,
)
from infinirt_core.libraries.torch.training.following import HOOKS, AutogradFollower, TrainingNotes
from infinirt_core.libraries.torch.training.gradients import (
    Gradients,
    Lender,
    alias_of,
    leaves_at,
    placeholder_for,
)
from infinirt_core.libraries.torch.training.nodes import Subgraph, has_node_hooks
from infinirt_core.plugin.arrays import Deferred, Run
from infinirt_core.plugin.errors import Uncapturable

_ADDS_HOOK = "register_hook", "register_prehook", "_register_hook_dict", "_push_saved_tensors_default_hooks"
_GIVE_SEEDS = "_scaled_dot_product_efficient_attention", "_efficient_attention_forward"
_OTHER_PATH = "it takes another path through autograd than in its warm-up"


def clear_the_way(run: Run, notes: TrainingNotes) -> None:
    """Before a capture: move lent gradients out of its pool, and free those that the call would drop."""
    if notes.is_differentiated_twice:
        raise Uncapturable(TWICE)
    if notes.leaves and run.has_other_callers:  # Other threads would differentiate the twins.
        raise Uncapturable(
            "several threads differentiate its weights; freeze those, or give each thread a model"
        )
    for leaf in leaves_at([each for each in notes.dropped if not isinstance(each, int)], ()):
        leaf.grad = placeholder_for(leaf)
    if notes.sets_gradients:
        notes.sharers.take_back()


class CapturedTraining(AutogradFollower):
    """Follows autograd in a capture. `is_in_call` tells the storages of inputs, state and temporaries."""

    def __init__(
        self, run: Run, can_train: bool, notes: TrainingNotes, is_in_call: Callable[[Storage], bool]
    ) -> None:
        super().__init__(run, can_train, dict(notes.eager_steps))
        self._notes, self._is_in_call = notes, is_in_call
        self._twins: dict[int, Tensor] = {}
        self._saved = SavedTensors() if notes.has_history else None
        self.effects = Gradients(self.gradients, notes.sharers if notes.sets_gradients else Lender())
        self._restoring = ExitStack()
        # The generators' states that the call has saved, by the objects that it got for them.
        self._states: dict[object, list[Tensor]] = {}
        self.has_rewound = False

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """A block round the call and `conclude`, after which the leaves and gradients are as before."""
        with self._restoring as stack:
            with compat.without_modes():
                for leaf in [each() for each in self._notes.leaves]:
                    if self._notes.has_backward and has_node_hooks(leaf):
                        raise Uncapturable("the node that accumulates a leaf's gradient has a hook")
                    self._twins[id(leaf)] = twin = leaf.detach().requires_grad_(leaf.requires_grad)
                    twin.grad_dtype, twin.grad = leaf.grad_dtype, leaf.grad
                    compat.swap_tensors(leaf, twin)
                    stack.callback(compat.swap_tensors, leaf, twin)
            stack.callback(torch.clear_autocast_cache)  # The cache's weak references would prevent the swap.
            if self._saved is not None:
                hooks = self._saved.pack, self._saved.unpack
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            yield

    def _touch(self, leaf: Tensor) -> None:
        is_new = id(leaf) not in self.gradients.incoming
        super()._touch(leaf)
        if is_new and id(leaf) in self.gradients.incoming:
            self._restoring.callback(setattr, leaf, "grad", leaf.grad)

    def follow_hooks(self, leaf: Tensor) -> None:
        super().follow_hooks(leaf)
        for name in [each for each in HOOKS if getattr(leaf, each)]:
            if self._saved is not None:
                raise Uncapturable("it differentiates a leaf that has hooks, and also returns a history")
            setattr(leaf, name, getattr(leaf, name))  # Setting the hooks again gives them to the twin.

    def check_leaf(self, leaf: Tensor, is_programs: bool) -> None:
        if is_programs and not (id(leaf) in self._twins or id(leaf) in self._places):
            raise Uncapturable(_OTHER_PATH)
        is_wrapper = not compat.has_storage(leaf)  # A function transform in the call has made it.
        if not (is_programs or is_wrapper or (has_memory(leaf) and self._is_in_call(leaf.untyped_storage()))):
            raise Uncapturable("it differentiates a tensor that only native code or a frozen path leads to")

    def before_native(self, function: Any, args: list[Any]) -> None:
        super().before_native(function, args)
        name = getattr(function, "__name__", "")
        if name == "prepare_for_forward":
            raise Uncapturable("DistributedDataParallel counts its calls; graph the module that it wraps")
        if self._saved is not None and name in _ADDS_HOOK:
            raise Uncapturable(
                "it leaves a hook or a checkpoint for a later backward pass; graph the whole step"
            )

    def note_result(self, schema: Any, result: Any) -> None:
        if self._saved is not None and schema is not None and schema.name in _GIVE_SEEDS:
            self._saved.seeds.update(each.untyped_storage() for each in result[2:4])

    def get_state(self, watch: Any, get: Callable[[], Any]) -> Any:
        """Return a token for a generator's state, which differs at each replay and can only be set again."""
        if self._saved is not None:
            return watch.decline("it saves a generator's state for a later backward pass", get)
        token, state = object(), []  # type: ignore[var-annotated]
        self._states[token] = state
        watch.use_generator(lambda: state.__setitem__(slice(None), [get()]))
        return token

    def set_state(self, watch: Any, put: Callable[[Any], None], state: Any) -> None:
        if type(state) is not object:
            watch.decline("it sets a generator's state", partial(put, state))
        self.has_rewound, saved = True, self._states[state]
        watch.use_generator(lambda: put(saved[0]))

    def conclude(self, result: object, device: Any) -> None:
        super().conclude(result, device)
        self.effects.note_stage()
        if self._saved is not None and not self._saved.are_all_seeds_packed():
            raise Uncapturable(
                "it keeps attention's seed for a backward pass, and not by `save_for_backward`"
            )
        used = {id(each.leaf) for each in self.gradients.incoming.values() if each.is_used}
        dropped = leaves_at(self._notes.dropped, self._run.arguments)
        is_unforeseen = not self._notes.sets_gradients and self.gradients.has_new_ones()
        has_other_history = bool(self.live) != self._notes.has_history
        if is_unforeseen or has_other_history or not used.isdisjoint(map(id, dropped)):
            raise Uncapturable(_OTHER_PATH)

    def gradients_in_use(self) -> list[Storage]:
        """Return the storages of the gradients from before the call, which the graph works on in place."""
        return [each.storage() for each in self.gradients.incoming.values() if each.is_used]

    def finish(self, is_temporary: Callable[[int], bool], pool: object, lock: Any) -> ReplayedTraining | None:
        """Return what replays must do for autograd, or None. `lock` guards the capture's stream."""
        history = None if self._saved is None else ResultHistory(self._saved)
        if (condition := self.condition(True, *([] if history is None else [history]))) is None:
            return None
        run = self._run
        replayed = ReplayedTraining(condition, self.effects, history)
        starts = enumerate(zip(run.arguments, self._at_start, strict=True))
        replayed.now_required = [
            place for place, (each, (was, _)) in starts if each.requires_grad and not was
        ]
        replayed.storages = self.effects.finish(self._notes.dropped, is_temporary, pool)
        replayed.spent_ids, replayed.has_numbers = set(map(id, self.spent)), self.has_numbers
        if self._saved is not None:
            self._saved.finish(list(filter(has_memory, run.state)), run.refer_to)
            references = {id(self._twins.get(key, leaf)): each for key, (leaf, each) in self.leaves.items()}
            for twin in self._twins.values():
                twin.data = alias_of(twin)
            replayed.add_history = partial(_add_history, history, self.live, references, lock, run.graph_part)
        return replayed


def _add_history(
    history: Any,
    live: list[Tensor],
    references: dict[int, Any],
    lock: AbstractContextManager[Any],
    graph_part: Any,
    places: dict[int, int],
) -> None:
    for bits in Subgraph(live).groups():
        outputs = [each for bit, each in enumerate(live) if bits >> bit & 1]
        derivative = Derivative(outputs, lock, references)
        history.add([places[id(each)] for each in outputs], derivative, graph_part, references)


class ReplayedTraining:
    """Autograd's part in each replay. `storages` are those of the gradients that the graph leaves."""

    now_required: list[int]  # The places of the arguments whose `requires_grad` the call turns on.
    storages: list[Storage]
    spent_ids: set[int]
    has_numbers: bool
    add_history: Callable[[dict[int, int]], None] | None = None

    def __init__(self, condition: Any, gradients: Gradients, history: ResultHistory | None) -> None:
        self.condition, self.gradients, self.history = condition, gradients, history

    def keep_results(self, arrays: Sequence[Tensor]) -> None:
        if any(each.untyped_storage() in self.storages for each in filter(has_memory, arrays)):
            raise Uncapturable("it returns a gradient that it also leaves in `.grad`; return a copy")
        self._spent = [place for place, each in enumerate(arrays) if id(each) in self.spent_ids]
        if self.add_history is not None:
            self.add_history({id(each): place for place, each in enumerate(arrays)})
            self.add_history = None

    def after_launch(self, arrays: Sequence[Tensor]) -> None:
        self.gradients.after_launch()
        for place in self.now_required:
            arrays[place].requires_grad_()

    def finish_results(self, outputs: list[Any], arrays: Sequence[Tensor]) -> None:
        for place in self._spent:
            with torch.enable_grad():
                outputs[place] = Spent.apply(outputs[place].detach().requires_grad_())
        if self.history is not None:
            self.history.attach(outputs, arrays)
        if self.has_numbers:
            outputs[:] = [each.read() if issubclass(type(each), Deferred) else each for each in outputs]

"""Takes each call of a graphed function of PyTorch's: a replay, a capture, or a plain call.

The first call with a key is a plain one, under watch. It compiles and tunes what it must, and shows whether
a replay could equal it. The next is captured, and its result comes from the first replay. So Python runs once
for each call, and nothing runs on the device that the program did not ask for.
"""

from __future__ import annotations

import pickle
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from infinirt_core._engine.host_call import name_of
from infinirt_core._graph.nodes import calling_line
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graph.record.watchers import UncapturedWork
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.following import State
from infinirt_core._graphed.misses import ALIASED, CHANGES_STATE
from infinirt_core._graphed.outline import Outline
from infinirt_core._graphed.pauses import Pauses
from infinirt_core._graphed.trace import Options, is_unchanged, state_of
from infinirt_core.libraries.torch.graphed.arguments import Arguments, StandIns, Uncapturable, stays_in_place
from infinirt_core.libraries.torch.graphed.gpu import Gpu, gpu_for
from infinirt_core.libraries.torch.graphed.replay import Replay
from infinirt_core.libraries.torch.graphed.results import Results, take_apart
from infinirt_core.libraries.torch.graphed.settings import context_obstacle, is_being_traced
from infinirt_core.libraries.torch.models import is_compiled
from infinirt_core.libraries.torch.tensors import is_dense, layout_of
from infinirt_core.libraries.torch.watch.base import hide_from_compiler
from infinirt_core.libraries.torch.watch.kernels import INDUCTOR_LAUNCHER
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD, Rehearsal, Script
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, StateError

FIRST_CALL = "it is the first call with these arguments and this state"
_REPLACED = "it reads a gradient, or a tensor in a library's globals, that has been replaced"
_LOCATED = re.compile(r".+:\d+: ")
_MOST_REHEARSALS = 64
# After so many watched calls with no capture, keys seem not to come back, and a new one is only noted.
_PATIENCE = 32
_RESEEDING = {"manual_seed", "manual_seed_all", "set_rng_state", "fork_rng", "set_state", "set_offset"}


@dataclass
class _Rehearsed:
    """A key whose plain call went well. `short` is the outline and the rows of one below its bucket."""

    script: Script
    is_full: bool
    short: tuple[Outline, int] | None
    writes_arguments: bool

    def blocks(self) -> dict[int, int]:
        return {}


class Calls:
    stays_in_place = staticmethod(stays_in_place)

    def __init__(self, options: Options, cache: GraphCache, lock: Any) -> None:
        self.captures = self.replays = self._uses = self._fruitless = 0
        self.pauses = Pauses()
        self._options, self._lock, self._cache = options, lock, cache
        self._function = (options.function,)
        self._rehearsals = GraphCache(_MOST_REHEARSALS, None)
        self._pools: dict[Gpu, GraphPool] = {}

    def clear(self) -> None:
        self._rehearsals.clear()

    def call(self, call: Call) -> Any:
        if is_being_traced():
            return call.invoke(self._function[0], call.args)
        try:
            if reason := context_obstacle():
                raise Uncapturable(reason)
            arguments = Arguments(call, self._options)
            with self._lock:
                return self._serve(arguments)
        except Uncapturable as obstacle:
            reason = str(obstacle)
        return self.call_plainly(call, reason)

    def call_plainly(self, call: Call, reason: str) -> Any:
        self._count(reason)
        return call.invoke(self._function[0], call.args)

    def _count(self, reason: str) -> None:
        """A reason that names no line gets the call's."""
        is_located = reason == FIRST_CALL or _LOCATED.match(reason)
        with self._lock:
            self.pauses.count(reason if is_located else f"{calling_line()}: {reason}")

    def _serve(self, arguments: Arguments) -> Any:
        """It raises `Uncapturable` only if nothing of the call has happened."""
        self._uses += 1
        for replay in self._matching(self._cache, arguments):
            if replay.is_stale():
                self._forget_match(self._cache, arguments)
                self.pauses.begin(arguments.key, _REPLACED, has_run=True)
                raise Uncapturable(_REPLACED)
            if replay.needs_autograd():
                raise Uncapturable(AUTOGRAD)
            if arguments.rows < arguments.bucket and replay.cut_obstacle != "":
                return self._check_cut(replay, arguments)
            if replay.is_aliased(arguments):
                raise Uncapturable(ALIASED)
            if (result := replay.run(arguments)) is not NotImplemented:
                self.replays += 1
                return result
        if reason := self.pauses.take_turn(arguments.key):
            raise Uncapturable(reason)
        try:
            return self._miss(arguments)
        except Uncapturable as obstacle:
            self.pauses.begin(arguments.key, str(obstacle), has_run=True)
            raise

    def _matching(self, cache: GraphCache, arguments: Arguments) -> Iterator[Any]:
        for variant in cache.variants.get(arguments.key, ()):
            guard, entry = variant.guard, variant.entry
            if guard is not None and guard.holds(self._function, arguments.call.leaves.roots):
                variant.last_use = self._uses
                yield entry

    def _miss(self, arguments: Arguments) -> Any:
        rehearsed = next(self._matching(self._rehearsals, arguments), None)
        if rehearsed is None and self._fruitless >= _PATIENCE and arguments.key not in self.pauses:
            raise Uncapturable(FIRST_CALL)
        state = self._state_of(arguments)
        self._cache.drop_stale(state)
        self._rehearsals.drop_stale(state)
        if reseeding := _RESEEDING & state.names.read:
            raise Uncapturable(f"it sets a generator's state, with {min(reseeding)}")
        gpu = gpu_for([*arguments.tensors, *filter(torch.is_tensor, state.foreign_arrays)])
        if any(each.device != gpu.place for each in arguments.tensors):
            raise Uncapturable("an argument is on the CPU, or on another device")
        if rehearsed is None:
            return self._rehearse(gpu, arguments, state)
        if not rehearsed.is_full:
            return self._rehearse_padded(gpu, arguments, state, rehearsed)
        return self._capture(gpu, arguments, state, rehearsed)

    def _state_of(self, arguments: Arguments) -> State:
        try:
            return state_of(self._options, arguments.call, False)
        except ArgumentTypeError as error:
            raise Uncapturable(str(error)) from None

    def _rehearse(self, gpu: Gpu, arguments: Arguments, state: State) -> Any:
        call, options = arguments.call, self._options
        layouts, seed = list(map(layout_of, arguments.tensors)), _host_generators()
        rehearsal, result = self._watch(
            gpu, state, arguments.tensors, partial(call.invoke, options.function, call.args)
        )
        self._fruitless += 1
        try:
            if rehearsal.obstacle:
                raise Uncapturable(rehearsal.obstacle)
            is_same = layouts == list(map(layout_of, arguments.tensors)) and seed == _host_generators()
            if not (is_same and self._changed_nothing(call, state)) or state.logged_tensors():
                raise Uncapturable(CHANGES_STATE)
            _, tensors, outline = take_apart(result, _shared(arguments, state))
            if torch.is_grad_enabled() and any(each.grad_fn is not None for each in tensors):
                raise Uncapturable(AUTOGRAD)
            is_full = arguments.rows == arguments.bucket
            if not is_full and (obstacle := outline.cut_obstacle(arguments.rows, options.whole)):
                raise Uncapturable(obstacle)
        except Uncapturable as obstacle:
            self.pauses.begin(arguments.key, str(obstacle), has_run=True)
            self._count(str(obstacle))
            return result
        short = None if is_full else (outline, arguments.rows)
        rehearsed = _Rehearsed(rehearsal.script, is_full, short, rehearsal.wrote_arguments)
        self._rehearsals.keep_below_limit()
        self._rehearsals.add(arguments.key, rehearsed, state).last_use = self._uses
        self.pauses.count(FIRST_CALL)
        return result

    def _rehearse_padded(self, gpu: Gpu, arguments: Arguments, state: State, rehearsed: _Rehearsed) -> Any:
        """Compile and tune for the bucket's shapes, which no call has had yet."""
        storages = {each.untyped_storage() for each in arguments.tensors}
        is_state = any(is_dense(each) and each.untyped_storage() in storages for each in state.foreign_arrays)
        if is_state or (rehearsed.writes_arguments and len(storages) < len(arguments.tensors)):
            raise Uncapturable(ALIASED)
        stand_ins = StandIns(arguments, gpu.copy)
        stand_ins.fill(arguments)
        run = partial(arguments.call.invoke, self._options.function, arguments.values_with(stand_ins.tensors))
        rehearsal, result = self._watch(gpu, state, stand_ins.tensors, run)
        self.pauses.count(FIRST_CALL)
        stand_ins.write_back(arguments, range(len(arguments.tensors)))
        with _past_return():
            results = self._results(result, arguments, stand_ins, state, lambda tensor: False)
        if obstacle := results.outline.cut_obstacle(arguments.bucket, self._options.whole, rehearsed.short):
            self.pauses.begin(arguments.key, obstacle, has_run=True)
            if arguments.rows < arguments.bucket:
                raise ArgumentError(obstacle)
        else:
            rehearsed.script, rehearsed.is_full = rehearsal.script, True
        return results.make(arguments, gpu.copy)

    def _watch(
        self, gpu: Gpu, state: State, tensors: list[Any], run: Callable[[], Any]
    ) -> tuple[Rehearsal, Any]:
        rehearsal = Rehearsal(gpu.place, tensors)
        with _fit_for_capture(state):
            return rehearsal, rehearsal.watch(run)

    def _check_cut(self, replay: Replay, arguments: Arguments) -> Any:
        if replay.cut_obstacle:
            raise Uncapturable(replay.cut_obstacle)
        result, short = self._call_short(arguments, self._state_of(arguments))
        replay.cut_obstacle = replay.results.outline.cut_obstacle(
            arguments.bucket, self._options.whole, short
        )
        return result

    def _call_short(self, arguments: Arguments, state: State) -> tuple[Any, tuple[Outline, int]]:
        """The first batch that is shorter than its bucket runs plainly, to show which results follow it."""
        result, outline = self.call_plainly(arguments.call, FIRST_CALL), Outline([], [])
        with suppress(Uncapturable):  # The empty outline then matches no other.
            outline = take_apart(result, _shared(arguments, state))[2]
        return result, (outline, arguments.rows)

    def _capture(self, gpu: Gpu, arguments: Arguments, state: State, rehearsed: _Rehearsed) -> Any:
        call, options = arguments.call, self._options
        if arguments.rows < arguments.bucket and rehearsed.short is None:
            result, rehearsed.short = self._call_short(arguments, state)
            return result
        self._cache.keep_below_limit()
        stand_ins = StandIns(arguments, gpu.copy)
        stand_ins.fill(arguments)
        pool = options.pool or self._pools.setdefault(gpu, GraphPool())
        run = partial(call.invoke, options.function, arguments.values_with(stand_ins.tensors))
        self._forget_match(self._rehearsals, arguments)
        try:
            with _fit_for_capture(state):
                captured = gpu.capture(run, pool, rehearsed.script, state, stand_ins.tensors)
            is_temporary = (lambda tensor: False) if options.reuse_outputs else captured.is_temporary
            results = self._results(captured.result, arguments, stand_ins, state, is_temporary)
            replay = Replay(gpu, captured, stand_ins, results, state, bool(options.promised))
        except (UncapturedWork, Exception) as error:  # The plain call raises it again, if it is the user's.
            state.take_back_tensors()
            if not self._changed_nothing(call, state):
                raise self._lost_call(arguments) from error
            if isinstance(error, (UncapturedWork, Uncapturable)):
                raise Uncapturable(str(error)) from None
            raise Uncapturable(f"its capture raised {error!r}".partition("\\n")[0]) from None
        self.captures, self._fruitless = self.captures + 1, 0
        if rehearsed.short is not None:
            replay.cut_obstacle = results.outline.cut_obstacle(
                arguments.bucket, options.whole, rehearsed.short
            )
        obstacle = replay.cut_obstacle if arguments.rows < arguments.bucket else ""
        obstacle = ALIASED if replay.is_aliased(arguments) else obstacle
        if self._changed_nothing(call, state) and not state.logged_tensors():
            self._cache.add(arguments.key, replay, state).last_use = self._uses
            self._cache.keep_to_budget()
        elif obstacle or options.pool or arguments.rows < arguments.bucket:
            raise self._lost_call(arguments)
        else:  # It serves this call only. The pool's other graphs would overwrite what the function has kept.
            self.pauses.begin(arguments.key, CHANGES_STATE, has_run=False)
            self._cache.clear()
            del self._pools[gpu]
        if obstacle:
            return self.call_plainly(call, obstacle)
        self.replays += 1
        return replay.run(arguments)

    def _lost_call(self, arguments: Arguments) -> StateError:
        self.pauses.begin(arguments.key, CHANGES_STATE, has_run=False)
        return StateError(
            f"{name_of(self._options.function)} changed its state in its capture, though its first call had "
            "not. That call's work has not run, and the next call is a plain one"
        )

    def _results(
        self, result: Any, arguments: Arguments, stand_ins: StandIns, state: State, is_temporary: Any
    ) -> Results:
        return Results(
            result, arguments, stand_ins.tensors, state.shared(), is_temporary, self._options.whole
        )

    def _forget_match(self, cache: GraphCache, arguments: Arguments) -> None:
        for variant in list(cache.variants.get(arguments.key, ())):
            if variant.last_use == self._uses:
                cache.remove(variant)

    def _changed_nothing(self, call: Call, state: State) -> bool:
        return state.guard.holds(self._function, call.leaves.roots) and is_unchanged(
            call, call.args, call.leaves
        )


def _host_generators() -> object:
    """The state of Python's and NumPy's global generators, from which libraries draw unseen."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _shared(arguments: Arguments, state: State) -> set[int]:
    roots = arguments.call.leaves.roots
    return state.shared().keys() | {id(each) for each in roots if not torch.is_tensor(each)}


@contextmanager
def _past_return() -> Iterator[None]:
    """Once the function has run, a plain call in its place would do its work twice."""
    try:
        yield
    except Uncapturable as obstacle:
        raise ArgumentTypeError(f"the result of a padded call cannot be cut: {obstacle}") from None


@contextmanager
def _fit_for_capture(state: State) -> Iterator[None]:
    """Settings that change no result, and that compiled code does not check."""
    with ExitStack() as stack:
        # `torch.tensor(..., device=...)` then uploads through an operation that a watch can see.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        if any(map(is_compiled, (*state.wrappers, *state.models))):
            import_module(INDUCTOR_LAUNCHER)
            # Inductor would pass one buffer from kernel to kernel, which puts them all in one order.
            stack.enter_context(import_module("torch._inductor.config").patch(allow_buffer_reuse=False))
        yield


hide_from_compiler(Calls.call.__code__)

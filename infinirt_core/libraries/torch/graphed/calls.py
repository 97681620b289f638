"""Takes each call of a graphed function of PyTorch's: a replay, a capture, or a plain call.

The first call with a key is a plain one, under watch. It compiles and tunes what it must, and shows whether
a replay could equal it. The next is captured, and its result comes from the first replay. So Python runs once
for each call, and nothing runs on the device that the program did not ask for.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from infinirt_core._engine.host_call import name_of
from infinirt_core._graph.nodes import calling_line
from infinirt_core._graphed.buckets import Shape
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.cuts import Cuts, Outline, Uncuttable
from infinirt_core._graphed.entry import Variant
from infinirt_core._graphed.following import State
from infinirt_core._graphed.pauses import ALIASED, CHANGES_STATE, Pauses
from infinirt_core._graphed.preparation import cannot_prepare
from infinirt_core._graphed.trace import Options, changed_nothing, state_of
from infinirt_core.libraries.torch.graphed.arguments import Arguments, Uncapturable, stays_in_place
from infinirt_core.libraries.torch.graphed.gpu import Gpu, gpu_for
from infinirt_core.libraries.torch.graphed.preparation import Preparation
from infinirt_core.libraries.torch.graphed.replay import Replay
from infinirt_core.libraries.torch.graphed.results import Results, take_apart
from infinirt_core.libraries.torch.graphed.runs import Runs, shared_ids
from infinirt_core.libraries.torch.graphed.settings import context_obstacle, is_being_traced
from infinirt_core.libraries.torch.graphed.stand_ins import StandIns
from infinirt_core.libraries.torch.tensors import is_dense
from infinirt_core.libraries.torch.watch.base import hide_from_compiler
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD, Rehearsal, Script
from infinirt_core.plugin.errors import ArgumentTypeError, StateError

FIRST_CALL = "it is the first call with these arguments and this state"
_SHORTER_CALL = "it is the shortest call so far in its bucket, and shows how the results are cut"
_REPLACED = "it reads a gradient, or a tensor in a library's globals, that has been replaced"
_LOCATED = re.compile(r".+:\d+: ")
_MOST_REHEARSALS = 64
# After so many watched calls with no capture, keys seem not to come back, and a new one is only noted.
_PATIENCE = 32
_RESEEDING = {"manual_seed", "manual_seed_all", "set_rng_state", "fork_rng", "set_state", "set_offset"}


@dataclass
class _Rehearsed:
    """A key whose plain call went well. It `is_full` once a call has had the bucket's own shapes."""

    script: Script
    is_full: bool
    cuts: Cuts
    writes_arguments: bool

    def blocks(self) -> dict[int, int]:
        return {}


class Calls:
    stays_in_place = staticmethod(stays_in_place)

    def __init__(self, options: Options, cache: GraphCache, lock: Any) -> None:
        self.replays = self._uses = self._fruitless = 0
        self.pauses, self._runs = Pauses(), Runs(options)
        self._options, self._lock, self._cache, self._tally = options, lock, cache, cache.tally
        self._function = (options.function,)
        self._rehearsals = GraphCache(_MOST_REHEARSALS, None)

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

    def prepare(self, call: Call) -> None:
        """The caller holds the lock. Where no call is ever captured, as on the CPU, it does nothing."""
        try:
            if reason := context_obstacle():
                raise Uncapturable(reason)
            if is_being_traced():
                raise Uncapturable("it is called in a capture or a trace")
            example = Arguments(call, self._options)
            state = self._state_of(example)
            try:
                gpu = gpu_for(_tensors_of(example, state))
            except Uncapturable:
                return
            self._admit(gpu, example, state)
        except Uncapturable as obstacle:
            raise cannot_prepare(self._function[0], None, str(obstacle)) from None
        self._uses += 1
        with self._tally.timing():
            matching = partial(self._matching, self._cache)
            Preparation(self._runs, gpu, example, state, matching, self._keep).run(self._cache)

    def _count(self, reason: str) -> None:
        """A reason that names no line gets the call's."""
        is_located = reason in (FIRST_CALL, _SHORTER_CALL) or _LOCATED.match(reason)
        with self._lock:
            self.pauses.count(reason if is_located else f"{calling_line()}: {reason}")

    def _serve(self, arguments: Arguments) -> Any:
        """It raises `Uncapturable` only if nothing of the call has happened."""
        self._uses += 1
        if arguments.fit.obstacle:
            raise Uncapturable(arguments.fit.obstacle)
        for variant in self._matching(self._cache, arguments):
            if (replay := variant.entry) is None:
                continue
            if replay.is_stale():
                self._forget_match(self._cache, arguments)
                self.pauses.begin(arguments.key, _REPLACED, has_run=True)
                raise Uncapturable(_REPLACED)
            if replay.needs_autograd():
                raise Uncapturable(AUTOGRAD)
            shapes = None
            if arguments.fit.is_short and (shapes := _shapes_for(replay.cuts, arguments)) is None:
                known = [each.entry.cuts for each in self._matching(self._cache, arguments) if each.entry]
                return self._call_short(arguments, self._state_of(arguments), known)
            if replay.is_aliased(arguments):
                raise Uncapturable(ALIASED)
            if (result := replay.run(arguments, shapes)) is not NotImplemented:
                self.replays += 1
                return result
        if reason := self._tally.refusal(arguments.fit) or self.pauses.take_turn(arguments.key):
            raise Uncapturable(reason)
        try:
            return self._miss(arguments)
        except Uncapturable as obstacle:
            self.pauses.begin(arguments.key, str(obstacle), has_run=True)
            raise

    def _matching(self, cache: GraphCache, arguments: Arguments) -> Iterator[Variant]:
        for variant in cache.variants.get(arguments.key, ()):
            guard = variant.guard
            if guard is not None and guard.holds(self._function, arguments.call.leaves.roots):
                variant.last_use = self._uses
                yield variant

    def _miss(self, arguments: Arguments) -> Any:
        rehearsed = next((each.entry for each in self._matching(self._rehearsals, arguments)), None)
        if rehearsed is None and self._fruitless >= _PATIENCE and arguments.key not in self.pauses:
            raise Uncapturable(FIRST_CALL)
        state = self._state_of(arguments)
        gpu = gpu_for(_tensors_of(arguments, state))
        self._admit(gpu, arguments, state)
        if rehearsed is None:
            return self._rehearse(gpu, arguments, state)
        if arguments.fit.is_short and _shapes_for(rehearsed.cuts, arguments) is None:
            return self._call_short(arguments, state, [rehearsed.cuts])
        if not rehearsed.is_full:
            return self._rehearse_padded(gpu, arguments, state, rehearsed)
        return self._capture(gpu, arguments, state, rehearsed)

    def _state_of(self, arguments: Arguments) -> State:
        """It also drops the graphs that the state no longer leads to."""
        try:
            state = state_of(self._options, arguments.call, False)
        except ArgumentTypeError as error:
            raise Uncapturable(str(error)) from None
        self._cache.drop_stale(state)
        self._rehearsals.drop_stale(state)
        return state

    def _admit(self, gpu: Gpu, arguments: Arguments, state: State) -> None:
        if reseeding := _RESEEDING & state.names.read:
            raise Uncapturable(f"it sets a generator's state, with {min(reseeding)}")
        if any(each.device != gpu.place for each in arguments.tensors):
            raise Uncapturable("an argument is on the CPU, or on another device")

    def _rehearse(self, gpu: Gpu, arguments: Arguments, state: State) -> Any:
        rehearsal, fit = Rehearsal(gpu.place, arguments.tensors), arguments.fit
        result, outcome = self._runs.rehearse(rehearsal, arguments, state)
        self._fruitless += 1
        cuts = Cuts(fit, self._options.whole)
        try:
            if isinstance(outcome, str):
                raise Uncapturable(outcome)
            cuts.learn(fit.lengths, outcome)
            if fit.is_short:
                _shapes_for(cuts, arguments)
        except Uncapturable as obstacle:
            self.pauses.begin(arguments.key, str(obstacle), has_run=True)
            self._count(str(obstacle))
            return result
        rehearsed = _Rehearsed(rehearsal.script, not fit.is_short, cuts, rehearsal.wrote_arguments)
        self._rehearsals.keep_below_limit()
        self._rehearsals.add(arguments.key, rehearsed, state, self._uses)
        self.pauses.count(FIRST_CALL)
        return result

    def _rehearse_padded(self, gpu: Gpu, arguments: Arguments, state: State, rehearsed: _Rehearsed) -> Any:
        """Compile and tune for the bucket's shapes, which no call has had yet."""
        storages = {each.untyped_storage() for each in arguments.tensors}
        is_state = any(is_dense(each) and each.untyped_storage() in storages for each in state.foreign_arrays)
        if is_state or (rehearsed.writes_arguments and len(storages) < len(arguments.tensors)):
            raise Uncapturable(ALIASED)
        fit, stand_ins = arguments.fit, StandIns(arguments, gpu.copy)
        stand_ins.fill(arguments)
        rehearsal = Rehearsal(gpu.place, stand_ins.tensors)
        result = self._runs.watch(rehearsal, state, arguments.call, arguments.values_with(stand_ins.tensors))
        self.pauses.count(FIRST_CALL)
        stand_ins.write_back(arguments, range(len(arguments.tensors)))
        with _past_return():
            results = Results(result, arguments, stand_ins.tensors, state.shared(), lambda tensor: False)
        rehearsed.script, rehearsed.is_full = rehearsal.script, True
        rehearsed.cuts.learn(fit.bucket, results.outline)
        return results.make(arguments, rehearsed.cuts.known_shapes(fit) if fit.is_short else None, gpu.copy)

    def _call_short(self, arguments: Arguments, state: State, learners: list[Cuts]) -> Any:
        """A plain call, which shows the shapes of the results for its lengths."""
        result, outline = self.call_plainly(arguments.call, _SHORTER_CALL), Outline([], [])
        with suppress(Uncapturable):  # The empty outline then matches no other.
            outline = take_apart(result, shared_ids(arguments, state))[2]
        for cuts in learners:
            cuts.learn(arguments.fit.lengths, outline)
        return result

    def _capture(self, gpu: Gpu, arguments: Arguments, state: State, rehearsed: _Rehearsed) -> Any:
        call, is_short, runs = arguments.call, arguments.fit.is_short, self._runs
        self._cache.keep_below_limit()
        stand_ins = StandIns(arguments, gpu.copy)
        stand_ins.fill(arguments)
        self._forget_match(self._rehearsals, arguments)
        try:
            with self._tally.timing():
                replay = runs.capture(gpu, arguments, stand_ins, state, rehearsed.script, rehearsed.cuts)
        except Uncapturable as obstacle:
            if not changed_nothing(self._options, call, state):
                raise self._lost_call(arguments) from obstacle.__cause__
            raise
        if changed_nothing(self._options, call, state) and not state.logged_tensors():
            self._keep(arguments, replay, state)
        elif is_short or self._options.pool or replay.is_aliased(arguments):
            raise self._lost_call(arguments)
        else:  # It serves this call only. The pool's other graphs would overwrite what the function has kept.
            self._tally.captures += 1
            self.pauses.begin(arguments.key, CHANGES_STATE, has_run=False)
            self._cache.clear()
            del runs.pools[gpu]
        if replay.is_aliased(arguments):
            return self.call_plainly(call, ALIASED)
        try:
            shapes = replay.cuts.known_shapes(arguments.fit) if is_short else None
        except Uncuttable as obstacle:
            return self.call_plainly(call, str(obstacle))
        self.replays += 1
        return replay.run(arguments, shapes)

    def _keep(self, arguments: Arguments, replay: Replay, state: State) -> Variant:
        self._tally.captures, self._fruitless = self._tally.captures + 1, 0
        self._cache.keep_below_limit()
        variant = self._cache.add(arguments.key, replay, state, self._uses)
        self._cache.keep_to_budget()
        return variant

    def _lost_call(self, arguments: Arguments) -> StateError:
        self.pauses.begin(arguments.key, CHANGES_STATE, has_run=False)
        return StateError(
            f"{name_of(self._options.function)} changed its state in its capture, though its first call had "
            "not. That call's work has not run, and the next call is a plain one"
        )

    def _forget_match(self, cache: GraphCache, arguments: Arguments) -> None:
        for variant in list(cache.variants.get(arguments.key, ())):
            if variant.last_use == self._uses:
                cache.remove(variant)


def _tensors_of(arguments: Arguments, state: State) -> list[Any]:
    return [*arguments.tensors, *filter(torch.is_tensor, state.foreign_arrays)]


def _shapes_for(cuts: Cuts, arguments: Arguments) -> list[Shape] | None:
    try:
        return cuts.shapes_for(arguments.fit.lengths)
    except Uncuttable as obstacle:
        raise Uncapturable(str(obstacle)) from None


@contextmanager
def _past_return() -> Iterator[None]:
    """Once the function has run, a plain call in its place would do its work twice."""
    try:
        yield
    except Uncapturable as obstacle:
        raise ArgumentTypeError(f"the result of a padded call cannot be cut: {obstacle}") from None


hide_from_compiler(Calls.call.__code__)
hide_from_compiler(Calls.prepare.__code__)

"""Decides what a call that finds no graph becomes: a warm-up, a capture, or after a failure a plain call.

A library's first call with a key is a warm-up: a plain call under watch, in which it compiles and tunes what
it must. The next is captured, and its result comes from the first replay. Our own work needs no warm-up
unless the function writes Python state. Nothing runs on the device that the program did not ask for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from infinirt_core._graphed import reasons
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import end_trial, leaves_of, tensors_in
from infinirt_core._graphed.arrays import memory_of
from infinirt_core._graphed.attempt import Attempt, OtherRoute, settled
from infinirt_core._graphed.backoff import Backoff
from infinirt_core._graphed.buckets.shapes import Outline, ResultShapes
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.inputs import GROWTH, SharedBlock, StaticInputs
from infinirt_core._graphed.maker import GraphMaker
from infinirt_core._graphed.own_capture import OwnDevice
from infinirt_core._graphed.reasons import FIRST_CALL, Reason
from infinirt_core._graphed.replay import ANOTHER_PATH, CachedGraph, Entry
from infinirt_core._graphed.state.observe import CollectorPaused, Mode
from infinirt_core.plugin.arrays import REFUSED, Condition, GraphDevice, WarmUp
from infinirt_core.plugin.errors import ArgumentError, Uncapturable

KEEPS_TENSOR = "it keeps a tensor that it made or was given"
SETS_UP = "it warns, or fills a cache"
_MOST_WARM_UPS = 64
# What lies round an argument is copied in with it for a kernel that may reach there.
LEAST_MARGIN, _MOST_MARGIN = 64 << 10, 4 << 20


@dataclass
class _WarmUpEntry:
    """The cache entry of a warm-up that went well. It `is_full` if the call had the bucket's own shapes."""

    warm_up: WarmUp
    is_full: bool
    shapes: ResultShapes
    is_traced: bool = False
    is_confirmed: bool = False

    @property
    def condition(self) -> Condition | None:
        return self.warm_up.condition

    def blocks(self) -> dict[int, int]:
        return {}

    def lend_state(self) -> tuple[()]:
        return ()


class Engine(GraphMaker):
    """The top layer, above `GraphMaker`, `Fallbacks` and `Lookup`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.margins: dict[int, int] = {}
        self._shared_inputs: WeakValueDictionary[object, SharedBlock] = WeakValueDictionary()
        self._warm_ups = GraphCache(_MOST_WARM_UPS)
        # Whether the function was seen to use our streams. None until a plain call has been watched.
        self._uses_runtime: bool | None = None
        self._is_new, self._is_in_first_call = True, False

    def clear(self) -> None:
        self.cache.clear()
        self._warm_ups.clear()
        self.backoff, self.misses, self.skips = Backoff(), 0, 0
        self.forget_submodules()
        if self.buckets is not None:
            self.buckets.forget()

    def learn_strides(self, call: Call) -> bool:
        """Try a capture of the first strided call, and return whether its kernels need dense copies."""
        is_strided = not all(each.is_contiguous for each in call.tensors)
        if self.makes_dense is not None or call.family.library or not is_strided:
            return False
        self.makes_dense = False
        device = call.family.device_for(call)
        try:
            attempt = Attempt(self.options, call, device, Mode.FIRST_CAPTURE, call.arrays)
            attempt.try_capture(self.pool_for(device))
        except Uncapturable as obstacle:
            self.makes_dense = isinstance(obstacle.__cause__, ArgumentError)
        except OtherRoute:
            pass
        if self.buckets is not None:
            self.buckets.forget()
        return self.makes_dense

    def miss(self, call: Call) -> Any:
        divergence, self.divergence = self.divergence, None
        if self.learn_strides(call) and self.admit(call):
            return self.serve(call)
        is_made_dense = call.makes_dense and not all(each.is_contiguous for each in call.tensors)
        if call.fit.obstacle and not is_made_dense:
            raise Uncapturable(call.fit.obstacle)
        if self.budget.is_frozen:
            if divergence:
                raise Uncapturable(divergence)
            lengths = call.fit.dimensions.describe(call.fit.bucket) if call.fit.bucket else ""
            bucket = lengths and f" in the bucket for {lengths}"
            text = f"it is frozen, and no graph{bucket} is for these arguments and this state"
            difference = self._state_difference(call) or self._history.compare_with_captured(call)
            raise Uncapturable(reasons.with_difference(text, difference))
        if self._is_in_first_call:
            raise Uncapturable(FIRST_CALL)
        variants = self.matching(self._warm_ups.variants, call)
        warm: _WarmUpEntry | None = variants[0].entry if variants else None
        novelty = self._admit_try(call, divergence) if warm is None else reasons.WARM_UP
        has_failed_before, began = bool(self.backoff.last_reason(call.key)), perf_counter()
        try:
            with CollectorPaused():
                return self._warm_up_or_capture(call, variants, warm, has_failed_before, novelty)
        except OtherRoute:
            is_rerouted = True
        except Uncapturable as obstacle:
            is_final = warm is not None or call.family.library or has_failed_before
            may_pass = not is_final or REFUSED in str(obstacle)
            self._fail(call, obstacle.args[0], self.backoff.cost_of(perf_counter() - began, may_pass))
            if is_final:
                raise
            is_rerouted = False
        if not is_rerouted:
            return self._warm_up(call, reasons.obstacle(self.backoff.last_reason(call.key)), is_retry=True)
        args, kwargs = call.split(call.args)
        return self.serve(call) if self.admit(call) else self.function(*args, **kwargs)

    def _admit_try(self, call: Call, divergence: Reason | None) -> Reason:
        """Return what is new about a call, or raise `Uncapturable` if the back-off allows no try yet."""
        backoff, key = self.backoff, call.key
        failure = backoff.last_reason(key)
        if backoff.take_turn(key) or (self.options.is_strict and backoff.has_lasting_failure(key)):
            raise Uncapturable(failure)
        if failure:
            return reasons.obstacle(failure)
        novelty = divergence or self._state_difference(call)
        state = novelty and novelty.state
        is_back = (novelty is None or state is not None) and backoff.has_seen(key, state)
        is_back |= self.options.is_part and divergence is None
        if is_back:
            novelty = replace(reasons.WAITING, state=state)
        novelty = novelty or self._history.compare(call, self.tally.captures > 0)
        is_owed = not backoff.has_paid(key, state, self.replays)
        if is_owed and (not self.options.is_strict or self.tally.is_lasting(novelty)):
            raise Uncapturable(novelty)
        return novelty

    def _state_difference(self, call: Call) -> Reason | None:
        """Say how the state differs from that of the newest graph or warm-up with the call's key, if any."""
        graphs, warm_ups = self.cache.variants.get(call.key, []), self._warm_ups.variants.get(call.key, [])
        for variant in graphs[:1] + warm_ups[:1]:
            if (guard := variant.guard) is not None:
                with call.family.library.rules.unhooked() if call.family.library else nullcontext():
                    found = guard.difference(call.leaves.roots)
                if not found and variant.condition and (unmet := variant.condition(call.arrays)):
                    return reasons.unmet_condition(unmet)
                return reasons.changed_state(found) if found else reasons.OTHER_ANSWER
        return None

    def _warm_up_or_capture(
        self,
        call: Call,
        variants: list[CachedGraph],
        warm: _WarmUpEntry | None,
        has_failed: bool,
        novelty: Reason,
    ) -> Any:
        if warm is not None and (not warm.is_confirmed or (self.options.traces and not warm.is_traced)):
            for variant in variants:
                self._warm_ups.remove(variant)
            return self._warm_up(call, novelty, earlier=warm.warm_up)
        if warm is None and (call.family.library or has_failed or self.options.traces):
            return self._warm_up(call, novelty)
        if warm is not None and call.family.library and not self._knows_shapes(warm.shapes, call):
            return self._warm_up(call, reasons.SHORTER_CALL, [warm.shapes])
        for variant in variants:
            self._warm_ups.remove(variant)
        return self._capture(call, warm)

    def _fail(self, call: Call, reason: Any, seconds: float) -> None:
        """Back off. A function that uses both a library and our streams next gets the other's capture."""
        self.backoff.begin(call.key, reason, seconds)
        is_ours = call.leaves.stream is not None or call.leaves.has_own_tensors
        is_open = not is_ours and self.library_arrays is not None
        if is_open and self._uses_runtime and not len(self.cache):
            self.prefers_own = not self.prefers_own

    # Plain calls under watch.

    def learn_shapes(self, call: Call) -> Any:
        learners = [each.entry.shapes for each in self.matching(self.cache.variants, call) if each.entry]
        return self._warm_up(call, reasons.SHORTER_CALL, learners)

    def _warm_up(
        self,
        call: Call,
        novelty: Reason,
        learners: Sequence[ResultShapes] = (),
        is_retry: bool = False,
        earlier: WarmUp | None = None,
    ) -> Any:
        """Make a plain call under watch, keep what it shows for a capture, and return its result.

        With `learners`, only teach those the result's shapes. Graph breaks must answer as in the `earlier`
        one.
        """
        obstacle: Any
        has_failed, began = bool(self.backoff.last_reason(call.key)), perf_counter()
        try:
            device, obstacle = call.family.device_for(call), ""
        except Uncapturable as error:
            if self._uses_runtime is not None:
                raise
            device, obstacle = OwnDevice(None), str(error)
        is_new, self._is_new = self._is_new, False
        is_new = is_new and not (obstacle or self.buckets or len(self.cache) or self.options.traces)
        if is_new and call.family.library:
            return self._first_call(call, device)
        self.budget.give_way()
        is_traced = self.options.traces
        attempt = Attempt(self.options, call, device, Mode.PLAIN)
        attempt.earlier_answers = earlier.answers if earlier else ()
        self._watch(attempt, device)
        result, warm_up = attempt.result, attempt.findings
        self._uses_runtime = self._uses_runtime or attempt.observation.uses_runtime
        shapes, outline = ResultShapes(call.fit, self.options.whole), Outline([], [])
        try:
            outline = attempt.outline()
            shapes.learn(call.fit.lengths, outline)
            self._knows_shapes(shapes, call)
        except Uncapturable as error:  # The empty outline matches no other.
            obstacle = obstacle or warm_up.obstacle or str(error)
        change = "" if attempt.has_only_set_flags and not has_failed else attempt.change
        obstacle = obstacle or warm_up.obstacle or change or (earlier and _changed_answer(earlier, warm_up))
        for each in learners:
            each.learn(call.fit.lengths, outline)
        if call.leaves.on_trial:
            self.end_trials(call, warm_up, bool(attempt.change))
            with suppress(Uncapturable):
                self.admit(call)
                shapes = ResultShapes(call.fit, self.options.whole)
                shapes.learn(call.fit.lengths, outline)
        seconds = self.backoff.cost_of(perf_counter() - began, attempt.observation.has_set_up)
        if not (attempt.has_unchecked_extensions() or obstacle or learners or warm_up.has_set_up):
            warm = _WarmUpEntry(warm_up, not call.fit.is_short, shapes, is_traced, earlier is not None)
            self._keep_warm_up(call, attempt, warm, seconds)
        elif obstacle and not is_retry:
            self._fail(call, obstacle, seconds)
        self.count(obstacle or novelty)
        return result

    def _first_call(self, call: Call, device: GraphDevice) -> Any:
        """Make a warm-up that only the library watches. Set-up is slow to observe, and the capture is."""
        attempt, before = Attempt(self.options, call, device, Mode.OFF), _outline_trials(call)
        self._is_in_first_call = True
        self.unlock()  # The function may wait for another thread's call.
        try:
            attempt.warm_up(self.pool_for(device))
        finally:
            self.relock()
            self._is_in_first_call = False
        warm_up = attempt.findings
        if call.leaves.on_trial:
            self.end_trials(call, warm_up, bool(attempt.change) or _outline_trials(call) != before)
            with suppress(Uncapturable):
                self.admit(call)
        # Only an observation tells the state that an eager function gets, or that a condition is about.
        if attempt.eager.captured or warm_up.condition or warm_up.has_set_up:
            obstacle = ""
        elif obstacle := warm_up.obstacle or attempt.change:
            self._fail(call, obstacle, 0.0)
        else:
            warm = _WarmUpEntry(warm_up, True, ResultShapes(call.fit, self.options.whole))
            self._keep_warm_up(call, attempt, warm, 0.0)
        self.count(obstacle or FIRST_CALL)
        return attempt.result

    def _watch(self, attempt: Attempt, device: GraphDevice) -> None:
        """Run a warm-up under the lock, which it gives up at any step that may wait for other threads."""
        is_released = False

        def release() -> None:
            nonlocal is_released
            if not is_released:
                is_released = True
                self.unlock()

        attempt.observation.on_obstacle = release
        try:
            attempt.warm_up(self.pool_for(device))
        finally:
            if is_released:
                self.relock()

    def _keep_warm_up(self, call: Call, attempt: Attempt, warm: _WarmUpEntry, seconds: float) -> None:
        self.backoff.note_warm_up(seconds)
        self.backoff.earn(call.key, None, 0.0)
        warm.is_confirmed |= all(each.is_truth for each in warm.warm_up.answers)
        # After a trial, the call has other roots than those that were followed.
        guard = attempt.observation.seal(call.leaves.roots)
        if guard is not None:
            self._warm_ups.keep_below_limit()
            self._warm_ups.add(call.key, warm, guard, self.calls)

    def end_trials(self, call: Call, warm_up: WarmUp, has_changed: bool) -> None:
        """Settle the objects on trial: one whose tensors are written is state, and any other an input."""
        for value in call.leaves.on_trial or ():
            is_written = any(memory_of(each)[0] in warm_up.written for each in tensors_in(value))
            if is_written or has_changed or not warm_up.obstacle:
                end_trial(self.uses, value, is_written or has_changed)

    # Captures.

    def _capture(self, call: Call, warm: _WarmUpEntry | None) -> Any:
        device, fit = call.family.device_for(call), call.fit
        shapes = ResultShapes(fit, self.options.whole) if warm is None else warm.shapes
        self.make_room(call, device)
        began = perf_counter()
        with self.tally.timing():
            while True:
                attempt, need = self._record_call(call, device, warm)
                shapes.learn(fit.bucket, attempt.results.outline)
                entry = self.instantiate(attempt, call, shapes)
                if attempt.change or not (margins := entry.margins_needed(call)):
                    break
                attempt.observation.undo()
                self.widen_margins(margins)
            if entry.condition is not None and (unmet := entry.condition(call.arrays)):
                attempt.observation.undo()  # The static inputs have only the arguments' values.
                raise Uncapturable(unmet)
            keeps_tensors, keeps_inputs = attempt.survivors()
            guard = None
            if not (attempt.change or keeps_tensors or attempt.observation.has_set_up):
                guard = attempt.seal(call, entry)
        if keeps_inputs:  # No other graph may write what the program now has.
            self._shared_inputs.clear()
            if attempt.inputs.are_shared:
                self.cache.clear()
        if guard is None:
            return self._run_once(call, attempt, entry, keeps_inputs, perf_counter() - began)
        if fit.is_short and call.family.library is None:
            self.can_cut(entry, call)
        self._knows_shapes(shapes, call)
        _state = entry.lend_state()  # Another thread must not free it before the replay.
        self.keep(call, entry, guard).need = need
        self.backoff.note_capture(call.key, perf_counter() - began, self.replays + 1)
        if not self._knows_shapes(shapes, call):
            return self.learn_shapes(call)
        if (result := self.replay(entry, call)) is ANOTHER_PATH:
            divergence, self.divergence = self.divergence, None
            raise Uncapturable(divergence)
        return result

    def _record_call(self, call: Call, device: GraphDevice, warm: _WarmUpEntry | None) -> tuple[Attempt, int]:
        """Capture a call with new static inputs. Return the attempt, and the bytes it should need."""
        shapes = call.fit.padded
        if warm is None or call.family.library is None:
            inputs = StaticInputs(call, device, shapes, self.margins, None)
            return self.record(call, device, inputs, None, Mode.CAPTURE if warm else Mode.FIRST_CAPTURE), 0
        warm_up = warm.warm_up
        may_share = not (self.options.reuse_outputs or warm_up.keeps_inputs)
        given = sum(each.nbytes for each in call.tensors)
        is_renewed = self.budget.admit(given + warm_up.nbytes, may_share)
        shared = self._shared_inputs if may_share else None
        inputs = StaticInputs(call, device, shapes, self.margins, None, shared)
        # Other graphs' replays, on any stream, may be using shared inputs before this and after it.
        context = device.device._context
        if inputs.are_shared:
            context.await_all(inf)
        try:
            if not warm.is_full and warm_up.can_be_undone:
                inputs.fill_from(call)
                warm_up = settled(partial(self.dry_run, call, device, inputs, False), None).findings
                is_renewed |= self.budget.admit(given + warm_up.nbytes, may_share)
            inputs.fill_from(call)
            room = int(warm_up.nbytes * GROWTH) if is_renewed else 0
            return self.record(call, device, inputs, warm_up, Mode.CAPTURE, room), given + warm_up.nbytes
        finally:
            if inputs.are_shared:
                context.await_all(inf)

    def _run_once(
        self, call: Call, attempt: Attempt, entry: Entry, keeps_inputs: bool, seconds: float
    ) -> Any:
        """Serve one call from a capture that had effects which no warm-up showed, or undo those and raise."""
        reason = attempt.change or (SETS_UP if attempt.observation.has_set_up else KEEPS_TENSOR)
        has_changed_inputs = attempt.has_changed_arguments or (keeps_inputs and attempt.change)
        is_wrong = has_changed_inputs or entry.margins_needed(call)
        is_state = any(attempt.observation.knows(each) for _, each in (call.leaves.containers or {}).values())
        is_state |= entry.condition is not None
        if is_wrong or is_state or entry.needs_python or call.fit.is_short or entry.is_aliased(call):
            attempt.observation.undo()
            raise Uncapturable(reason)
        self.backoff.begin(call.key, reason, self.backoff.cost_of(seconds, reason == SETS_UP))
        self.tally.captures += 1
        result = self.replay(entry, call)
        entry.captured.evacuate()
        return result

    def widen_margins(self, needed: Mapping[int, int]) -> None:
        if max(needed.values()) > _MOST_MARGIN:
            raise Uncapturable(
                "an argument is a small view of a large allocation, all of which a kernel with no "
                "declarations may reach; declare the kernel's parameters, or pass a tensor of its own"
            )
        for place, spare in needed.items():
            self.margins[place] = max(LEAST_MARGIN, 1 << (spare - 1).bit_length(), self.margins.get(place, 0))


def _changed_answer(first: WarmUp, second: WarmUp) -> Reason | None:
    """Name a graph break whose value or shape differs between two warm-ups, and so would stop replays."""
    for before, now in zip(first.answers, second.answers, strict=False):
        if before.what != now.what or (now.is_truth and before.value != now.value):
            break
        if before.value != now.value:
            return replace(reasons.obstacle(now.compared_with(before)), cause=now.what)
    return None


def _outline_trials(call: Call) -> list[Any]:
    """Describe the objects that are on trial, so that a comparison shows whether a call changed them."""
    try:
        found = map(leaves_of, call.leaves.on_trial or ())
        return [(each.key, list(map(memory_of, each.tensors))) for each in found]
    except Uncapturable:
        return []

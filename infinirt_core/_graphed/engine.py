"""What happens to a call that finds no graph: it is a warm-up, a capture, or after a failure a plain call.

A library's first call with a key is a warm-up: a plain call under watch, in which it compiles and tunes what
it must. The next is captured, and its result comes from the first replay. Our own work needs no warm-up
unless the function writes Python state. Nothing runs on the device that the program did not ask for.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Signature
from math import inf
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graphed import reasons
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import end_trial, leaves_of, tensors_in
from infinirt_core._graphed.arrays import LibraryArrays, memory_of
from infinirt_core._graphed.attempt import Attempt, Options, OtherRoute, settled
from infinirt_core._graphed.backoff import Backoff
from infinirt_core._graphed.buckets.fit import Buckets, Fit
from infinirt_core._graphed.buckets.shapes import Outline, ResultShapes, Uncuttable
from infinirt_core._graphed.budget import Budget
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.inputs import GROWTH, SharedBlock, StaticInputs
from infinirt_core._graphed.own_capture import OwnDevice
from infinirt_core._graphed.plain import PlainCalls
from infinirt_core._graphed.race import race_for
from infinirt_core._graphed.reasons import FIRST_CALL, Outlines, Reason
from infinirt_core._graphed.replay import ANOTHER_PATH, Entry, Variant
from infinirt_core._graphed.state.guards import Guard
from infinirt_core._graphed.state.observe import CollectorPaused, Mode
from infinirt_core._interop.libraries import library_of, loaded_libraries
from infinirt_core.plugin.arrays import REFUSED, Condition, GraphDevice, WarmUp
from infinirt_core.plugin.errors import ArgumentError, ResourceLimitError, Uncapturable

KEEPS_TENSOR = "it keeps a tensor that it made or was given"
SETS_UP = "it warns, or fills a cache"
_MOST_WARM_UPS = 64
# What lies round an argument is copied in with it for a kernel that may reach there.
LEAST_MARGIN, _MOST_MARGIN = 64 << 10, 4 << 20


@dataclass
class _Warm:
    """A key whose plain call went well. It `is_full` if that had the bucket's own shapes."""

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


class Engine(PlainCalls):
    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        static: frozenset[str],
        params: frozenset[str],
        buckets: Buckets | None,
        budget: Budget,
        options: Options,
        pool: GraphPool | None,
    ) -> None:
        super().__init__(function, signature, static, params, buckets, budget)
        self.options = options
        self.margins: dict[int, int] = {}
        self._pool, self.memory_owner = pool, pool or self.memory_owner
        self._pools: dict[object, GraphPool] = {}
        self._shared_inputs: WeakValueDictionary[object, SharedBlock] = WeakValueDictionary()
        self._warm_ups, self._outlines = GraphCache(_MOST_WARM_UPS), Outlines()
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
        """Kernels refuse strided views that are not marked. Say whether such a call needs dense copies."""
        if (
            self.makes_dense is not None
            or call.family.library
            or all(each.is_contiguous for each in call.tensors)
        ):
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
            difference = self._state_difference(call) or self._outlines.compare_with_captured(call)
            raise Uncapturable(reasons.with_difference(text, difference))
        if self._is_in_first_call:
            raise Uncapturable(FIRST_CALL)
        variants = self.matching(self._warm_ups.variants, call)
        warm: _Warm | None = variants[0].entry if variants else None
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
        """Return what is new about a call. It raises `Uncapturable` unless a try has been paid for."""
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
        novelty = (
            replace(reasons.WAITING, state=state)
            if is_back
            else novelty or self._outlines.compare(call, self.tally.captures > 0)
        )
        is_owed = not backoff.has_paid(key, state, self.replays)
        if is_owed and (not self.options.is_strict or self.tally.is_lasting(novelty)):
            raise Uncapturable(novelty)
        return novelty

    def _state_difference(self, call: Call) -> Reason | None:
        """From the newest graph or warm-up with the call's key, if there is one."""
        for variant in (
            *self.cache.variants.get(call.key, ())[:1],
            *self._warm_ups.variants.get(call.key, ())[:1],
        ):
            if (guard := variant.guard) is not None:
                with call.family.library.rules.unhooked() if call.family.library else nullcontext():
                    found = guard.difference(call.leaves.roots)
                if not found and variant.condition and (unmet := variant.condition(call.arrays)):
                    return reasons.unmet_condition(unmet)
                return reasons.changed_state(*found) if found else reasons.OTHER_ANSWER
        return None

    def _warm_up_or_capture(
        self, call: Call, variants: list[Variant], warm: _Warm | None, has_failed: bool, novelty: Reason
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
        """A function that uses both a library and our streams gets each kind of capture in turn."""
        self.backoff.begin(call.key, reason, seconds)
        is_open = (
            call.leaves.stream is None and not call.leaves.has_own_tensors and self.library_arrays is not None
        )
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
        """With `learners`, it only shows those the shapes of the results for its lengths.

        Its graph breaks must give the answers of an `earlier` warm-up.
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
            warm = _Warm(warm_up, not call.fit.is_short, shapes, is_traced, earlier is not None)
            self._keep_warm_up(call, attempt, warm, seconds)
        elif obstacle and not is_retry:
            self._fail(call, obstacle, seconds)
        self.count(obstacle or novelty)
        return result

    def _first_call(self, call: Call, device: GraphDevice) -> Any:
        """Only its library watches it. Most set-up happens here, and the capture is observed anyway."""
        attempt, before = Attempt(self.options, call, device, Mode.OFF), _outline_trials(call)
        self._is_in_first_call = True
        self.unlock()  # It may wait for another thread's call.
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
            self._keep_warm_up(
                call, attempt, _Warm(warm_up, True, ResultShapes(call.fit, self.options.whole)), 0.0
            )
        self.count(obstacle or FIRST_CALL)
        return attempt.result

    def _watch(self, attempt: Attempt, device: GraphDevice) -> None:
        """Other threads wait for a warm-up, up to a step at which it could be waiting for them."""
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

    def _keep_warm_up(self, call: Call, attempt: Attempt, warm: _Warm, seconds: float) -> None:
        self.backoff.note_warm_up(seconds)
        self.backoff.earn(call.key, None, 0.0)
        warm.is_confirmed |= all(each.is_truth for each in warm.warm_up.answers)
        # After a trial, the call has other roots than those that were followed.
        guard = attempt.observation.seal(call.leaves.roots)
        if guard is not None:
            self._warm_ups.keep_below_limit()
            self._warm_ups.add(call.key, warm, guard, self.calls)

    def end_trials(self, call: Call, warm_up: WarmUp, has_changed: bool) -> None:
        """An object whose tensors the function writes is its state, as a cache is. Any other is an input."""
        for value in call.leaves.on_trial or ():
            is_written = any(memory_of(each)[0] in warm_up.written for each in tensors_in(value))
            if is_written or has_changed or not warm_up.obstacle:
                end_trial(self.uses, value, is_written or has_changed)

    # Captures.

    def _capture(self, call: Call, warm: _Warm | None) -> Any:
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

    def _record_call(self, call: Call, device: GraphDevice, warm: _Warm | None) -> tuple[Attempt, int]:
        """Return its capture, and the bytes that this was expected to need."""
        shapes = call.fit.padded
        if warm is None or call.family.library is None:
            inputs = StaticInputs(call, device, shapes, self.margins, None)
            return self.record(call, device, inputs, None, Mode.CAPTURE if warm else Mode.FIRST_CAPTURE), 0
        warm_up = warm.warm_up
        may_share = not (self.options.reuse_outputs or warm_up.keeps_inputs)
        given = sum(each.nbytes for each in call.tensors)
        is_renewed = self.budget.admit(given + warm_up.nbytes, may_share)
        inputs = StaticInputs(
            call, device, shapes, self.margins, None, self._shared_inputs if may_share else None
        )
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
            room = int(warm_up.nbytes * GROWTH) * is_renewed
            return self.record(call, device, inputs, warm_up, Mode.CAPTURE, room), given + warm_up.nbytes
        finally:
            if inputs.are_shared:
                context.await_all(inf)

    def _run_once(
        self, call: Call, attempt: Attempt, entry: Entry, keeps_inputs: bool, seconds: float
    ) -> Any:
        """The capture had effects that no plain call had shown. Its graph serves this call if it can."""
        reason = attempt.change or (SETS_UP if attempt.observation.has_set_up else KEEPS_TENSOR)
        is_wrong = (
            attempt.has_changed_arguments or (keeps_inputs and attempt.change) or entry.margins_needed(call)
        )
        is_state = any(attempt.observation.knows(each) for _, each in (call.leaves.containers or {}).values())
        is_state |= entry.condition is not None
        if is_wrong or is_state or entry.needs_care or call.fit.is_short or entry.is_aliased(call):
            attempt.observation.undo()
            raise Uncapturable(reason)
        self.backoff.begin(call.key, reason, self.backoff.cost_of(seconds, reason == SETS_UP))
        self.tally.captures += 1
        result = self.replay(entry, call)
        entry.captured.evacuate()
        return result

    def record(
        self, call: Call, device: GraphDevice, inputs: StaticInputs, warm_up: Any, mode: int, room: int = 0
    ) -> Attempt:
        attempt = Attempt(self.options, call, device, mode, inputs)
        attempt.has_other_callers = self.calls_until_alone > 0
        capturing = [each for each in loaded_libraries() if each.captures]
        capturing.sort(key=lambda each: not each.is_watched)
        is_open = not (
            call.arrays or call.leaves.stream or call.values or self.library_arrays or len(self.cache)
        )
        attempt.observation.stops_at_libraries = bool(capturing) and is_open
        try:
            attempt.capture(self.pool_for(device), warm_up, room)
        except Uncapturable:
            if not attempt.observation.has_met_library:
                raise
            met = [
                each for array in attempt.observation.arrays if (each := library_of(type(array))) in capturing
            ]
            self.library_arrays = LibraryArrays([*met, *capturing][0])
            raise OtherRoute from None
        return attempt

    def dry_run(
        self, call: Call, device: GraphDevice, inputs: StaticInputs, is_ahead: bool = True
    ) -> Attempt:
        """Run the function so that its library compiles and tunes. Its writes to tensors are undone."""
        attempt = Attempt(self.options, call, device, Mode.AHEAD, inputs)
        attempt.is_ahead = is_ahead
        attempt.warm_up(self.pool_for(device), is_dry=True)
        return attempt

    def instantiate(self, attempt: Attempt, call: Call, shapes: ResultShapes) -> Entry:
        while True:
            try:
                return Entry(attempt, call.family, shapes)
            except ResourceLimitError:
                if not len(self.cache):
                    attempt.observation.undo()
                    raise
                self.cache.limit = len(self.cache)
                self.cache.evict()

    def keep(self, call: Call, entry: Entry, guard: Guard) -> Variant:
        self.tally.captures += 1
        self._outlines.note_capture(call)
        if not self.buckets:
            entry.race = race_for(entry, bool(call.family.library))
            entry.needs_care |= entry.race is not None
        self.cache.keep_below_limit()
        variant: Variant = self.cache.add(call.key, entry, guard, self.calls)
        self.budget.enforce()
        if variant.entry is None:
            self.backoff.begin(call.key, self.budget.excess(sum(variant.blocks.values())))
        else:
            self.backoff.forget(call.key)
        return variant

    def make_room(self, call: Call, device: GraphDevice) -> None:
        cache = self.cache
        cache.limit = min(cache.limit, device.device.capabilities["graph"].limits.get("graphs", cache.limit))
        self.budget.device, self.budget.pool = device, self.pool_for(device)
        for variant in list(cache.variants.get(call.key, ())) if call.family.library is None else ():
            # Our graph holds the other libraries' arrays that it uses, and so cannot see them dropped.
            if variant.guard is not None and variant.guard.follows_library_arrays():
                cache.remove(variant)
        cache.keep_below_limit()

    def pool_for(self, device: GraphDevice) -> GraphPool:
        return self._pool or self._pools.setdefault(device.device, GraphPool())

    def widen_margins(self, needed: Mapping[int, int]) -> None:
        if max(needed.values()) > _MOST_MARGIN:
            raise Uncapturable(
                "an argument is a small view of a large allocation, all of which a kernel with no "
                "declarations may reach; declare the kernel's parameters, or pass a tensor of its own"
            )
        for place, spare in needed.items():
            self.margins[place] = max(LEAST_MARGIN, 1 << (spare - 1).bit_length(), self.margins.get(place, 0))

    # The shapes of a padded call's results.

    def can_cut(self, entry: Entry, call: Call) -> bool:
        """Whether those are known for a call's lengths. Our own captures run nothing, and so can be asked."""
        if call.family.library is None and not self._knows_shapes(entry.shapes, call):
            with self.tally.timing(), suppress(OtherRoute):
                for short in call.fit.shortest():
                    with suppress(Uncapturable):
                        self.probe(entry, call, short, Mode.CAPTURE)
                self.probe(entry, call, call.fit, Mode.CAPTURE)
        return self._knows_shapes(entry.shapes, call)

    def probe(self, entry: Entry, call: Call, fit: Fit, mode: int) -> None:
        if entry.shapes.has_evidence_for(fit.lengths):
            return
        device = call.family.device_for(call)
        attempt = self.record(
            call, device, StaticInputs(call, device, fit.shapes, {}, entry.inputs), None, mode
        )
        attempt.observation.undo()
        if attempt.change:
            raise Uncapturable(attempt.change)
        entry.shapes.learn(fit.lengths, attempt.results.outline)

    def _knows_shapes(self, shapes: ResultShapes, call: Call) -> bool:
        try:
            return not call.fit.is_short or shapes.shapes_for(call.fit.lengths) is not None
        except Uncuttable as obstacle:
            raise Uncapturable(str(obstacle)) from None


def _changed_answer(first: WarmUp, second: WarmUp) -> Reason | None:
    """A value or a shape that two calls do not share would stop nearly every replay."""
    for before, now in zip(first.answers, second.answers, strict=False):
        if before.what != now.what or (now.is_truth and before.value != now.value):
            break
        if before.value != now.value:
            return replace(reasons.obstacle(now.compared_with(before)), cause=now.what)
    return None


def _outline_trials(call: Call) -> list[Any]:
    """What shows whether a call has changed the objects that are on trial."""
    try:
        found = map(leaves_of, call.leaves.on_trial or ())
        return [(each.key, list(map(memory_of, each.tensors))) for each in found]
    except Uncapturable:
        return []

"""The calls that find no graph. Each is captured if a replay can equal it, and else made as a plain call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.host_call import name_of
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graph.record.watchers import UncapturedWork
from infinirt_core._graphed.buckets import Fit
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.entry import Entry, Variant
from infinirt_core._graphed.following import State
from infinirt_core._graphed.inputs import (
    SPREAD,
    StandIns,
    args_with,
    dense_like,
    leading,
    overlaps_any,
    stand_ins_for,
)
from infinirt_core._graphed.pauses import CHANGES_STATE, Pauses
from infinirt_core._graphed.preparation import Checkpoint, cannot_prepare, prepare_each
from infinirt_core._graphed.trace import Options, Trace, changed_nothing, state_of
from infinirt_core._kernels.launch import Strided
from infinirt_core._memory.allocation import Allocation
from infinirt_core.plugin.errors import ResourceLimitError, StateError

_STRIDE_NAMES = {"strides", "stride", "is_contiguous", "flags", "strided"}
_MOST_KEYS = 1024


class _Attempt(NamedTuple):
    """A capture's trace, or the obstacle to using it. It `can_repeat` if it left Python's state as it was."""

    trace: Trace | None
    obstacle: str
    can_repeat: bool
    survivors: list[Allocation]


class Misses:
    """A function that changes Python state would not do so at a replay. So one whose code has such a store is
    captured only after a plain call that changed nothing, and one that does change state is tried ever more
    seldom.
    """

    def __init__(self, options: Options, cache: GraphCache) -> None:
        self.tally, self.pauses = cache.tally, Pauses()
        self._options, self._cache = options, cache
        self._pools: dict[object, GraphPool] = {}
        # The keys whose last plain call changed nothing.
        self._pure: set[object] = set()

    def entry_for(self, call: Call, use: int) -> tuple[Entry | None, bool, State | str]:
        """Return an entry and whether it is for this call only, or why the call is to be a plain one.

        A state in place of the reason is one that the plain call must be seen to leave unchanged.
        """
        if reason := self.tally.refusal(call.fit) or self.pauses.take_turn(call.key):
            return None, False, reason
        with self.tally.timing():
            state = self._state_of(call)
            if call.key not in self._pure and state.names.may_store:
                return None, False, state
            if (stand_ins := stand_ins_for(call, _needs_strides(call, state))) is None:
                return None, False, SPREAD
            return self._capture(call, state, stand_ins, use)

    def _capture(
        self, call: Call, state: State, stand_ins: StandIns, use: int
    ) -> tuple[Entry | None, bool, str]:
        trace, obstacle, can_repeat, survivors = self._attempt(call, state, stand_ins)
        if obstacle or not can_repeat:
            self._pause(call, obstacle if can_repeat else CHANGES_STATE)
        if obstacle and can_repeat:
            return None, False, obstacle
        if trace is not None and can_repeat:
            return self._keep(call, state, trace, use)[0], False, ""
        keeps_inputs = any(each._allocation in survivors for each in stand_ins.tensors)
        if trace is None or keeps_inputs or (call.fit.is_short and (survivors or not trace.cuts.is_needless)):
            raise StateError(
                f"{name_of(self._options.function)} kept an argument, or changed its state in a padded call "
                "or beside work that no graph can repeat, in a way that its code did not show. "
                "That call's work has not run, and the next call is a plain one"
            )
        return self._instantiate(call, trace, state), True, ""

    def _attempt(self, call: Call, state: State, stand_ins: StandIns) -> _Attempt:
        cache, device = self._cache, call.stream.device
        cache.limit = min(cache.limit, device.capabilities["graph"].limits.get("graphs", cache.limit))
        cache.make_room(_key_of(call, stand_ins))
        obstacle = "it uses host memory or keeps its arguments, in a way that no replay would"
        try:
            trace = self._trace(call, state, stand_ins)
        except UncapturedWork as refused:
            trace, obstacle = None, str(refused)
        is_same = changed_nothing(self._options, call, state)
        has_logged_tensors = state.take_back_tensors()
        survivors = [] if trace is None else trace.survivors()
        is_unusable = (
            trace is None
            or trace.keeps_containers
            or trace.views_pinned_memory
            or trace.transfers_any(state.host_arrays)
            or has_logged_tensors
            or (trace.changed_copies and call.leaves.tensors)
        )
        can_repeat = is_same and not survivors
        return (
            _Attempt(None, obstacle, can_repeat, survivors)
            if is_unusable
            else _Attempt(trace, "", can_repeat, survivors)
        )

    def _trace(self, call: Call, state: State, stand_ins: StandIns) -> Trace:
        pool = self._options.pool or self._pools.setdefault(call.stream.device, GraphPool())
        return Trace(self._options, call, state, stand_ins, pool)

    def _keep(self, call: Call, state: State, trace: Trace, use: int) -> tuple[Entry, Variant]:
        entry = self._instantiate(call, trace, state)
        self.pauses.forget(call.key)
        self._pure.discard(call.key)
        if trace.has_python_work:
            state.require_identity()
        variant = self._cache.add(_key_of(call, trace.stand_ins), entry, state, use)
        self._cache.keep_to_budget()
        return entry, variant

    def prepare(self, example: Call, find: Callable[[Call], Variant | None], use: int) -> None:
        """Capture each bucket for which `find` has no graph. They share the largest one's memory."""
        function = self._options.function
        if example.key is None:
            raise cannot_prepare(function, None, example.obstacle)
        state = self._state_of(example)
        keeps_strides = _needs_strides(example, state)
        largest: Trace | None = None

        def capture(call: Call) -> Variant:
            nonlocal largest
            if largest is not None:
                stand_ins = largest.stand_ins.within(call.fit.padded)
            elif (own := stand_ins_for(call, keeps_strides)) is not None:
                stand_ins = own
            else:
                raise cannot_prepare(function, call.fit, SPREAD)
            trace, obstacle, can_repeat, _ = self._attempt(call, state, stand_ins)
            if trace is None or not can_repeat:
                raise cannot_prepare(function, call.fit, obstacle if can_repeat else CHANGES_STATE)
            if largest is not None:
                trace.share_outputs(largest)
            # A reused result must outlast other buckets' calls, and an eager segment may make such a call.
            elif not (trace.has_python_work or self._options.reuse_outputs) and call.fit.is_largest:
                largest = trace
            return self._keep(call, state, trace, use)[1]

        def prepare_bucket(fit: Fit) -> list[Variant]:
            call = example.at(fit)
            variant = find(call) or capture(call)
            for short in fit.shortest() if variant.entry else ():
                if obstacle := self._probe(variant.entry.trace, call.at(short), state):
                    raise cannot_prepare(function, short, obstacle)
                variant.entry.trace.cuts.check()
            return [variant]

        is_as_it_was = partial(changed_nothing, self._options, example, state)
        with self.tally.timing(), Checkpoint(state, example).restored_on_error(is_as_it_was):
            prepare_each(function, example.fit, self._cache, prepare_bucket)

    def views_for(self, entry: Entry, call: Call) -> tuple[Any, ...] | str:
        """Work out what a replay for the call's lengths copies, or why the call is to be a plain one."""
        trace: Trace = entry.trace
        if trace.cuts.shapes_for(call.lengths) is None:
            with self.tally.timing():
                state = self._state_of(call)
                for short in call.fit.shortest():
                    self._probe(trace, call.at(short), state)
                if obstacle := self._probe(trace, call, state):
                    return obstacle
        shapes = trace.cuts.known_shapes(call.fit)
        if len(entry.views) >= _MOST_KEYS:
            entry.views.clear()
        outputs = list(map(leading, trace.outputs, shapes))
        pairs = zip(trace.outputs, outputs, strict=True)
        has_gaps = any(whole.is_contiguous and not part.is_contiguous for whole, part in pairs)
        views = (*trace.stand_ins.copies_for(call.fit), outputs, has_gaps)
        entry.views[call.lengths] = views
        return views

    def _probe(self, trace: Trace, call: Call, state: State) -> str:
        """Learn the results' shapes for a call's real lengths, running nothing. Return what prevents that."""
        if trace.cuts.has_evidence_for(call.lengths):
            return ""
        checkpoint = Checkpoint(state, call)
        try:
            short, obstacle = self._trace(call, state, trace.stand_ins.within(call.fit.shapes)), ""
        except (UncapturedWork, Exception) as error:  # A plain call raises it again, if it is the user's.
            short, obstacle = None, f"its capture for {call.fit} raised {error!r}"
        state.take_back_tensors()
        if not changed_nothing(self._options, call, state):
            checkpoint.restore()
            return CHANGES_STATE
        if short is not None and short.survivors():
            raise StateError(
                f"{name_of(self._options.function)} kept a tensor where its state cannot be followed, in a "
                f"capture for {call.fit} that does not run, so that tensor has no values"
            )
        if short is not None:
            trace.cuts.learn(call.lengths, short.outline)
        return obstacle

    def _instantiate(self, call: Call, trace: Trace, state: State) -> Entry:
        trace.cuts.check()
        while True:
            try:
                entry = Entry(trace, *trace.effects(state))
                self.tally.captures += 1
                return entry
            except ResourceLimitError:
                if not len(self._cache):
                    raise
                self._cache.limit = len(self._cache)
                self._cache.evict()

    def call_plainly(self, call: Call, why: State | str) -> object:
        tensors = self._dense_tensors(call)
        moved = [(own, dense) for own, dense in zip(call.tensors, tensors, strict=True) if dense is not own]
        for own, dense in moved:
            call.stream.copy(dense, own)
        if isinstance(why, str):
            self.pauses.count(why)
        result = call.invoke(self._options.function, args_with(call, tensors) if moved else call.args)
        for own, dense in moved:
            if not own._allocation.is_readonly:
                call.stream.copy(own, dense)
        if not isinstance(why, str):
            self._judge(call, why)
        return result

    def _judge(self, call: Call, watched: State) -> None:
        keeps_inputs = any(each is region for each in call.tensors for region in watched.regions)
        if changed_nothing(self._options, call, watched) and not keeps_inputs:
            if len(self._pure) >= _MOST_KEYS:
                self._pure.clear()
            self._pure.add(call.key)
            self.pauses.count("it is a first call, to see whether the function changes state")
        else:
            self._pause(call, CHANGES_STATE, has_run=True)
            self.pauses.count(CHANGES_STATE)

    def _dense_tensors(self, call: Call) -> list[Any]:
        """A function that never asks for strides gets dense tensors in a graph, and so it does here."""
        tensors = call.tensors
        strided = [each for each in tensors if isinstance(each, TensorView) and not each.is_contiguous]
        if not strided or not all(isinstance(each, TensorView) for each in tensors):
            return tensors
        state = self._state_of(call)
        is_aliased = any(
            overlaps_any(each, [*state.regions, *(other for other in tensors if other is not each)])
            for each in strided
        )
        has_containers = call.leaves.containers and state.names.may_store
        if is_aliased or has_containers or _needs_strides(call, state):
            return tensors
        return [each if each.is_contiguous else dense_like(each, each.shape) for each in tensors]

    def _pause(self, call: Call, reason: str, has_run: bool = False) -> None:
        self._pure.discard(call.key)
        self.pauses.begin(call.key, reason, has_run)

    def _state_of(self, call: Call) -> State:
        return state_of(self._options, call, call.stream.device._context.has_host_access)


def _key_of(call: Call, stand_ins: StandIns) -> object:
    return (call.key, call.strides) if call.strides and stand_ins.keeps_strides else call.key


def _needs_strides(call: Call, state: State) -> bool:
    return not _STRIDE_NAMES.isdisjoint(state.names.read) or any(each is Strided for each in call.leaves.key)

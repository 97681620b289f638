"""The calls that find no graph. Each is captured if a replay can equal it, and else made as a plain call."""

from __future__ import annotations

from typing import Any

from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.host_call import name_of
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graph.record.watchers import UncapturedWork
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.entry import Entry
from infinirt_core._graphed.following import State
from infinirt_core._graphed.inputs import args_with, overlaps_any, padded_argument, stand_in
from infinirt_core._graphed.pauses import Pauses
from infinirt_core._graphed.trace import Options, Trace, is_unchanged, state_of
from infinirt_core._kernels.launch import Strided
from infinirt_core.plugin.errors import ResourceLimitError, StateError

_STRIDE_NAMES = {"strides", "stride", "is_contiguous", "flags", "strided"}
_MOST_KEYS = 1024
CHANGES_STATE = "it changes Python state that it reads, or keeps a tensor"
ALIASED = "a tensor that it writes overlaps an argument"
SPREAD = "an argument's strides cannot be kept"


class Misses:
    """A function that changes Python state would not do so at a replay. So one whose code has such a store is
    captured only after a plain call that changed nothing, and one that does change state is tried ever more
    seldom.
    """

    def __init__(self, options: Options, cache: GraphCache) -> None:
        self.captures, self.pauses = 0, Pauses()
        self._options, self._cache, self._pool = options, cache, options.pool
        self._pools: dict[object, GraphPool] = {}
        self._function = (options.function,)
        # The keys whose last plain call changed nothing.
        self._pure: set[object] = set()

    def prepare(self, call: Call, use: int) -> tuple[Entry | None, bool, State | str]:
        """Return an entry and whether it is for this call only, or why the call is to be a plain one.

        A state in place of the reason is one that the plain call must be seen to leave unchanged.
        """
        if reason := self.pauses.take_turn(call.key):
            return None, False, reason
        state = self._state_of(call)
        if call.key not in self._pure and state.names.may_store:
            return None, False, state
        keeps_strides = _needs_strides(call, state)
        inputs: list[Any] = [
            stand_in(tensor, call.bucket if padded_argument(call, place) is not None else None, keeps_strides)
            for place, tensor in enumerate(call.tensors)
        ]
        if any(each is None for each in inputs):
            return None, False, SPREAD
        return self._capture(call, state, inputs, use)

    def _capture(
        self, call: Call, state: State, inputs: list[TensorView], use: int
    ) -> tuple[Entry | None, bool, str]:
        cache, device = self._cache, call.stream.device
        cache.limit = min(cache.limit, device.capabilities["graph"].limits.get("graphs", cache.limit))
        cache.make_room(call.key)
        pool = self._pool or self._pools.setdefault(device, GraphPool())
        reason = "it uses host memory or keeps its arguments, in a way that no replay would"
        try:
            trace = Trace(self._options, call, state, inputs, pool)
        except UncapturedWork as refused:
            trace, reason = None, str(refused)
        is_same = self._changed_nothing(call, state)
        has_logged_tensors = state.take_back_tensors()
        survivors = [] if trace is None else trace.survivors()
        can_repeat = is_same and not survivors
        if (
            trace is None
            or trace.keeps_containers
            or trace.views_pinned_memory
            or trace.transfers_any(state.host_arrays)
        ):
            is_usable = False
        else:
            is_usable = not (has_logged_tensors or (trace.changed_copies and call.leaves.tensors))
        if not (is_usable and can_repeat):
            self._pause(call, reason if can_repeat else CHANGES_STATE)
        if not is_usable and can_repeat:
            return None, False, reason
        keeps_inputs = any(each._allocation in survivors for each in inputs)
        if trace is None or not is_usable or keeps_inputs or (survivors and call.rows < call.bucket > 0):
            raise StateError(
                f"{name_of(self._options.function)} kept an argument or a padded tensor, or changed its "
                "state beside work that no graph can repeat, in a way that its code did not show. "
                "That call's work has not run, and the next call is a plain one"
            )
        trace.check_cut()
        trace.make_paddings()
        entry = self._instantiate(trace, state)
        self.captures += 1
        if can_repeat:
            self.pauses.forget(call.key)
            self._pure.discard(call.key)
            if trace.has_python_work:
                state.require_identity()
            cache.add(call.key, entry, state).last_use = use
            cache.keep_to_budget()
        return entry, not can_repeat, ""

    def _instantiate(self, trace: Trace, state: State) -> Entry:
        while True:
            try:
                return Entry(trace, *trace.effects(state))
            except ResourceLimitError:
                if not len(self._cache):
                    raise
                self._cache.limit = len(self._cache)
                self._cache.evict()

    def check_cut(self, trace: Trace, call: Call) -> None:
        """Capture the real rows too, running nothing, to see which results follow the batch."""
        shorter = Trace(self._options, call, self._state_of(call), trace.real_inputs(call.rows), None)
        trace.check_cut(shorter, call.rows)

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
        if self._changed_nothing(call, watched) and not keeps_inputs:
            if len(self._pure) >= _MOST_KEYS:
                self._pure.clear()
            self._pure.add(call.key)
            self.pauses.count("it is a first call, to see whether the function changes state")
        else:
            self._pause(call, CHANGES_STATE, has_run=True)
            self.pauses.count(CHANGES_STATE)

    def _changed_nothing(self, call: Call, state: State) -> bool:
        """Whether the function has left its state and its arguments as they were."""
        is_same = state.guard.holds(self._function, call.leaves.roots)
        return is_same and is_unchanged(call, call.args, call.leaves)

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
        return [each if each.is_contiguous else stand_in(each, None, False) for each in tensors]

    def _pause(self, call: Call, reason: str, has_run: bool = False) -> None:
        self._pure.discard(call.key)
        self.pauses.begin(call.key, reason, has_run)

    def _state_of(self, call: Call) -> State:
        return state_of(self._options, call, call.stream.device._context.has_host_access)


def _needs_strides(call: Call, state: State) -> bool:
    return not _STRIDE_NAMES.isdisjoint(state.names.read) or any(each is Strided for each in call.leaves.key)

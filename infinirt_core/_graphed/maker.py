"""The steps that turn a call into a cached graph, which the engine and `prepare` both take."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arrays import LibraryArrays
from infinirt_core._graphed.attempt import Attempt, Options, OtherRoute
from infinirt_core._graphed.buckets.fit import Fit
from infinirt_core._graphed.buckets.shapes import ResultShapes, Uncuttable
from infinirt_core._graphed.inputs import StaticInputs
from infinirt_core._graphed.plain import Fallbacks
from infinirt_core._graphed.race import race_for
from infinirt_core._graphed.reasons import CallHistory
from infinirt_core._graphed.replay import CachedGraph, Entry
from infinirt_core._graphed.state.guards import Guard
from infinirt_core._graphed.state.observe import Mode
from infinirt_core._interop.libraries import library_of, loaded_libraries
from infinirt_core.plugin.arrays import GraphDevice
from infinirt_core.plugin.errors import ResourceLimitError, Uncapturable


class GraphMaker(Fallbacks):
    def __init__(self, options: Options, pool: GraphPool | None, *args: Any) -> None:
        """`args` are those of `Lookup`."""
        super().__init__(*args)
        self.options, self._history = options, CallHistory()
        self._pool, self.memory_owner = pool, pool or self.memory_owner
        self._pools: dict[object, GraphPool] = {}

    def record(
        self, call: Call, device: GraphDevice, inputs: StaticInputs, warm_up: Any, mode: int, room: int = 0
    ) -> Attempt:
        """Capture a call on `inputs`. Raise `OtherRoute` if a library turns out to have to capture it."""
        attempt = Attempt(self.options, call, device, mode, inputs)
        attempt.has_other_callers = self.calls_until_alone > 0
        capturing = [each for each in loaded_libraries() if each.captures]
        capturing.sort(key=lambda each: not each.is_watched)
        is_settled = (
            call.arrays or call.leaves.stream or call.values or self.library_arrays or len(self.cache)
        )
        attempt.observation.stops_at_libraries = bool(capturing) and not is_settled
        try:
            attempt.capture(self.pool_for(device), warm_up, room)
        except Uncapturable:
            if not attempt.observation.has_met_library:
                raise
            owners = [library_of(type(each)) for each in attempt.observation.arrays]
            met = [each for each in owners if each in capturing]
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

    def keep(self, call: Call, entry: Entry, guard: Guard) -> CachedGraph:
        self.tally.captures += 1
        self._history.note_capture(call)
        if not self.buckets:
            entry.race = race_for(entry, bool(call.family.library))
            entry.needs_python |= entry.race is not None
        self.cache.keep_below_limit()
        variant: CachedGraph = self.cache.add(call.key, entry, guard, self.calls)
        self.budget.enforce()
        if variant.entry is None:
            self.backoff.begin(call.key, self.budget.excess(sum(variant.blocks.values())))
        else:
            self.backoff.forget(call.key)
        return variant

    def make_room(self, call: Call, device: GraphDevice) -> None:
        """Evict what a new capture for this call replaces, or needs the place of."""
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

    # The shapes of a padded call's results.

    def can_cut(self, entry: Entry, call: Call) -> bool:
        """Whether the result's shapes are known for a call's lengths. Our own captures are probed."""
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
        inputs = StaticInputs(call, device, fit.shapes, {}, entry.inputs)
        attempt = self.record(call, device, inputs, None, mode)
        attempt.observation.undo()
        if attempt.change:
            raise Uncapturable(attempt.change)
        entry.shapes.learn(fit.lengths, attempt.results.outline)

    def _knows_shapes(self, shapes: ResultShapes, call: Call) -> bool:
        try:
            return not call.fit.is_short or shapes.shapes_for(call.fit.lengths) is not None
        except Uncuttable as obstacle:
            raise Uncapturable(str(obstacle)) from None

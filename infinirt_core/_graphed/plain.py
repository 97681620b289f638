"""The calls that are not simply replayed: plain ones, and replays that may stop short or are timed."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from types import FunctionType, ModuleType
from typing import Any

from infinirt_core._engine.host_call import name_of
from infinirt_core._graphed import reasons
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arrays import LibraryArrays
from infinirt_core._graphed.attempt import Options
from infinirt_core._graphed.backoff import Backoff
from infinirt_core._graphed.lent import KEEPS_TEMPORARY
from infinirt_core._graphed.lookup import Lookup, interrupting
from infinirt_core._graphed.reasons import Reason, Tally
from infinirt_core._graphed.replay import ANOTHER_PATH, CachedGraph, Entry, Transfer
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core.plugin.arrays import KEEP_ON_DEVICE, Divergence
from infinirt_core.plugin.errors import EagerWarning, StateError, Uncapturable

# After so many plain calls in a row, its submodules are graphed, and only some calls are looked up.
MISSES_BEFORE_SUBMODULES, MISSES_BEFORE_SKIPS = 4, 8
# Lookups that find nothing then take about this share of the time.
_LOOKUP_SHARE, _MOST_SKIPS = 0.01, 256
# A graph's score gains one for a replay that ends, and loses two for one that stops. At the worst, it goes.
_BEST_SCORE, _WORST_SCORE = 8, -6
_MOST_REACHED = 10_000


class Fallbacks(Lookup):
    """The layer of `Engine` that runs calls eagerly. `graph_submodule`, if set, graphs a submodule."""

    options: Options

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tally, self.backoff = Tally(), Backoff()
        self.graph_submodule: Callable[..., Any] | None = None
        self.submodules: list[Any] = []
        # Why the latest replay stopped, until `miss` has taken that as its reason.
        self.divergence: Reason | None = None
        self._has_sought_submodules = False
        self._latest, self._lookup_seconds = reasons.FIRST_CALL, 1.0

    def forget_submodules(self) -> None:
        self.plain, self.submodules, self._has_sought_submodules = self.function, [], False

    def count(self, reason: Reason | str) -> None:
        with self.lock:
            self.count_skipped()
            self.budget.give_way()
            self.tally.count(reasons.obstacle(reason))

    def count_skipped(self) -> None:
        if self.skipped:
            self.tally.count(self._latest, self.skipped)
            self.skipped = 0

    def call_plainly(
        self, call: Call | None, args: Sequence[Any], kwargs: dict[str, Any], cause: Any, started: float
    ) -> Any:
        """Run a call eagerly, and count it. `started` is the time at which its lookup began, or zero."""
        reason = reasons.obstacle(cause)
        self._announce(reason)
        self.count(reason)
        self.misses += 1
        if self.misses >= MISSES_BEFORE_SUBMODULES and not self._has_sought_submodules:
            self._seek_submodules(reason, args)
        began = perf_counter()
        result = self.plain(*args, **kwargs)
        seconds = perf_counter() - began
        with self.lock:
            self._latest, self._lookup_seconds = reason, min(began - started, 2 * self._lookup_seconds)
            if self.misses >= MISSES_BEFORE_SKIPS and not (self.budget.is_frozen or self.options.is_strict):
                wanted = int(self._lookup_seconds / (_LOOKUP_SHARE * seconds + 1e-9))
                self.skips = min(wanted, self.misses, _MOST_SKIPS)
                self.misses += self.skips
            self.backoff.earn(call and call.key, reason.state, seconds, self.skips)
        return result

    def _announce(self, reason: Reason) -> None:
        """Warn of an eager call, or in strict mode raise, before the call has any effect."""
        name = name_of(self.function)
        if self.options.is_strict and reason.warns_at:
            raise StateError(f"{name} is strict, and this call would run eagerly: {reason}")
        if not self.options.is_submodule and self.tally.is_news(reason):
            warnings.warn_explicit(
                f"{name} keeps running eagerly: {reason}", EagerWarning, *reasons.programs_line()
            )

    def _seek_submodules(self, reason: Reason, args: Sequence[Any]) -> None:
        if not (reason.submodules_may_help and self.tally.is_lasting(reason)):
            return
        self._has_sought_submodules = True
        replays_own_work = self.replays and not self.library_arrays
        if self.graph_submodule is None or self.budget.is_frozen or replays_own_work:
            return
        known = [self.library_arrays] if self.library_arrays else []
        whole = [self.function, *args[:1]] if self.options.is_submodule else [self.function]
        reachable = _reachable_from([args, self.function])
        for family in known or [LibraryArrays(each) for each in loaded_libraries() if each.captures]:
            graph = partial(_add, self.submodules, self.graph_submodule)
            with suppress(Uncapturable):
                call_in_parts = family.current_device().submodules(whole, reachable, graph)
                self.plain = partial(call_in_parts, self.function)

    def retire(self, variant: CachedGraph) -> None:
        if not self.budget.is_frozen:
            self.cache.remove(variant)

    def _give_up(self, entry: Entry, call: Call, reason: Any, is_unusable: bool = False) -> None:
        for variant in list(self.cache.variants.get(call.key, ())):
            if variant.entry is entry:
                (self.cache.remove if is_unusable else self.retire)(variant)
        self.backoff.give_up(call.key, reason)

    def replay_in_python(self, entry: Entry, call: Call, transfer: Transfer) -> Any:
        """Replay an entry that is being timed, that runs the program's code, or that may stop early."""
        if entry.race is not None:
            return self._race(entry, call, transfer)
        return self._replay(entry, call, transfer)

    def _replay(self, entry: Entry, call: Call, transfer: Transfer) -> Any:
        result = None
        try:
            with interrupting(self.memory_owner):
                result = entry.run(call, transfer)
        finally:
            if entry.eager is not None and entry.eager.lent.is_any_kept:
                self._give_up(entry, call, reasons.obstacle(KEEPS_TEMPORARY), is_unusable=True)
            divergence, entry.divergence = entry.divergence, None
            if divergence is not None:
                self._note_divergence(entry, call, divergence, result is not ANOTHER_PATH)
        if divergence is not None:
            return result
        if result is not ANOTHER_PATH:
            entry.score = min(entry.score + 1, _BEST_SCORE)
        return self.counted(result)

    def _note_divergence(self, entry: Entry, call: Call, divergence: Divergence, is_finished: bool) -> None:
        reason = reasons.varying(divergence.cause, f"{divergence.reason}; {KEEP_ON_DEVICE}")
        entry.score -= 2
        if entry.score <= _WORST_SCORE:
            self._give_up(entry, call, reason)
        if is_finished:
            self.count(reason)
        else:
            self.divergence = reason

    def _race(self, entry: Entry, call: Call, transfer: Transfer) -> Any:
        race, replay = entry.race, partial(self._replay, entry, call, transfer)
        if self.budget.is_frozen or self.options.is_strict or (verdict := race.verdict()) == "":
            entry.race, entry.needs_python = None, entry.runs_python()
        elif verdict is not None:
            reason = reasons.passing(verdict) if self.options.is_part else reasons.obstacle(verdict)
            self._give_up(entry, call, reason := replace(reason, submodules_may_help=False))
            raise Uncapturable(reason)
        if entry.race is None or (is_plain := race.next_turn()) is None:
            return replay()
        device = call.family.device_for(call)
        if not is_plain:
            return race.time(device, False, replay)
        self.count(reasons.TIMED)
        args, kwargs = call.split(call.args)
        self.unlock()
        try:
            return race.time(device, True, partial(self.function, *args, **kwargs))
        finally:
            self.relock()


def _add(submodules: list[Any], graph: Callable[..., Any], function: Callable[..., Any]) -> Any:
    submodules.append(graphed := graph(function))
    return graphed


def _reachable_from(roots: list[Any]) -> list[Any]:
    """Return the objects that `roots` lead to, among which to look for a function's modules."""
    found = {id(each): each for each in roots}
    pending = list(found.values())
    while pending and len(found) < _MOST_REACHED:
        value = pending.pop()
        if isinstance(value, FunctionType):
            used_globals = map(value.__globals__.get, value.__code__.co_names)
            inner = [value.__closure__, value.__defaults__, *used_globals]
        else:
            inner = [] if isinstance(value, (type, ModuleType)) else gc.get_referents(value)
        pending += [found.setdefault(id(each), each) for each in inner if id(each) not in found]
    return list(found.values())

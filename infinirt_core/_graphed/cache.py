"""A graphed function's graphs, kept within a budget and let go when they can never be used again."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, Protocol
from weakref import WeakKeyDictionary, ref

from infinirt_core._graphed.entry import Variant
from infinirt_core._graphed.following import State
from infinirt_core._graphed.tally import Tally


class Cached(Protocol):
    def blocks(self) -> dict[int, int]:
        """The size of each block that dropping it would free, by a number that all its users give."""


class _Lease:
    pass


class _Watches:
    """Releases the variants that were captured in a state, as soon as a part of that is dropped or closed."""

    def __init__(self, state: State, released: list[ref[Variant]]) -> None:
        self.variants: list[ref[Variant]] = []
        self._references: list[ref[Any]] = []
        release = partial(_release, self.variants, released)
        for region in state.regions:
            region._allocation.lease = region._allocation.lease or _Lease()
        for each in (*state.objects, *(region._allocation.lease for region in state.regions)):
            with suppress(TypeError):  # An object with slots may take no weak reference.
                self._references.append(ref(each, release))


class GraphCache:
    """`variants` has those of each key, newest first. The caller holds a lock."""

    def __init__(self, limit: int, max_bytes: int | None) -> None:
        self.variants: dict[Any, list[Variant]] = {}
        self.limit, self.tally = limit, Tally()
        self.evictions = self.nbytes = 0
        self._max_bytes = max_bytes
        self._all: dict[Variant, None] = {}
        self._users: Counter[int] = Counter()
        # The variants as they were last sorted, oldest use last. One that was used since is passed over.
        self._by_age: list[tuple[int, Variant]] = []
        # Destructors add to this, on any thread and without the lock.
        self._released: list[ref[Variant]] = []
        self._watches: WeakKeyDictionary[State, _Watches] = WeakKeyDictionary()

    def __len__(self) -> int:
        self.sweep()
        return len(self._all)

    def add(self, key: object, entry: Cached, state: State, use: int) -> Variant:
        self.sweep()
        variant = Variant()
        variant.last_use = use
        variant.key, variant.guard, variant.entry, variant.blocks = key, state.guard, entry, entry.blocks()
        variant.has_foreign_state = bool(state.foreign_arrays)
        variant.roots, variant.addresses = state.root_ids, state.addresses
        if state not in self._watches:
            self._watches[state] = _Watches(state, self._released)
        variant.watches = self._watches[state]
        variant.watches.variants.append(ref(variant))
        self.variants.setdefault(key, []).insert(0, variant)
        self._all[variant] = None
        for block, size in variant.blocks.items():
            self.nbytes += 0 if self._users[block] else size
            self._users[block] += 1
        return variant

    def make_room(self, key: object) -> None:
        """Prepare for a new graph. One that holds another library's arrays cannot see them dropped."""
        for variant in list(self.variants.get(key, ())):
            if variant.has_foreign_state:
                self.remove(variant)
        self.keep_below_limit()

    def drop_stale(self, state: State) -> None:
        """Drop the graphs that use arrays which the same function and arguments no longer lead to."""
        for variant in list(self._all):
            if variant.roots == state.root_ids and not variant.addresses <= state.addresses:
                self.remove(variant)

    def keep_below_limit(self) -> None:
        while len(self) >= self.limit:
            self.evict()

    def latest(self) -> Any:
        """The entry that was used last, or None."""
        self.sweep()
        return max(self._all, key=attrgetter("last_use")).entry if self._all else None

    def keep_to_budget(self) -> None:
        while self._max_bytes is not None and self.nbytes > self._max_bytes:
            self.evict()

    def evict(self) -> None:
        while True:
            if not self._by_age:
                self._by_age = sorted(
                    ((each.last_use, each) for each in self._all), key=itemgetter(0), reverse=True
                )
            last_use, variant = self._by_age.pop()
            if variant in self._all and variant.last_use == last_use:
                break
        self.remove(variant)
        self.evictions += 1

    def clear(self) -> None:
        for variant in list(self._all):
            self.remove(variant)

    def sweep(self) -> None:
        while self._released:
            if (variant := self._released.pop()()) in self._all:
                self.remove(variant)

    def remove(self, variant: Variant) -> None:
        del self._all[variant]
        self.variants[variant.key].remove(variant)
        if not self.variants[variant.key]:
            del self.variants[variant.key]
        for block, size in variant.blocks.items():
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self.nbytes -= size
        variant.guard = variant.entry = variant.watches = variant.key = None


def _release(variants: list[ref[Variant]], released: list[ref[Variant]], dead: object) -> None:
    while variants:
        if (variant := (reference := variants.pop())()) is not None:
            released.append(reference)
            variant.guard = variant.entry = None

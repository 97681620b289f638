"""A graphed function's graphs, let go when they can never be used again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from functools import partial
from operator import attrgetter
from threading import get_ident
from time import monotonic, sleep
from typing import Any, Protocol
from weakref import ref

from infinirt_core._graphed.replay import CachedGraph
from infinirt_core._graphed.state.guards import Guard
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.region import Region
from infinirt_core.plugin.arrays import Condition

_LONGEST_WAIT = 1.0


class Cached(Protocol):
    @property
    def condition(self) -> Condition | None:
        """What a call must meet beside the guard."""

    def blocks(self) -> dict[int, int]:
        """Return the size of each block that dropping the entry would free, by an id that users share."""

    def lend_state(self) -> Collection[object]:
        """As `Captured.lend_state`."""


class _Lease:
    pass


class GraphCache:
    """Evicts the variant that was used longest ago. `variants` has each key's, newest first. Needs a lock."""

    def __init__(self, limit: int) -> None:
        self.variants: dict[Any, list[CachedGraph]] = {}
        self.limit = limit
        self.evictions = self.nbytes = 0
        self._all: dict[CachedGraph, None] = {}
        self._users: Counter[int] = Counter()
        # The variants as last sorted, with the oldest use last. `evict` skips any that has been used since.
        self._by_age: list[tuple[int, CachedGraph]] = []
        # Destructors add to this, on any thread and without the lock.
        self._released: list[ref[CachedGraph]] = []

    def __len__(self) -> int:
        self.sweep()
        return len(self._all)

    def add(self, key: object, entry: Cached, guard: Guard | None, use: int) -> CachedGraph:
        """Add a variant, which is released once its state or a part of its guard is dropped or closed."""
        self.sweep()
        variant = CachedGraph()
        variant.last_use, variant.condition = use, entry.condition
        variant.key, variant.guard, variant.entry, variant.blocks = key, guard, entry, entry.blocks()
        release = partial(_release, ref(variant), self._released)
        watched = *(guard.watched() if guard else ()), *entry.lend_state()
        variant.watches = [ref(_watchable(each), release) for each in watched]
        self.variants.setdefault(key, []).insert(0, variant)
        self._all[variant] = None
        for block, size in variant.blocks.items():
            self.nbytes += 0 if self._users[block] else size
            self._users[block] += 1
        return variant

    def holds(self, block: int) -> bool:
        return block in self._users

    def alive(self) -> list[CachedGraph]:
        """Return the variants that have not been released. This needs no lock."""
        return [each for each in list(self._all) if each.entry is not None]

    def release_all(self) -> bool:
        """Evict every graph, and return whether there were any. This needs no lock."""
        variants = self.alive()
        self.evictions += len(variants)
        for variant in variants:
            _release(ref(variant), self._released, None)
        return bool(variants)

    def keep_below_limit(self) -> None:
        while len(self) >= self.limit:
            self.evict()

    def latest(self) -> Any:
        """Return the entry that was used last, or None."""
        self.sweep()
        return max(self._all, key=attrgetter("last_use")).entry if self._all else None

    def evict(self) -> None:
        while True:
            if not self._by_age:
                oldest_last = sorted(self._all, key=attrgetter("last_use"), reverse=True)
                self._by_age = [(each.last_use, each) for each in oldest_last]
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

    def remove(self, variant: CachedGraph) -> None:
        del self._all[variant]
        self.variants[variant.key].remove(variant)
        if not self.variants[variant.key]:
            del self.variants[variant.key]
        for block, size in variant.blocks.items():
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self.nbytes -= size
        variant.guard = variant.entry = variant.condition = variant.watches = variant.key = None


def _watchable(value: Any) -> object:
    """Our own tensors take no weak references, so their allocation holds something that does."""
    allocation = value._allocation if isinstance(value, Region) else value
    if not isinstance(allocation, Allocation):
        return value
    allocation.lease = allocation.lease or _Lease()
    return allocation.lease


def _release(reference: ref[CachedGraph], released: list[ref[CachedGraph]], dead: object) -> None:
    if (variant := reference()) is not None and variant.entry is not None:
        released.append(reference)
        variant.guard = variant.entry = variant.condition = None
        if dead is not None and variant.replayer and variant.replayer != get_ident():
            # The state's memory is freed once this returns, and that thread has passed the guard.
            deadline = monotonic() + _LONGEST_WAIT
            while variant.replayer and monotonic() < deadline:
                sleep(0)

"""How much of a device's memory graphed functions may hold, and how they give it back."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import Any
from weakref import WeakSet

from infinirt_core._graphed.cache import GraphCache
from infinirt_core._memory.allocator import last_resorts
from infinirt_core.plugin.errors import Uncapturable

# Below this, a function's graphs are not worth asking the driver about.
SMALL_BYTES = 64 << 20
# By default, all graphs together take at most these shares of a device, and of what the program leaves free.
_OF_DEVICE, _OF_AVAILABLE = 1 / 4, 1 / 2
_SECONDS_BETWEEN_CHECKS = 0.1

_budgets: WeakSet[MemoryBudget] = WeakSet()


class MemoryBudget:
    """Bounds the memory of one function's cache. `device` and `pool` are those of the latest capture."""

    def __init__(self, cache: GraphCache, max_bytes: int | None) -> None:
        self.cache, self._max_bytes = cache, max_bytes
        self.device: Any = None
        self.pool: object = None
        # `prepare` asked for its graphs and a frozen function cannot recapture, so neither has a default
        # budget.
        self.is_prepared = self.is_frozen = False
        self._next_check = 0.0
        _budgets.add(self)

    def admit(self, need: int, may_renew: bool) -> bool:
        """Check that a capture of `need` bytes fits. Return True if the graphs were dropped for a new pool.

        A library's pool cannot join its blocks, so each call that is the longest so far would add its own.
        """
        held = self.cache.nbytes
        if held + need <= SMALL_BYTES:
            return False
        if need > (allowed := self._allowance()):
            raise Uncapturable(self.excess(need))
        sharers = [each for each in _living() if each.pool is self.pool]
        is_outgrown = need > max([0, *(variant.need for each in sharers for variant in each.cache.alive())])
        is_wasteful = held > max(SMALL_BYTES, 2 * need) or held + need > allowed
        if not (may_renew and is_outgrown and is_wasteful) or any(each.is_prepared for each in sharers):
            return False
        while len(self.cache):
            self.cache.evict()
        return True

    def excess(self, need: int) -> str:
        return f"its graph needs {need:,} bytes, which is over the cache's budget; raise max_bytes"

    def enforce(self) -> None:
        """Evict graphs until the cache is within the budget."""
        cache = self.cache
        cache.sweep()
        allowed = self._allowance() if self._max_bytes is not None or cache.nbytes > SMALL_BYTES else inf
        while cache.nbytes > allowed:
            cache.evict()

    def give_way(self) -> None:
        """Enforce the budget now and then between calls, since the program may have taken more memory."""
        if self.cache.nbytes > SMALL_BYTES and monotonic() > self._next_check:
            self._next_check = monotonic() + _SECONDS_BETWEEN_CHECKS
            self.enforce()

    def _allowance(self) -> float:
        if self._max_bytes is not None:
            return self._max_bytes
        if self.is_prepared or self.is_frozen:
            return inf
        available, total = self.device.memory()
        others: dict[int, int] = {}
        for each in _living():
            for variant in each.cache.alive() if each.device.device is self.device.device else ():
                others |= variant.blocks
        held = sum(size for block, size in others.items() if not self.cache.holds(block))
        return max(SMALL_BYTES, min(total * _OF_DEVICE, available * _OF_AVAILABLE) - held)


def _living() -> list[MemoryBudget]:
    """Return the budgets of the functions that have captured. Other threads may be adding to the set."""
    budgets = [each() for each in _budgets.data.copy()]  # type: ignore[attr-defined]
    return [each for each in budgets if each is not None and each.device is not None]


def release_graphs(context: Any) -> bool:
    """Release the graphs of a device that is out of memory, from any thread. Return whether it had any."""
    budgets = [each for each in _living() if each.device.device._context is context and not each.is_frozen]
    return any([each.cache.release_all() for each in budgets])


last_resorts.append(release_graphs)

"""Memory that graphs share for their temporaries."""

from __future__ import annotations

from weakref import ref

from infinirt_core._engine.context import Context
from infinirt_core._graph.lock import ReplayLock
from infinirt_core._memory.allocator import Allocator
from infinirt_core.plugin.errors import DeviceMismatchError


class Arena:
    """A block that holds temporaries. The graphs that use it keep it alive."""

    def __init__(self, allocator: Allocator, nbytes: int) -> None:
        self.block = allocator.take(nbytes)
        self.nbytes = nbytes


class GraphPool:
    """Memory for the temporaries of graphs captured with `pool=`, whose replays then never overlap.

    Capture the largest graph first: a later one that needs more gets a new arena, of twice the size or more.
    """

    def __init__(self) -> None:
        self._arenas: list[ref[Arena]] = []
        self._lock = ReplayLock()
        self._context: Context | None = None

    @property
    def nbytes(self) -> int:
        """The device memory that it holds for its graphs."""
        return sum(arena.nbytes for arena in self._live_arenas())

    def _live_arenas(self) -> list[Arena]:
        return [arena for reference in self._arenas if (arena := reference())]

    def _lock_for(self, context: Context) -> ReplayLock:
        self._context = self._context or context
        if context is not self._context:
            raise DeviceMismatchError(
                f"the pool is on {self._context.driver.name}, and cannot be used on {context.driver.name}"
            )
        return self._lock

    def _arena_for(self, allocator: Allocator, nbytes: int) -> Arena:
        arena = max(self._live_arenas(), key=lambda each: each.nbytes, default=None)
        if arena is None or arena.nbytes < nbytes:
            arena = Arena(allocator, max(nbytes, 2 * arena.nbytes if arena else 0))
            self._arenas = [ref(each) for each in (*self._live_arenas(), arena)]
        return arena

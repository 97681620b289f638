"""Notices when an eager function keeps a temporary of one of our own graphs, which must then not run again.

The function gets the graph's very tensor, whose memory no other temporary or graph shares.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from infinirt_core._graphed.arrays import lies_in, memory_of
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import Uncapturable

KEEPS_TEMPORARY = "an eager function keeps a temporary after the call; keep a copy of it instead"


class LentTemporaries:
    def __init__(self) -> None:
        self._views: dict[int, Region] = {}
        self._holders: list[int] = []
        self.is_any_kept = False

    def add(self, arrays: Iterable[Any], state: Iterable[Any]) -> None:
        """Note which of a captured call's `arrays` are temporaries. A library's raises `Uncapturable`."""
        others = []
        for array in arrays:
            scope = array._allocation.scope if isinstance(array, Region) else None
            if scope is not None and scope.dropped is not None:
                self._views[id(array)] = array
            else:
                others.append(memory_of(array))
        blocks = list(map(memory_of, state)) if others else []
        if any(nbytes and not lies_in(address, blocks) for address, nbytes in others):
            raise Uncapturable("takes another library's temporary")

    def begin_replay(self) -> None:
        self._holders = self._count_holders()

    def end_replay(self) -> None:
        pairs = zip(self._count_holders(), self._holders, strict=True)
        self.is_any_kept |= any(now > before for now, before in pairs)

    def _count_holders(self) -> list[int]:
        """Count the references to each tensor, and to its allocation, which views and exports hold."""
        return [sys.getrefcount(each) for view in self._views.values() for each in (view, view._allocation)]

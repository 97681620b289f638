"""A request's hold on a slot, which it changes for a longer one whenever that is full."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

from infinirt_transformers.pool import SlotPool
from infinirt_transformers.request import DecodingRequest


class Lease:
    """Holds a slot that grows with the request, since each step takes time to read the whole cache.

    Slots are interchangeable if their `key` is equal. `source` is the length of an encoder's output.
    """

    def __init__(
        self, pool: SlotPool, request: DecodingRequest, source: int | None, key: tuple[Any, ...]
    ) -> None:
        self._pool, self._request, self._source, self._key = pool, request, source, key
        self._filled = request.prompt_length
        self._outgrown: WeakSet[Any] = WeakSet()

    def __enter__(self) -> Lease:
        self.slot = self._pool.take(self._request, self._key)
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.give_back(self.slot, self._request.device)

    def make_room(self) -> Any:
        """Return the slot, with a place for one more token."""
        request, self._filled = self._request, self._filled + 1
        if self._filled > request.cache_length:
            request.lengthen()
            full, longer = self.slot, self._pool.take(request, self._key)
            longer.continue_from(full, request.layers(self._source))
            self._outgrown.add(full.cache)
            self.slot = longer
            self._pool.give_back(full, request.device)
        return self.slot

    def stands_for(self, cache: Any) -> bool:
        """Whether a cache that transformers' loop holds is the slot's, or was."""
        return cache is not None and (cache is self.slot.cache or cache in self._outgrown)

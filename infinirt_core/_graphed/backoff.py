"""Keeps a function that cannot be captured from paying for a try at every call, and counts its calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_LONGEST_PAUSE, _MOST_KEYS, _MOST_REASONS = 64, 1024, 64


class Backoff:
    """After each failure for a key, twice as many calls with that key are plain ones."""

    def __init__(self) -> None:
        # For each key: the plain calls still to make, how many the last pause had, and its reason.
        self._pauses: dict[object, tuple[int, int, str]] = {}

    def last_reason(self, key: object) -> str:
        return self._pauses[key][2] if key in self._pauses else ""

    def begin(self, key: object, reason: str) -> None:
        """The call that failed is the first of the pause."""
        if len(self._pauses) >= _MOST_KEYS:
            self._pauses.clear()
        length = min(2 * self._pauses[key][1], _LONGEST_PAUSE) if key in self._pauses else 1
        self._pauses[key] = length - 1, length, reason

    def take_turn(self, key: object) -> str:
        """Why this call must be a plain one, or nothing if it is time for another try."""
        left, length, reason = self._pauses.get(key, (0, 0, ""))
        if not left:
            return ""
        self._pauses[key] = left - 1, length, reason
        return reason

    def forget(self, key: object) -> None:
        self._pauses.pop(key, None)


class Tally:
    def __init__(self) -> None:
        self.captures, self.seconds = 0, 0.0
        self.reasons: Counter[str] = Counter()

    def count(self, reason: str) -> None:
        """Count a plain call."""
        has_room = reason in self.reasons or len(self.reasons) < _MOST_REASONS
        self.reasons[reason if has_room else "other reasons"] += 1

    @contextmanager
    def timing(self) -> Iterator[None]:
        """The time inside counts once, though these may nest."""
        before, start = self.seconds, perf_counter()
        try:
            yield
        finally:
            self.seconds = before + perf_counter() - start

"""Keeps a function that cannot be captured from paying for a try at every call, and counts why."""

from __future__ import annotations

from collections import Counter

_LONGEST_PAUSE, _MOST_KEYS, _MOST_REASONS = 64, 1024, 64
CHANGES_STATE = "it changes Python state that it reads, or keeps a tensor"
ALIASED = "a tensor that it writes overlaps an argument"


class Pauses:
    """After each failure for a key, twice as many calls with that key are plain ones."""

    def __init__(self) -> None:
        self.plain_calls = 0
        self.reasons: Counter[str] = Counter()
        # For each key: the plain calls still to make, how many the last pause had, and its reason.
        self._pauses: dict[object, tuple[int, int, str]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._pauses

    def begin(self, key: object, reason: str, has_run: bool) -> None:
        """With `has_run`, the call that failed was a plain one, and is the first of the pause."""
        if len(self._pauses) >= _MOST_KEYS:
            self._pauses.clear()
        length = min(2 * self._pauses[key][1], _LONGEST_PAUSE) if key in self._pauses else 1
        self._pauses[key] = length - has_run, length, reason

    def take_turn(self, key: object) -> str:
        """Why this call must be a plain one, or nothing if it is time for another try."""
        left, length, reason = self._pauses.get(key, (0, 0, ""))
        if not left:
            return ""
        self._pauses[key] = left - 1, length, reason
        return reason

    def forget(self, key: object) -> None:
        self._pauses.pop(key, None)

    def count(self, reason: str) -> None:
        """Count a plain call."""
        self.plain_calls += 1
        has_room = reason in self.reasons or len(self.reasons) < _MOST_REASONS
        self.reasons[reason if has_room else "other reasons"] += 1

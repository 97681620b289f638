"""Decides when a call may be a warm-up or a capture, so that such tries take a bounded share of the time."""

from __future__ import annotations

from typing import Any, NamedTuple

# A key's plain calls must take this many times as long as a capture, which needs a warm-up too.
CAPTURE_PRICE = 1.5
# After a failure, plain calls must take this many times as long as the try did.
RETRY_PRICE = 50.0
_LONGEST_PAUSE, _MOST_OWED_SECONDS = 64, 30.0
# After this many tries that lead to no replay, the price of the next one rises.
_PATIENCE = 3
# This many tries in a row count no time, if they may have included one-time set-up.
_FREE_TRIES = 8
_MOST_KEYS, _MOST_STATES = 4096, 64


class _Pause(NamedTuple):
    """A wait after a failure: for `calls` more calls, and until plain calls have taken `end` seconds."""

    calls: int
    end: float
    failures: int
    seconds: float
    reason: Any


class Backoff:
    """Makes plain calls earn each try with their time. A function's first capture is free."""

    def __init__(self) -> None:
        self._pauses: dict[object, _Pause] = {}
        # For each key with no graph, by state: the seconds of its plain calls, and how many were looked up.
        self._earned: dict[object, dict[object, tuple[float, int]]] = {}
        self._plain_seconds = self._pause_end = self._try_seconds = 0.0
        self._failures = self._idle_tries = self._free_tries = self._replays = 0
        self._has_captured = False

    def earn(self, key: object, state: object, seconds: float, skips: int = 0) -> None:
        """Credit a key with a plain call's time, and with that of the next `skips` calls.

        Those are not looked up, so a key that has seldom been seen gets less for them. `key` may be None.
        """
        self._plain_seconds += seconds * (1 + skips)
        if key is not None:
            states = _bounded(self._earned, _MOST_KEYS).setdefault(key, {})
            earned, seen = states.get(state, (0.0, 0))
            _bounded(states, _MOST_STATES)[state] = earned + seconds * (1 + min(skips, seen**2)), seen + 1

    def has_seen(self, key: object, state: object) -> bool:
        return state in self._earned.get(key, ())

    def has_paid(self, key: object, state: object, replays: int) -> bool:
        """Whether a key has earned a try. The price rises while the function's `replays` do not."""
        if replays > self._replays:
            self._idle_tries, self._replays = 0, replays
        if self._plain_seconds < self._pause_end:
            return False
        if not self._has_captured and self._idle_tries < _PATIENCE:
            return True
        doublings = min(max(self._idle_tries - _PATIENCE, 0) / 2, 20)
        earned, _ = self._earned.get(key, {}).get(state, (0.0, 0))
        return bool(earned >= CAPTURE_PRICE * self._try_seconds * 2**doublings)

    def cost_of(self, seconds: float, may_be_set_up: bool) -> float:
        """Return the time that a try is charged. Set-up is free, unless it keeps recurring."""
        self._free_tries += 1 if may_be_set_up else 0
        return 0.0 if may_be_set_up and self._free_tries <= _FREE_TRIES else seconds

    def note_warm_up(self, seconds: float) -> None:
        self._idle_tries += 1
        if not self._has_captured:
            self._try_seconds = seconds

    def note_capture(self, key: object, seconds: float, replays: int) -> None:
        """Note a capture that succeeded. `replays` includes the one that serves the captured call."""
        self._has_captured, self._try_seconds, self._replays = True, seconds, replays
        self._idle_tries += 1
        self._failures, self._free_tries, self._pause_end = 0, 0, 0.0
        self._earned.pop(key, None)

    def last_reason(self, key: object) -> Any:
        return self._pauses[key].reason if key in self._pauses else ""

    def has_lasting_failure(self, key: object) -> bool:
        """Whether a key has failed for more than set-up: twice, or once in a try that was charged."""
        pause = self._pauses.get(key)
        return pause is not None and (pause.failures > 1 or pause.seconds > 0)

    def begin(self, key: object, reason: Any, seconds: float = 0.0) -> None:
        """Pause a key after a failed try of so many seconds. The pause doubles with each failure.

        Once two tries in a row have failed, the other keys pause too.
        """
        failures = self._pauses[key].failures + 1 if key in self._pauses else 1
        self._failures += 1
        length, owed = 1 << min(failures - 1, 30), min(RETRY_PRICE * seconds, _MOST_OWED_SECONDS)
        self._pause_end = self._plain_seconds + (owed if self._failures > 1 else 0.0)
        calls, end = min(length, _LONGEST_PAUSE) - 1, self._plain_seconds + owed * length
        _bounded(self._pauses, _MOST_KEYS)[key] = _Pause(calls, end, failures, seconds, reason)

    def give_up(self, key: object, reason: Any) -> None:
        """Begin the longest pause, for a key whose graph was not worth its replays."""
        self.begin(key, reason, self._try_seconds)
        self._pauses[key] = self._pauses[key]._replace(calls=_LONGEST_PAUSE)

    def take_turn(self, key: object) -> Any:
        """Count a call against its key's pause. Return why it must be plain, or "" if it may be a try."""
        if (pause := self._pauses.get(key)) is None:
            return ""
        if pause.calls:
            self._pauses[key] = pause._replace(calls=pause.calls - 1)
        return pause.reason if pause.calls or self._plain_seconds < pause.end else ""

    def forget(self, key: object) -> None:
        self._pauses.pop(key, None)


def _bounded(table: dict[object, Any], limit: int) -> dict[object, Any]:
    if len(table) > limit:
        table.clear()
    return table

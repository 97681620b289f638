"""Decides when a call may be watched or captured, so that those tries take a bounded share of the time."""

from __future__ import annotations

from typing import Any, NamedTuple

# A key's plain calls must take this many times as long as a capture, which needs a warm-up too.
CAPTURE_PRICE = 1.5
# After a failure, plain calls must take this many times as long as the try did.
RETRY_PRICE = 50.0
_LONGEST_PAUSE, _MOST_OWED_SECONDS = 64, 30.0
# So many tries that lead to no replay cost no more than the first.
_PATIENCE = 3
# So many in a row are free if they may have been of set-up.
_FREE_TRIES = 8
_MOST_KEYS, _MOST_STATES = 4096, 64


class _Pause(NamedTuple):
    """It lasts for `calls` more, and until the function's plain calls have taken `end` seconds."""

    calls: int
    end: float
    failures: int
    seconds: float
    reason: Any


class Backoff:
    """A function's first capture is free."""

    def __init__(self) -> None:
        self._pauses: dict[object, _Pause] = {}
        # For each key with no graph, the seconds of its plain calls in each state, and how many were seen.
        self._earned: dict[object, dict[object, tuple[float, int]]] = {}
        self._plain_seconds = self._pause_end = self._try_seconds = 0.0
        self._failures = self._idle_tries = self._free_tries = self._replays = 0
        self._has_captured = False

    def earn(self, key: object, state: object, seconds: float, skips: int = 0) -> None:
        """Count a plain call's time, and that of those after it which are not looked up.

        `key` is None if the call had none. One that has seldom been seen says little of those others.
        """
        self._plain_seconds += seconds * (1 + skips)
        if key is not None:
            states = _below(self._earned, _MOST_KEYS).setdefault(key, {})
            earned, seen = states.get(state, (0.0, 0))
            _below(states, _MOST_STATES)[state] = earned + seconds * (1 + min(skips, seen**2)), seen + 1

    def has_seen(self, key: object, state: object) -> bool:
        return state in self._earned.get(key, ())

    def has_paid(self, key: object, state: object, replays: int) -> bool:
        """`replays` is the function's count. The price doubles while its tries lead to none."""
        if replays > self._replays:
            self._idle_tries, self._replays = 0, replays
        if self._plain_seconds < self._pause_end:
            return False
        if not self._has_captured and self._idle_tries < _PATIENCE:
            return True
        price = CAPTURE_PRICE * self._try_seconds * 2 ** min(max(self._idle_tries - _PATIENCE, 0) / 2, 20)
        return bool(self._earned.get(key, {}).get(state, (0.0,))[0] >= price)

    def cost_of(self, seconds: float, may_be_set_up: bool) -> float:
        """What a try counts for. Set-up is not repeated, unless each key has its own."""
        self._free_tries += may_be_set_up
        return 0.0 if may_be_set_up and self._free_tries <= _FREE_TRIES else seconds

    def note_warm_up(self, seconds: float) -> None:
        self._idle_tries += 1
        if not self._has_captured:
            self._try_seconds = seconds

    def note_capture(self, key: object, seconds: float, replays: int) -> None:
        """`replays` includes the one that serves the captured call."""
        self._has_captured, self._try_seconds, self._replays = True, seconds, replays
        self._idle_tries += 1
        self._failures, self._free_tries, self._pause_end = 0, 0, 0.0
        self._earned.pop(key, None)

    def last_reason(self, key: object) -> Any:
        return self._pauses[key].reason if key in self._pauses else ""

    def has_lasting_failure(self, key: object) -> bool:
        """A first one that counted no time may be of set-up."""
        pause = self._pauses.get(key)
        return pause is not None and (pause.failures > 1 or pause.seconds > 0)

    def begin(self, key: object, reason: Any, seconds: float = 0.0) -> None:
        """A try of so many seconds has failed. Its call is the first of a pause, which doubles each time.

        Other keys pause too, once two tries in a row have failed.
        """
        failures = self._pauses[key].failures + 1 if key in self._pauses else 1
        self._failures += 1
        length, owed = 1 << min(failures - 1, 30), min(RETRY_PRICE * seconds, _MOST_OWED_SECONDS)
        self._pause_end = self._plain_seconds + owed * (self._failures > 1)
        pause = _Pause(
            min(length, _LONGEST_PAUSE) - 1, self._plain_seconds + owed * length, failures, seconds, reason
        )
        _below(self._pauses, _MOST_KEYS)[key] = pause

    def give_up(self, key: object, reason: Any) -> None:
        """For a key whose graph was not worth its replays."""
        self.begin(key, reason, self._try_seconds)
        self._pauses[key] = self._pauses[key]._replace(calls=_LONGEST_PAUSE)

    def take_turn(self, key: object) -> Any:
        """Why this call must be a plain one, or nothing if it is time for another try."""
        if (pause := self._pauses.get(key)) is None:
            return ""
        if pause.calls:
            self._pauses[key] = pause._replace(calls=pause.calls - 1)
        return pause.reason if pause.calls or self._plain_seconds < pause.end else ""

    def forget(self, key: object) -> None:
        self._pauses.pop(key, None)


def _below(table: dict[object, Any], limit: int) -> dict[object, Any]:
    if len(table) > limit:
        table.clear()
    return table

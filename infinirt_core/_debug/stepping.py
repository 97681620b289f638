"""Takes over the replay that a call makes, to time it or to step through it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from infinirt_core._debug.hooks import observing
from infinirt_core._engine.checks import as_int
from infinirt_core._engine.queue import current_observers
from infinirt_core._graph.replay.segments import Replay
from infinirt_core.plugin.errors import StateError, UnsupportedError
from infinirt_core.plugin.hookspecs import hookimpl

if TYPE_CHECKING:
    from infinirt_core._debug.nans import NanReport
    from infinirt_core._graph.profile import Profile

_Result = TypeVar("_Result")


def profile_call(call: Callable[[], object], runs: int = 5) -> Profile:
    from infinirt_core._debug.profiling import profile

    return _in_place_of_replay(call, partial(profile, runs=as_int(runs, "runs", 1, 1 << 20)))


def find_nan_in_call(call: Callable[[], object]) -> NanReport:
    from infinirt_core._debug.nans import find_nan  # It needs NumPy, which is slow to import.

    return _in_place_of_replay(call, find_nan)


def _in_place_of_replay(call: Callable[[], object], run: Callable[[Replay], _Result]) -> _Result:
    with observing(interceptor := _ReplayTakeover(run)):
        call()
    if not interceptor.results:
        raise StateError(
            "the call replayed no graph: it became part of a capture, or ran eagerly for one of the "
            "function's `stats().reasons`"
        )
    return interceptor.results[0]


class _ReplayTakeover(Generic[_Result]):
    """An observer that calls `run` in place of this thread's first replay."""

    def __init__(self, run: Callable[[Replay], _Result]) -> None:
        self._run = run
        self._thread: int | None = threading.get_ident()
        self.results: list[_Result] = []

    @hookimpl(tryfirst=True)
    def replay(self, replay: Replay) -> Any:
        if threading.get_ident() != self._thread:
            return None
        self._thread = None
        if reason := replay.recording.unreadable_reason:
            raise UnsupportedError(f"the nodes of {replay.recording.name} cannot be told apart: {reason}")
        replay.recording.context.drain_all(inf)
        self.results.append(self._run(replay))
        current_observers().replayed_unseen(recording=replay.recording)
        return True

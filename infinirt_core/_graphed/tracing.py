"""Finds the work that an extension queues outside a graphed function's streams, which a capture would miss.

The driver reports each of its calls. Its callback takes no GIL, since it runs under other libraries' locks.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from infinirt_core._graphed.state.observe import Observation, users_line
from infinirt_core.plugin.errors import Uncapturable, UnsupportedError
from infinirt_core.plugin.records import LEGACY_STREAM, CallRole

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.tracing import (
        MOST_NUMBERS,
        MOST_SEEN,
        SYMBOL_BYTES,
        Form,
        PyThread_get_thread_ident,
        Report,
        Seen,
        _log,
        strncpy,
    )

    from infinirt_core import cython_types as cython
else:
    import cython

TRUST_VARIABLE = "INFINIRT_TRUST_STREAMS"
_LAUNCH = cython.declare(cython.int, CallRole.LAUNCH)
_RECORD = cython.declare(cython.int, CallRole.RECORD)
_WAIT = cython.declare(cython.int, CallRole.WAIT)
# The handles of the legacy and the per-thread default stream, neither of which can join a capture.
_DEFAULT_STREAMS = 0, LEGACY_STREAM, 2
# Each context's stand-in for a caller's stream. Libraries keep memory for each stream, so they are reused.
_stand_ins: dict[tuple[Any, int], int] = {}


def can_trace(device: Any) -> bool:
    """Whether the driver of a `Device`, which may be None, reports its calls, and the user wants that."""
    has_hook = device is not None and "trace_calls" in device._driver.hooks
    return has_hook and os.environ.get(TRUST_VARIABLE, "").strip() in ("", "0")


class Tracer:
    """Traces the driver's calls in one run. Afterwards, `obstacle` names the first that a graph misses."""

    def __init__(self, device: Any, observation: Observation) -> None:
        self._context, self._observation = device._context, observation
        self._tracing: Any = None
        self._stream = self._callers_stream = 0
        self._lines = [users_line()]
        self.obstacle, self.has_collectives = "", False

    @contextmanager
    def open(self, is_plain: bool) -> Iterator[None]:
        """A block round the run. With no tracing, a plain call goes on, and others raise `Uncapturable`."""
        callback: cython.size_t = cython.cast(cython.size_t, cython.cast(cython.p_void, _note))
        with ExitStack() as stack:
            try:
                self._tracing = stack.enter_context(self._context.driver.call("trace_calls", callback))
            except UnsupportedError as error:
                self.obstacle = (
                    f"it calls an extension or a solver, whose streams cannot be checked: {error}. If it "
                    f"uses only the current one, set {TRUST_VARIABLE}=1"
                )
            if is_plain or not self.obstacle:
                yield
        if self.obstacle and not is_plain:
            raise Uncapturable(self.obstacle)

    def follow(self, stream: int) -> None:
        """Name the stream on which the function is to queue its work."""
        self._stream = stream

    def stand_in_for(self, stream: int) -> int:
        """Return a stream to make current in the place of the caller's, so that misplaced work shows."""
        if self._tracing is None:
            return stream
        key = self._context, stream
        self._stream = _stand_ins.get(key) or _stand_ins.setdefault(key, self._tracing.blocking_stream())
        # A blocking stream and the legacy one wait for each other by themselves.
        self._callers_stream = 0 if stream in _DEFAULT_STREAMS[:2] else stream
        return self._stream

    def order(self) -> None:
        """Make the caller's stream and its stand-in wait for each other."""
        if not self._callers_stream:
            return
        driver, event = self._context.driver, self._context.handles.event(False)
        thread: cython.ulong = _log.thread
        _log.thread = 0
        try:
            for first, second in ((self._stream, self._callers_stream), (self._callers_stream, self._stream)):
                driver.record_in_context(event.value, first)
                driver.wait_event(second, event.value)
        finally:
            _log.thread = thread

    def run(self, call: Callable[[], Any]) -> Any:
        observation: Observation = self._observation
        if self._tracing is None:
            return call()
        for number, traced in self._tracing.calls.items():
            if number < MOST_NUMBERS:
                _log.forms[number] = Form(traced.role, traced.stream, traced.is_indirect)
        self.order()
        observation.on_extension = self._before_extension
        _log.pause, _log.turn, _log.count = cython.address(observation.paused_in), 0, 0
        _log.thread = PyThread_get_thread_ident()
        try:
            result = call()
        finally:
            _log.thread, observation.on_extension = 0, None
            self.order()
            self.obstacle = self._first_stray()
        return result

    def _before_extension(self) -> None:
        self._lines.append(users_line())
        _log.turn += 1
        self.order()

    def _first_stray(self) -> str:
        """Name the first call outside the function's streams. A stream joins those by waiting for one."""
        place: cython.Py_ssize_t
        streams, events = {self._stream}, set[int]()
        for place in range(_log.count):
            seen: cython.pointer[Seen] = cython.address(_log.seen[place])
            traced, is_inside, fault = self._tracing.calls[seen.number], seen.stream in streams, ""
            name = cython.cast(bytes, seen.symbol).decode(errors="replace") or traced.name
            if traced.role == CallRole.RECORD:
                (events.add if is_inside else events.discard)(seen.event)
            elif traced.role == CallRole.WAIT and seen.event not in events:
                fault = "waits for an event from outside the call" if is_inside else ""
            elif traced.stream < 0:
                fault = f"calls {name}"
            elif seen.stream in _DEFAULT_STREAMS:
                fault = f"queues {name} on the default stream, and not on the current one"
            elif traced.role == CallRole.WAIT:
                streams.add(seen.stream)
            elif not is_inside:
                fault = f"queues {name} on another stream than the current one"
            if fault and seen.is_programs:
                return f"{self._lines[seen.turn]}: native code {fault}, which no replay would do"
            self.has_collectives |= self._tracing.is_collective(name)
        return f"it makes over {MOST_SEEN - 1:,} calls of the driver" if _log.count == MOST_SEEN else ""


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _note(
    unused: cython.p_void, domain: cython.int, number: cython.uint, report: cython.pointer[Report]
) -> cython.void:
    if _log.thread != PyThread_get_thread_ident() or report.is_exit or number >= MOST_NUMBERS:
        return
    form: Form = _log.forms[number]
    is_programs: cython.bint = _log.pause[0] == cython.NULL
    is_ordering: cython.bint = form.role == _RECORD or form.role == _WAIT
    if not (form.role and (is_programs or is_ordering)) or _log.count == MOST_SEEN:
        return
    seen: cython.pointer[Seen] = cython.address(_log.seen[_log.count])
    words: cython.p_size_t = report.words
    if form.is_indirect:
        words = cython.cast(cython.p_size_t, words[0])
    seen.number, seen.is_programs, seen.turn = number, is_programs, _log.turn
    seen.stream = words[form.stream] if form.stream >= 0 and words != cython.NULL else 0
    seen.event = words[1 - form.stream] if is_ordering else 0
    seen.symbol[0] = 0
    if form.role == _LAUNCH and report.symbol != cython.NULL:
        strncpy(seen.symbol, report.symbol, SYMBOL_BYTES - 1)
    _log.count += 1

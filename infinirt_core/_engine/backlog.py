"""Holds back the calls on a stream while something ahead of them cannot go to the backend yet.

The obstacle is a host function, where the backend has none, or a kernel whose code cannot be loaded now. A
thread for the stream runs it when its turn comes, then passes the later calls on.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf

from infinirt_core._engine.driver import Driver
from infinirt_core.plugin.errors import Error
from infinirt_core.plugin.ops import Op

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _HeldRecord:
    """An event's record that the backend has not seen yet."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.is_awaited = False


class Backlog:
    """One device's held-back calls. `direct` is a twin of `driver` whose calls never come here.

    Methods return 0, as the driver's do. `fail` gets the stream and the error of a passed-on call that fails.
    """

    def __init__(self, driver: Driver, direct: Driver, fail: Callable[[int, Error], None]) -> None:
        self._driver = driver
        self.direct = direct
        self._fail = fail
        self._changed = threading.Condition()
        self._waiting: dict[int, deque[Callable[[], object]]] = {}
        self._records: dict[int, _HeldRecord] = {}

    def host_call(self, function: int, argument: int, stream: int) -> None:
        self.hold_back(stream, partial(self._call, function, argument, stream))

    def hold_back(self, stream: int, action: Callable[[], object]) -> None:
        """Make the stream's later calls wait until `action` has returned."""
        with self._changed:
            self._calls_of(stream).append(action)

    def issue(self, op: Op, stream: int) -> int:
        return self._in_order(stream, partial(self.direct.issue, op, stream))

    def graph_launch(self, executable: int, stream: int) -> int:
        return self._in_order(stream, partial(self.direct.graph_launch, executable, stream))

    def record(self, event: int, stream: int) -> int:
        with self._changed:
            if stream not in self._waiting:
                self._records.pop(event, None)
                return self.direct.record(event, stream)
            self._records[event] = record = _HeldRecord()
            self._waiting[stream].append(partial(self._reach, record, event, stream))
        return 0

    def wait_event(self, stream: int, event: int) -> int:
        with self._changed:
            if event not in self._records:
                # At once, before the event can be recorded again. No host function lies ahead of it.
                return self.direct.wait_event(stream, event)
            self._records[event].is_awaited = True
            self._calls_of(stream).append(self._records[event].reached.wait)
        return 0

    def holds_event(self, event: int) -> bool:
        return event in self._records

    def holds_stream(self, stream: int) -> bool:
        return stream in self._waiting

    def await_stream(self, stream: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: stream not in self._waiting)

    def _in_order(self, stream: int, action: Callable[[], int]) -> int:
        with self._changed:
            if stream in self._waiting:
                self._waiting[stream].append(action)
                return 0
        return action()

    def _calls_of(self, stream: int) -> deque[Callable[[], object]]:
        if stream not in self._waiting:
            threading.Thread(target=self._serve, args=[stream], name="infinirt-backlog", daemon=True).start()
            self._waiting[stream] = deque()
            self._driver.backlog = self
        return self._waiting[stream]

    def _serve(self, stream: int) -> None:
        while action := self._take(stream):
            try:
                action()
            except Error as failure:
                self._fail(stream, failure)

    def _take(self, stream: int) -> Callable[[], object] | None:
        with self._changed:
            if self._waiting[stream]:
                return self._waiting[stream].popleft()
            del self._waiting[stream]
            if not self._waiting:
                self._driver.backlog = None
            self._changed.notify_all()
            return None

    def _call(self, function: int, argument: int, stream: int) -> None:
        self._await_device(stream)
        _HostFunction(function)(argument)

    def _reach(self, record: _HeldRecord, event: int, stream: int) -> None:
        try:
            with self._changed:
                if self._records.get(event) is record:
                    try:
                        self.direct.record(event, stream)
                    finally:
                        del self._records[event]
            if record.is_awaited:
                self._await_device(stream)
        finally:
            record.reached.set()

    def _await_device(self, stream: int) -> None:
        if not self.direct.stream_done(stream):
            fence = self.direct.call("event_create", False)
            try:
                self.direct.record(fence, stream)
                self.direct.await_event(fence, inf)
            finally:
                self.direct.call("event_destroy", fence)

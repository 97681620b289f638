"""Host functions for a backend that has none.

Work that is queued behind one waits here. A thread for its stream runs the function once the device has
caught up, then passes that work on. With no function pending, calls go straight to the backend again.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from infinirt_core.plugin.errors import Error
from infinirt_core.plugin.ops import Op

if TYPE_CHECKING:
    from infinirt_core.device.driver import Driver

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Record:
    """An event's record that the backend has not seen yet."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.is_awaited = False


class Backlog:
    """`direct` is a twin of `driver` whose calls never come here. Methods return 0, as the driver's do."""

    def __init__(self, driver: Driver, direct: Driver) -> None:
        self._driver = driver
        self._direct = direct
        self._changed = threading.Condition()
        self._lanes: dict[int, deque[Callable[[], object]]] = {}
        self._records: dict[int, _Record] = {}

    def host_call(self, function: int, argument: int, stream: int) -> None:
        with self._changed:
            self._lane(stream).append(partial(self._call, function, argument, stream))

    def issue(self, op: Op, stream: int) -> int:
        return self._in_order(stream, partial(self._direct.issue, op, stream))

    def graph_launch(self, executable: int, stream: int) -> int:
        return self._in_order(stream, partial(self._direct.graph_launch, executable, stream))

    def record(self, event: int, stream: int) -> int:
        with self._changed:
            if stream not in self._lanes:
                self._records.pop(event, None)
                return self._direct.record(event, stream)
            self._records[event] = record = _Record()
            self._lanes[stream].append(partial(self._reach, record, event, stream))
        return 0

    def wait_event(self, stream: int, event: int) -> int:
        with self._changed:
            if event not in self._records:
                # At once, before the event can be recorded again. No host function lies ahead of it.
                return self._direct.wait_event(stream, event)
            self._records[event].is_awaited = True
            self._lane(stream).append(self._records[event].reached.wait)
        return 0

    def holds_event(self, event: int) -> bool:
        return event in self._records

    def holds_stream(self, stream: int) -> bool:
        return stream in self._lanes

    def await_stream(self, stream: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: stream not in self._lanes)

    def _in_order(self, stream: int, action: Callable[[], int]) -> int:
        with self._changed:
            if stream in self._lanes:
                self._lanes[stream].append(action)
                return 0
        return action()

    def _lane(self, stream: int) -> deque[Callable[[], object]]:
        if stream not in self._lanes:
            threading.Thread(target=self._serve, args=[stream], name="infinirt-backlog", daemon=True).start()
            self._lanes[stream] = deque()
            self._driver.backlog = self
        return self._lanes[stream]

    def _serve(self, stream: int) -> None:
        while action := self._take(stream):
            try:
                action()
            except Error as failure:
                self._driver.defer(failure)

    def _take(self, stream: int) -> Callable[[], object] | None:
        with self._changed:
            if self._lanes[stream]:
                return self._lanes[stream].popleft()
            del self._lanes[stream]
            if not self._lanes:
                self._driver.backlog = None
            self._changed.notify_all()
            return None

    def _call(self, function: int, argument: int, stream: int) -> None:
        self._await_device(stream)
        _HostFunction(function)(argument)

    def _reach(self, record: _Record, event: int, stream: int) -> None:
        try:
            with self._changed:
                if self._records.get(event) is record:
                    try:
                        self._direct.record(event, stream)
                    finally:
                        del self._records[event]
            if record.is_awaited:
                self._await_device(stream)
        finally:
            record.reached.set()

    def _await_device(self, stream: int) -> None:
        if not self._direct.stream_done(stream):
            fence = self._driver.own("event_destroy", self._direct.call("event_create", False))
            self._direct.record(fence.value, stream)
            self._direct.await_event(fence.value, inf)

"""A device's native handles: owned while something uses them, then destroyed at a safe moment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import RELAXED_CAPTURE

from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Handle

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.lifetimes import new_handle

MOST_SPARE_STREAMS = cython.declare(cython.Py_ssize_t, 64)


class Handles:
    """A device's spare and dropped handles. It lives for ever, since each `Handle` points to its lists."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.spare_events: list[int] = []
        self.spare_streams: list[int] = []
        self.to_destroy: list[tuple[str, object]] = []
        self.to_destroy_when_idle: list[tuple[str, object]] = []
        self.is_destroying = False

    def own(self, destroy: str, value: cython.size_t) -> Handle:
        """Wrap a handle, so that the hook `destroy` gets it once nothing uses it."""
        return new_handle(value, self.to_destroy, (destroy, value))

    def own_until_idle(self, destroy: str, value: object) -> Handle:
        """As `own`, for what a driver destroys only after waiting for the whole device.

        With no hook in `destroy`, the value is just dropped then.
        """
        return new_handle(0, self.to_destroy_when_idle, (destroy, value))

    def event(self, timing: cython.bint) -> Handle:
        if timing:
            return self.own("event_destroy", self.driver.call("event_create", True))
        event = self.spare_events.pop() if self.spare_events else self.driver.call("event_create", False)
        return new_handle(event, self.spare_events, event)

    def stream(self, high_priority: cython.bint) -> Handle:
        if high_priority:
            return self.own("stream_destroy", self.driver.call("stream_create", True))
        stream = self.spare_streams.pop() if self.spare_streams else self.driver.call("stream_create", False)
        return new_handle(stream, self.spare_streams, stream)

    def destroy_dropped(self) -> cython.int:
        """Work through `to_destroy`, oldest first, unless a thread is doing so.

        An executable must go before its graph, and a driver's graphs are not safe for two threads at once.
        """
        while len(self.spare_streams) > MOST_SPARE_STREAMS:
            self.to_destroy.append(("stream_destroy", self.spare_streams.pop(0)))
        while self.to_destroy and not self.is_destroying:
            self.is_destroying, batch = True, self.to_destroy[::-1]
            del self.to_destroy[: len(batch)]  # Destructors may have added more.
            try:
                self.destroy(batch)
            finally:
                self.to_destroy[:0], self.is_destroying = batch[::-1], False
        return 0

    def destroy(self, pending: list[Any]) -> cython.int:
        """Empty a list from its end. Other threads and destructors may be using it too."""
        if not pending:
            return 0
        # These calls, and those of other libraries' destructors, could spoil a capture that is unknown to us.
        mode: cython.int = self.driver.swap_capture_mode(RELAXED_CAPTURE)
        try:
            while pending:
                hook, value = pending.pop()
                if hook:
                    self.driver.destroy(hook, value)
                value = None
        finally:
            self.driver.swap_capture_mode(mode)
        return 0

    def destroy_spares(self) -> None:
        for hook, spares in (("stream_destroy", self.spare_streams), ("event_destroy", self.spare_events)):
            while spares:
                self.driver.destroy(hook, spares.pop())

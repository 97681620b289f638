"""Shows a watch PyTorch's events, and its waits for the whole device. Neither goes through the dispatcher."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic, sleep
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.arrays import watches
from infinirt_core.plugin.patching import replacing

# Held by a graphed function's capture, and by a wait for the whole device, which the driver refuses then.
_whole_device = threading.RLock()
# A wait for that lock is bounded, since its holder may be waiting for this thread.
_LONGEST_WAIT = 10.0


class RecordedEvents:
    """The events that a graphed call records. Another stream joins the call's by waiting for one of them."""

    def __init__(self, stream: int) -> None:
        self.streams = {stream}
        # PyTorch 2.11 does not clear the weak references to an event.
        self._recorded: dict[Any, None] = {}

    def note_record(self, event: Any, stream: int) -> str:
        """Note a record, and return the obstacle to a replay, or "". `note_wait` does so for a wait."""
        self._recorded[event] = None
        return "" if stream in self.streams else "it records an event on a stream outside the capture"

    def note_wait(self, event: Any, stream: int) -> str:
        self.streams.add(stream)
        return "" if event in self._recorded else "it waits for an event that it has not recorded itself"

    def is_unused(self) -> bool:
        return not self._recorded

    def record_again(self) -> list[Any]:
        """Record and return the events that the program still has, since a captured record is unusable."""
        events: list[Any] = [object(), *self._recorded]
        self._recorded.clear()
        unshared, *counts = map(sys.getrefcount, events)
        events = [event for event, count in zip(events[1:], counts, strict=True) if count > unshared]
        for event in events:
            event.record()
        return events


def measures_time(event: Any) -> bool:
    """Whether a recorded event has timing, which PyTorch shows only by refusing `elapsed_time`."""
    try:
        event.elapsed_time(event)
    except ValueError:
        return False
    except RuntimeError as error:
        return "completed" in str(error)
    return True


@contextmanager
def showing_events() -> Iterator[None]:
    event_class = accelerator().module.Event
    with (
        replacing(event_class, "record", partial(_shown, RecordedEvents.note_record)),
        replacing(event_class, "wait", partial(_shown, RecordedEvents.note_wait)),
    ):
        yield


def _shown(note: Callable[[RecordedEvents, Any, int], str], original: Any) -> Any:
    def call(event: Any, stream: Any = None) -> Any:
        run, theirs = partial(original, event, stream), accelerator()
        watch = watches.active[-1] if watches.active else None
        if watch is None or watch.events is None or not (watch.is_watching and compat.mode_count()):
            return run()
        with theirs.module.stream(stream):
            obstacle = note(watch.events, event, theirs.current_handle(theirs.current_index()))
        return watch.decline(obstacle, run) if obstacle else run()

    compat.hide_from_compiler(call.__code__)
    return call


@contextmanager
def holding_back_device_waits() -> Iterator[None]:
    """A block round a capture, in which other threads' `synchronize()` waits, and so cannot spoil it."""
    with ExitStack() as stack:
        stack.enter_context(_device_to_itself())
        for name in compat.DEVICE_WAITS:
            stack.enter_context(replacing(compat.NATIVES, name, _held_back))
        # A thread may have called the original already.
        waits = accelerator().module.synchronize.__code__, torch.accelerator.synchronize.__code__
        deadline = monotonic() + _LONGEST_WAIT
        while any(each.f_code in waits for each in sys._current_frames().values()) and monotonic() < deadline:
            sleep(1e-4)
        yield


@contextmanager
def _device_to_itself() -> Iterator[None]:
    is_held = _whole_device.acquire(timeout=_LONGEST_WAIT)
    try:
        yield
    finally:
        if is_held:
            _whole_device.release()


def _held_back(original: Any) -> Any:
    def synchronize(*args: Any) -> Any:
        if watches.active and watches.active[-1].is_watching and accelerator().is_capturing():
            return watches.active[-1].decline("it waits for the device", partial(original, *args))
        with _device_to_itself():
            return original(*args)

    return synchronize

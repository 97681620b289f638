"""The captures that are open in the process, and what they forbid the calling thread to do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Owner

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

_captures: list[OpenCapture] = []


class OpenCapture(Protocol):
    """What the layers below graphs need of a capture, which is also a `WorkSink`."""

    origin: Any  # The queue that began it.

    def expose(self, queue: Any) -> None:
        """Note that another library can now queue work on one of its streams."""

    def keep(self, owner: Owner) -> None:
        """Make the graph hold something that another library's work in it may use."""

    def before_allocation(self) -> Any:
        """Give up dead temporaries' memory, and return the scope of what is allocated next."""

    def watch_upload(self, array: Any) -> None:
        """Note a host array that each replay will read, so that a change before the end is an error."""

    def uses(self, owner: Owner) -> bool:
        """Say whether recorded work uses `owner`."""

    def is_on_this_thread(self) -> bool:
        """Say whether the calling thread began the capture."""

    def restricts_this_thread(self) -> bool:
        """Say whether the calling thread must keep to the capture's streams."""

    def forbid(self, action: str) -> NoReturn:
        """Spoil the capture, and raise."""


def capture_on_this_thread(driver: Driver) -> Any:
    """The innermost capture that this thread has begun on the device, or None."""
    if _captures:
        for capture in _captures[::-1]:
            if capture.origin.driver is driver and capture.is_on_this_thread():
                return capture
    return None


def active_captures() -> list[OpenCapture]:
    return _captures


def admit_outside_captures(action: str) -> cython.int:
    """Raise if a capture forbids this thread to act on the device outside it."""
    if _captures:
        for capture in tuple(_captures):
            if capture.restricts_this_thread():
                capture.forbid(action)
    return 0

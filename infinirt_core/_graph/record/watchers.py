"""How a capture learns what another library does while it lasts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from infinirt_core._graph.record.declared import Span
from infinirt_core._graph.recording import Recording


class UncapturedWork(BaseException):
    """A graphed function was about to do work that no replay would repeat. The step must not catch this."""


class Watcher(Protocol):
    """A library plugin's part in one capture. It refuses the library's work that no replay would repeat."""

    def begin(self) -> None:
        """Begin to watch the capturing thread."""

    def begin_native(self) -> bool:
        """The library may now queue work on the capture. Say whether this began the backend's capture."""

    def end_native(self, recording: Recording | None) -> Sequence[Span]:
        """The backend's capture is over. Give a recording what its replays need, and describe the work."""

    def end(self) -> None:
        """Stop watching. It may be called again, or from another thread."""

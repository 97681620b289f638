"""What went wrong in a stream's queued work, kept until the program has learnt of it."""

from __future__ import annotations

from copy import copy
from weakref import WeakSet

from infinirt_core.plugin.errors import Error

_MOST_NAMED = 4


class Failure:
    """A stream's first error since its last wait, and those that followed it.

    `point` counts the stream's calls up to the one that failed. `is_reported` is set once some other wait has
    raised the error; the stream's own wait still does. Waits for calls past `last_point` do not, since the
    program knew of the error when it made those.
    """

    def __init__(self, error: Error, point: int, is_reported: bool) -> None:
        self.point = point
        self.last_point = 1 << 63
        self.is_reported = is_reported
        # Only a copy is kept. A traceback would keep the stream alive, and the stream keeps this.
        self._error = _without_traceback(error)
        self._instances = WeakSet([error])
        self._message = str(error)
        self._later: list[str] = []
        self._later_count = 0

    def error(self) -> Error:
        """A new instance, to raise."""
        self._instances.add(error := _without_traceback(self._error))
        return error

    def includes(self, error: BaseException) -> bool:
        return error in self._instances

    def add(self, later: Error) -> None:
        """Name a later error in the message of the first, which is the likelier cause."""
        self._instances.add(later)
        self._later_count += 1
        if len(self._later) < _MOST_NAMED:
            self._later.append(str(later))
        named = "; ".join(self._later)
        self._error.args = (f"{self._message}; then {self._later_count} more failed: {named}",)


def _without_traceback(error: Error) -> Error:
    twin = copy(error)
    twin.__cause__ = error.__cause__
    return twin

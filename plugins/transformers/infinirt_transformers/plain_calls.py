"""The account of a model's calls that no graphed function has seen."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections import Counter

import infinirt_core as rt

_LIBRARIES = ("infinirt_core.", "infinirt_transformers.", "peft.", "torch.", "transformers.")


class EagerAccount:
    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._told: set[str] = set()
        self._reasons: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count(self, reason: str, calls: int = 1) -> None:
        with self._lock:
            self._reasons[reason] += calls

    def refuse(self, reason: str, is_quiet: bool = False) -> None:
        """Warn once that a whole request is about to run eagerly, or raise if the model is strict."""
        message = f"generate runs eagerly: {reason}"
        if self._is_strict:
            raise rt.StateError(message)
        if not is_quiet:
            self.warn_once(message)

    def warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, rt.EagerWarning, stacklevel=_users_level())

    def reasons(self) -> Counter[str]:
        with self._lock:
            return self._reasons.copy()


def _users_level() -> int:
    frame, level = inspect.currentframe(), 0
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    return level

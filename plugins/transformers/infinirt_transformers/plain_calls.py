"""The account of a model's calls that no graphed function has seen."""

from __future__ import annotations

import threading
from collections import Counter


class PlainCalls:
    def __init__(self) -> None:
        self._reasons: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count(self, reason: str) -> None:
        with self._lock:
            self._reasons[reason] += 1

    def reasons(self) -> Counter[str]:
        with self._lock:
            return self._reasons.copy()

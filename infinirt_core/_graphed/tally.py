"""Counts a graphed function's captures, and knows whether it may make more."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from infinirt_core._graphed.buckets import Fit


class Tally:
    def __init__(self) -> None:
        self.captures, self.seconds, self.is_frozen = 0, 0.0, False

    @contextmanager
    def timing(self) -> Iterator[None]:
        """The time inside counts once, though these may nest."""
        before, start = self.seconds, perf_counter()
        try:
            yield
        finally:
            self.seconds = before + perf_counter() - start

    def refusal(self, fit: Fit) -> str:
        """Why a call that has found no graph may not have one, or nothing."""
        if not self.is_frozen:
            return ""
        bucket = f" in the bucket for {fit.dimensions.describe(fit.bucket)}" if fit.bucket else ""
        return f"it is frozen, and no graph{bucket} is for these arguments and this state"

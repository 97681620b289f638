"""Stands in for the fill hook where a backend has none."""

from __future__ import annotations

from infinirt_core._engine.driver import Driver
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region, new_region
from infinirt_core.plugin.ops import CopyOp
from infinirt_core.plugin.records import MemcpyKind

_PATTERN_BYTES = 16 << 10


class PatternFill:
    """Uploads a run of the byte, and doubles it on the device until the range is full."""

    def __init__(self, pinned: Allocator) -> None:
        driver = pinned.context.driver
        # A twin with no backlog: a fill that gets here has had its turn.
        self._driver = Driver(driver.name, driver.hooks, driver.calls)
        self._pinned = pinned
        self._patterns: dict[int, Region] = {}

    def __call__(self, dst: int, byte: int, nbytes: int, stream: int) -> None:
        if byte not in self._patterns:
            pattern = new_region(self._pinned, _PATTERN_BYTES)
            pattern._bytes()[:] = bytes([byte]) * _PATTERN_BYTES
            self._patterns.setdefault(byte, pattern)
        done = min(nbytes, _PATTERN_BYTES)
        self._driver.issue(CopyOp(dst, self._patterns[byte].ptr, done, MemcpyKind.HOST_TO_DEVICE), stream)
        while done < nbytes:
            step = min(done, nbytes - done)
            self._driver.issue(CopyOp(dst + done, dst, step, MemcpyKind.DEVICE_TO_DEVICE), stream)
            done += step

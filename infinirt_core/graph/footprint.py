"""The addresses that some work touches, for quick questions about overlap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.infinirt_core.device.memory import Region

from infinirt_core.device.work import WRITE, Touch

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.graph.footprint import Address, Span

    from infinirt_core import cython_types as cython
else:
    import cython


class _Ranges:
    """Sorted by their starts. Each `high` is the highest end so far."""

    def __init__(self, ranges: set[tuple[int, int]]) -> None:
        self.spans = cython.cast(cython.pointer[Span], PyMem_Calloc(len(ranges) + 1, cython.sizeof(Span)))
        if self.spans == cython.NULL:
            raise MemoryError
        self.count = highest = 0
        for low, high in sorted(ranges):
            highest = max(highest, high)
            self.spans[self.count].low, self.spans[self.count].high = low, highest
            self.count += 1

    def __dealloc__(self) -> None:
        PyMem_Free(self.spans)

    def meets(self, low: Address, high: Address) -> cython.bint:
        first: cython.Py_ssize_t = 0
        end: cython.Py_ssize_t = self.count
        while first < end:
            middle: cython.Py_ssize_t = (first + end) >> 1
            if self.spans[middle].low < high:
                first = middle + 1
            else:
                end = middle
        return bool(first > 0 and self.spans[first - 1].high > low)


class Footprint:
    def __init__(self, touches: Iterable[Touch]) -> None:
        in_memory = [touch for touch in touches if touch.low >= 0]
        self.touched = _Ranges({(touch.low, touch.high) for touch in in_memory})
        self.written = _Ranges({(touch.low, touch.high) for touch in in_memory if touch.mode & WRITE})

    def is_written(self, low: Address, high: Address) -> cython.bint:
        return self.written.meets(low, high)

    def conflicts(self, regions: list[Any], writes: list[Any]) -> cython.bint:
        """Whether any of the regions overlaps the footprint or another of them, with a write."""
        place: cython.Py_ssize_t
        other: cython.Py_ssize_t
        for place in range(len(regions)):
            region: Region = regions[place]
            if not writes[place]:
                if self.written.meets(region._low, region._high):
                    return True
                continue
            if self.touched.meets(region._low, region._high):
                return True
            for other in range(len(regions)):
                rival: Region = regions[other]
                if other != place and rival._low < region._high and region._low < rival._high:
                    return True
        return False

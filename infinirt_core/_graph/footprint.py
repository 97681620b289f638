"""The addresses that some work touches, for quick questions about overlap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free, qsort

from infinirt_core._engine.work import ByteAccess
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.footprint import Span

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import WRITE, access_high, access_low, touches_memory
    from infinirt_core._memory.region import high_of, low_of


class _Ranges:
    def __init__(self, accesses: list[Any], only_writes: cython.bint) -> None:
        access: ByteAccess
        place: cython.Py_ssize_t
        self.spans = cython.cast(cython.pointer[Span], zeroed(len(accesses), cython.sizeof(Span)))
        self.count = 0
        for access in accesses:
            if touches_memory(access) and (access.mode & WRITE or not only_writes):
                self.spans[self.count] = Span(access_low(access), access_high(access))
                self.count += 1
        qsort(self.spans, self.count, cython.sizeof(Span), _compare_starts)
        for place in range(1, self.count):
            self.spans[place].high = max(self.spans[place].high, self.spans[place - 1].high)

    def __dealloc__(self) -> None:
        free(self.spans)

    def meets(self, low: cython.size_t, high: cython.size_t) -> cython.bint:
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
    def __init__(self, accesses: Iterable[ByteAccess]) -> None:
        access: ByteAccess
        listed: list[Any] = list(accesses)
        self.written_symbols: set[object] = set()
        for access in listed:
            if access.symbol is not None and access.mode & WRITE and not touches_memory(access):
                self.written_symbols.add(access.symbol)
        self.touched, self.written = _Ranges(listed, False), _Ranges(listed, True)

    def is_written(self, access: ByteAccess) -> cython.bint:
        if access.symbol is not None:
            return access.symbol in self.written_symbols
        return self.written.meets(access_low(access), access_high(access))

    def conflicts(self, users: list[Any], writes: list[Any]) -> cython.bint:
        """Whether any of some accesses or regions overlaps the footprint or another of them, with a write."""
        place: cython.Py_ssize_t
        other: cython.Py_ssize_t
        for place in range(len(users)):
            span: Span = _span_of(users[place])
            if (self.touched if writes[place] else self.written).meets(span.low, span.high):
                return True
            if not writes[place]:
                continue
            for other in range(len(users)):
                rival: Span = _span_of(users[other])
                if other != place and rival.low < span.high and span.low < rival.high:
                    return True
        return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compare_starts(first: cython.p_const_void, second: cython.p_const_void) -> cython.int:
    start: cython.size_t = cython.cast(cython.pointer[Span], first).low
    other: cython.size_t = cython.cast(cython.pointer[Span], second).low
    return (start > other) - (start < other)


@cython.cfunc
@cython.exceptval(check=False)
def _span_of(user: object) -> Span:
    if type(user) is ByteAccess:
        return Span(access_low(cython.cast(ByteAccess, user)), access_high(cython.cast(ByteAccess, user)))
    return Span(low_of(cython.cast(Region, user)), high_of(cython.cast(Region, user)))

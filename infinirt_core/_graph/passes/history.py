"""Who last wrote each byte, and who has read it since. Addresses alone decide, so aliases are seen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free, qsort

from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core._graph.passes.plan import PlannedStep

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.passes.history import Bound, memrchr

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import WRITE, access_high, access_low, touches_memory

# An access that would bring more edges than this becomes a point that later ones meet at. That costs
# one level of depth, and keeps the number of edges in proportion to the number of nodes.
FAN_LIMIT = cython.declare(cython.Py_ssize_t, 8)
GROUP_BITS = cython.declare(cython.int, 6)


class History:
    """The address space in segments. Addresses are replaced by their ranks among the works' bounds."""

    def __init__(self, works: list[Any]) -> None:
        work: Work
        access: ByteAccess
        count: cython.size_t = 0
        for work in works:
            count += 2 * len(work.accesses)
        self.mask = 1
        while self.mask < count + count // 2:
            self.mask = 2 * self.mask + 1
        self.bounds = cython.cast(cython.pointer[Bound], zeroed(self.mask, cython.sizeof(Bound)))
        self.symbols: dict[object, int] = {}
        # `ends` first holds the addresses, for sorting.
        self.ends = cython.cast(
            cython.pointer[cython.Py_ssize_t], zeroed(count + 2, cython.sizeof(cython.size_t))
        )
        ranks: cython.Py_ssize_t = 0
        side: cython.int
        for work in works:
            for access in work.accesses:
                if access.symbol is not None and access.mode:
                    self.symbols[access.symbol] = 0
                for side in range(2 if touches_memory(access) else 0):
                    address: cython.size_t = access_high(access) if side else access_low(access)
                    if (bound := self.bound(address)).rank == 0:
                        bound.address, bound.rank = address, 1
                        self.ends[ranks] = address
                        ranks += 1
        qsort(self.ends, ranks, cython.sizeof(cython.size_t), _compare)
        rank: cython.Py_ssize_t
        for rank in range(ranks):
            self.bound(self.ends[rank]).rank = rank + 1
        for symbol in list(self.symbols):
            ranks += 1
            self.symbols[symbol] = ranks
        size: cython.Py_ssize_t = ranks + 3
        self.starts = cython.cast(cython.p_char, zeroed(size + (1 << GROUP_BITS), 1))
        self.starts_in_group = cython.cast(cython.p_char, zeroed(size >> GROUP_BITS, 1))
        self.writers: list[Any] = [None] * size
        self.readers: list[Any] = [None] * size
        self.set_start(0, 1)
        self.ends[0] = size - 1
        self.found: list[PlannedStep] = []

    def __dealloc__(self) -> None:
        free(self.bounds)
        free(self.starts)
        free(self.starts_in_group)
        free(self.ends)

    def bound(self, address: cython.size_t) -> cython.pointer[Bound]:
        """The address's entry, or the empty one where it belongs."""
        place: cython.size_t = (address * cython.cast(cython.size_t, 0x1E3779B97F4A7C15) >> 32) & self.mask
        while self.bounds[place].rank and self.bounds[place].address != address:
            place = (place + 1) & self.mask
        entry: cython.pointer[Bound] = self.bounds + place
        return entry

    def add(self, step: PlannedStep, work: Work, free_from: cython.Py_ssize_t) -> tuple[Any, ...]:
        """Record a step's accesses, and return the earlier steps that they conflict with."""
        access: ByteAccess
        self.free_from = free_from
        step.scratch = step.first + 1
        for access in work.accesses:
            if touches_memory(access):
                first, end = self.bound(access_low(access)).rank, self.bound(access_high(access)).rank
                self.access(step, first, end, access.mode & WRITE != 0)
            elif access.symbol is not None and access.mode:
                rank: cython.Py_ssize_t = self.symbols[access.symbol]
                self.access(step, rank, rank + 1, access.mode & WRITE != 0)
        found = tuple(self.found)
        del self.found[:]
        return found

    def access(
        self, step: PlannedStep, first: cython.Py_ssize_t, end: cython.Py_ssize_t, writes: cython.bint
    ) -> cython.int:
        segment: cython.Py_ssize_t
        if not self.starts[first] and not self.split(segment := self.segment_at(first), first):
            first = segment
        if not self.starts[end] and not self.split(segment := self.segment_at(end), end):
            end = self.ends[segment]
        count: cython.Py_ssize_t = 0
        segment = first
        while segment < end and not writes:
            segment, count = self.ends[segment], count + 1
            writes = count > FAN_LIMIT
        segment = first
        while segment < end:
            readers: list[Any] | None = self.readers[segment]
            if self.writers[segment] is not None:
                self.follow(step, self.writers[segment])
            if writes:
                for reader in readers or ():
                    self.follow(step, reader)
                self.readers[segment] = self.writers[segment] = None
                self.set_start(segment, 0)
            elif readers is None:
                self.readers[segment] = [step]
            else:
                readers.append(step)
            segment = self.ends[segment]
        if writes:
            self.set_start(first, 1)
            self.writers[first], self.ends[first] = step, end
        return 0

    def follow(self, step: PlannedStep, earlier: PlannedStep) -> cython.int:
        """An earlier step's `scratch` names the last step that has found it."""
        if earlier.first >= self.free_from and earlier.scratch != step.scratch:
            earlier.scratch = step.scratch
            self.found.append(earlier)
        return 0

    def segment_at(self, rank: cython.Py_ssize_t) -> cython.Py_ssize_t:
        group: cython.Py_ssize_t = rank >> GROUP_BITS
        found: cython.p_void = memrchr(self.starts + (group << GROUP_BITS), 1, rank - (group << GROUP_BITS))
        if found == cython.NULL:
            group = cython.cast(cython.p_char, memrchr(self.starts_in_group, 1, group)) - self.starts_in_group
            found = memrchr(self.starts + (group << GROUP_BITS), 1, 1 << GROUP_BITS)
        segment: cython.Py_ssize_t = cython.cast(cython.p_char, found) - self.starts
        return segment

    def split(self, segment: cython.Py_ssize_t, rank: cython.Py_ssize_t) -> cython.bint:
        """Start a segment at `rank`, unless the one there has too many readers to copy."""
        readers: list[Any] | None = self.readers[segment]
        if readers is not None and len(readers) > FAN_LIMIT:
            return False
        self.set_start(rank, 1)
        self.writers[rank], self.readers[rank] = (
            self.writers[segment],
            None if readers is None else readers[:],
        )
        self.ends[rank], self.ends[segment] = self.ends[segment], rank
        return True

    def set_start(self, rank: cython.Py_ssize_t, is_start: cython.char) -> None:
        self.starts[rank] = is_start
        group: cython.Py_ssize_t = rank >> GROUP_BITS
        self.starts_in_group[group] = is_start or (
            memrchr(self.starts + (group << GROUP_BITS), 1, 1 << GROUP_BITS) != cython.NULL
        )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compare(first: cython.p_const_void, second: cython.p_const_void) -> cython.int:
    left: cython.size_t = cython.cast(cython.pointer[cython.size_t], first)[0]
    right: cython.size_t = cython.cast(cython.pointer[cython.size_t], second)[0]
    return (left > right) - (left < right)

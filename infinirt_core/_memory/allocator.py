"""The caching allocator.

A block comes back when no view, queued work or graph holds it, so a free block is safe on any stream. It goes
onto the shelf for its size, and from there, when another size runs out, back into its segment.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.mem import PyMem_Realloc
from cython.cimports.cpython.ref import Py_INCREF

from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Resource
from infinirt_core._memory.ranges import FreeRanges
from infinirt_core.plugin._host_memory import usable_host_bytes
from infinirt_core.plugin.errors import OutOfMemoryError

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._memory.allocator import SMALL_CLASSES, SMALLEST_STEP

    from infinirt_core import cython_types as cython
else:
    import cython

LARGEST_STEP = cython.declare(cython.size_t, 2 << 20)
SMALL_BYTES = cython.declare(cython.size_t, 1 << 20)
# Pinning is slow, so small pinned blocks are cut from segments of this size.
PINNED_SEGMENT_BYTES = cython.declare(cython.size_t, 2 << 20)
SPARE_BLOCKS = cython.declare(cython.size_t, 64)
SPARE_BYTES = cython.declare(cython.size_t, 4 << 20)
# Small blocks are left on their shelves until the cache is this large.
SMALL_CACHE_BYTES = cython.declare(cython.size_t, 16 << 20)
QUARANTINE_BYTES = cython.declare(cython.size_t, 64 << 20)
MOST_SEARCHED = cython.declare(cython.Py_ssize_t, 64)
# Each drops a cache of a context that is out of memory, and says whether there was anything in it.
last_resorts: list[Callable[[Context], bool]] = []


class Shelf:
    """The free blocks of one size. It has room for all of that size, so giving one back cannot fail."""

    def __init__(self, size: cython.size_t) -> None:
        self.size = size
        self.count = self.blocks = 0
        self.abandoned: dict[int, int] = {}

    def make_room(self) -> cython.int:
        if self.blocks & (self.blocks - 1) == 0:  # The room doubles at each power of two.
            grown = PyMem_Realloc(self.addresses, 2 * (self.blocks + 1) * cython.sizeof(cython.size_t))
            if grown == cython.NULL:
                raise MemoryError
            self.addresses: cython.pointer[cython.size_t] = cython.cast(cython.pointer[cython.size_t], grown)
        self.blocks += 1
        return 0

    def put(self, address: cython.size_t) -> None:
        self.addresses[self.count] = address
        self.count += 1

    def pop(self) -> cython.size_t:
        self.count -= 1
        address: cython.size_t = self.addresses[self.count]
        return address


class Block(Resource):
    """Memory that goes back to its allocator when the last reference to this is dropped."""

    if not cython.compiled:
        allocator: cython.p_void
        shelf: cython.p_void
        address: int
        size: int
        is_exported: bool
        graphs: int

    def abandon(self, may_lend: cython.bint) -> cython.int:
        """Note that only queued work holds it now. With `may_lend`, that work's queue may have it again."""
        self.is_abandoned = True
        cython.cast(Allocator, self.allocator).draining += self.size
        if may_lend and self.holder > 0:
            pointer: cython.size_t = cython.cast(cython.size_t, cython.cast(cython.p_void, self))
            cython.cast(Shelf, self.shelf).abandoned[self.address] = pointer
        return 0

    def count_graphs(self, change: cython.Py_ssize_t) -> None:
        allocator: Allocator = cython.cast(Allocator, self.allocator)
        allocator.in_graphs -= self.size if self.graphs else 0
        self.graphs += change
        allocator.in_graphs += self.size if self.graphs else 0

    def __dealloc__(self) -> None:
        if self.allocator == cython.NULL:
            return
        allocator: Allocator = cython.cast(Allocator, self.allocator)
        shelf: Shelf = cython.cast(Shelf, self.shelf)
        allocator.in_use -= self.size
        allocator.cached += self.size
        if self.is_abandoned:
            allocator.draining -= self.size
            if shelf.abandoned:
                shelf.abandoned.pop(self.address, None)
        if self.is_exported:
            allocator.quarantined += self.size
            allocator.quarantine.append((self.address, self.size))
        else:
            shelf.put(self.address)


class Allocator:
    """Device or pinned memory.

    Another library's streams may still use a block that was exported to it, so that waits in quarantine
    until the whole device has been idle.
    """

    def __init__(self, context: Context, is_host: cython.bint, budget: cython.size_t) -> None:
        self.context = context
        self.is_host = is_host
        self.budget = budget
        self.limit: int | None = None
        self.in_use = self.cached = self.peak = self.in_graphs = self.draining = self.quarantined = 0
        self.owes_trim = False
        self.shelves: dict[int, Shelf] = {}
        self.small_ranges, self.large_ranges = FreeRanges(), FreeRanges()
        self.quarantine: list[tuple[int, int]] = []
        self.segments_in_order: list[tuple[int, int]] | None = None
        self.escaped: dict[int, int] = {}
        self.escaped_in_order: list[int] | None = None
        Py_INCREF(self)  # Immortal, since blocks point to it.

    @cython.cdivision(True)
    def shelf(self, size: cython.size_t) -> Shelf:
        place: cython.size_t = size // SMALLEST_STEP
        small: cython.pp_void = self.small_shelves  # type: ignore[attr-defined]
        if place < SMALL_CLASSES and small[place] != cython.NULL:
            return cython.cast(Shelf, small[place])
        shelf: Shelf = (
            self.shelves[size] if size in self.shelves else self.shelves.setdefault(size, Shelf(size))
        )
        if place < SMALL_CLASSES:
            small[place] = cython.cast(cython.p_void, shelf)
        return shelf

    def ranges_for(self, size: cython.size_t) -> FreeRanges:
        return self.small_ranges if size < SMALL_BYTES else self.large_ranges

    def take(self, nbytes: cython.size_t) -> Block:
        """A block that nothing uses."""
        return self.take_or_borrow(nbytes, False)

    def take_or_borrow(self, nbytes: cython.size_t, may_borrow: cython.bint) -> Block:
        """As `take`, but with `may_borrow`, one queue's work may still use the block: its `holder`."""
        self.context.driver.usable()
        shelf: Shelf = self.shelf(_size_class(nbytes))
        while not shelf.count:
            if (borrowed := self.restock(shelf, may_borrow)) is not None:
                return borrowed
        block: Block = Block.__new__(Block)
        block.allocator, block.shelf = cython.cast(cython.p_void, self), cython.cast(cython.p_void, shelf)
        block.address, block.size = shelf.pop(), shelf.size
        self.cached -= shelf.size
        self.in_use += shelf.size
        self.peak = max(self.peak, self.in_use)
        return block

    def borrow(self, shelf: Shelf, holder: cython.longlong) -> Block | None:
        """An abandoned block of the queue with that number, or with zero, of any queue."""
        searched: cython.Py_ssize_t = 0
        pointer: cython.size_t
        for pointer in shelf.abandoned.values():
            block: Block = cython.cast(Block, cython.cast(cython.p_void, pointer))
            if block.holder == holder or (holder == 0 and block.holder > 0):
                del shelf.abandoned[block.address]
                block.is_abandoned = False
                self.draining -= block.size
                return block
            searched += 1
            if searched == MOST_SEARCHED:
                break
        return None

    def restock(self, shelf: Shelf, may_borrow: cython.bint) -> Block | None:
        """Put a block on an empty shelf, or return a borrowed one."""
        is_idle: cython.bint = self.context.collect()
        # A loop that allocates, uses and drops would look for finished work at every turn, without spares.
        wants_spares = shelf.blocks < SPARE_BLOCKS and (shelf.blocks + 1) * shelf.size <= SPARE_BYTES
        if shelf.count:
            if wants_spares:
                with suppress(OutOfMemoryError):
                    self.grow(shelf, shelf.size)
            return None
        if may_borrow and not wants_spares and (borrowed := self.borrow(shelf, 0)) is not None:
            return borrowed
        # A program that never waits must not run ahead of the device until memory is gone.
        while not shelf.count and self.draining > self.budget and self.context.await_any():
            is_idle = self.context.collect()
        if is_idle and not shelf.count and self.quarantined > QUARANTINE_BYTES:
            self.free_quarantine()
        if not (shelf.count or self.carve(shelf)):
            self.grow_within_limits(shelf, is_idle)
        return None

    def carve(self, shelf: Shelf) -> cython.bint:
        """Cut a block out of the cache, and say whether there was room."""
        ranges: FreeRanges = self.ranges_for(shelf.size)
        address: cython.size_t = ranges.take(shelf.size)
        least_cached: cython.size_t = SMALL_CACHE_BYTES if shelf.size < SMALL_BYTES else shelf.size
        if not address and self.cached >= least_cached:
            self.clear_shelves(ranges)
            address = ranges.take(shelf.size)
        if address:
            shelf.make_room()
            shelf.put(address)
        return address != 0

    def clear_shelves(self, ranges: FreeRanges) -> None:
        shelf: Shelf
        for shelf in tuple(self.shelves.values()):
            while shelf.count and self.ranges_for(shelf.size) is ranges:
                shelf.blocks -= 1
                ranges.give_back(shelf.pop(), shelf.size)

    def grow_within_limits(self, shelf: Shelf, is_idle: cython.bint) -> None:
        """Get a block from the driver. A cache that could not give one is first let go, if it is large."""
        context: Context = self.context
        size: cython.size_t = shelf.size
        need: cython.size_t = max(self.peak, self.in_use + size)
        allowed: cython.size_t = need + need // 2 + (SMALL_CACHE_BYTES if size < SMALL_BYTES else 0)
        is_over_budget: cython.bint = self.cached > self.budget
        if is_over_budget or self.in_use + self.cached + size > allowed:
            # A driver frees memory only once the device is idle, and a host function may be waiting for us.
            can_wait = is_over_budget and not (context.driver.host_functions or context.is_capturing())
            if is_idle or context.driver.never_blocks or can_wait:
                self.trim()
            elif size >= SMALL_BYTES:
                self.owes_trim = True
                # Room to spare serves the next, larger request, so that the cache grows only geometrically.
                with suppress(OutOfMemoryError):
                    self.grow(shelf, _size_class(size + size // 2))
        while not shelf.count:
            try:
                self.grow(shelf, size)
            except OutOfMemoryError as error:
                has_reclaimed = self.reclaim()
                if not (shelf.count or self.carve(shelf) or has_reclaimed):
                    raise self.explain(error, size) from error

    def grow(self, shelf: Shelf, size: cython.size_t) -> None:
        if self.is_host and size < SMALL_BYTES:
            if self.carve(shelf):
                return
            size = PINNED_SEGMENT_BYTES
        # A driver would pin page after page until the host has none left.
        if self.is_host and size > usable_host_bytes():
            raise OutOfMemoryError(f"{size} bytes are more than the host has")
        if self.limit is not None and self.in_use + self.cached + size > self.limit:
            raise OutOfMemoryError(f"{size} bytes more would pass the limit")
        address: cython.size_t
        self.cached += size  # Before the call, during which another thread may test the limit.
        try:
            address = self.context.driver.call("host_alloc" if self.is_host else "mem_alloc", size)
        except BaseException:
            self.cached -= size
            raise
        ranges: FreeRanges = self.ranges_for(shelf.size)
        ranges.add_segment(address, size)
        self.segments_in_order = None
        if size > shelf.size:
            ranges.give_back(address + shelf.size, size - shelf.size)
        shelf.make_room()
        shelf.put(address)

    def reclaim(self) -> bool:
        """Do the cheapest thing that may free memory, and say whether there was one."""
        if self.trim() or (self.draining and self.context.await_any()):
            return True
        if self.quarantined and await_other_libraries(self.context, (self,)):
            return True
        return not self.is_host and drop_caches(self.context)

    def explain(self, error: OutOfMemoryError, size: int) -> OutOfMemoryError:
        free, total = self.context.driver.mem_info()
        kind = "pinned memory" if self.is_host else f"memory ({free:,} of {total:,} bytes are free)"
        if self.limit is not None:
            kind += f" under its limit of {self.limit:,}"
        return OutOfMemoryError(
            f"{self.context.driver.name} is out of {kind}: {size:,} bytes were asked for, "
            f"{self.in_use:,} are in use by infinirt ({self.in_graphs:,} of them held by graphs) "
            f"and {self.cached:,} cached",
            code=error.code,
            text=error.text,
        )

    def trim(self) -> bool:
        """Give the segments that are wholly free back to the driver, and say whether there were any."""
        self.owes_trim = has_freed = False
        for ranges in (self.small_ranges, self.large_ranges):
            self.clear_shelves(ranges)
            for address, size in tuple(ranges.segments.items()):
                if ranges.remove_empty_segment(address):
                    self.cached -= size
                    has_freed, self.segments_in_order = True, None
                    self.context.driver.call("host_free" if self.is_host else "mem_free", address)
        return has_freed

    def free_quarantine(self) -> None:
        """End the quarantine, by a free if that waits: a plain wait could spoil another library's capture."""
        if not self.context.driver.calls.free_waits:
            await_other_libraries(self.context, (self,))
            return
        # Each free waits for the whole device, so one of them clears every block that was here before it.
        blocks, driver = self.quarantine[:], self.context.driver
        with suppress(OutOfMemoryError):
            driver.call("mem_free", driver.call("mem_alloc", LARGEST_STEP))
            self.end_quarantine(blocks)

    def end_quarantine(self, blocks: list[tuple[int, int]]) -> None:
        """Shelve those of the blocks that another thread has not shelved meanwhile."""
        ended = set(map(id, blocks))
        count: cython.Py_ssize_t = 0
        while count < len(self.quarantine) and id(self.quarantine[count]) in ended:
            address, size = self.quarantine[count]
            self.quarantined -= size
            self.shelf(size).put(address)
            count += 1
        del self.quarantine[:count]

    def holds(self, address: int) -> bool:
        """Whether the address is in one of its segments, free or not."""
        if self.segments_in_order is None:
            self.segments_in_order = sorted((self.small_ranges.segments | self.large_ranges.segments).items())
        place = bisect_right(self.segments_in_order, (address + 1, 0))
        start, size = self.segments_in_order[place - 1] if place else (0, 0)
        return address < start + size

    def allocation_at(self, address: cython.size_t) -> Any:
        """The open allocation that holds an address which the program was given, or None."""
        start = address
        if address not in self.escaped:
            if self.escaped_in_order is None:
                self.escaped_in_order = sorted(self.escaped)
            place: cython.Py_ssize_t = bisect_right(self.escaped_in_order, address)
            start = self.escaped_in_order[place - 1] if place else 0
        pointer: cython.size_t = self.escaped.get(start, 0)
        if not pointer:
            return None
        allocation: Any = cython.cast(object, cython.cast(cython.p_void, pointer))
        return allocation if address - start <= allocation.nbytes else None


def await_other_libraries(context: Context, allocators: tuple[Any, ...]) -> cython.bint:
    """Wait for the whole device, which ends the quarantine. Say whether it could: that spoils a capture."""
    if not context.driver.can_synchronize() or context.is_capturing():
        return False
    allocator: Allocator
    waiting: tuple[Any, ...] = ()
    for allocator in allocators:
        if allocator.quarantine:
            waiting += ((allocator, allocator.quarantine[:]),)
    context.driver.synchronize()
    for allocator, blocks in waiting:
        allocator.end_quarantine(blocks)
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _size_class(nbytes: cython.size_t) -> cython.size_t:
    """Round up by at most an eighth, so that near sizes share blocks."""
    step: cython.size_t = SMALLEST_STEP
    while step < LARGEST_STEP and step * 16 <= nbytes:
        step *= 2
    return (nbytes + step - 1) & ~(step - 1) or step


def drop_caches(context: Context) -> bool:
    """Call the `last_resorts`, and wait until what they have dropped is free."""
    if not any([drop(context) for drop in last_resorts]):
        return False
    if not (context.is_capturing() or context.driver.host_functions):
        context.await_all(inf)
    context.collect()
    return True

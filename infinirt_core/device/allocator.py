"""The caching allocator. A block returns to its pool when no view, queued work or graph holds it,
so whatever the pool hands out is safe on any stream.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right, insort
from contextlib import suppress
from typing import TYPE_CHECKING

from cython.cimports.cpython.mem import PyMem_Realloc

from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Resource
from infinirt_core.device.upkeep import await_any, collect
from infinirt_core.plugin.errors import OutOfMemoryError

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.device.allocator import SMALL_CLASSES

    from infinirt_core import cython_types as cython
else:
    import cython

SMALLEST_STEP = cython.declare(cython.size_t, 512)
LARGEST_STEP = cython.declare(cython.size_t, 2 << 20)
SPARE_BLOCKS = cython.declare(cython.size_t, 64)
SPARE_BYTES = cython.declare(cython.size_t, 4 << 20)
QUARANTINE_BYTES = cython.declare(cython.size_t, 64 << 20)


class Shelf:
    """The free blocks of one size. It has room for all of that size, so giving one back cannot fail."""

    def __init__(self, size: cython.size_t) -> None:
        self.size = size
        self.count = self.blocks = 0

    def __len__(self) -> int:
        return self.count

    def make_room(self) -> cython.int:
        if self.blocks & (self.blocks - 1) == 0:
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
    """Its pool and shelf live for ever, and are C pointers, which the garbage collector cannot clear."""

    if TYPE_CHECKING:
        pool: cython.p_void
        shelf: cython.p_void
        address: int
        size: int
        exported: bool

    def abandon(self) -> None:
        """Note that only queued work holds it now."""
        self.abandoned = True
        cython.cast(Pool, self.pool).draining += self.size

    def __dealloc__(self) -> None:
        if self.pool == cython.NULL:
            return
        pool: Pool = cython.cast(Pool, self.pool)
        pool.in_use -= self.size
        pool.cached += self.size
        if self.abandoned:
            pool.draining -= self.size
        if self.exported:
            pool.quarantined += self.size
            pool.quarantine.append(self.address)
        else:
            cython.cast(Shelf, self.shelf).put(self.address)


class Pool:
    """Device or pinned memory. `budget` bounds both its cache and the memory that waits for queued work.

    Another library's streams may still use a block that was exported to it, so that waits in `quarantine`
    until the whole device has been idle.
    """

    def __init__(self, driver: Driver, host: cython.bint, budget: cython.size_t) -> None:
        self.driver = driver
        self.host = host
        self.budget = budget
        self.in_use = self.cached = self.peak = self.draining = self.quarantined = 0
        self.shelves: dict[int, Shelf] = {}
        self.sizes: dict[int, int] = {}
        self.addresses: list[int] = []
        self.quarantine: list[int] = []

    def shelf(self, size: cython.size_t) -> Shelf:
        place: cython.size_t = size // SMALLEST_STEP
        small: cython.pp_void = self.small  # type: ignore[attr-defined]
        if place < SMALL_CLASSES and small[place] != cython.NULL:
            return cython.cast(Shelf, small[place])
        shelf: Shelf = (
            self.shelves[size] if size in self.shelves else self.shelves.setdefault(size, Shelf(size))
        )
        if place < SMALL_CLASSES:
            small[place] = cython.cast(cython.p_void, shelf)
        return shelf

    def take(self, nbytes: cython.size_t) -> Block:
        self.driver.usable()
        shelf: Shelf = self.shelf(_size_class(nbytes))
        block: Block = Block.__new__(Block)
        while not shelf.count:
            self.restock(shelf)
        block.pool, block.shelf = cython.cast(cython.p_void, self), cython.cast(cython.p_void, shelf)
        block.address, block.size = shelf.pop(), shelf.size
        self.cached -= shelf.size
        self.in_use += shelf.size
        self.peak = max(self.peak, self.in_use)
        return block

    def restock(self, shelf: Shelf) -> None:
        """Put a block on an empty shelf: one that finished work gives back, or else a new one."""
        quiet = collect(self.driver)
        # A program that never waits must not run ahead of the device until memory is gone.
        while not shelf.count and self.draining > self.budget and await_any(self.driver):
            quiet = collect(self.driver)
        if quiet and not shelf.count and self.quarantined > QUARANTINE_BYTES:
            self.driver.device._await_other_libraries()
        if quiet and not shelf.count and self.cached > self.budget:
            self.trim()
        # A loop that allocates, uses and drops would look for finished work at every turn.
        if shelf.count and shelf.blocks < SPARE_BLOCKS and (shelf.blocks + 1) * shelf.size <= SPARE_BYTES:
            with suppress(OutOfMemoryError):
                self.grow(shelf)
        while not shelf.count:
            try:
                self.grow(shelf)
            except OutOfMemoryError as error:
                if not self.reclaim():
                    raise self.explain(error, shelf.size) from error

    def reclaim(self) -> bool:
        """Do the cheapest thing that may free memory, and say whether there was one."""
        if self.cached > self.quarantined:
            self.trim()
            return True
        if self.draining and await_any(self.driver):
            return True
        return bool(self.quarantined) and self.driver.device._await_other_libraries()

    def grow(self, shelf: Shelf) -> None:
        # A driver would pin page after page until the host has none left.
        if self.host and shelf.size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise OutOfMemoryError(f"{shelf.size} bytes are more than the host has")
        address = self.driver.call("host_alloc" if self.host else "mem_alloc", shelf.size)
        shelf.make_room()
        self.sizes[address] = shelf.size
        insort(self.addresses, address)
        self.cached += shelf.size
        shelf.put(address)

    def explain(self, error: OutOfMemoryError, size: int) -> OutOfMemoryError:
        free, total = self.driver.call("mem_info")
        kind = "pinned memory" if self.host else f"memory ({free:,} of {total:,} bytes are free)"
        return OutOfMemoryError(
            f"{self.driver.name} is out of {kind}: {size:,} bytes were asked for, {self.in_use:,} are in use "
            f"by infinirt ({self.held_by_graphs():,} of them held by graphs) and {self.cached:,} cached",
            code=error.code,
            text=error.text,
        )

    def held_by_graphs(self) -> int:
        blocks = {block for graph in list(self.driver.device._graphs) for block in graph.blocks}
        return sum([block.size for block in blocks if block.address in self.sizes])

    def end_quarantine(self, count: int) -> None:
        """Shelve the blocks that came first."""
        ended, self.quarantine[:count] = self.quarantine[:count], []
        for address in ended:
            self.quarantined -= self.sizes[address]
            self.shelf(self.sizes[address]).put(address)

    def quarantine_length(self) -> int:
        return len(self.quarantine)

    def trim(self) -> None:
        """Give the cache back to the driver."""
        shelf: Shelf
        for shelf in tuple(self.shelves.values()):
            while shelf.count:
                address = shelf.pop()
                shelf.blocks -= 1
                self.cached -= shelf.size
                del self.sizes[address], self.addresses[bisect_left(self.addresses, address)]
                self.driver.call("host_free" if self.host else "mem_free", address)

    def contains(self, address: int) -> bool:
        index = bisect_right(self.addresses, address) - 1
        return index >= 0 and address < self.addresses[index] + self.sizes[self.addresses[index]]


@cython.cfunc
@cython.exceptval(check=False)
def _size_class(nbytes: cython.size_t) -> cython.size_t:
    """Round up by at most an eighth, so that near sizes share blocks."""
    step: cython.size_t = SMALLEST_STEP
    while step < LARGEST_STEP and step * 16 <= nbytes:
        step *= 2
    return max((nbytes + step - 1) & ~(step - 1), SMALLEST_STEP)

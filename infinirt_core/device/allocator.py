"""The caching allocator. A block returns to its pool when no view, queued work or graph holds it,
so whatever the pool hands out is safe on any stream.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right, insort
from typing import Any

import cython

from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Resource
from infinirt_core.device.upkeep import await_any, collect
from infinirt_core.plugin.errors import OutOfMemoryError

SMALLEST_STEP = cython.declare(cython.size_t, 512)
LARGEST_STEP = cython.declare(cython.size_t, 2 << 20)


class Block(Resource):
    """Its pool and shelf live for ever, and are C pointers, which the garbage collector cannot clear."""

    def lend(self, pool: Pool, shelf: list[Any], address: cython.size_t, size: cython.size_t) -> None:
        self.pool = cython.cast(cython.p_void, pool)
        self.shelf = cython.cast(cython.p_void, shelf)
        self.address = address
        self.size = size
        self.abandoned = False
        pool.in_use += size
        pool.peak = max(pool.peak, pool.in_use)

    def abandon(self) -> None:
        """Note that only queued work holds it now."""
        self.abandoned = True
        cython.cast(Pool, self.pool).draining += self.size

    def __dealloc__(self) -> None:
        if self.pool != cython.NULL:
            pool: Pool = cython.cast(Pool, self.pool)
            pool.in_use -= self.size
            pool.cached += self.size
            if self.abandoned:
                pool.draining -= self.size
            cython.cast(list, self.shelf).append(self.address)


class Pool:
    """Device or pinned memory. `budget` bounds both its cache and the memory that waits for queued work."""

    def __init__(self, driver: Driver, host: cython.bint, budget: cython.size_t) -> None:
        self.driver = driver
        self.host = host
        self.budget = budget
        self.in_use = self.cached = self.peak = self.draining = 0
        self.shelves: dict[int, list[int]] = {}
        self.sizes: dict[int, int] = {}
        self.addresses: list[int] = []

    def take(self, nbytes: cython.size_t) -> Block:
        self.driver.usable()
        size: cython.size_t = _size_class(nbytes)
        block: Block = Block.__new__(Block)
        shelf = self.shelves.get(size)
        if shelf is None:
            shelf = self.shelves.setdefault(size, [])
        if not shelf:
            self.restock(shelf, size)
        self.cached -= size
        block.lend(self, shelf, shelf.pop(), size)
        return block

    def restock(self, shelf: list[int], size: int) -> None:
        """Put a block on an empty shelf: one that finished work gives back, or else a new one."""
        quiet = collect(self.driver)
        # A program that never waits must not run ahead of the device until memory is gone.
        while not shelf and self.draining > self.budget and await_any(self.driver):
            quiet = collect(self.driver)
        if shelf:
            return
        if quiet and self.cached > self.budget:
            self.trim()
        while True:
            try:
                self.grow(shelf, size)
                return
            except OutOfMemoryError as error:
                if self.cached:
                    self.trim()
                elif not (self.draining and await_any(self.driver)):
                    raise self.explain(error, size) from error
                if shelf:
                    return

    def grow(self, shelf: list[int], size: int) -> None:
        # A driver would pin page after page until the host has none left.
        if self.host and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise OutOfMemoryError(f"{size} bytes are more than the host has")
        address = self.driver.call("host_alloc" if self.host else "mem_alloc", size)
        self.sizes[address] = size
        insort(self.addresses, address)
        self.cached += size
        shelf.append(address)

    def explain(self, error: OutOfMemoryError, size: int) -> OutOfMemoryError:
        free, total = self.driver.call("mem_info")
        kind = "pinned memory" if self.host else f"memory ({free:,} of {total:,} bytes are free)"
        return OutOfMemoryError(
            f"{self.driver.name} is out of {kind}: {size:,} bytes were asked for, "
            f"{self.in_use:,} are in use by infinirt and {self.cached:,} cached",
            code=error.code,
            text=error.text,
        )

    def trim(self) -> None:
        """Give the cache back to the driver."""
        for size, shelf in tuple(self.shelves.items()):
            while shelf:
                address = shelf.pop()
                self.cached -= size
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

"""Queues several independent copies as one launch, where the backend has a kernel for that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import Launch, Slots, begin_launch

from infinirt_core._engine.queue import Queue
from infinirt_core._memory.region import Region
from infinirt_core._transfer.regions import RegionTransfers
from infinirt_core.plugin.ops import GATHER_ROWS

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._memory.region import address_of
    from infinirt_core._transfer.regions import is_direct

ROWS = cython.declare(cython.uint, GATHER_ROWS)
CHUNK = cython.declare(cython.size_t, 16 << 10)
MOST_CHUNKS = cython.declare(cython.size_t, 4096)


def copy_all(transfers: RegionTransfers, queue: Queue, pairs: list[Any]) -> cython.int:
    """Queue the copies in `pairs`: each dst and then its src, of one size and admitted on the stream."""
    kernel: cython.size_t = transfers.context.builtin_kernel("gather_kernel")
    launch = cython.declare(Launch)
    slots = cython.declare(Slots)
    begin_launch(cython.address(launch), kernel, slots)
    launch.grid[1], launch.grid[2] = 0, 1
    launch.block[0], launch.block[1], launch.block[2] = 256, 1, 1
    launch.count = 1 + 3 * ROWS
    place: cython.Py_ssize_t
    queue.begin_call(None)
    try:
        for place in range(0, len(pairs), 2):
            dst: Region = pairs[place]
            src: Region = pairs[place + 1]
            is_plain: cython.bint = dst.is_contiguous and src.is_contiguous
            if kernel == 0 or not (is_plain and is_direct(queue, dst, src)):
                transfers.copy_regions(queue, dst, src)
                continue
            queue.hold(dst._allocation.resource)
            queue.hold(src._allocation.resource)
            row: cython.p_ulonglong = launch.slots + 1 + 3 * launch.grid[1]
            row[0], row[1], row[2] = address_of(dst), address_of(src), dst.nbytes
            launch.grid[1] += 1
            if launch.grid[1] == ROWS:
                _flush(queue, cython.address(launch))
        return _flush(queue, cython.address(launch))
    finally:
        queue.end_call()


@cython.cfunc
@cython.cdivision(True)
def _flush(queue: Queue, launch: cython.pointer[Launch]) -> cython.int:
    largest: cython.size_t = 0
    row: cython.uint
    for row in range(launch.grid[1]):
        largest = max(largest, launch.slots[3 + 3 * row])
    if largest:
        launch.slots[0] = (largest // (CHUNK * MOST_CHUNKS) + 1) * CHUNK
        launch.grid[0] = (largest + launch.slots[0] - 1) // launch.slots[0]
        queue.driver.launch(launch, queue.handle)
    launch.grid[1] = 0
    return 0

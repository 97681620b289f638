"""Queues several independent copies as one launch, where the backend has a kernel for that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.device.abi import Launch, Slots

from infinirt_core.device.memory import Region
from infinirt_core.device.queue import Queue
from infinirt_core.device.stream import Stream
from infinirt_core.plugin.ops import GATHER_ROWS

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

ROWS = cython.declare(cython.uint, GATHER_ROWS)
CHUNK = cython.declare(cython.size_t, 16 << 10)
MOST_CHUNKS = cython.declare(cython.size_t, 4096)


def copy_all(stream: Stream, kernel: cython.size_t, pairs: list[Any]) -> cython.int:
    """`pairs` holds each dst and then its src, which are of one size and known to be usable on the stream."""
    queue: Queue = stream._use()
    launch = cython.declare(Launch)
    slots = cython.declare(Slots)
    launch.kernel, launch.shared = kernel, 0
    launch.grid[1], launch.grid[2] = 0, 1
    launch.block[0], launch.block[1], launch.block[2] = 256, 1, 1
    launch.count = 1 + 3 * ROWS
    launch.slots = slots
    place: cython.Py_ssize_t
    queue.submitting(None)
    try:
        for place in range(0, len(pairs), 2):
            dst: Region = pairs[place]
            src: Region = pairs[place + 1]
            if kernel == 0 or queue.is_diverted() or not (dst.is_contiguous and src.is_contiguous):
                stream.copy(dst, src)
                continue
            queue.hold(dst._memory.resource)
            queue.hold(src._memory.resource)
            row: cython.p_ulonglong = launch.slots + 1 + 3 * launch.grid[1]
            row[0], row[1], row[2] = dst._address, src._address, dst.nbytes
            launch.grid[1] += 1
            if launch.grid[1] == ROWS:
                _flush(queue, cython.address(launch))
        return _flush(queue, cython.address(launch))
    finally:
        queue.submitted()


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

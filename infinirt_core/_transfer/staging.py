"""Moves ordinary host memory to or from a device, at the speed of the link.

Each piece is copied into or out of a ring of pinned slots, on several threads if it is large, while the
device moves the piece before it. `pieces` is None for dense memory at the address `host`. For a strided array
it is a list of `StagedPiece`s.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import DEVICE_TO_HOST, HOST_TO_DEVICE
from cython.cimports.infinirt_core.plugin._threads.parallel_copy import copy_bytes, expect_copy
from cython.cimports.libc.math import INFINITY

from infinirt_core._engine.queue import Queue
from infinirt_core._memory.allocator import Allocator, Block
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._memory.region import address_of

# Up to this size, an upload to a busy stream waits in pinned memory.
SMALL_BYTES = 1 << 20

# A device reads memory faster than it reads what is still in a core's cache.
WORTH_UNCACHING = cython.declare(cython.size_t, 32 << 10)
SMALLEST_PIECE = cython.declare(cython.size_t, 1 << 20)
LARGEST_PIECE = cython.declare(cython.size_t, 8 << 20)
SLOTS = cython.declare(cython.size_t, 4)


def piece_bytes(nbytes: cython.size_t) -> cython.size_t:
    """The size of a transfer's pieces. Small ones start the overlap sooner; large ones take fewer calls."""
    size: cython.size_t = SMALLEST_PIECE
    while size < LARGEST_PIECE and size * SLOTS < nbytes:
        size *= 2
    return min(size, nbytes)


@cython.cdivision(True)
def upload(pinned: Allocator, queue: Queue, dst: Region, host: cython.size_t, pieces: Any) -> None:
    """Return once the host's bytes have been read. It waits for the stream only past `SLOTS` pieces."""
    step: cython.size_t = piece_bytes(dst.nbytes)
    count: cython.size_t = (dst.nbytes + step - 1) // step if pieces is None else len(pieces)
    ring: Block = _ring(pinned, step, count)
    target = dst._allocation.use()
    fences: list[Any] = []
    number: cython.size_t
    done: cython.size_t = 0
    for number in range(count):
        slot: cython.size_t = ring.address + number % SLOTS * step
        size: cython.size_t = min(step, dst.nbytes - done) if pieces is None else pieces[number].nbytes
        if number >= SLOTS:
            queue.await_fence(fences.pop(0), INFINITY)
        if pieces is not None:
            pieces[number].move(slot)
        else:
            copy_bytes(slot, host + done, size, dst.nbytes >= WORTH_UNCACHING)
        queue.copy(target, address_of(dst) + done, ring, slot, size, HOST_TO_DEVICE)
        if number + SLOTS < count:
            fences.append(queue.fence())
        done += size


@cython.cdivision(True)
def download(pinned: Allocator, queue: Queue, src: Region, host: cython.size_t, pieces: Any) -> None:
    """Return once the host has all the bytes."""
    step: cython.size_t = piece_bytes(src.nbytes)
    count: cython.size_t = (src.nbytes + step - 1) // step if pieces is None else len(pieces)
    ring: Block = _ring(pinned, step, count)
    source = src._allocation.use()
    fences: list[Any] = []
    number: cython.size_t
    asked: cython.size_t = 0
    asked_bytes: cython.size_t = 0
    for number in range(count):
        while asked < min(number + SLOTS, count):
            size: cython.size_t = (
                min(step, src.nbytes - asked_bytes) if pieces is None else pieces[asked].nbytes
            )
            slot: cython.size_t = ring.address + asked % SLOTS * step
            queue.copy(ring, slot, source, address_of(src) + asked_bytes, size, DEVICE_TO_HOST)
            asked, asked_bytes = asked + 1, asked_bytes + size
            if asked < count:
                fences.append(queue.fence())
        if number == 0:
            expect_copy(step)
        if fences:
            queue.await_fence(fences.pop(0), INFINITY)
        else:
            queue.drain(INFINITY)
        slot = ring.address + number % SLOTS * step
        if pieces is None:
            copy_bytes(host + number * step, slot, min(step, src.nbytes - number * step), False)
        else:
            pieces[number].move(slot)


@cython.cfunc
def _ring(pinned: Allocator, step: cython.size_t, count: cython.size_t) -> Block:
    ring: Block = pinned.take(step * min(count, SLOTS))
    ring.abandon(False)
    return ring

"""Moves ordinary host memory to or from a device, at the speed of the link.

Each piece is copied into or out of a ring of pinned slots, on several threads if it is large, while the
device moves the piece before it. `pieces` is None for dense memory at the address `host`. For a strided array
it is a list of (size, copy), where `copy(address)` moves that piece to or from a slot.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.buffer import (
    Py_buffer,
    PyBUF_C_CONTIGUOUS,
    PyBUF_WRITABLE,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.string import memcpy, memset

from infinirt_core.device.allocator import Block, Pool
from infinirt_core.device.dtype import KNOWN_DTYPES
from infinirt_core.device.memory import Region
from infinirt_core.device.queue import Queue

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# Up to this size, an upload to a busy stream waits in pinned memory.
SMALL_BYTES = 1 << 20

SMALL = cython.declare(cython.size_t, SMALL_BYTES)
WORTH_SHARING = cython.declare(cython.size_t, 256 << 10)
# A device reads memory faster than it reads what is still in a core's cache.
WORTH_UNCACHING = cython.declare(cython.size_t, 32 << 10)
SMALLEST_PIECE = cython.declare(cython.size_t, 1 << 20)
LARGEST_PIECE = cython.declare(cython.size_t, 8 << 20)
SLOTS = cython.declare(cython.size_t, 4)
HOST_TO_DEVICE = cython.declare(cython.int, 1)
DEVICE_TO_HOST = cython.declare(cython.int, 2)

_host_copy: Any = None


def piece_bytes(nbytes: cython.size_t) -> cython.size_t:
    """Small pieces start the overlap sooner, and large ones take fewer calls."""
    size: cython.size_t = SMALLEST_PIECE
    while size < LARGEST_PIECE and size * SLOTS < nbytes:
        size *= 2
    return min(size, nbytes)


def host_copy() -> Any:
    global _host_copy
    if _host_copy is None:
        _host_copy = import_module("infinirt_core.backends.cpu.host_copy")
    return _host_copy


def copy_bytes(dst: cython.size_t, src: cython.size_t, nbytes: cython.size_t) -> None:
    if nbytes >= WORTH_SHARING:
        host_copy().copy_bytes(dst, src, nbytes, False)
    else:
        memcpy(cython.cast(cython.p_void, dst), cython.cast(cython.p_void, src), nbytes)


@cython.cdivision(True)
def upload(queue: Queue, dst: Region, host: cython.size_t, nbytes: cython.size_t, pieces: Any) -> None:
    """Return once the host's bytes have been read. It waits for the stream only past `SLOTS` pieces."""
    step: cython.size_t = piece_bytes(nbytes)
    count: cython.size_t = (nbytes + step - 1) // step if pieces is None else len(pieces)
    ring: Block = _ring(queue, step, count)
    target = dst._memory.use()
    fences: list[Any] = []
    number: cython.size_t
    done: cython.size_t = 0
    for number in range(count):
        slot: cython.size_t = ring.address + number % SLOTS * step
        size: cython.size_t = min(step, nbytes - done) if pieces is None else pieces[number][0]
        if number >= SLOTS:
            queue.await_fence(fences.pop(0), INFINITY)
        if pieces is not None:
            pieces[number][1](slot)
        elif nbytes >= WORTH_UNCACHING:
            host_copy().copy_bytes(slot, host + done, size, True)
        else:
            copy_bytes(slot, host + done, size)
        queue.copy(target, dst._address + done, ring, slot, size, HOST_TO_DEVICE)
        if number + SLOTS < count:
            fences.append(queue.fence())
        done += size


@cython.cdivision(True)
def download(queue: Queue, src: Region, host: cython.size_t, nbytes: cython.size_t, pieces: Any) -> None:
    """Return once the host has all the bytes."""
    step: cython.size_t = piece_bytes(nbytes)
    count: cython.size_t = (nbytes + step - 1) // step if pieces is None else len(pieces)
    ring: Block = _ring(queue, step, count)
    source = src._memory.use()
    fences: list[Any] = []
    number: cython.size_t
    asked: cython.size_t = 0
    asked_bytes: cython.size_t = 0
    for number in range(count):
        while asked < min(number + SLOTS, count):
            size: cython.size_t = min(step, nbytes - asked_bytes) if pieces is None else pieces[asked][0]
            slot: cython.size_t = ring.address + asked % SLOTS * step
            queue.copy(ring, slot, source, src._address + asked_bytes, size, DEVICE_TO_HOST)
            asked, asked_bytes = asked + 1, asked_bytes + size
            if asked < count:
                fences.append(queue.fence())
        if fences:
            queue.await_fence(fences.pop(0), INFINITY)
        else:
            queue.drain(INFINITY)
        slot = ring.address + number % SLOTS * step
        if pieces is None:
            copy_bytes(host + number * step, slot, min(step, nbytes - number * step))
        else:
            pieces[number][1](slot)


@cython.cfunc
def _ring(queue: Queue, step: cython.size_t, count: cython.size_t) -> Block:
    ring: Block = cython.cast(Pool, queue.driver.host_pool).take(step * min(count, SLOTS))
    ring.abandon()
    return ring


def upload_dense(queue: Queue, dst: Region, src: Any, count: cython.Py_ssize_t) -> cython.bint:
    """Do a plain upload of `count` bytes, or -1 for all, and say whether it was one.

    `Transfers` does all others, and raises for what is wrong.
    """
    view = cython.declare(Py_buffer)
    dst._admit(queue.driver, True)
    nbytes: cython.size_t = _open(queue, dst, src, count, cython.address(view), 0)
    if nbytes == 0:
        return False
    try:
        if nbytes > SMALL and not queue.is_idle():
            return False
        if queue.driver.has_host_access and queue.is_idle():
            dst._memory.is_pinned_down = True
            return _copy_apart(dst._address, cython.cast(cython.size_t, view.buf), nbytes)
        upload(queue, dst, cython.cast(cython.size_t, view.buf), nbytes, None)
    finally:
        PyBuffer_Release(cython.address(view))
    return True


def download_dense(queue: Queue, dst: Any, src: Region, count: cython.Py_ssize_t) -> cython.bint:
    """As `upload_dense`, and only on an idle stream, since it waits."""
    view = cython.declare(Py_buffer)
    src._admit(queue.driver, False)
    nbytes: cython.size_t = _open(queue, src, dst, count, cython.address(view), PyBUF_WRITABLE)
    if nbytes == 0:
        return False
    try:
        if not queue.is_idle():
            return False
        if queue.driver.has_host_access:
            return _copy_apart(cython.cast(cython.size_t, view.buf), src._address, nbytes)
        download(queue, src, cython.cast(cython.size_t, view.buf), nbytes, None)
    finally:
        PyBuffer_Release(cython.address(view))
    return True


def zero_now(queue: Queue, dst: Region) -> None:
    """Clear contiguous device memory that no queued work uses, through a stream that no capture sees."""
    if queue.driver.has_host_access and dst.nbytes < WORTH_SHARING:
        memset(cython.cast(cython.p_void, dst._address), 0, dst.nbytes)
    elif dst.nbytes:
        queue.submitting(dst._memory.resource)
        try:
            queue.driver.fill(dst._address, 0, dst.nbytes, queue.handle)
        finally:
            queue.submitted()
        queue.drain(INFINITY)


@cython.cfunc
def _copy_apart(dst: cython.size_t, src: cython.size_t, nbytes: cython.size_t) -> cython.bint:
    if dst < src + nbytes and src < dst + nbytes:
        return False
    copy_bytes(dst, src, nbytes)
    return True


@cython.cfunc
def _open(
    queue: Queue,
    region: Region,
    array: Any,
    count: cython.Py_ssize_t,
    view: cython.pointer[Py_buffer],
    flags: cython.int,
) -> cython.Py_ssize_t:
    """The bytes to move, with `view` on the array, or zero if this is no plain case."""
    if queue.is_diverted() or queue.driver.downloads or region._memory.host or not region.is_contiguous:
        return 0
    nbytes: cython.Py_ssize_t = region.nbytes if count < 0 else count
    if nbytes == 0 or nbytes > cython.cast(cython.Py_ssize_t, region.nbytes):
        return 0
    dtype = KNOWN_DTYPES.get(getattr(array, "dtype", None)) if PyObject_CheckBuffer(array) else None
    if dtype is None or (count < 0 and region._dtype is not None and region._dtype is not dtype):
        return 0
    try:
        PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | flags)
    except (BufferError, TypeError, ValueError):
        return 0
    if view.len == nbytes or (count >= 0 and view.len > nbytes):
        return nbytes
    PyBuffer_Release(view)
    return 0

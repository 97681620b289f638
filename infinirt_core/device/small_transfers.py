"""Short, dense transfers between an array and the device, where the cost of the call is all that counts.

Each says whether it did the transfer; `Transfers` does the rest, and raises for what is wrong.
`count` is the number of bytes, or -1 for all of both sides.
"""

from __future__ import annotations

from typing import Any

import cython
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

SMALL_BYTES = 256 << 10

LIMIT = cython.declare(cython.Py_ssize_t, SMALL_BYTES)
HOST_TO_DEVICE = cython.declare(cython.int, 1)
DEVICE_TO_HOST = cython.declare(cython.int, 2)


def upload_small(queue: Queue, dst: Region, src: Any, count: cython.Py_ssize_t) -> cython.bint:
    view = cython.declare(Py_buffer)
    dst._admit(queue.driver, True)
    nbytes: cython.Py_ssize_t = _open(queue, dst, src, count, cython.address(view), 0)
    if nbytes == 0:
        return False
    try:
        stage: Block = cython.cast(Pool, queue.driver.host_pool).take(nbytes)
        stage.abandon()
        memcpy(cython.cast(cython.p_void, stage.address), view.buf, nbytes)
    finally:
        PyBuffer_Release(cython.address(view))
    queue.copy(dst._memory.resource, dst._address, stage, stage.address, nbytes, HOST_TO_DEVICE)
    return True


def download_small(queue: Queue, dst: Any, src: Region, count: cython.Py_ssize_t) -> cython.bint:
    """Only on an idle stream, since it waits."""
    view = cython.declare(Py_buffer)
    src._admit(queue.driver, False)
    nbytes: cython.Py_ssize_t = _open(queue, src, dst, count, cython.address(view), PyBUF_WRITABLE)
    if nbytes == 0:
        return False
    try:
        if not queue.is_idle():
            return False
        if queue.driver.has_host_access:
            memcpy(view.buf, cython.cast(cython.p_void, src._address), nbytes)
            return True
        stage: Block = cython.cast(Pool, queue.driver.host_pool).take(nbytes)
        queue.copy(stage, stage.address, src._memory.resource, src._address, nbytes, DEVICE_TO_HOST)
        queue.drain(INFINITY)
        memcpy(view.buf, cython.cast(cython.p_void, stage.address), nbytes)
    finally:
        PyBuffer_Release(cython.address(view))
    return True


def zero_now(queue: Queue, dst: Region) -> None:
    """Clear contiguous device memory that no queued work uses, through a stream that no capture sees."""
    if queue.driver.has_host_access and dst.nbytes <= cython.cast(cython.size_t, LIMIT):
        memset(cython.cast(cython.p_void, dst._address), 0, dst.nbytes)
    elif dst.nbytes:
        queue.submitting(dst._memory.resource)
        try:
            queue.driver.fill(dst._address, 0, dst.nbytes, queue.handle)
        finally:
            queue.submitted()
        queue.drain(INFINITY)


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
    if nbytes == 0 or nbytes > min(LIMIT, cython.cast(cython.Py_ssize_t, region.nbytes)):
        return 0
    dtype = KNOWN_DTYPES.get(getattr(array, "dtype", None)) if PyObject_CheckBuffer(array) else None
    if dtype is None or (count < 0 and region._dtype is not None and region._dtype is not dtype):
        return 0
    try:
        PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | flags)
    except (BufferError, ValueError):
        return 0
    if view.len == nbytes or (count >= 0 and view.len > nbytes):
        return nbytes
    PyBuffer_Release(view)
    return 0

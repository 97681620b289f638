"""The work that the CPU does without a compiler: copies, fills and host functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.infinirt_core.plugin._threads.structs import Body, Function, HostFunction, Task
from cython.cimports.infinirt_core.plugin._threads.uncached import (
    UNCACHED_BYTES,
    finish_uncached,
    store_uncached,
)
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy, memset

from infinirt_core.plugin.ops import MAX_RANK

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

CHUNK = cython.declare(cython.size_t, 128 << 10)
RANK = cython.declare(cython.size_t, MAX_RANK)


def describe(task: cython.pointer[Task], function: cython.pointer[Function], units: cython.size_t) -> None:
    task.function, task.units, task.dependency_count = function, units, 0
    task.geometry[3] = task.geometry[4] = task.geometry[5] = 1


@cython.cdivision(True)
def describe_bytes(
    task: cython.pointer[Task],
    function: cython.pointer[Function],
    dst: cython.size_t,
    source: cython.size_t,
    nbytes: cython.size_t,
) -> None:
    """A copy from the address `source`, or a fill with that byte."""
    describe(task, function, (nbytes + CHUNK - 1) // CHUNK)
    task.slots[0], task.slots[1], task.slots[2] = dst, source, nbytes


def describe_launch(
    task: cython.pointer[Task], function: cython.pointer[Function], geometry: cython.p_uint
) -> None:
    describe(task, function, cython.cast(cython.size_t, geometry[0]) * geometry[1] * geometry[2])
    memcpy(task.geometry, geometry, cython.sizeof(task.geometry))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    start: cython.size_t = first * CHUNK
    dst: cython.p_char = cython.cast(cython.p_char, slots[0])
    memcpy(dst + start, cython.cast(cython.p_char, slots[1]) + start, min(end * CHUNK, slots[2]) - start)
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _copy_uncached(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    dst: cython.p_char = cython.cast(cython.p_char, slots[0])
    src: cython.p_char = cython.cast(cython.p_char, slots[1])
    start: cython.size_t = first * CHUNK
    stop: cython.size_t = min(end * CHUNK, slots[2])
    place: cython.size_t = min(start + -slots[0] % UNCACHED_BYTES, stop)
    memcpy(dst + start, src + start, place - start)
    while place + UNCACHED_BYTES <= stop:
        store_uncached(dst + place, src + place)
        place += UNCACHED_BYTES
    memcpy(dst + place, src + place, stop - place)
    finish_uncached()
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _fill(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    start: cython.size_t = first * CHUNK
    memset(cython.cast(cython.p_char, slots[0]) + start, slots[1], min(end * CHUNK, slots[2]) - start)
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _host(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    cython.cast(HostFunction, slots[0])(cython.cast(cython.p_void, slots[1]))
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _strided(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    """The `strided_kernel` hook's kernel. Each block takes a run of elements, and walks it row by row."""
    itemsize: cython.size_t = slots[3]
    last: cython.Py_ssize_t = slots[5] - 1
    shape: cython.p_ulonglong = slots + 6
    dst_strides: cython.p_longlong = cython.cast(cython.p_longlong, shape + RANK)
    src_strides: cython.p_longlong = dst_strides + RANK
    each: cython.size_t = (slots[4] + geometry[0] - 1) // geometry[0]
    element: cython.size_t = first * each
    stop: cython.size_t = min(end * each, slots[4])
    axis: cython.Py_ssize_t
    filler = cython.declare(cython.ulonglong)
    memset(cython.address(filler), slots[2], cython.sizeof(filler))
    while element < stop:
        dst: cython.p_char = cython.cast(cython.p_char, slots[0])
        src: cython.p_char = cython.cast(cython.p_char, slots[1])
        rest: cython.size_t = element
        for axis in range(last, -1, -1):
            position: cython.longlong = rest % shape[axis]
            dst += position * dst_strides[axis]
            src += position * src_strides[axis]
            rest //= shape[axis]
        count: cython.size_t = min(shape[last] - element % shape[last], stop - element)
        if slots[1]:
            _row(dst, dst_strides[last], src, src_strides[last], count, itemsize)
        else:
            _row(
                dst, dst_strides[last], cython.cast(cython.p_char, cython.address(filler)), 0, count, itemsize
            )
        element += count
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _row(
    dst: cython.p_char,
    dst_step: cython.longlong,
    src: cython.p_char,
    src_step: cython.longlong,
    count: cython.longlong,
    itemsize: cython.longlong,
) -> cython.void:
    index: cython.longlong
    if dst_step == itemsize and src_step == itemsize:
        memcpy(dst, src, count * itemsize)
        return
    for index in range(count):
        # Constant sizes compile to single moves.
        if itemsize == 4:
            memcpy(dst + index * dst_step, src + index * src_step, 4)
        elif itemsize == 8:
            memcpy(dst + index * dst_step, src + index * src_step, 8)
        elif itemsize == 2:
            memcpy(dst + index * dst_step, src + index * src_step, 2)
        else:
            dst[index * dst_step] = src[index * src_step]


def new_function(body: cython.size_t, slot_count: cython.size_t, is_cooperative: cython.bint = False) -> int:
    """Make a kernel's handle."""
    function: cython.pointer[Function] = cython.cast(
        cython.pointer[Function], zeroed(1, cython.sizeof(Function))
    )
    function.body, function.slot_count = cython.cast(Body, body), slot_count
    function.is_cooperative = is_cooperative
    return cython.cast(cython.size_t, function)


def free_function(function: cython.size_t) -> None:
    free(cython.cast(cython.p_void, function))


COPY = Function(_copy, 3, 0, False)
COPY_UNCACHED = Function(_copy_uncached, 3, 0, False)
FILL = Function(_fill, 3, 0, False)
HOST = Function(_host, 2, 0, False)
STRIDED = Function(_strided, 6 + 3 * RANK, 0, False)
STRIDED_KERNEL = cython.cast(cython.size_t, cython.address(STRIDED))

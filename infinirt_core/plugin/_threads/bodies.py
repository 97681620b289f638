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
    from cython.cimports.infinirt_core.plugin._threads.bodies import Position

    from infinirt_core import cython_types as cython
else:
    import cython

CHUNK = cython.declare(cython.size_t, 32 << 10)
RANK = cython.declare(cython.size_t, MAX_RANK)
# How many chunks, and how many blocks of a strided kernel, are worth a thread.
CHUNK_GRAIN = cython.declare(cython.size_t, 4)
STRIDED_GRAIN = cython.declare(cython.size_t, 64)
EACH_BYTE = cython.declare(cython.ulonglong, 0x0101010101010101)
# A pattern is stored so far, and then copied on from its start, in runs that the nearest cache holds.
FIRST_RUN = cython.declare(cython.size_t, 256)
LONGEST_RUN = cython.declare(cython.size_t, 16 << 10)


def describe(task: cython.pointer[Task], function: cython.pointer[Function], units: cython.size_t) -> None:
    task.function, task.units, task.grain, task.dependency_count = function, units, 0, 0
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
    task.grain = CHUNK_GRAIN


def describe_launch(
    task: cython.pointer[Task], function: cython.pointer[Function], geometry: cython.p_uint
) -> None:
    describe(task, function, cython.cast(cython.size_t, geometry[0]) * geometry[1] * geometry[2])
    memcpy(task.geometry, geometry, cython.sizeof(task.geometry))
    if function == cython.address(STRIDED) or function == cython.address(ELEMENT_FILL):
        task.grain = STRIDED_GRAIN


def repeat_word(dst: cython.p_char, word: cython.ulonglong, nbytes: cython.size_t) -> None:
    """Fill memory with copies of 8 bytes. The last may be cut short."""
    if word == (word & 255) * EACH_BYTE:
        memset(dst, word & 255, nbytes)
        return
    done: cython.size_t = 0
    while done < min(nbytes & -8, FIRST_RUN):
        memcpy(dst + done, cython.address(word), 8)
        done += 8
    if nbytes - done < 8:
        memcpy(dst + done, cython.address(word), nbytes - done)
        return
    # The C library's copy has the widest stores that the processor offers.
    while done < nbytes:
        step: cython.size_t = min(done, nbytes - done, LONGEST_RUN)
        memcpy(dst + done, dst, step)
        done += step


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
def _strided(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    return _walk(slots, geometry[0], first, end, slots[2] * EACH_BYTE)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _element_fill(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    return _walk(slots, geometry[0], first, end, slots[2])


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _walk(
    slots: cython.p_ulonglong,
    blocks: cython.size_t,
    first: cython.size_t,
    end: cython.size_t,
    word: cython.ulonglong,
) -> cython.int:
    """Each block takes a run of elements, and walks it row by row. With no source, `word` is repeated."""
    itemsize: cython.longlong = slots[3]
    last: cython.Py_ssize_t = slots[5] - 1
    shape: cython.p_longlong = cython.cast(cython.p_longlong, slots + 6)
    dst_steps: cython.p_longlong = shape + RANK
    src_steps: cython.p_longlong = dst_steps + RANK
    each: cython.size_t = (slots[4] + blocks - 1) // blocks
    rest: cython.longlong = first * each
    left: cython.longlong = cython.cast(cython.longlong, min(end * each, slots[4])) - rest
    dst: cython.p_char = cython.cast(cython.p_char, slots[0])
    src: cython.p_char = cython.cast(cython.p_char, slots[1])
    position = cython.declare(Position)
    axis: cython.Py_ssize_t
    for axis in range(last, -1, -1):
        position[axis] = rest % shape[axis]
        dst += position[axis] * dst_steps[axis]
        src += position[axis] * src_steps[axis]
        rest //= shape[axis]
    column: cython.longlong = position[last]
    # These are read once, since the compiler must assume that each store changes the slots.
    width: cython.longlong = shape[last]
    dst_step: cython.longlong = dst_steps[last]
    src_step: cython.longlong = src_steps[last]
    has_source: cython.bint = slots[1] != 0
    while left > 0:
        count: cython.longlong = min(width - column, left)
        if has_source:
            _row(dst, dst_step, src, src_step, count, itemsize)
        elif dst_step == itemsize:
            repeat_word(dst, word, count * itemsize)
        else:
            _row(dst, dst_step, cython.cast(cython.p_char, cython.address(word)), 0, count, itemsize)
        dst, src = dst - column * dst_step, src - column * src_step
        left, column = left - count, 0
        for axis in range(last - 1, -1, -1):
            has_wrapped: cython.bint = position[axis] + 1 == shape[axis]
            move: cython.longlong = -position[axis] if has_wrapped else 1
            position[axis] += move
            dst, src = dst + move * dst_steps[axis], src + move * src_steps[axis]
            if not has_wrapped:
                break
    return 0


@cython.cfunc
@cython.inline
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
    """Constant sizes compile to single moves."""
    if dst_step == itemsize and src_step == itemsize:
        memcpy(dst, src, count * itemsize)
    elif itemsize == 4:
        _items(dst, dst_step, src, src_step, count, 4)
    elif itemsize == 8:
        _items(dst, dst_step, src, src_step, count, 8)
    elif itemsize == 2:
        _items(dst, dst_step, src, src_step, count, 2)
    else:
        _items(dst, dst_step, src, src_step, count, 1)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _items(
    dst: cython.p_char,
    dst_step: cython.longlong,
    src: cython.p_char,
    src_step: cython.longlong,
    count: cython.longlong,
    itemsize: cython.size_t,
) -> cython.void:
    while count >= 4:
        memcpy(dst, src, itemsize)
        memcpy(dst + dst_step, src + src_step, itemsize)
        memcpy(dst + 2 * dst_step, src + 2 * src_step, itemsize)
        memcpy(dst + 3 * dst_step, src + 3 * src_step, itemsize)
        dst, src, count = dst + 4 * dst_step, src + 4 * src_step, count - 4
    while count:
        memcpy(dst, src, itemsize)
        dst, src, count = dst + dst_step, src + src_step, count - 1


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
ELEMENT_FILL = Function(_element_fill, 6 + 3 * RANK, 0, False)
ELEMENT_FILL_KERNEL = cython.cast(cython.size_t, cython.address(ELEMENT_FILL))

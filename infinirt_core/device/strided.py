"""Copies and fills of views that are not contiguous."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from cython.cimports.infinirt_core.device.abi import Launch, Slots
from cython.cimports.infinirt_core.device.driver import pack
from cython.cimports.infinirt_core.device.tensor import RANKS, Layout
from cython.cimports.libc.stdlib import llabs
from cython.cimports.libc.string import memcmp, memset

from infinirt_core.device.buffer import Buffer, byte_view
from infinirt_core.device.queue import Queue
from infinirt_core.device.tensor import TensorView
from infinirt_core.device.work import READ, WRITE, Work

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.device.strided import HEAD, SLOT_COUNT

    from infinirt_core import cython_types as cython
else:
    import cython

THREADS = cython.declare(cython.uint, 256)
MOST_BLOCKS = cython.declare(cython.uint, 4096)
TILE = cython.declare(cython.longlong, 32)

_Side: TypeAlias = tuple[int, Sequence[int]]


def copy_strided(queue: Queue, dst: TensorView, src: TensorView) -> cython.bint:
    """Queue a copy between usable views if it is one launch, and say whether it was."""
    launch = cython.declare(Launch)
    slots = cython.declare(Slots)
    if (
        queue.is_diverted()
        or not queue.driver.strided_kernel
        or (dst._low < src._high and src._low < dst._high)
    ):
        return False
    if dst._at.rank != src._at.rank or memcmp(dst._at.shape, src._at.shape, dst._at.rank * 8):
        return False
    if dst.is_contiguous and src.is_contiguous:
        return False
    launch.slots = slots
    _describe(cython.address(launch), queue.driver.strided_kernel, dst, src, 0)
    queue.hold(src._memory.resource)
    queue.submitting(dst._memory.resource)
    try:
        queue.driver.launch(cython.address(launch), queue.handle)
    finally:
        queue.submitted()
    return True


def strided_work(kernel: int, dst: TensorView, src: TensorView | None, byte: int = 0) -> Work:
    """A launch of the backend's strided kernel. Without `src` it fills."""
    launch = cython.declare(Launch)
    slots = cython.declare(Slots)
    launch.slots = slots
    _describe(cython.address(launch), kernel, dst, src, byte)
    work = Work(pack(cython.address(launch)), "strided fill" if src is None else "strided copy").touch(
        dst, WRITE, 0
    )
    return work if src is None else work.touch(src, READ, 1)


def strided_arguments(shape: Sequence[int], itemsize: int, dst: _Side, src: _Side) -> bytes:
    """The slots of a strided copy. Each side is an address, and strides in bytes."""
    slots = cython.declare(Slots)
    target = cython.declare(Layout)
    source = cython.declare(Layout)
    target.rank, target.itemsize = len(shape), itemsize
    for axis in range(target.rank):
        target.shape[axis], target.strides[axis], source.strides[axis] = (
            shape[axis],
            dst[1][axis],
            src[1][axis],
        )
    _lay_out(slots, dst[0], cython.address(target), src[0], cython.address(source), 1)
    arguments: bytes = cython.cast(cython.p_char, slots)[: SLOT_COUNT * 8]
    return arguments


@cython.cfunc
@cython.cdivision(True)
def _describe(
    launch: cython.pointer[Launch],
    kernel: cython.size_t,
    dst: TensorView,
    src: TensorView | None,
    byte: cython.int,
) -> None:
    other: TensorView = dst if src is None else src
    source: cython.size_t = 0 if src is None else other._address
    _lay_out(
        launch.slots,
        dst._address,
        cython.address(dst._at),
        source,
        cython.address(other._at),
        dst._at.itemsize,
    )
    launch.slots[2] = byte
    launch.kernel, launch.count, launch.shared = kernel, SLOT_COUNT, 0
    launch.grid[0] = min((launch.slots[4] + THREADS - 1) // THREADS, MOST_BLOCKS)
    launch.block[0] = THREADS
    launch.grid[1] = launch.grid[2] = launch.block[1] = launch.block[2] = 1


@cython.cfunc
@cython.cdivision(True)
def _lay_out(
    slots: cython.p_ulonglong,
    dst: cython.size_t,
    target: cython.pointer[Layout],
    src: cython.size_t,
    source: cython.pointer[Layout],
    unit: cython.longlong,
) -> None:
    """Order the axes so that neighbouring threads write neighbouring bytes. Strides count `unit` bytes."""
    memset(slots, 0, SLOT_COUNT * 8)
    shape: cython.p_longlong = cython.cast(cython.p_longlong, slots + HEAD)
    dst_steps: cython.p_longlong = shape + RANKS
    src_steps: cython.p_longlong = dst_steps + RANKS
    rank: cython.int = 0
    count: cython.longlong = 1
    finest: cython.longlong = 1 << 62
    axis: cython.int
    for axis in range(target.rank):
        if target.shape[axis] != 1:
            place: cython.int = rank
            while place > 0 and llabs(dst_steps[place - 1]) < llabs(target.strides[axis] * unit):
                place -= 1
            _insert(
                shape,
                rank,
                place,
                target.shape[axis],
                target.strides[axis] * unit,
                source.strides[axis] * unit,
            )
            rank, count, finest = rank + 1, count * target.shape[axis], min(finest, llabs(src_steps[place]))
    last: cython.int = rank - 1
    # In a transposing copy, short runs of the last axis find the lines that they read still cached.
    if (
        1 < rank < RANKS
        and llabs(src_steps[last]) > finest
        and shape[last] > TILE
        and shape[last] % TILE == 0
    ):
        tiles: cython.longlong = shape[last] // TILE
        shape[last] = TILE
        _insert(shape, rank, 0, tiles, dst_steps[last] * TILE, src_steps[last] * TILE)
        rank += 1
    elif rank == 0:
        shape[0] = rank = 1
    slots[0], slots[1], slots[3], slots[4], slots[5] = dst, src, target.itemsize, count, rank


@cython.cfunc
def _insert(
    rows: cython.p_longlong,
    rank: cython.int,
    place: cython.int,
    length: cython.longlong,
    dst_step: cython.longlong,
    src_step: cython.longlong,
) -> None:
    """Add an axis to the three rows: the shape, dst's steps and src's."""
    axis: cython.int
    for axis in range(rank, place, -1):
        rows[axis], rows[RANKS + axis], rows[2 * RANKS + axis] = (
            rows[axis - 1],
            rows[RANKS + axis - 1],
            rows[2 * RANKS + axis - 1],
        )
    rows[place], rows[RANKS + place], rows[2 * RANKS + place] = length, dst_step, src_step


def contiguous_runs(*views: TensorView) -> Iterator[list[Buffer]]:
    """Split views of one shape into matching runs of bytes, for a backend with no strided kernel."""
    shape, itemsize = views[0].shape, views[0].dtype.itemsize
    outer = len(shape)
    while outer and all(view.strides[outer - 1] == prod(shape[outer:]) for view in views):
        outer -= 1
    nbytes = prod(shape[outer:]) * itemsize
    for position in itertools.product(*map(range, shape[:outer])):
        yield [byte_view(view._memory, view[position]._address, nbytes) for view in views]

"""Copies and fills of views that are not contiguous."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from operator import mul
from typing import TYPE_CHECKING, TypeAlias

from cython.cimports.infinirt_core._engine.abi import Launch, Slots, begin_launch
from cython.cimports.infinirt_core._memory.layout import RANKS, Layout
from cython.cimports.libc.stdlib import llabs
from cython.cimports.libc.string import memset

from infinirt_core._engine.work import KernelWork
from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region, byte_view
from infinirt_core.plugin.errors import ArgumentError

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._transfer.strided import HEAD, SLOT_COUNT

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import READ, WRITE, kernel_work
    from infinirt_core._memory.region import address_of

THREADS = cython.declare(cython.uint, 256)
MOST_BLOCKS = cython.declare(cython.uint, 4096)
WORD = cython.declare(cython.longlong, 8)
TILE = cython.declare(cython.longlong, 32)

_Side: TypeAlias = tuple[int, Sequence[int]]


def strided_work(
    kernel: cython.size_t, dst: TensorRegion, src: TensorRegion | None, filler: cython.ulonglong
) -> KernelWork:
    """A launch of the backend's strided kernel. Without `src` it fills, with a byte or a word of elements."""
    launch = cython.declare(Launch)
    slots = cython.declare(Slots)
    launch.slots = slots
    describe_strided(cython.address(launch), kernel, dst, src, filler)
    target = dst._access(WRITE, 0)
    if src is None:
        return kernel_work(None, "strided fill", cython.address(launch), (target,))
    return kernel_work(None, "strided copy", cython.address(launch), (target, src._access(READ, 1)))


def strided_arguments(shape: Sequence[int], itemsize: int, dst: _Side, src: _Side) -> bytes:
    """The slots of a strided copy. Each side is an address, and strides in bytes."""
    slots = cython.declare(Slots)
    target = cython.declare(Layout)
    source = cython.declare(Layout)
    target.rank, target.itemsize = len(shape), itemsize
    (dst_address, dst_strides), (src_address, src_strides) = dst, src
    for axis in range(target.rank):
        target.shape[axis] = shape[axis]
        target.strides[axis], source.strides[axis] = dst_strides[axis], src_strides[axis]
    _lay_out(slots, dst_address, cython.address(target), src_address, cython.address(source), 1)
    arguments: bytes = cython.cast(cython.p_char, slots)[: SLOT_COUNT * 8]
    return arguments


@cython.cdivision(True)
def describe_strided(
    launch: cython.pointer[Launch],
    kernel: cython.size_t,
    dst: TensorRegion,
    src: TensorRegion | None,
    filler: cython.ulonglong,
) -> cython.int:
    other: TensorRegion = dst if src is None else src
    source: cython.size_t = 0 if src is None else address_of(other)
    flat = cython.declare(Layout)
    target: cython.pointer[Layout] = cython.address(dst._at)
    origin: cython.pointer[Layout] = cython.address(other._at)
    if src is None and dst.is_contiguous:  # One axis will do, of whole words if they are aligned.
        flat.rank, flat.itemsize = 1, dst._at.itemsize if (address_of(dst) | dst.nbytes) % WORD else WORD
        flat.shape[0], flat.strides[0] = dst.nbytes // flat.itemsize, 1
        target = origin = cython.address(flat)
    _lay_out(launch.slots, address_of(dst), target, source, origin, target.itemsize)
    launch.slots[2] = filler
    begin_launch(launch, kernel, launch.slots)
    launch.count = SLOT_COUNT
    launch.grid[0] = min((launch.slots[4] + THREADS - 1) // THREADS, MOST_BLOCKS)
    launch.block[0] = THREADS
    launch.grid[1] = launch.grid[2] = launch.block[1] = launch.block[2] = 1
    return 0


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
            dst_step: cython.longlong = target.strides[axis] * unit
            place: cython.int = rank
            while place > 0 and llabs(dst_steps[place - 1]) < llabs(dst_step):
                place -= 1
            _insert(shape, rank, place, target.shape[axis], dst_step, source.strides[axis] * unit)
            rank, count, finest = rank + 1, count * target.shape[axis], min(finest, llabs(src_steps[place]))
    itemsize: cython.longlong = min(target.itemsize, WORD)
    if target.itemsize > WORD:  # The kernels move a complex128 as its two parts.
        if rank == RANKS:
            raise ArgumentError(f"a strided view of complex128 has at most {RANKS - 1} axes longer than 1")
        _insert(shape, rank, rank, 2, WORD, WORD)
        rank, count = rank + 1, count * 2
    last: cython.int = rank - 1
    is_transposing: cython.bint = 1 < rank < RANKS and llabs(src_steps[last]) > finest
    # Short runs of the last axis find the lines that they read still cached.
    if is_transposing and shape[last] > TILE and shape[last] % TILE == 0:
        tiles: cython.longlong = shape[last] // TILE
        shape[last] = TILE
        _insert(shape, rank, 0, tiles, dst_steps[last] * TILE, src_steps[last] * TILE)
        rank += 1
    elif rank == 0:
        shape[0] = rank = 1
    slots[0], slots[1], slots[3], slots[4], slots[5] = dst, src, itemsize, count, rank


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
        rows[axis] = rows[axis - 1]
        rows[RANKS + axis] = rows[RANKS + axis - 1]
        rows[2 * RANKS + axis] = rows[2 * RANKS + axis - 1]
    rows[place], rows[RANKS + place], rows[2 * RANKS + place] = length, dst_step, src_step


def contiguous_runs(*views: TensorRegion) -> Iterator[list[Region]]:
    """Split views of one shape into matching runs of bytes, for a backend with no strided kernel."""
    shape, itemsize = views[0].shape, views[0].dtype.itemsize
    outer = len(shape)
    while outer and all(view.strides[outer - 1] == prod(shape[outer:]) for view in views):
        outer -= 1
    nbytes = prod(shape[outer:]) * itemsize
    for position in itertools.product(*map(range, shape[:outer])):
        starts = [view._offset + itemsize * sum(map(mul, position, view.strides)) for view in views]
        yield [
            byte_view(view._allocation, start % (1 << 64), nbytes)
            for view, start in zip(views, starts, strict=True)
        ]

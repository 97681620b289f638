"""Copies and fills of views that are not contiguous."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeAlias

from infinirt_core.device.buffer import Buffer, byte_view
from infinirt_core.device.tensor import TensorView
from infinirt_core.device.work import READ, WRITE, Work
from infinirt_core.plugin.ops import MAX_RANK, KernelOp

_THREADS = 256
_MAX_BLOCKS = 4096
_TILE = 32
_ARGUMENTS = struct.Struct(f"<2Q{4 + 3 * MAX_RANK}q")


_Side: TypeAlias = tuple[int, Sequence[int]]


def strided_arguments(shape: Sequence[int], itemsize: int, dst: _Side, src: _Side, byte: int) -> bytes:
    """The slots of a strided kernel. Each side is an address, and strides in bytes."""
    # Neighbouring threads should write neighbouring bytes.
    axes = sorted(zip(shape, dst[1], src[1], strict=True), key=lambda axis: (axis[0] > 1, -abs(axis[1])))
    if src[0] and 1 < len(axes) < MAX_RANK:
        _tile(axes)
    padding = (0,) * (MAX_RANK - len(axes))
    lengths, dst_steps, src_steps = zip(*axes, strict=True)
    head = dst[0], src[0], byte, itemsize, prod(shape), len(axes)
    return _ARGUMENTS.pack(*head, *lengths, *padding, *dst_steps, *padding, *src_steps, *padding)


def _tile(axes: list[tuple[int, int, int]]) -> None:
    """In a transposing copy, take short runs of the last axis, so that the lines read are still cached."""
    length, dst_step, src_step = axes[-1]
    if (
        length > _TILE
        and length % _TILE == 0
        and any(count > 1 and abs(step) < abs(src_step) for count, _, step in axes)
    ):
        axes[-1] = _TILE, dst_step, src_step
        axes.insert(0, (length // _TILE, dst_step * _TILE, src_step * _TILE))


def strided_work(kernel: int, dst: TensorView, src: TensorView | None, byte: int = 0) -> Work:
    """A launch of the backend's strided kernel. Without `src` it fills."""
    itemsize = dst.dtype.itemsize
    sides = [
        (view._address, [stride * itemsize for stride in view.strides])
        for view in (dst, src)
        if view is not None
    ]
    arguments = strided_arguments(
        dst.shape, itemsize, sides[0], (0, dst.strides) if src is None else sides[1], byte
    )
    grid = min(-(-dst.size // _THREADS), _MAX_BLOCKS), 1, 1
    op = KernelOp(kernel, grid, (_THREADS, 1, 1), 0, arguments)
    work = Work(op, "strided fill" if src is None else "strided copy").touch(dst, WRITE, 0)
    return work if src is None else work.touch(src, READ, 1)


def contiguous_runs(*views: TensorView) -> Iterator[list[Buffer]]:
    """Split views of one shape into matching runs of bytes, for a backend with no strided kernel."""
    shape, itemsize = views[0].shape, views[0].dtype.itemsize
    outer = len(shape)
    while outer and all(view.strides[outer - 1] == prod(shape[outer:]) for view in views):
        outer -= 1
    nbytes = prod(shape[outer:]) * itemsize
    for position in itertools.product(*map(range, shape[:outer])):
        yield [byte_view(view._memory, view[position]._address, nbytes) for view in views]

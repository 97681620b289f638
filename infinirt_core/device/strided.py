"""Copies and fills of views that are not contiguous."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from math import prod

from infinirt_core.device.buffer import Buffer, byte_view
from infinirt_core.device.tensor import TensorView
from infinirt_core.device.work import READ, WRITE, Work
from infinirt_core.plugin.ops import MAX_RANK, KernelOp

_THREADS = 256
_MAX_BLOCKS = 4096
_ARGUMENTS = struct.Struct(f"<2Q{4 + 3 * MAX_RANK}q")


def strided_work(kernel: int, dst: TensorView, src: TensorView | None, byte: int = 0) -> Work:
    """A launch of the backend's strided kernel. Without `src` it fills."""
    # Neighbouring threads should write neighbouring bytes.
    axes = sorted(range(dst.ndim), key=lambda axis: -abs(dst.strides[axis]))
    itemsize = dst.dtype.itemsize
    padding = [0] * (MAX_RANK - dst.ndim)
    slots = [dst._address, 0 if src is None else src._address, byte, itemsize, dst.size, dst.ndim]
    slots += [dst.shape[axis] for axis in axes] + padding
    for view in (dst, dst if src is None else src):
        slots += [view.strides[axis] * itemsize for axis in axes] + padding
    grid = min(-(-dst.size // _THREADS), _MAX_BLOCKS), 1, 1
    op = KernelOp(kernel, grid, (_THREADS, 1, 1), 0, _ARGUMENTS.pack(*slots))
    work = Work(op, "strided fill" if src is None else "strided copy").touch(dst, WRITE)
    return work if src is None else work.touch(src, READ)


def contiguous_runs(*views: TensorView) -> Iterator[list[Buffer]]:
    """Split views of one shape into matching runs of bytes, for a backend with no strided kernel."""
    shape, itemsize = views[0].shape, views[0].dtype.itemsize
    outer = len(shape)
    while outer and all(view.strides[outer - 1] == prod(shape[outer:]) for view in views):
        outer -= 1
    nbytes = prod(shape[outer:]) * itemsize
    for position in itertools.product(*map(range, shape[:outer])):
        yield [byte_view(view._memory, view[position]._address, nbytes) for view in views]

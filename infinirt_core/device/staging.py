"""Moves an ordinary array to or from a device, at the speed of the link.

Several threads copy each piece into or out of pinned memory while the device moves the piece before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from infinirt_core.backends.cpu import host_copy
from infinirt_core.device.buffer import Buffer, byte_view, new_buffer
from infinirt_core.device.strided import strided_arguments
from infinirt_core.device.work import Work
from infinirt_core.plugin.ops import MAX_RANK, CopyOp
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core.device.memory import Region
    from infinirt_core.device.queue import Queue
    from infinirt_core.device.resource import Handle

Array: TypeAlias = npt.NDArray[Any]

_WORTH_SHARING = 512 << 10
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 20, 8 << 20
_PIECES_UNDER_WAY = 3


def copy_array(dst: Array, src: Array) -> None:
    """`dst[...] = src` for arrays of one shape and type, on several threads if they are large."""
    if dst.nbytes < _WORTH_SHARING or dst.ndim > MAX_RANK or np.may_share_memory(dst, src):
        dst[...] = src
    elif dst.flags.c_contiguous and src.flags.c_contiguous:
        host_copy.copy_bytes(address_of(dst), address_of(src), dst.nbytes)
    elif dst.itemsize in (1, 2, 4, 8):
        sides = (address_of(dst), dst.strides), (address_of(src), src.strides)
        host_copy.copy_strided(strided_arguments(dst.shape, dst.itemsize, *sides, 0), dst.nbytes >> 16)
    else:
        dst[...] = src


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def as_array(region: Region, model: Array) -> Array:
    """Memory that the host can reach, laid out densely with the model's shape and type."""
    return np.ndarray(model.shape, model.dtype, region._bytes())


def pieces(array: Array, region: Region, limit: int) -> Iterator[tuple[Array, Buffer]]:
    """Matching parts of an array and of its dense image in `region`, each of at most `limit` bytes."""
    offset = 0
    for piece in _split(array.reshape(-1) if array.flags.c_contiguous else array, limit):
        yield piece, byte_view(region._memory, region._address + offset, piece.nbytes)
        offset += piece.nbytes


def _split(array: Array, limit: int) -> Iterator[Array]:
    row_bytes = array.nbytes // len(array)
    if row_bytes > limit and array.ndim > 1:
        for row in array:
            yield from _split(row, limit)
        return
    step = max(limit // row_bytes, 1)
    for start in range(0, len(array), step):
        yield array[start : start + step]


def upload(queue: Queue, dst: Region, array: Array) -> None:
    """Return once the array has been read. The last pieces may still be on their way."""
    under_way: deque[tuple[Buffer, Handle | None]] = deque()
    for piece, part in pieces(array, dst, limit := _piece_bytes(array)):
        stage = _free_stage(queue, under_way, limit)
        copy_array(as_array(stage, piece), piece)
        _queue_copy(queue, part, stage, MemcpyKind.HOST_TO_DEVICE, piece.nbytes)
        under_way.append((stage, queue.fence()))


def download(queue: Queue, array: Array, src: Region) -> None:
    """Return once the array is complete."""
    under_way: deque[tuple[Buffer, Handle | None]] = deque()
    waiting: deque[Array] = deque()
    for piece, part in pieces(array, src, limit := _piece_bytes(array)):
        stage = _free_stage(queue, under_way, limit)
        if len(waiting) > len(under_way):
            copy_array(waiting[0], as_array(stage, waiting.popleft()))
        _queue_copy(queue, stage, part, MemcpyKind.DEVICE_TO_HOST, piece.nbytes)
        under_way.append((stage, queue.fence()))
        waiting.append(piece)
    for piece, (stage, fence) in zip(waiting, under_way, strict=True):
        queue.await_fence(fence, inf)
        copy_array(piece, as_array(stage, piece))


def _piece_bytes(array: Array) -> int:
    """Small pieces start the overlap sooner, and large ones take fewer calls."""
    return max(
        min(max(1 << (array.nbytes // 8).bit_length() >> 1, _SMALLEST_PIECE), _LARGEST_PIECE), array.itemsize
    )


def _free_stage(queue: Queue, under_way: deque[tuple[Buffer, Handle | None]], nbytes: int) -> Buffer:
    if len(under_way) < _PIECES_UNDER_WAY:
        return new_buffer(queue.driver.host_pool, nbytes)
    stage, fence = under_way.popleft()
    queue.await_fence(fence, inf)
    return stage


def _queue_copy(queue: Queue, dst: Region, src: Region, kind: MemcpyKind, nbytes: int) -> None:
    queue.run(
        Work(CopyOp(dst._address, src._address, nbytes, kind), "copy").keep(dst._memory).keep(src._memory)
    )

"""NumPy arrays of any layout, in pieces that fit staging memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region
from infinirt_core._transfer.staging import piece_bytes
from infinirt_core._transfer.strided import strided_arguments
from infinirt_core.plugin._threads.parallel_copy import copy_bytes, copy_strided
from infinirt_core.plugin.ops import MAX_RANK

Array: TypeAlias = npt.NDArray[Any]

_WORTH_SHARING = 512 << 10


def copy_array(dst: Array, src: Array) -> None:
    """`dst[...] = src` for arrays of one shape and type, on several threads if they are large."""
    is_odd = dst.ndim > MAX_RANK or dst.itemsize not in (1, 2, 4, 8)
    if dst.nbytes < _WORTH_SHARING or is_odd or np.may_share_memory(dst, src):
        dst[...] = src
    elif dst.flags.c_contiguous and src.flags.c_contiguous:
        copy_bytes(address_of(dst), address_of(src), dst.nbytes, False)
    else:
        sides = (address_of(dst), dst.strides), (address_of(src), src.strides)
        copy_strided(strided_arguments(dst.shape, dst.itemsize, *sides), dst.nbytes >> 16)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def as_array(region: Region, model: Array) -> Array:
    """Memory that the host can reach, laid out densely with the model's shape and type."""
    return np.ndarray(model.shape, model.dtype, region._bytes())


def strided_array(tensor: TensorRegion, span: Array | None = None) -> Array:
    """A tensor that the host can reach, in place. `span` is its bytes, if something must keep them alive."""
    dtype = tensor.dtype.dtype
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, tensor._bytes() if span is None else span, tensor._below, strides)


def split(array: Array, limit: int) -> Iterator[Array]:
    """The array in C order, in parts of at most `limit` bytes."""
    if array.flags.c_contiguous:
        array = array.reshape(-1).view(np.uint8)
    row_bytes = array.nbytes // len(array)
    if row_bytes > limit:
        for row in range(len(array)):
            yield from split(array[row, ...], limit)
        return
    for start in range(0, len(array), limit // row_bytes):
        yield array[start : start + limit // row_bytes]


class StagedPiece(NamedTuple):
    """A part of a strided array, on its way to a pinned slot if `is_upload`, or else from one."""

    part: Array
    nbytes: int
    is_upload: bool

    def move(self, slot: int) -> None:
        room = memoryview((ctypes.c_char * self.nbytes).from_address(slot))
        staged: Array = np.ndarray(self.part.shape, self.part.dtype, room)
        copy_array(*((staged, self.part) if self.is_upload else (self.part, staged)))


def for_staging(array: Array, is_upload: bool) -> tuple[int, list[StagedPiece] | None]:
    """The arguments `host` and `pieces` of `staging.upload` or `staging.download`."""
    if array.flags.c_contiguous:
        return address_of(array), None
    return 0, [StagedPiece(part, part.nbytes, is_upload) for part in split(array, piece_bytes(array.nbytes))]

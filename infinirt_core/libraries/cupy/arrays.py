"""Describes, makes and views CuPy's arrays, and gives it our streams."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy

from infinirt_core.plugin.arrays import ArrayInfo, Memory
from infinirt_core.plugin.errors import Uncapturable

_MOST_LAYOUTS = 4096


class ArrayKind(NamedTuple):
    dtype: Any
    device: int


def memory_of(array: Any) -> Memory:
    memory = array.data.mem
    return memory.ptr, memory.size


def layout_of(array: Any) -> tuple[Any, ...]:
    """Return an array's address, and then all that a copy of it would share."""
    return array.data.ptr, array.shape, array.strides, array.dtype


def describe_array(array: Any) -> ArrayInfo:
    if type(array) is not cupy.ndarray:
        raise Uncapturable(f"it takes or returns a {type(array).__name__}, which is no plain array")
    dtype, data = array.dtype, array.data
    name, kind = _name_and_kind(dtype, data.device_id)
    strides = _in_elements(array.strides, dtype.itemsize)
    return ArrayInfo(data.ptr, array.shape, strides, dtype.itemsize, name, kind)


@cache
def _name_and_kind(dtype: Any, device: int) -> tuple[str, ArrayKind]:
    if dtype.fields is not None:
        raise Uncapturable("it takes or returns an array of records")
    return dtype.name, ArrayKind(dtype, device)


@lru_cache(_MOST_LAYOUTS)
def _in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    if any(each % itemsize for each in strides):
        raise Uncapturable("it takes or returns an array whose strides are not whole elements")
    return tuple(each // itemsize for each in strides)


def new_array(kind: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, int]:
    if (span := _span_unless_dense(shape, strides)) is None:
        array = cupy.ndarray(shape, kind.dtype)
    else:
        below, count = span
        array = view_array(cupy.ndarray(count, kind.dtype), kind, below * kind.dtype.itemsize, shape, strides)
    return array, array.data.ptr


@lru_cache(_MOST_LAYOUTS)
def _span_unless_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int] | None:
    """Count a layout's elements below its first, and all that it spans. None for C's dense order."""
    step, is_dense = 1, True
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        is_dense, step = is_dense and stride == step, step * length
    if is_dense or not step:
        return None
    reaches = [stride * (length - 1) for length, stride in zip(shape, strides, strict=True)]
    return -sum(each for each in reaches if each < 0), 1 + sum(map(abs, reaches))


def view_array(base: Any, kind: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    in_bytes = [each * kind.dtype.itemsize for each in strides]
    return cupy.ndarray(shape, kind.dtype, base.data + offset, in_bytes)


def unowned(array: Any, owner: object = None) -> Any:
    """Return the same view without ownership of its memory. It keeps only `owner` alive."""
    address, nbytes = memory_of(array)
    memory = cupy.cuda.UnownedMemory(address, nbytes, owner, array.data.device_id)
    data = cupy.cuda.MemoryPointer(memory, array.data.ptr - address)
    return cupy.ndarray(array.shape, array.dtype, data, array.strides)


class StreamHandle:
    """A handle with the CUDA stream protocol, which CuPy lacks before 14. It keeps `owner` alive."""

    def __init__(self, handle: int, owner: object = None) -> None:
        self.__cuda_stream__, self._owner = lambda: (0, handle), owner


def stream_with(handle: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates the other.
        return cupy.cuda.Stream.from_external(StreamHandle(handle))
    return cupy.cuda.ExternalStream(handle)

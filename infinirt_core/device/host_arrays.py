"""What the host holds, as NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from infinirt_core.device.array_pieces import Array
from infinirt_core.device.checks import wrong_type
from infinirt_core.device.dlpack import import_tensor
from infinirt_core.device.dtype import DTypeLike, as_dtype
from infinirt_core.device.foreign_arrays import is_host_array
from infinirt_core.device.memory import Region
from infinirt_core.device.tensor import TensorView
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError


def host_array(value: Any, what: str, writes: bool) -> Array:
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif is_host_array(value):
        array = _borrowed_array(value)
    else:
        try:
            array = np.asarray(memoryview(value))
        except TypeError:
            wrong_type(value, what, "a Buffer, a TensorView or an array")
    if array.dtype.hasobject:
        raise ArgumentTypeError(f"{what} holds Python objects, which cannot be copied as bytes")
    if writes and not array.flags.writeable:
        raise ArgumentError(f"{what} is read-only")
    return array


def to_array(data: npt.ArrayLike, dtype: DTypeLike | None) -> Array:
    """Host data as an array in this machine's byte order."""
    if isinstance(data, Region):
        wrong_type(data, "data", "on the host (`Stream.copy` copies tensors)")
    wanted = None if dtype is None else as_dtype(dtype).dtype
    try:
        array = np.asarray(
            data if isinstance(data, np.ndarray) or not is_host_array(data) else _borrowed_array(data), wanted
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the data is not an array of numbers that fit: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def broadcast(value: npt.ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return np.broadcast_to(to_array(value, dtype), shape)


class _Lent:
    """Keeps a tensor alive for as long as NumPy has an array on its bytes."""

    def __init__(self, tensor: TensorView) -> None:
        self.tensor = tensor
        span = tensor._high - tensor._low
        self.__array_interface__ = {
            "shape": (span,),
            "typestr": "|u1",
            "data": (tensor._low, tensor._memory.readonly),
        }


def _borrowed_array(producer: Any) -> Array:
    """Another library's host array in place. NumPy's own import does not know bfloat16."""
    tensor = import_tensor(producer, None)
    if not tensor.nbytes:
        return np.empty(tensor.shape, tensor.dtype.dtype)
    return strided_array(tensor, np.asarray(_Lent(tensor)))


def strided_array(tensor: TensorView, span: Array | None = None) -> Array:
    dtype = tensor.dtype.dtype
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    buffer = tensor._bytes() if span is None else span
    return np.ndarray(tensor.shape, dtype, buffer, tensor._address - tensor._low, strides)

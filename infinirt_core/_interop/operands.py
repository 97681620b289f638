"""Turns what a program passes to a launch or a copy into regions and NumPy arrays."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.context import Context
from infinirt_core._engine.dtype import DTypeLike, as_dtype
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.dlpack import HOST, device_for, import_from_host
from infinirt_core._interop.foreign import device_array
from infinirt_core._interop.records import without_records
from infinirt_core._memory.layout import blank_tensor
from infinirt_core._memory.region import Region
from infinirt_core._transfer.pieces import Array, strided_array
from infinirt_core.plugin.errors import ArgumentError

ARRAY_TYPE = np.ndarray


def copy_operand(context: Context, value: Any, queue: Queue, what: str) -> Region | Array:
    if isinstance(value, np.ndarray):
        return without_records(np.asarray(value))
    if _is_host_array(value):
        return _borrowed_array(context, value)
    if (region := device_array(context, value, queue)) is not None:
        return region
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        wrong_type(value, what, "a Buffer, a TensorView or an array")
        raise


def to_array(context: Context, data: npt.ArrayLike, dtype: DTypeLike | None) -> Array:
    """Host data as an array in this machine's byte order."""
    if isinstance(data, Region):
        wrong_type(data, "data", "on the host (`Stream.copy` copies tensors)")
    wanted = None if dtype is None else as_dtype(dtype).dtype
    try:
        is_borrowed = not isinstance(data, np.ndarray) and _is_host_array(data)
        array = np.asarray(_borrowed_array(context, data) if is_borrowed else data, wanted)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the data is not an array of numbers that fit: {error}") from error
    return without_records(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def _is_host_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and device_for(value)[0] == HOST


def _borrowed_array(context: Context, producer: Any) -> Array:
    """Another library's host array in place. NumPy's own import does not know bfloat16."""
    tensor = import_from_host(context, producer, blank_tensor())
    if not tensor.nbytes:
        return np.empty(tensor.shape, tensor.dtype.dtype)
    data, nbytes = (tensor._low, tensor._allocation.is_readonly), tensor._high - tensor._low
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": data}
    span = SimpleNamespace(__array_interface__=interface, tensor=tensor)  # NumPy keeps this alive.
    return strided_array(tensor, np.asarray(span))

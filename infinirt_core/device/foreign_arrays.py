"""Other libraries' arrays as arguments, and `__cuda_array_interface__` both ways."""

from __future__ import annotations

from math import inf, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from infinirt_core.device.dlpack import HOST_KINDS, import_tensor
from infinirt_core.device.dtype import DataType, as_dtype
from infinirt_core.device.memory import borrow
from infinirt_core.device.tensor import TensorView, dense_strides, strided_view
from infinirt_core.device.upkeep import drain_all
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError

if TYPE_CHECKING:
    from infinirt_core.device.queue import Queue


def as_region(value: Any, queue: Queue) -> TensorView | None:
    """View a device array in place, with its pending work ordered before the queue's next.

    A NumPy array is not one, even on the CPU, so that a program that works there works on a GPU.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        return None
    if hasattr(value, "__dlpack__"):
        return import_tensor(value, queue)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_interface(value, queue)
    return None


def is_host_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in HOST_KINDS


def cuda_array_interface(view: TensorView) -> dict[str, Any]:
    device, itemsize = view.device, view.dtype.itemsize
    if not device._is_cuda or view.dtype is DataType.BFLOAT16:
        raise AttributeError(f"{view!r} has no __cuda_array_interface__; use DLPack")
    view._memory.export()
    if device._capture_on_this_thread() is None:
        drain_all(device._driver, inf)
    return {
        "version": 3,
        "shape": view.shape,
        "strides": None if view.is_contiguous else tuple(stride * itemsize for stride in view.strides),
        "typestr": view.dtype.dtype.str,
        "data": (view._address if view.nbytes else 0, view._memory.readonly),
        "stream": None,
    }


def _from_interface(value: Any, queue: Queue) -> TensorView:
    described, driver = value.__cuda_array_interface__, queue.driver
    dtype, shape, (address, readonly) = (
        as_dtype(described["typestr"]),
        tuple(described["shape"]),
        described["data"],
    )
    if not driver.device._is_cuda or (prod(shape) and not driver.call("can_reach", address)):
        raise DeviceMismatchError(f"this {type(value).__name__} is not on {driver.name}")
    steps = described.get("strides")
    if described.get("mask") is not None or any(step % dtype.itemsize for step in steps or ()):
        raise ArgumentError("an array with a mask, or with strides of part of an element, cannot be used")
    if described.get("stream") not in (None, queue.handle) and queue.recorder is None:
        event = driver.event(False)
        driver.expect_default_streams()
        driver.record(event.value, described["stream"])
        queue.follow(event)
    strides = tuple(step // dtype.itemsize for step in steps) if steps else dense_strides(shape)
    memory = borrow(driver, value, address, prod(shape) * dtype.itemsize, False, readonly)
    return strided_view(memory, address, dtype, shape, strides)

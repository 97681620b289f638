"""`__cuda_array_interface__`, both ways."""

from __future__ import annotations

from math import inf, prod
from typing import Any

from infinirt_core._engine.captures import capture_on_this_thread
from infinirt_core._engine.context import Context
from infinirt_core._engine.dtype import as_dtype
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core._interop.streams import follow_stream
from infinirt_core._memory.allocation import borrow
from infinirt_core._memory.layout import TensorRegion
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError


def export_interface(view: TensorRegion) -> dict[str, Any]:
    context, itemsize = view._allocation.context, view.dtype.itemsize
    if not context.is_cuda or not view.dtype.is_numpys_own:
        raise AttributeError(f"{view!r} has no __cuda_array_interface__; use DLPack")
    if min(view.strides, default=0) < 0:
        for library in loaded_libraries():
            library.check_reversed_export("")  # Nothing tells which library asks.
    view._allocation.export()
    if (capture := capture_on_this_thread(context.driver)) is None:
        context.drain_all(inf)
    else:
        capture.keep(view._allocation)
    return {
        "version": 3,
        "shape": view.shape,
        "strides": None if view.is_contiguous else tuple(stride * itemsize for stride in view.strides),
        "typestr": view.dtype.dtype.str,
        "data": (view._address if view.nbytes else 0, view._allocation.is_readonly),
        "stream": None,
    }


def import_interface(context: Context, value: Any, queue: Queue, blank: TensorRegion) -> Any:
    described, driver = value.__cuda_array_interface__, context.driver
    dtype, shape = as_dtype(described["typestr"]), tuple(described["shape"])
    (address, is_readonly), stream = described["data"], described.get("stream")
    if not context.is_cuda or (prod(shape) and not driver.call("can_reach", address)):
        raise DeviceMismatchError(f"this {type(value).__name__} is not on {driver.name}")
    steps = described.get("strides") or ()
    if described.get("mask") is not None or any(step % dtype.itemsize for step in steps):
        raise ArgumentError("an array with a mask, or with strides of part of an element, cannot be used")
    if stream not in (None, queue.handle) and queue.recorder is None:
        follow_stream(context, queue, stream)
    allocation = borrow(context, value, address, prod(shape) * dtype.itemsize, False, is_readonly)
    allocation.come_from(stream or 0)
    return blank._lay_over(allocation, 0, dtype, shape, [step // dtype.itemsize for step in steps])

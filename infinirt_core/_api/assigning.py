"""Typed fills."""

from __future__ import annotations

from math import inf

from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.queue import Queue, current_observers
from infinirt_core._kernels.declarations import Parameter
from infinirt_core._kernels.values import pack_value
from infinirt_core._memory.layout import TensorRegion, blank_tensor
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.records import ParamInfo


def element_of(value: object, dtype: DataType) -> bytes:
    """A number's bytes. It must fit as it must for a kernel's parameter of that type."""
    return pack_value(value, Parameter(dtype, ParamInfo(dtype.itemsize), "the value", False, 0))[
        : dtype.itemsize
    ]


def assign(transfers: Transfers, queue: Queue, dst: object, value: object) -> None:
    if not isinstance(dst, Region):
        from infinirt_core._interop.operands import device_array

        dst = imported if (imported := device_array(transfers.context, dst, queue)) is not None else dst
    if not isinstance(dst, TensorRegion):
        return wrong_type(dst, "dst", "a tensor on the device (`fill` sets bytes)")  # type: ignore[return-value]
    element = element_of(value, dst.dtype)
    dst._admit(queue.driver, True)
    if dst.nbytes:
        _repeat(transfers, queue, dst, element)


def assign_now(transfers: Transfers, dst: TensorRegion, element: bytes) -> None:
    """Fill a new, contiguous tensor. No capture sees it."""
    dst._allocation.stay_put()
    if (observers := current_observers()) is not None:
        observers.host_accessed(region=dst, writes=True)
    if dst.nbytes:
        queue = transfers.context.helper_queue()
        _repeat(transfers, queue, dst, element)
        queue.drain(inf)


def _repeat(transfers: Transfers, queue: Queue, dst: TensorRegion, element: bytes) -> None:
    import numpy as np

    if len(set(element)) == 1:
        transfers.fill(queue, dst, element[0])
        return
    first: Region = transfers.temporary(len(element), False)
    transfers.write_now(first, np.frombuffer(element, np.uint8))
    if transfers.context.builtin_kernel("strided_kernel"):
        repeated = blank_tensor()._lay_over(first._allocation, 0, dst.dtype, dst.shape, [0] * len(dst.shape))
        transfers.copy(queue, dst, repeated, True)
        return
    # With only plain copies, each doubles what is done.
    dense = dst if dst.is_contiguous else transfers.temporary(dst.nbytes, False)
    done = len(element)
    transfers.copy(queue, dense._part(0, done), first, False)
    while step := min(done, dst.nbytes - done):
        transfers.copy(queue, dense._part(done, step), dense._part(0, step), False)
        done += step
    if dense is not dst:
        transfers.copy(queue, dst, dense, False)

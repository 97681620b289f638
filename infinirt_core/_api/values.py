"""Reads, copies and comparisons of memory whose values are on a device."""

from __future__ import annotations

from collections.abc import Coroutine
from importlib import import_module
from numbers import Number
from typing import TYPE_CHECKING, Any

from cython.cimports.libc.math import INFINITY

from infinirt_core._api.lookup import device_of
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.dlpack import HOST
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.queue import queue_of


def read(region: Region, stream: Any = None) -> Any:
    transfers: Transfers = device_of[region._allocation.context]._transfers
    if stream is None:
        return transfers.read(region)
    queue: Queue = queue_of(stream)
    queue.admit_wait("reading memory back")
    array = transfers.array_like(region)
    queue.wait(INFINITY)  # A copy on an idle stream needs no host function.
    transfers.copy(queue, array, region, False)
    queue.wait(INFINITY)
    return array


def read_later(region: Region, stream: Any) -> Coroutine[Any, Any, Any]:
    """Queue a download now, so that later work cannot change it, and return a coroutine for the array."""
    transfers: Transfers = device_of[region._allocation.context]._transfers
    queue: Queue = queue_of(stream)
    queue.admit_wait("reading memory back")
    array = transfers.array_like(region)
    staged = None if transfers.context.has_host_access else transfers.temporary(region.nbytes, True)
    transfers.copy(queue, array if staged is None else staged, region, False)
    return transfers.arrays().arrival(stream.record(), array, staged)  # type: ignore[no-any-return]


def for_consumer(tensor: Any, place: Any, copy: Any) -> Any:
    """The tensor or a copy, as DLPack's `dl_device` and `copy` ask."""
    if place is None or tuple(place) == tensor.__dlpack_device__():
        return tensor.device._duplicate(tensor) if copy else tensor
    if tuple(place) != (HOST, 0) or not (copy or copy is None):
        raise BufferError("a tensor is exported on its own device, or as a copy on the host")
    return import_module("infinirt_core").device("cpu").asarray(read(tensor))


def as_numpy(region: Region, dtype: Any, copy: Any) -> Any:
    if copy is False:
        raise ArgumentError(f"NumPy cannot view {region!r} in place; use `numpy()`, or DLPack")
    return read(region) if dtype is None else read(region).astype(dtype, copy=False)


def refuse_to_compare(region: Region, other: object) -> Any:
    if isinstance(other, (Number, Region, bytes, bytearray, list, tuple)) or hasattr(other, "__array__"):
        raise ArgumentTypeError(
            f"the values of {region!r} are not compared; use `numpy()` for those, or `is`"
        )
    return NotImplemented

"""Reads, copies and comparisons of memory whose values are on a device."""

from __future__ import annotations

from collections.abc import Coroutine
from importlib import import_module
from numbers import Number
from typing import Any

from infinirt_core._api.lookup import device_of
from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.queue import QueueOwner
from infinirt_core._interop.dlpack import HOST
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError


def read(region: Region, stream: Any = None) -> Any:
    transfers = device_of[region._allocation.context]._transfers
    if stream is None:
        return transfers.read(region)
    _admit_read(stream)
    array = transfers.arrays().empty_like(region)
    stream.synchronize()  # A copy on an idle stream needs no host function.
    stream.copy(array, region)
    stream.synchronize()
    return array


def read_later(region: Region, stream: Any) -> Coroutine[Any, Any, Any]:
    """The copy is queued now, so that later work on the stream does not change the result."""
    _admit_read(stream)
    device = device_of[region._allocation.context]
    staged = device.alloc_host(region.nbytes)
    stream.copy(staged, region)
    copied = stream.record()

    async def arrived() -> Any:
        await copied
        array = device._transfers.arrays().empty_like(region)
        array.reshape(-1).view("uint8")[:] = staged._bytes()
        return array

    return arrived()


def _admit_read(stream: Any) -> None:
    if not isinstance(stream, QueueOwner):
        wrong_type(stream, "stream", "a Stream")
    stream._use().admit_wait("reading memory back")


def duplicate(region: Any) -> Any:
    """A dense copy in the same kind of memory, made once the work queued on the device is done."""
    device = region.device
    copy = (device.alloc_host if region._allocation.is_host else device.alloc)(region.nbytes)
    copy = copy if region._dtype is None else copy.view(region.dtype, region.shape)
    device.synchronize()
    device.default_stream.copy(copy, region)
    device.default_stream.synchronize()
    return copy


def for_consumer(tensor: Any, place: Any, copy: Any) -> Any:
    """The tensor or a copy, as DLPack's `dl_device` and `copy` ask."""
    if place is None or tuple(place) == tensor.__dlpack_device__():
        return duplicate(tensor) if copy else tensor
    if tuple(place) != (HOST, 0) or not (copy or copy is None):
        raise BufferError("a tensor is exported on its own device, or as a copy on the host")
    return import_module("infinirt_core").device("cpu").asarray(read(tensor))


def as_numpy(region: Region, dtype: Any, copy: bool | None) -> Any:
    if copy is False:
        raise ArgumentError(f"NumPy cannot view {region!r} in place; use `numpy()`, or DLPack")
    return read(region) if dtype is None else read(region).astype(dtype, copy=False)


def refuse_to_compare(region: Region, other: object) -> Any:
    if isinstance(other, (Number, Region, bytes, bytearray, list, tuple)) or hasattr(other, "__array__"):
        raise ArgumentTypeError(
            f"the values of {region!r} are not compared; use `numpy()` for those, or `is`"
        )
    return NotImplemented

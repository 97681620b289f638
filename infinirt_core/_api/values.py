"""What `bool`, `==` and `numpy.asarray` do with memory whose values are on a device."""

from __future__ import annotations

from numbers import Number
from typing import Any

from infinirt_core._api.lookup import device_of
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError


def read(region: Region) -> Any:
    return device_of[region._allocation.context]._transfers.read(region)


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

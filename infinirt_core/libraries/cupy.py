"""CuPy's plugin."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import cupy

from infinirt_core.plugin import LEGACY_STREAM, hookimpl
from infinirt_core.plugin.arrays import Following, Memory

interface_version = (1, 2)


@hookimpl
def array_type() -> type:
    return cupy.ndarray  # type: ignore[no-any-return]


@hookimpl
def lend(array: Any) -> tuple[Any, object, int]:
    stream = cupy.cuda.get_current_stream(array.device.id)
    return array, stream, stream.ptr or LEGACY_STREAM


@hookimpl
def from_tensor(tensor: Any) -> Any:
    return cupy.from_dlpack(tensor)


@hookimpl
def memory_of(array: Any) -> Memory:
    return array.data.mem.ptr, array.data.mem.size


@hookimpl
def use_stream(stream: Any) -> AbstractContextManager[object]:
    wrap = getattr(cupy.cuda.Stream, "from_external", lambda ours: cupy.cuda.ExternalStream(ours.handle))
    return wrap(stream)  # type: ignore[no-any-return]


@hookimpl
def following() -> Following:
    return Following(
        layout={"shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "device", "data", "T"}
    )


@hookimpl
def fingerprint(value: Any) -> Any:
    return _layout if isinstance(value, cupy.ndarray) else None


def _layout(array: Any) -> object:
    return array.data.ptr, array.shape, array.strides, array.dtype

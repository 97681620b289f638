"""The CNRT library, and CNDrv beside it."""

from __future__ import annotations

import ctypes
import os
from functools import cache, cached_property

from infinirt_core.plugin import errors
from infinirt_core.plugin.library import Api, Library, Search, open_library

_SEARCH = Search(["libcnrt.so"], ["NEUWARE_HOME"], ["/usr/local/neuware"], ["lib64"])
_REQUIRED = (
    *("cnrtGetDeviceCount", "cnrtGetDevice", "cnrtSetDevice", "cnrtSyncDevice", "cnrtMemGetInfo"),
    *("cnrtMalloc", "cnrtFree", "cnrtHostMalloc", "cnrtFreeHost", "cnrtQueueCreate", "cnrtQueueDestroy"),
    *("cnrtQueueQuery", "cnrtQueueWaitNotifier", "cnrtNotifierCreate", "cnrtNotifierDestroy"),
    *("cnrtPlaceNotifier", "cnrtQueryNotifier", "cnrtQueueSync"),
)
_DRIVER_CALLS = ("cnModuleLoadFatBinary", "cnModuleGetKernel", "cnModuleUnload", "cnInvokeKernel")
_OLDEST = (5, 0, 0)
# The header's text names the second, and Cambricon's own code tests for the first.
_NOT_READY = (1, 632014)
_ERROR_TYPES: dict[int, type[errors.Error]] = {
    100004: errors.DeviceNotFoundError,
    100010: errors.OutOfMemoryError,
    100050: errors.UnsupportedError,
    100100: errors.OutOfMemoryError,
    100360: errors.CaptureError,
    100361: errors.CaptureError,
}
# Larger than any version's device properties, which begin with the name.
_PROPERTIES_BYTES = 8192


class Cnrt(Api):
    def error(self, status: int, call: str) -> errors.Error:
        text = ": ".join(
            filter(None, (self.text(name, status) for name in ("cnrtGetErrorName", "cnrtGetErrorStr")))
        )
        kind = _ERROR_TYPES.get(status, errors.DeviceError)
        return kind(
            f"{call} failed with {text or 'no text'} (CNRT error {status})", code=status, text=text or None
        )

    def is_ready(self, query: str, handle: int) -> bool:
        status = self.status(query, handle)
        if status and status not in _NOT_READY:
            raise self.error(status, query)
        return not status

    def is_idle(self, queue: int) -> bool:
        """Say whether a queue's work is done, and raise if it failed. Only a wait is said to tell that."""
        if is_done := self.is_ready("cnrtQueueQuery", queue):
            self.call("cnrtQueueSync", queue)
        return is_done

    def is_capturing(self, queue: int) -> bool:
        return self.has("cnrtQueueIsCapturing") and bool(self.get_last("cnrtQueueIsCapturing", queue))

    @cached_property
    def copy_call(self) -> str:
        return next(filter(self.has, ["cnrtMemcpyAsync_V3", "cnrtMemcpyAsync_V2"]), "cnrtMemcpyAsync")

    @cached_property
    def driver(self) -> Api:
        beside = os.path.join(os.path.dirname(self.library.file), "libcndrv.so")
        return _Cndrv(open_library([beside, "libcndrv.so"], lambda library: library.need(_DRIVER_CALLS)))

    def version(self, call: str) -> tuple[int, ...]:
        parts = [ctypes.c_int() for _ in range(3)]
        if self.has(call):
            self.status(call, *map(ctypes.byref, parts))
        return tuple(part.value for part in parts)

    def software(self) -> str:
        return f"{self.library.identity()} driver {_dotted(self.version('cnrtDriverGetVersion'))}"

    def device_name(self, index: int) -> str:
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        if self.has("cnrtGetDeviceProperties_V3"):
            self.call("cnrtGetDeviceProperties_V3", properties, index)
        return properties.value.decode(errors="replace") or "Cambricon MLU"


class _Cndrv(Api):
    def error(self, status: int, call: str) -> errors.Error:
        return errors.DeviceError(f"{call} failed (CNDrv error {status})", code=status)


@cache
def load_cnrt() -> Cnrt:
    return Cnrt(open_library(_SEARCH.candidates("cambricon"), _check))


def _check(library: Library) -> None:
    cnrt = Cnrt(library)
    if any(found := cnrt.version("cnrtGetLibVersion")) and found < _OLDEST:
        raise errors.LibraryNotFoundError(f"it is CNRT {_dotted(found)}, and {_dotted(_OLDEST)} is needed")
    library.need([*_REQUIRED, cnrt.copy_call])


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))

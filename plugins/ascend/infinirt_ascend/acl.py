"""The AscendCL library."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path

from infinirt_core.plugin import errors
from infinirt_core.plugin.library import Api, Library, Search, open_library

_SEARCH = Search(
    ["libacl_rt.so", "libascendcl.so"],
    ["ASCEND_HOME_PATH"],
    ["/usr/local/Ascend/ascend-toolkit/latest", "/usr/local/Ascend/cann"],
    ["lib64"],
)
_REQUIRED = (
    *("aclInit", "aclrtGetDeviceCount", "aclrtGetDevice", "aclrtSetDevice", "aclrtSynchronizeDevice"),
    *("aclrtMalloc", "aclrtFree", "aclrtMallocHost", "aclrtFreeHost", "aclrtGetMemInfo", "aclrtMemcpyAsync"),
    *("aclrtCreateStream", "aclrtDestroyStream", "aclrtStreamQuery", "aclrtStreamWaitEvent"),
    *("aclrtCreateEventWithFlag", "aclrtDestroyEvent", "aclrtRecordEvent", "aclrtQueryEventStatus"),
    *("aclrtMemcpy", "aclrtSynchronizeStream", "aclrtSetStreamFailureMode"),
)
_DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")
_STREAM_COMPLETE = 0

# By the names in AscendCL's headers.
STATUSES: dict[int, tuple[str, type[errors.Error]]] = {
    107025: ("ACL_ERROR_RT_STREAM_UNJOINED", errors.CaptureError),
    107027: ("ACL_ERROR_RT_STREAM_CAPTURED", errors.CaptureError),
    107028: ("ACL_ERROR_RT_EVENT_CAPTURED", errors.CaptureError),
    107029: ("ACL_ERROR_RT_STREAM_NOT_CAPTURED", errors.CaptureError),
    107030: ("ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT", errors.CaptureError),
    107031: ("ACL_ERROR_RT_STREAM_CAPTURE_IMPLICIT", errors.CaptureError),
    200000: ("ACL_ERROR_BAD_ALLOC", errors.OutOfMemoryError),
    200006: ("ACL_ERROR_FEATURE_UNSUPPORTED", errors.UnsupportedError),
    207000: ("ACL_ERROR_RT_FEATURE_NOT_SUPPORT", errors.UnsupportedError),
    207001: ("ACL_ERROR_RT_MEMORY_ALLOCATION", errors.OutOfMemoryError),
    207004: ("ACL_ERROR_RT_NO_DEVICE", errors.DeviceNotFoundError),
    207007: ("ACL_ERROR_RT_NO_EVENT_RESOURCE", errors.ResourceLimitError),
    207008: ("ACL_ERROR_RT_NO_STREAM_RESOURCE", errors.ResourceLimitError),
    207010: ("ACL_ERROR_RT_NO_MODEL_RESOURCE", errors.ResourceLimitError),
    207018: ("ACL_ERROR_RT_DEVICE_OOM", errors.OutOfMemoryError),
    507011: ("ACL_ERROR_RT_MODEL_EXECUTE", errors.DeviceLostError),
    507014: ("ACL_ERROR_RT_AICORE_TIMEOUT", errors.DeviceLostError),
    507015: ("ACL_ERROR_RT_AICORE_EXCEPTION", errors.DeviceLostError),
    507016: ("ACL_ERROR_RT_AICORE_TRAP_EXCEPTION", errors.DeviceLostError),
    507034: ("ACL_ERROR_RT_VECTOR_CORE_TIMEOUT", errors.DeviceLostError),
    507035: ("ACL_ERROR_RT_VECTOR_CORE_EXCEPTION", errors.DeviceLostError),
    507903: ("ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED", errors.CaptureError),
}
_REPEATED_INIT = 100002


class Acl(Api):
    def error(self, status: int, call: str) -> errors.Error:
        name, kind = STATUSES.get(status, ("", errors.DeviceError))
        text = ": ".join(filter(None, [name, self.text("aclGetRecentErrMsg").strip()]))
        return kind(
            f"{call} failed with {text or 'no text'} (ACL error {status})", code=status, text=text or None
        )

    def is_idle(self, stream: int) -> bool:
        return self.get_last("aclrtStreamQuery", stream) == _STREAM_COMPLETE

    def software(self) -> str:
        driver = ""
        with suppress(OSError):
            driver = _DRIVER_VERSION.read_text(errors="replace")
        return " ".join([self.library.identity(), *driver.split()])


@cache
def load_acl() -> Acl:
    acl = Acl(open_library(_SEARCH.candidates("ascend"), _check))
    # aclFinalize is never called: it would undo every other user's aclInit too.
    if (status := acl.status("aclInit", None)) not in (0, _REPEATED_INIT):
        raise errors.DeviceNotFoundError(str(acl.error(status, "aclInit")), code=status)
    return acl


def _check(library: Library) -> None:
    library.need(_REQUIRED)

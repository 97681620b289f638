"""The CUDA driver, called through its versioned symbols, so that one plugin fits every release."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import TYPE_CHECKING

from infinirt_core.plugin import errors
from infinirt_core.plugin.library import Api, Library, Search, open_library

if TYPE_CHECKING:
    from infinirt_core.plugin import KernelOp
    from infinirt_nvidia.modules import GpuModule

CONDITIONALS_SINCE = 12040
NOT_READY = 600
UNSUPPORTED_PTX_VERSION = 222

# The system's folders come last, for when a stub or a look-alike lies ahead on the loader's path.
_SEARCH = Search(
    ["libcuda.so.1"], roots=["/usr"], folders=[f"lib/{os.uname().machine}-linux-gnu", "lib64", "lib/wsl/lib"]
)
_LOOK_ALIKES = {
    "libixthunk.so*": "Iluvatar",
    "libixml.so*": "Iluvatar",
    "libhggc.so*": "T-Head",
    "libgalaxyhip.so*": "Hygon",
}
_OLDEST_DRIVER = 11030
_STUB, _NO_DEVICE = 34, 100
_COMPUTE_MAJOR, _COMPUTE_MINOR, _MAX_SHARED_OPT_IN = 75, 76, 97
_ERROR_TYPES: dict[int, type[errors.Error]] = {
    2: errors.OutOfMemoryError,
    _NO_DEVICE: errors.DeviceNotFoundError,
    701: errors.ResourceLimitError,
    801: errors.UnsupportedError,
    **dict.fromkeys((200, 209, 218, 221, UNSUPPORTED_PTX_VERSION, 300), errors.CompileError),
    **dict.fromkeys(range(900, 909), errors.CaptureError),
    # After these, the context answers every call with the same error.
    **dict.fromkeys((214, 700, 702, 709, 710, *range(714, 720)), errors.DeviceLostError),
}


class Cuda(Api):
    """The driver library."""

    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.version = self.get("cuDriverGetVersion")

    def error(self, status: int, call: str) -> errors.Error:
        name, text = ctypes.c_char_p(), ctypes.c_char_p()
        self.library.call("cuGetErrorName", status, ctypes.byref(name))
        self.library.call("cuGetErrorString", status, ctypes.byref(text))
        words = f"{(name.value or b'unknown error').decode()}: {(text.value or b'no text').decode()}"
        kind = _ERROR_TYPES.get(status, errors.DeviceError)
        return kind(f"{call} failed with {words} (CUDA error {status})", code=status, text=words)


class Gpu:
    """One device, in the primary context that PyTorch and CuPy use too."""

    def __init__(self, cuda: Cuda, index: int) -> None:
        self.cuda = cuda
        self.index = index
        handle = cuda.get("cuDeviceGet", index)
        self.context = cuda.get("cuDevicePrimaryCtxRetain", handle)
        major, minor, self.max_shared = (
            cuda.get("cuDeviceGetAttribute", attribute, handle)
            for attribute in (_COMPUTE_MAJOR, _COMPUTE_MINOR, _MAX_SHARED_OPT_IN)
        )
        self.architecture = 10 * major + minor
        self.services: dict[str, GpuModule] = {}
        # For each built graph, its patchable nodes and their arguments.
        self.patchable: dict[int, list[tuple[int, KernelOp]]] = {}
        self.opened: list[int] = []
        # For each kernel's handle, its module and its name there.
        self.kernels: dict[int, tuple[GpuModule, str]] = {}


@cache
def load_driver() -> Cuda:
    return Cuda(open_library(_SEARCH.candidates("nvidia"), _check_driver))


def _check_driver(library: Library) -> None:
    library.refuse_look_alikes(_LOOK_ALIKES)
    status = library.call("cuInit", 0)
    if status == _STUB:
        raise errors.LibraryNotFoundError("it is the toolkit's link stub, not a driver")
    cuda = Cuda(library)
    if cuda.version < _OLDEST_DRIVER:
        found = f"{cuda.version // 1000}.{cuda.version % 1000 // 10}"
        raise errors.LibraryNotFoundError(f"the driver has CUDA {found}, and 11.3 is needed")
    if status:
        raise errors.DeviceNotFoundError(str(cuda.error(status, "cuInit")), code=status)

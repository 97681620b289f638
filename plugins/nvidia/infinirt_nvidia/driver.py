"""The CUDA driver, called through its versioned symbols, so that one plugin fits every release."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from infinirt_core.plugin import errors
from infinirt_core.plugin.library import Api, Library, Search, open_library
from infinirt_nvidia import abi

CONDITIONALS_SINCE = 12040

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
_BAD_CODE = (
    abi.CUDA_ERROR_INVALID_IMAGE,
    abi.CUDA_ERROR_NO_BINARY_FOR_GPU,
    abi.CUDA_ERROR_INVALID_PTX,
    abi.CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
    abi.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    abi.CUDA_ERROR_JIT_COMPILATION_DISABLED,
    abi.CUDA_ERROR_INVALID_SOURCE,
)
# After one of these, the context answers every call with the same error.
_FATAL = (
    abi.CUDA_ERROR_ECC_UNCORRECTABLE,
    abi.CUDA_ERROR_ILLEGAL_ADDRESS,
    abi.CUDA_ERROR_LAUNCH_TIMEOUT,
    abi.CUDA_ERROR_CONTEXT_IS_DESTROYED,
    abi.CUDA_ERROR_ASSERT,
    *range(abi.CUDA_ERROR_HARDWARE_STACK_ERROR, abi.CUDA_ERROR_LAUNCH_FAILED + 1),
)
_OF_CAPTURE = range(abi.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, abi.CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD + 1)
_ERROR_TYPES: dict[int, type[errors.Error]] = {
    abi.CUDA_ERROR_OUT_OF_MEMORY: errors.OutOfMemoryError,
    abi.CUDA_ERROR_NO_DEVICE: errors.DeviceNotFoundError,
    abi.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: errors.ResourceLimitError,
    abi.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE: errors.ResourceLimitError,
    abi.CUDA_ERROR_INVALID_CLUSTER_SIZE: errors.ArgumentError,
    abi.CUDA_ERROR_NOT_SUPPORTED: errors.UnsupportedError,
    **dict.fromkeys(_BAD_CODE, errors.CompileError),
    **dict.fromkeys(_OF_CAPTURE, errors.CaptureError),
    **dict.fromkeys(_FATAL, errors.DeviceLostError),
}


class Cuda(Api):
    """The driver library."""

    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.version = self.get("cuDriverGetVersion")
        self.identity = library.identity()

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
        major, minor, self.max_shared, self.multiprocessors = (
            cuda.get("cuDeviceGetAttribute", attribute, handle)
            for attribute in (
                abi.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                abi.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                abi.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                abi.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        self.architecture = 10 * major + minor
        self.has_clusters = major >= 9 and cuda.has("cuLaunchKernelEx")
        # The addresses of other processes' memory that it has mapped.
        self.opened: list[int] = []
        # By function, since a graph was last read. An older handle may have passed to another function.
        self.parameter_sizes: dict[int, list[int]] = {}


@cache
def load_driver() -> Cuda:
    return Cuda(open_library(_SEARCH.candidates("nvidia"), _check_driver))


def _check_driver(library: Library) -> None:
    library.refuse_look_alikes(_LOOK_ALIKES)
    status = library.call("cuInit", 0)
    if status == abi.CUDA_ERROR_STUB_LIBRARY:
        raise errors.LibraryNotFoundError("it is the toolkit's link stub, not a driver")
    cuda = Cuda(library)
    if cuda.version < _OLDEST_DRIVER:
        found = f"{cuda.version // 1000}.{cuda.version % 1000 // 10}"
        raise errors.LibraryNotFoundError(f"the driver has CUDA {found}, and 11.3 is needed")
    if status:
        raise errors.DeviceNotFoundError(str(cuda.error(status, "cuInit")), code=status)

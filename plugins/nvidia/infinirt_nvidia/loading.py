"""Gives code to the driver."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from infinirt_core.backends.rtc import Compiler, find_nvrtc
from infinirt_core.plugin.errors import CompileError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Cuda, Gpu

_Result = TypeVar("_Result")


class _Log:
    """The options that make the driver's compiler write its errors here."""

    def __init__(self) -> None:
        self._text = ctypes.create_string_buffer(8192)
        names = (ctypes.c_int * 2)(abi.CU_JIT_ERROR_LOG_BUFFER, abi.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
        self.options = 2, names, (ctypes.c_void_p * 2)(ctypes.addressof(self._text), len(self._text))

    def check(self, cuda: Cuda, status: int) -> None:
        if status:
            error, details = (
                cuda.error(status, "loading the module"),
                self._text.value.decode(errors="replace"),
            )
            raise type(error)(f"{error}\n{details}".strip(), code=status, text=details or error.text)


@cache
def compiler_for(gpu: Gpu) -> Compiler:
    return find_nvrtc(gpu.cuda.version // 1000, gpu.architecture).for_gpu(gpu.architecture)


def load(cuda: Cuda, image: bytes) -> int:
    module, log = ctypes.c_void_p(), _Log()
    log.check(cuda, cuda.status("cuModuleLoadDataEx", ctypes.byref(module), image, *log.options))
    return module.value or 0


def assemble(cuda: Cuda, ptx: bytes) -> bytes:
    """Compile PTX to a cubin, which can be kept on disk and loads a thousand times sooner."""
    log = _Log()
    state = cuda.get_last("cuLinkCreate_v2", *log.options)
    try:
        source = abi.CU_JIT_INPUT_PTX, ptx, len(ptx) + 1, b"kernel"
        log.check(cuda, cuda.status("cuLinkAddData_v2", state, *source, 0, None, None))
        start, size = ctypes.c_void_p(), ctypes.c_size_t()
        log.check(cuda, cuda.status("cuLinkComplete", state, ctypes.byref(start), ctypes.byref(size)))
        return ctypes.string_at(start, size.value)
    finally:
        cuda.call("cuLinkDestroy", state)


def for_this_driver(use: Callable[[Cuda, bytes], _Result], cuda: Cuda, ptx: str) -> _Result:
    """Return `use(cuda, ptx)`, and retry with the driver's PTX version if the driver refuses a newer one.

    NVRTC stamps its own version on PTX, though it rarely uses anything that an older driver lacks.
    """
    try:
        return use(cuda, ptx.encode())
    except CompileError as error:
        if error.code != abi.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
            raise
    major, minor = cuda.version // 1000, cuda.version % 1000 // 10
    version = f".version {major - 4}.{minor - (major == 12 and minor > 5)}"
    return use(cuda, re.sub(r"\.version \S+", version, ptx, count=1).encode())


def resources(cuda: Cuda, handle: int) -> dict[str, Any]:
    """What a kernel uses, as fields of `KernelInfo`."""
    attributes = {
        "registers": abi.CU_FUNC_ATTRIBUTE_NUM_REGS,
        "shared_bytes": abi.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        "local_bytes": abi.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
    }
    return {name: cuda.get("cuFuncGetAttribute", attribute, handle) for name, attribute in attributes.items()}


def function(gpu: Gpu, module: int, symbol: str) -> tuple[int, int, int]:
    """A kernel's handle, with the most threads and dynamic shared memory that a block of it can have."""
    cuda = gpu.cuda
    handle = cuda.get("cuModuleGetFunction", module, symbol.encode())
    max_shared = gpu.max_shared - cuda.get(
        "cuFuncGetAttribute", abi.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
    )
    cuda.call("cuFuncSetAttribute", handle, abi.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, max_shared)
    if gpu.has_clusters:
        cuda.call("cuFuncSetAttribute", handle, abi.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return (
        handle,
        cuda.get("cuFuncGetAttribute", abi.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle),
        max_shared,
    )

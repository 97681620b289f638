"""Hooks for modules, kernels and their variants."""

from __future__ import annotations

import ctypes
import itertools
import re
import struct
from pathlib import Path

from infinirt_core.plugin import KernelInfo, KernelVariant, LoadedModule, ParamInfo, Wait, hookimpl
from infinirt_core.plugin.errors import ArgumentError, CompileError, UnsupportedError
from infinirt_core.plugin.library import is_whole_elf
from infinirt_nvidia import nvrtc
from infinirt_nvidia.driver import CONDITIONALS_SINCE, UNSUPPORTED_PTX_VERSION, Gpu
from infinirt_nvidia.ptx import Ptx

_MAX_THREADS, _STATIC_SHARED, _MAX_DYNAMIC_SHARED = 0, 1, 8
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6
_FATBIN = struct.Struct("<4s2xHQ")


class GpuModule:
    """A loaded image. Only one that `is_ours`, compiled by this plugin, has variants."""

    def __init__(self, gpu: Gpu, image: bytes, ptx: str | None, is_ours: bool) -> None:
        self._gpu = gpu
        self._handles = [_load(gpu, image, is_ours)]
        self._is_ours = is_ours
        self._ptx = None if ptx is None else Ptx(ptx)
        self._may_have_state = (
            not image.startswith(b"\x7fELF") or b".nv.global" in image or b"malloc" in image
        )
        self._kernels: dict[str, KernelInfo] = {}
        self._variants: dict[tuple[str, bool, Wait], KernelVariant] = {}

    def kernel(self, name: str) -> KernelInfo:
        if name not in self._kernels:
            self._kernels[name] = self._look_up(name)
        return self._kernels[name]

    def unload(self) -> None:
        for kernel in self._kernels.values():
            self._gpu.kernels.pop(kernel.handle, None)
        for handle in self._handles:
            self._gpu.cuda.call("cuModuleUnload", handle)

    def _look_up(self, name: str) -> KernelInfo:
        symbol = self._symbol(name)
        handle, max_threads, max_shared = _function(self._gpu, self._handles[0], symbol)
        self._gpu.kernels[handle] = self, symbol
        if self._ptx is None:
            return KernelInfo(
                handle, _param_sizes(self._gpu, handle), max_threads, max_shared, self._may_have_state
            )
        entry = self._ptx.entries[symbol]
        return KernelInfo(handle, entry.params, max_threads, max_shared, self._ptx.is_stateful(entry))

    def variant(self, symbol: str, merged: bool, wait: Wait) -> KernelVariant:
        if self._ptx is None or not self._is_ours:
            raise UnsupportedError("it was loaded from an image, not compiled from source")
        key = symbol, merged, wait
        if key not in self._variants:
            from infinirt_nvidia.variants import rewrite

            text, early_params = rewrite(self._ptx, self._ptx.entries[symbol], merged, wait)
            try:
                self._handles.append(module := _load(self._gpu, text.encode(), is_ours=True))
            except CompileError as error:
                raise UnsupportedError(f"the driver refused its variant: {error}") from error
            self._variants[key] = KernelVariant(*_function(self._gpu, module, symbol)[:2], early_params)
        return self._variants[key]

    def _symbol(self, name: str) -> str:
        """The kernel's name in the image, which C++ linkage mangles."""
        if self._ptx is None or name in self._ptx.entries:
            return name
        mangled = "".join(f"{len(part)}{part}" for part in name.split("::"))
        pattern = re.compile(rf"_Z(?:{re.escape(mangled)}|N\w*{re.escape(mangled)}E)")
        matches = [symbol for symbol in self._ptx.entries if pattern.match(symbol)]
        if len(matches) != 1:
            raise ArgumentError(
                f"the module has no single kernel {name!r}; it has: {', '.join(self._ptx.entries)}"
            )
        return matches[0]


def _load(gpu: Gpu, image: bytes, is_ours: bool) -> int:
    module, log = ctypes.c_void_p(), ctypes.create_string_buffer(8192)
    options = (ctypes.c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE)
    values = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
    status = gpu.cuda.library.call("cuModuleLoadDataEx", ctypes.byref(module), image, 2, options, values)
    if status == UNSUPPORTED_PTX_VERSION and is_ours:
        # NVRTC stamps its own version on PTX, though it rarely uses anything that an older driver lacks.
        major, minor = gpu.cuda.version // 1000, gpu.cuda.version % 1000 // 10
        version = b".version %d.%d" % (major - 4, minor - (major == 12 and minor > 5))
        return _load(gpu, re.sub(rb"\.version \S+", version, image, count=1), is_ours=False)
    if status:
        error = gpu.cuda.error(status, "loading the module")
        details = log.value.decode(errors="replace")
        raise type(error)(f"{error}\n{details}".strip(), code=status, text=details or error.text)
    return module.value or 0


def _function(gpu: Gpu, module: int, symbol: str) -> tuple[int, int, int]:
    """A kernel's handle, with the most threads and dynamic shared memory that a block of it can have."""
    handle = gpu.cuda.get("cuModuleGetFunction", module, symbol.encode())
    max_shared = gpu.max_shared - gpu.cuda.get("cuFuncGetAttribute", _STATIC_SHARED, handle)
    gpu.cuda.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, max_shared)
    return handle, gpu.cuda.get("cuFuncGetAttribute", _MAX_THREADS, handle), max_shared


def _param_sizes(gpu: Gpu, handle: int) -> tuple[ParamInfo, ...] | None:
    if not gpu.cuda.has("cuFuncGetParamInfo"):
        return None
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    params = []
    for index in itertools.count():
        if gpu.cuda.library.call(
            "cuFuncGetParamInfo", handle, index, ctypes.byref(offset), ctypes.byref(size)
        ):
            break
        params.append(ParamInfo(size.value))
    return tuple(params)


def service_kernel(gpu: Gpu, name: str, file: str = "service.ptx") -> int:
    if file not in gpu.services:
        text = Path(__file__).with_name(file).read_text()
        text = re.sub(r"\.target \S+", f".target sm_{min(gpu.architecture, 90)}", text, count=1)
        gpu.services[file] = GpuModule(gpu, text.encode(), text, is_ours=True)
    return gpu.services[file].kernel(name).handle


def _is_whole_fatbin(image: bytes) -> bool:
    magic, header_size, size = _FATBIN.unpack_from(image.ljust(_FATBIN.size))
    return bool(magic == b"\x50\xed\x55\xba" and header_size + size <= len(image))


@hookimpl
def module_compile(device: Gpu, source: str, filename: str) -> LoadedModule:
    cubin, ptx = nvrtc.compile_source(source, filename, device.architecture)
    image = cubin or ptx.encode()
    return LoadedModule(GpuModule(device, image, ptx, is_ours=bool(cubin)), image)


@hookimpl
def module_load(device: Gpu, image: bytes) -> LoadedModule:
    if is_whole_elf(image) or _is_whole_fatbin(image):
        return LoadedModule(GpuModule(device, image, None, is_ours=False), image)
    text = image.rstrip(b"\0").decode("utf-8-sig", errors="replace")
    if ".version" not in text or "\0" in text:
        raise CompileError("the image is not PTX, a whole cubin or a whole fatbin")
    return LoadedModule(GpuModule(device, text.encode(), text, is_ours=False), image)


@hookimpl
def module_unload(module: GpuModule) -> None:
    module.unload()


@hookimpl
def kernel_lookup(module: GpuModule, name: str) -> KernelInfo:
    return module.kernel(name)


@hookimpl
def kernel_variant(device: Gpu, kernel: int, merged: bool, wait: Wait) -> KernelVariant:
    module, symbol = device.kernels[kernel]
    return module.variant(symbol, merged, wait)


@hookimpl
def preload(device: Gpu) -> None:
    for name in ("copy_rows", "copy_few", "copy_strided"):
        service_kernel(device, name)
    if device.cuda.version >= CONDITIONALS_SINCE:
        service_kernel(device, "test_flag", "condition.ptx")


@hookimpl
def batch_kernel(device: Gpu) -> int:
    return service_kernel(device, "copy_rows")


@hookimpl
def gather_kernel(device: Gpu) -> int:
    return service_kernel(device, "copy_few")


@hookimpl
def strided_kernel(device: Gpu) -> int:
    return service_kernel(device, "copy_strided")

"""Hooks for modules, kernels and their variants."""

from __future__ import annotations

import struct

from infinirt_core.plugin import KernelInfo, KernelVariant, LoadedModule, Wait, hookimpl
from infinirt_core.plugin.errors import CompileError
from infinirt_core.plugin.library import is_whole_elf
from infinirt_nvidia import nvrtc
from infinirt_nvidia.driver import CONDITIONALS_SINCE, Gpu
from infinirt_nvidia.module import GpuModule, owners, service_kernel
from infinirt_nvidia.variants import Request

_FATBIN = struct.Struct("<4s2xHQ")


def _is_whole_fatbin(image: bytes) -> bool:
    magic, header_size, size = _FATBIN.unpack_from(image.ljust(_FATBIN.size))
    return bool(magic == b"\x50\xed\x55\xba" and header_size + size <= len(image))


def _loaded(module: GpuModule, image: bytes, may_load: bool) -> LoadedModule:
    if may_load:
        module.load()
    return LoadedModule(module, image)


@hookimpl
def module_compile(device: Gpu, source: str, filename: str, may_load: bool) -> LoadedModule:
    cubin, ptx = nvrtc.compile_source(source, filename, device.architecture)
    image = cubin or ptx.encode()
    return _loaded(GpuModule(device, image, ptx, is_ours=bool(cubin)), image, may_load)


@hookimpl
def module_load(device: Gpu, image: bytes, may_load: bool) -> LoadedModule:
    if is_whole_elf(image) or _is_whole_fatbin(image):
        return _loaded(GpuModule(device, image, None, is_ours=False), image, may_load)
    text = image.rstrip(b"\0").decode("utf-8-sig", errors="replace")
    if ".version" not in text or "\0" in text:
        raise CompileError("the image is not PTX, a whole cubin or a whole fatbin")
    return _loaded(GpuModule(device, text.encode(), text, is_ours=False), image, may_load)


@hookimpl
def module_unload(module: GpuModule) -> None:
    module.unload()


@hookimpl
def kernel_lookup(module: GpuModule, name: str, may_load: bool) -> KernelInfo:
    return module.kernel(name, may_load)


@hookimpl
def kernel_variant(
    device: Gpu, kernel: int, merged: bool, wait: Wait, rows: int, signals: bool
) -> KernelVariant:
    module, symbol = owners[device, kernel]
    return module.variant(symbol, Request(merged, wait, rows, signals))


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

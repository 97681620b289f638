"""Hooks for modules, kernels and their variants."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from infinirt_core.backends.ptx import Program, read_ptx, unit_in
from infinirt_core.backends.rtc import Source
from infinirt_core.plugin import KernelInfo, KernelVariant, LoadedModule, Wait, hookimpl
from infinirt_core.plugin.errors import CompileError, UnsupportedError
from infinirt_core.plugin.library import is_whole_elf
from infinirt_nvidia.driver import CONDITIONALS_SINCE, Gpu
from infinirt_nvidia.loading import compiler_for
from infinirt_nvidia.module import BinaryModule, PtxModule, owners
from infinirt_nvidia.services import service_kernel

_FATBIN = struct.Struct("<4s2xHQ")


def _is_whole_fatbin(image: bytes) -> bool:
    magic, header_size, size = _FATBIN.unpack_from(image.ljust(_FATBIN.size))
    return bool(magic == b"\x50\xed\x55\xba" and header_size + size <= len(image))


def _loaded(module: BinaryModule, may_load: bool) -> BinaryModule:
    if may_load:
        module.load()
    return module


@hookimpl
def module_compile(
    device: Gpu, source: str, filename: str, may_load: bool, options: Sequence[str]
) -> LoadedModule:
    program = Program.compile(compiler_for(device), Source(source, filename, options))
    return program.loaded_as(_loaded(PtxModule(device, program), may_load))


@hookimpl
def module_load(device: Gpu, image: bytes, may_load: bool) -> LoadedModule:
    unit = unit_in(image)
    if unit is None and (is_whole_elf(image) or _is_whole_fatbin(image)):
        return LoadedModule(_loaded(BinaryModule(device, image), may_load), image)
    if (unit := unit or read_ptx(image)) is None:
        raise CompileError("the image is not PTX, a whole cubin or a whole fatbin")
    return LoadedModule(_loaded(PtxModule(device, Program(unit)), may_load), image)


@hookimpl
def ptx_architecture(device: Gpu) -> int:
    return device.architecture


@hookimpl
def module_variable(module: BinaryModule, name: str) -> tuple[int, int]:
    return module.variable(name)


@hookimpl
def module_unload(module: BinaryModule) -> None:
    module.unload()


@hookimpl
def kernel_lookup(module: BinaryModule, name: str, may_load: bool) -> KernelInfo:
    return module.kernel(name, may_load)


@hookimpl
def kernel_variant(
    device: Gpu, kernel: int, merged: bool, wait: Wait, rows: int, signals: bool
) -> KernelVariant:
    if (device, kernel) not in owners:
        raise UnsupportedError("it was loaded from an image that has no PTX")
    module, unit, symbol = owners[device, kernel]
    return module.variant(unit, symbol, (merged, wait, rows, signals))


@hookimpl
def preload(device: Gpu) -> None:
    for name in ("copy_rows", "copy_few", "copy_strided", "fill_strided"):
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


@hookimpl
def element_fill_kernel(device: Gpu) -> int:
    return service_kernel(device, "fill_strided")

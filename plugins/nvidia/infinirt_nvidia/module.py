"""A loaded module, its kernels and their variants."""

from __future__ import annotations

import ctypes
import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from infinirt_core.backends import ptx
from infinirt_core.backends.cudalike import asked_params
from infinirt_core.backends.ptx import Program, Unit
from infinirt_core.plugin import KernelInfo, KernelVariant, Wait
from infinirt_core.plugin.cache import cached_outputs, digest_of_files
from infinirt_core.plugin.errors import ArgumentError, CompileError, DeviceError, UnsupportedError
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.loading import assemble, for_this_driver, function, load, resources

# For each GPU and kernel's handle, its module, its unit and its symbol there.
owners: dict[tuple[Gpu, int], tuple[PtxModule, Unit, str]] = {}


class BinaryModule:
    """A cubin or a fatbin of which nothing more is known. The driver gets it when `load` is first called."""

    def __init__(self, gpu: Gpu, image: bytes) -> None:
        self._gpu = gpu
        self._image = image
        self._handles: dict[object, int] = {}
        self._loading = threading.RLock()

    def load(self) -> int:
        with self._loading:
            if None not in self._handles:
                self._handles[None] = load(self._gpu.cuda, self._image)
            return self._handles[None]

    def unload(self) -> None:
        for handle in self._handles.values():
            self._gpu.cuda.call("cuModuleUnload", handle)

    def kernel(self, name: str, may_load: bool) -> KernelInfo:
        image = self._image
        may_have_state = not image.startswith(b"\x7fELF") or b".nv.global" in image or b"malloc" in image
        if not may_load:
            return KernelInfo(0, None, KernelInfo.max_threads, self._gpu.max_shared, may_have_state)
        handle, *limits = function(self._gpu, self.load(), name)
        return KernelInfo(
            handle,
            asked_params(self._gpu.cuda, "cuFuncGetParamInfo", handle),
            limits[0],
            limits[1],
            may_have_state,
            **resources(self._gpu.cuda, handle),
        )

    def variable(self, name: str) -> tuple[int, int]:
        try:
            return _variable(self._gpu, self.load(), name)
        except DeviceError as error:
            if type(error) is not DeviceError:
                raise
            raise ArgumentError(f"the module has no variable {name!r}: {error}") from error


class PtxModule(BinaryModule):
    """A module whose PTX is known. Each of its units, and each variant, is a module to the driver."""

    def __init__(self, gpu: Gpu, program: Program) -> None:
        super().__init__(gpu, b"")
        self._program = program
        self._kernels: dict[tuple[Unit, str], KernelInfo] = {}
        self._variants: dict[object, KernelVariant | str] = {}

    def load(self) -> int:
        return self._load(self._program.units[0])

    def unload(self) -> None:
        for kernel in self._kernels.values():
            owners.pop((self._gpu, kernel.handle), None)
        super().unload()

    def kernel(self, name: str, may_load: bool) -> KernelInfo:
        unit, symbol = found = self._program.kernel(name)
        if found in self._kernels:
            return self._kernels[found]
        if not may_load:
            return unit.describe(symbol, max_shared=self._gpu.max_shared)
        handle, max_threads, max_shared = function(self._gpu, self._load(unit), symbol)
        owners[self._gpu, handle] = self, unit, symbol
        kernel = unit.describe(
            symbol, handle=handle, max_shared=max_shared, **resources(self._gpu.cuda, handle)
        )
        if max_threads < kernel.max_threads:
            kernel = replace(kernel, max_threads=max_threads)
        return self._kernels.setdefault(found, kernel)

    def variable(self, name: str) -> tuple[int, int]:
        unit, symbol = self._program.variable(name)
        return _variable(self._gpu, self._load(unit), symbol)

    def variant(self, unit: Unit, symbol: str, request: tuple[bool, Wait, int, bool]) -> KernelVariant:
        """`request` is as `variants.Request`."""
        with self._loading:
            if (unit, symbol, request) not in self._variants:
                self._variants[unit, symbol, request] = self._load_variant(unit, symbol, request)
        if isinstance(variant := self._variants[unit, symbol, request], str):
            raise UnsupportedError(variant)
        return variant

    def _load(self, unit: Unit) -> int:
        with self._loading:
            if unit not in self._handles:
                code = self._relocated(unit) or unit.code
                is_cubin = code.startswith(b"\x7fELF")
                cuda = self._gpu.cuda
                self._handles[unit] = (
                    load(cuda, code) if is_cubin else for_this_driver(load, cuda, code.decode())
                )
            return self._handles[unit]

    def _relocated(self, unit: Unit) -> bytes:
        """An instance's PTX, if it uses variables that an earlier unit holds."""
        if unit is self._program.units[0] or not unit.describe(unit.instance).stateful:
            return b""
        from infinirt_nvidia.relocation import relocate

        kernel = unit.parsed.kernels[unit.instance]
        homes = {each.name: self._program.home_of(unit, each.name) for each in unit.parsed.needs(kernel)}
        addresses = {
            name: _variable(self._gpu, self._load(home), symbol)[0]
            for name, (home, symbol) in homes.items()
            if home is not unit
        }
        return relocate(unit.parsed, kernel, addresses).encode() if addresses else b""

    def _load_variant(
        self, unit: Unit, symbol: str, request: tuple[bool, Wait, int, bool]
    ) -> KernelVariant | str:
        """The variant, or the reason that there is none."""
        if request[1] is Wait.AS_PLACED and ".wait" not in unit.ptx:
            return "its author placed no wait"
        key = [
            "variant",
            unit.digest,
            symbol,
            repr(request),
            str(unit.is_exact),
            _rewriters(),
            *target_of(self._gpu),
        ]
        cubin, facts = cached_outputs(key, partial(_build_variant, self._gpu, unit, symbol, request))
        if not cubin:
            return facts.decode()
        early_params, rows = json.loads(facts)
        module = self._handles[unit, symbol, request] = load(self._gpu.cuda, cubin)
        return KernelVariant(*function(self._gpu, module, symbol)[:2], frozenset(early_params), rows)


def target_of(gpu: Gpu) -> list[str]:
    return [str(gpu.architecture), gpu.cuda.identity]


@cache
def _rewriters() -> str:
    """Return a digest of the rewriting code, so that a change to it invalidates cached variants."""
    return digest_of_files([*Path(__file__).parent.glob("*.py"), *Path(ptx.__file__).parent.glob("*.py")])


def _build_variant(
    gpu: Gpu, unit: Unit, symbol: str, request: tuple[bool, Wait, int, bool]
) -> Sequence[bytes]:
    """A cubin and what is known of it, or no cubin and the reason."""
    from infinirt_nvidia.variants import Request, rewrite

    try:
        text, early_params, rows = rewrite(unit, symbol, Request(*request))
    except UnsupportedError as error:
        return b"", str(error).encode()
    try:
        return for_this_driver(assemble, gpu.cuda, text), json.dumps([sorted(early_params), rows]).encode()
    except CompileError as error:
        raise UnsupportedError(f"the driver refused its variant: {error}") from error


def _variable(gpu: Gpu, module: int, symbol: str) -> tuple[int, int]:
    address, size = ctypes.c_uint64(), ctypes.c_size_t()
    gpu.cuda.call("cuModuleGetGlobal_v2", ctypes.byref(address), ctypes.byref(size), module, symbol.encode())
    return address.value, size.value

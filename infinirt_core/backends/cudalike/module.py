"""A loaded module, and finding its kernels by their symbols or C++ names."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from infinirt_core.backends.cudalike.device import RuntimeDevice
from infinirt_core.backends.cudalike.elf import ImageFacts, read_image
from infinirt_core.backends.cudalike.params import asked_params
from infinirt_core.backends.rtc.names import address_of, may_be_instantiated
from infinirt_core.plugin import KernelInfo, ParamInfo
from infinirt_core.plugin.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    DeviceLostError,
    Error,
    UnsupportedError,
)

if TYPE_CHECKING:
    from infinirt_core.backends.rtc.compiler import Source

_STATIC_SHARED, _MOST_DYNAMIC_SHARED = 1, 8
# Where the limit cannot be asked for, the library's launch refuses what is too much.
_ANY_SHARED = 2**31 - 1


class RuntimeModule:
    """A loaded image. With its `source`, a further image is compiled for each template asked for."""

    def __init__(self, device: RuntimeDevice, image: bytes, source: Source | None = None) -> None:
        self._device, self._api = device, device.api.modules or device.api
        self._source = source
        self._units: list[tuple[int, ImageFacts]] = []
        self._found: dict[str, KernelInfo] = {}
        self._lock = threading.Lock()
        self._images: list[bytes] = []
        self._load(image)

    def kernel(self, name: str) -> KernelInfo:
        with self._lock:
            if name not in self._found:
                self._found[name] = self._find(name)
            return self._found[name]

    def unload(self) -> None:
        while self._units:
            self._api.call("ModuleUnload", self._units.pop()[0])

    def _load(self, image: bytes) -> None:
        facts = read_image(image)
        self._images.append(image)  # A library may read it again when a kernel first runs.
        self._units.append((self._api.get("ModuleLoadData", image), facts))

    def _find(self, name: str) -> KernelInfo:
        source = self._source
        if source is None or not may_be_instantiated(name):
            return self._describe(0, name, None)
        source.check_unchanged(name)
        try:
            symbol, params = self._device.compiler.describe(source, name)
        except CompileError as error:
            if (kernel := self._if_present(name, None)) is not None:
                return kernel
            if "<" in name and name.partition("<")[0].rpartition(":")[2] in source.text:
                raise
            raise ArgumentError(f"the module has no single kernel {name!r}\n{error}") from None
        if (kernel := self._if_present(symbol, params)) is not None:
            return kernel
        if self._units[0][1].has_state:
            raise UnsupportedError(
                f"{name} would get its own copy of the module's variables; instantiate it in the source"
            )
        self._load(self._device.compiler.image(source, [address_of(name)]))
        return self._describe(-1, symbol, params)

    def _if_present(self, symbol: str, params: tuple[ParamInfo, ...] | None) -> KernelInfo | None:
        try:
            return self._describe(0, symbol, params)
        except DeviceLostError:
            raise
        except DeviceError:
            return None

    def _describe(self, unit: int, symbol: str, params: tuple[ParamInfo, ...] | None) -> KernelInfo:
        module, facts = self._units[unit]
        handle = self._api.get("ModuleGetFunction", module, symbol.encode())
        stated, max_threads = facts.kernels.get(symbol, (None, KernelInfo.max_threads))
        params = stated if params is None else params
        if params is None:
            params = asked_params(self._api, self._device.api.described.param_call, handle)
        return KernelInfo(handle, params, max_threads, self._max_shared(handle), facts.has_state)

    def _max_shared(self, kernel: int) -> int:
        if most := self._device.shared_on_request:
            with suppress(Error):
                most -= self._api.get("FuncGetAttribute", _STATIC_SHARED, kernel)
                self._api.call("FuncSetAttribute", kernel, _MOST_DYNAMIC_SHARED, most)
                return most
        return _ANY_SHARED

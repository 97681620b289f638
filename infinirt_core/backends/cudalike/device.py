"""One device of a CUDA-like library."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from infinirt_core.backends.cudalike.compilers import Card, find_compiler
from infinirt_core.backends.cudalike.library import OpenRuntime
from infinirt_core.plugin import Activation
from infinirt_core.plugin.errors import Error

if TYPE_CHECKING:
    from infinirt_core.backends.rtc.portable import CudaCompiler

# Larger than any version's device properties, which begin with the name.
_PROPERTIES_BYTES = 4096
_CAPABILITY_ATTRIBUTES = (75, 76)
_MOST_SHARED_ATTRIBUTE = 97


def name_of(api: OpenRuntime, index: int) -> str:
    name = ctypes.create_string_buffer(256)
    with suppress(Error):
        if api.has("DeviceGetName"):
            api.call("DeviceGetName", name, len(name), index)
        elif api.has("GetDeviceProperties"):
            return _properties(api, index).partition(b"\0")[0].decode(errors="replace")
        elif api.driver is not None:
            api.driver.call("DeviceGetName", name, len(name), api.driver.get("DeviceGet", index))
    return name.value.decode(errors="replace")


def _properties(api: OpenRuntime, index: int) -> bytes:
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    with suppress(Error):
        api.call("GetDeviceProperties", properties, index)
    return properties.raw


class RuntimeDevice:
    def __init__(self, api: OpenRuntime, index: int) -> None:
        self.api, self.index = api, index
        self.activation = self._activation()

    @cached_property
    def compiler(self) -> CudaCompiler:
        """The device's run-time compiler. Raises `UnsupportedError` if there is none."""
        major, minor = map(self._attribute, _CAPABILITY_ATTRIBUTES)
        card = Card(name_of(self.api, self.index), _properties(self.api, self.index), (major, minor))
        return find_compiler(self.api.described.compiler, self.api.library, card)

    @cached_property
    def shared_on_request(self) -> int:
        """The shared memory that a kernel can ask CUDA's driver, or an imitation, for. Zero on any other."""
        driver = self.api.driver
        if driver is None or not driver.library.address("cuFuncSetAttribute"):
            return 0
        return self._attribute(_MOST_SHARED_ATTRIBUTE)

    def _attribute(self, number: int) -> int:
        if (driver := self.api.driver) is not None:
            with suppress(Error):
                return driver.get("DeviceGetAttribute", number, driver.get("DeviceGet", self.index))
        return 0

    def _activation(self) -> Activation:
        api, index = self.api, self.index
        if api.driver is None:
            return Activation(api.address("GetDevice"), api.address("SetDevice"), index)
        # A driver's calls need the context itself, which the runtime binds to a thread only on first use.
        previous = api.driver.get("CtxGetCurrent") if api.driver.status("Init", 0) == 0 else 0
        first = api.get("GetDevice")
        try:
            api.call("SetDevice", index)
            api.call("Free", None)
            context = api.driver.get("CtxGetCurrent")
        finally:
            api.call("SetDevice", first)
            api.driver.call("CtxSetCurrent", previous)
        return Activation(
            api.driver.address("CtxGetCurrent"), api.driver.address("CtxSetCurrent"), context, index == 0
        )

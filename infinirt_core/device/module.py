"""Compiled code on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infinirt_core.device.checks import wrong_type
from infinirt_core.device.dtype import DTypeLike, as_dtype
from infinirt_core.device.kernel import PARAM_LIMIT, Kernel
from infinirt_core.device.params import Access, check_declaration
from infinirt_core.device.resource import Owner
from infinirt_core.plugin.errors import ArgumentError, DeviceError, DeviceLostError, ResourceLimitError

if TYPE_CHECKING:
    from infinirt_core.device.driver import Driver
    from infinirt_core.plugin.records import KernelInfo, LoadedModule


class Module:
    """Kernels and their global variables. `image` is what `Device.load` takes to load it again."""

    def __init__(self, driver: Driver, loaded: LoadedModule, name: str) -> None:
        self.device = driver.device
        self.image = loaded.image
        self._driver = driver
        self._handle = loaded.handle
        self._owner = Owner(driver.own_until_quiet("module_unload", loaded.handle), f"the module {name}")

    def kernel(self, name: str, *params: Access | DTypeLike) -> Kernel:
        """Find a kernel. Declare each parameter as `In`, `Out`, `InOut`, `Ptr` or a scalar's dtype."""
        self._owner.use()
        if not isinstance(name, str):
            wrong_type(name, "a kernel's name", "a str")
        if len(params) > PARAM_LIMIT:
            raise ResourceLimitError(f"a kernel takes at most {PARAM_LIMIT} parameters, not {len(params)}")
        declared = tuple(param if isinstance(param, Access) else as_dtype(param) for param in params)
        try:
            info: KernelInfo = self._driver.call("kernel_lookup", self._handle, name.strip())
        except DeviceLostError:
            raise
        except DeviceError as error:
            message = f"{self._owner} has no kernel {name!r}: {error}"
            raise ArgumentError(message, code=error.code, text=error.text) from error
        if info.params is not None:
            check_declaration(name, declared, info.params)
        return Kernel(self._driver, self._owner, name.strip(), info, declared)

    def close(self) -> None:
        """Make its kernels unusable. Work that is already queued still finishes."""
        self._owner.close()

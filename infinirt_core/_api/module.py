"""Compiled code on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infinirt_core._api.lookup import device_of
from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.dtype import DTypeLike, as_dtype
from infinirt_core._engine.lifetimes import Owner
from infinirt_core._kernels.declarations import Access
from infinirt_core._kernels.launch import PARAM_LIMIT, Launcher
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import ResourceLimitError
from infinirt_core.plugin.records import LoadedModule

if TYPE_CHECKING:
    from infinirt_core._api.device import Device


class Kernel(Launcher):
    """What `Stream.launch` runs. It keeps its module loaded."""

    __slots__ = ()

    @property
    def device(self) -> Device:
        return device_of[self._context]


class Module:
    """Kernels and their global variables. `image` is what `Device.load` takes to load it again."""

    def __init__(self, transfers: Transfers, loaded: LoadedModule, name: str) -> None:
        self.device: Device = device_of[transfers.context]
        self.image = loaded.image
        self._allocators = transfers.allocator, transfers.pinned_allocator
        self._handle = loaded.handle
        unloading = transfers.context.handles.own_until_idle("module_unload", loaded.handle)
        self._owner = Owner(unloading, f"the module {name}")

    def kernel(self, name: str, *params: Access | DTypeLike) -> Kernel:
        """Find a kernel. Declare each parameter as `In`, `Out`, `InOut`, `Ptr` or a scalar's dtype.

        An unknown name raises `ArgumentError`, and declarations that the code contradicts
        `ArgumentTypeError`.
        """
        self._owner.use()
        if not isinstance(name, str):
            wrong_type(name, "a kernel's name", "a str")
        if len(params) > PARAM_LIMIT:
            raise ResourceLimitError(f"a kernel takes at most {PARAM_LIMIT} parameters, not {len(params)}")
        declared = tuple(param if isinstance(param, Access) else as_dtype(param) for param in params)
        return Kernel(self._allocators, self._owner, self._handle, name.strip(), declared)

    def close(self) -> None:
        """Make its kernels unusable. Work that is already queued still finishes."""
        self._owner.close()

"""Compiled code on a device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from infinirt_core._api.buffer import Buffer, buffer_on
from infinirt_core._api.lookup import device_of
from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.dtype import DTypeLike
from infinirt_core._engine.lifetimes import Owner
from infinirt_core._kernels.declarations import Access, as_declared
from infinirt_core._kernels.launch import Launcher
from infinirt_core._kernels.source import Compilation
from infinirt_core._memory.allocation import borrow
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import CompileError
from infinirt_core.plugin.records import LoadedModule

if TYPE_CHECKING:
    from infinirt_core._api.device import Device


@dataclass(frozen=True)
class KernelResources:
    """What a kernel uses. Each is None where the backend cannot tell.

    `registers` and `local_bytes`, which include spills, are a thread's. `shared_bytes` is a block's static
    shared memory, and `max_dynamic_shared_bytes` the most that a launch may add.
    """

    registers: int | None
    shared_bytes: int | None
    local_bytes: int | None
    max_dynamic_shared_bytes: int


class Kernel(Launcher):
    """What `Stream.launch` runs. It keeps its module loaded.

    `params` has an `Access` or a dtype for each parameter, as declared or as the code shows. A block has at
    most `max_threads` threads. `name` is the name that it was found by.
    """

    __slots__ = ("_origin",)
    _origin: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return Module.kernel, self._origin

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    @property
    def device(self) -> Device:
        """The device that it runs on."""
        return device_of[self._context]

    @property
    def resources(self) -> KernelResources:
        """The registers and memory that it uses. If its code is not loaded yet, this waits for the device."""
        self._module.use()
        info = self._look_up(True)
        return KernelResources(info.registers, info.shared_bytes, info.local_bytes, info.max_shared)

    @property
    def param_names(self) -> tuple[str, ...]:
        """The parameters' names in the source. One that is not known is empty."""
        return tuple(each.info.name for each in self._parameters)

    @property
    def param_types(self) -> tuple[str, ...]:
        """The parameters' C++ types. One that is not known is empty."""
        return tuple(each.info.type for each in self._parameters)


class Module:
    """Kernels and their global variables, on `device`. `image` is what `Device.load` takes to load it again.

    `log` has the compiler's warnings. It stays loaded while it, a kernel, a variable or queued work of it
    lives. It pickles as its source or image, so another process gets variables of its own, with their first
    values. If its headers have changed by then, that gets `image`, to which no template can be added.
    """

    def __init__(
        self, transfers: Transfers, loaded: LoadedModule, name: str, again: Callable[[], Module]
    ) -> None:
        self._again, self._headers = again, loaded.headers
        self.device: Device = device_of[transfers.context]
        self.image, self.log = loaded.image, loaded.log
        self._allocators = transfers.allocator, transfers.pinned_allocator
        self._handle = loaded.handle
        self._variables: dict[str, tuple[int, int]] = {}
        unloading = transfers.context.handles.own_until_idle("module_unload", loaded.handle)
        self._owner = Owner(unloading, f"the module {name}")

    def __reduce__(self) -> tuple[Any, ...]:
        self._owner.use()
        if isinstance(self._again, Compilation) and self._again.may_read_files():
            return _as_it_was, (self._again, self.device, self._headers, self.image)
        return self._again, ()

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def kernel(self, name: str, *params: Access | DTypeLike) -> Kernel:
        """Find a kernel by its C++ name, such as `"ops::scale<half, 128>"` or `"add(float*, int)"`.

        A template is instantiated if need be. With no `params`, types come from the signature and directions
        from the code, and a pointer counts as reaching its whole allocation. To promise that only the views
        are touched, declare each parameter as `In`, `Out`, `InOut`, `Ptr` or a dtype.

        An unknown name raises `ArgumentError`, a template that does not compile `CompileError`, a kernel
        that the device cannot run `UnsupportedError`, and declarations that the code contradicts
        `ArgumentTypeError`.
        """
        declared = tuple(map(as_declared, params))
        kernel = Kernel(self._allocators, self._owner, self._handle, self._name(name), declared)
        kernel._origin = self, name, *declared
        return kernel

    def variable(self, name: str) -> Buffer:
        """Return a buffer over a `__device__` or `__constant__` variable, which keeps the module loaded.

        An unknown name raises `ArgumentError`. Work that uses the buffer keeps its place in a graph.
        """
        name, context = self._name(name), self.device._context
        if name not in self._variables:
            context.need("module_variables")
            self._variables[name] = context.driver.call("module_variable", self._handle, name)
        address, nbytes = self._variables[name]
        allocation = borrow(context, self._owner.use(), address, nbytes, False, False)
        allocation.is_watched = True  # Kernels reach it without being given it.
        return buffer_on(allocation, 0, nbytes)

    def _name(self, name: str) -> str:
        self._owner.use()
        if not isinstance(name, str):
            wrong_type(name, "the name", "a str")
        return name.strip()

    def close(self) -> None:
        """Make its kernels unusable. Work that is already queued still finishes."""
        self._owner.close()


def _as_it_was(again: Callable[[], Module], device: Device, headers: bytes, image: bytes) -> Module:
    """Compile a pickled module again, or load its image if its files now give other code, or none."""
    with suppress(CompileError):
        if ((module := again())._headers, module.image) == (headers, image):
            return module
    return device.load(image)

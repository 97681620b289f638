"""A device: makes memory, streams, events and modules."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from infinirt_core._api.assigning import write_at_each_replay
from infinirt_core._api.buffer import Buffer, buffer_on
from infinirt_core._api.device_calls import DeviceCalls
from infinirt_core._api.lookup import device_of
from infinirt_core._api.module import Module
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.checks import as_size, wrong_type
from infinirt_core._engine.context import Context
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.dtype import DTypeLike
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.streams import handle_of
from infinirt_core._kernels.source import Compilation, Folder, compiler_flags, read_source
from infinirt_core._memory.allocator import Allocator
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin._host_memory import usable_host_bytes
from infinirt_core.plugin.binding import bind_device
from infinirt_core.plugin.capabilities import language_of, negotiate
from infinirt_core.plugin.discovery import PluginInfo
from infinirt_core.plugin.errors import ArgumentError, DeviceMismatchError
from infinirt_core.plugin.records import NativeCalls
from infinirt_core.plugin.trust import graph_doubt

if TYPE_CHECKING:
    import numpy.typing as npt

    from infinirt_core._api.triton import TritonKernel
    from infinirt_core._interop.ipc import SharedBuffer

_PINNED_BUDGET = 1 << 30
# The capability of each hook that the core can stand in for.
_EMULATED_HOOKS = {"fill": "fill", "host_call": "host_functions"}


@dataclass(frozen=True)
class MemoryStats:
    """Bytes of device memory: held by views, queued work and graphs; kept for reuse; and the most in use.

    `graphs` is the part of `in_use` that graphs hold.
    """

    in_use: int
    cached: int
    peak: int
    graphs: int


class Device(DeviceCalls):
    """One device of one backend. `infinirt_core.device` gives the same object each time.

    `type` is the backend's name, `index` the device's number in it, and `name` the hardware's. `capabilities`
    maps each capability's name to a `Capability`. A device stays open until the process ends, and pickles as
    its name.
    """

    def __init__(self, plugin: PluginInfo, index: int) -> None:
        info = plugin.devices[index]
        self.type = plugin.name
        self.index = index
        self.name = info.name
        hooks = bind_device(plugin.hooks, index)
        driver = Driver(str(self), hooks, hooks.get("native_calls", NativeCalls)())
        claims = driver.call("capabilities") if "capabilities" in hooks else {}
        offered = negotiate(driver.hook_names(), claims, info.verified)
        # The capability that each known language needs.
        self._languages = {language: name for name in offered if (language := language_of(name))}
        has_kernels = any(offered[name] for name in ("kernels", *self._languages.values()))
        doubt = graph_doubt(plugin, index, has_kernels)
        granted = negotiate(driver.hook_names(), claims, info.verified, doubt) if doubt else offered
        self.capabilities = MappingProxyType(granted)
        self._has_unverified_graphs = not info.verified and offered["graph"].is_native
        context = Context(driver, self.type, index, info.dlpack_type, self.capabilities)
        allocator = Allocator(context, False, driver.mem_info()[1] // 4)
        pinned_allocator = Allocator(context, True, min(_PINNED_BUDGET, usable_host_bytes() // 4))
        super().__init__(Transfers(allocator, pinned_allocator))
        self._emulate_missing_hooks()
        device_of[context] = self

    def _emulate_missing_hooks(self) -> None:
        missing = [hook for hook, name in _EMULATED_HOOKS.items() if name not in self._context.native]
        if missing:
            withdrawn: dict[str, Any] = dict.fromkeys(missing, 0)
            self._driver.bind(replace(self._driver.calls, **withdrawn))
        if "fill" in missing:
            from infinirt_core._transfer.pattern_fill import PatternFill

            self._driver.hooks["fill"] = PatternFill(self._pinned_allocator)
        if "host_call" in missing:
            self._driver.hooks["host_call"] = self._context.get_backlog().host_call

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({self}, {self.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets its own device of this name."""
        return import_module("infinirt_core").device, (str(self),)

    def wrap_stream(self, stream: object) -> Stream:
        """Return a `Stream` over another library's: PyTorch's, one with `__cuda_stream__`, or a handle.

        It keeps that object alive, and never destroys the stream. A stream of another device raises
        `DeviceMismatchError`, and on the CPU a handle that is not ours `ArgumentError`.
        """
        handle = handle_of(self._context, stream)
        if "is_own_stream" in self._driver.hooks and not self._driver.call("is_own_stream", handle):
            raise DeviceMismatchError(f"the stream {handle:#x} is not of {self}")
        if self.capabilities["host_access"] and not any(
            queue.handle == handle for queue in self._context.queues
        ):
            raise ArgumentError(f"{handle:#x} is no stream of {self}")
        self._driver.expect_default_streams()
        queue = self._context.new_queue(f"the borrowed stream {handle:#x} of {self}", False, (handle, stream))
        return Stream(self._transfers, queue, False)

    def alloc_shared(self, nbytes: int) -> Buffer:
        """Return `nbytes` of device memory that this host's processes can open, through `Buffer.share`.

        It lives as `alloc`'s memory does. It raises `OutOfMemoryError`, or `UnsupportedError` on a device
        that lacks `shared_memory`.
        """
        from infinirt_core._interop.ipc import allocate_shared

        self._context.need("shared_memory")
        allocation = allocate_shared(self._context, nbytes)
        return buffer_on(allocation, 0, allocation.nbytes)

    def open_shared(self, shared: SharedBuffer) -> Buffer:
        """Return a view of another process's buffer, from `shared`, which its `Buffer.share` gave.

        That process must keep the buffer alive, and nothing orders the two processes' work. It raises
        `UnsupportedError` on a device that lacks `shared_memory`.
        """
        from infinirt_core._interop.ipc import open_shared

        self._context.need("shared_memory")
        whole = open_shared(self._context, shared)
        return buffer_on(whole, 0, whole.nbytes)[shared.offset :][: shared.nbytes]

    def asarray(self, data: npt.ArrayLike, dtype: DTypeLike | None = None) -> TensorView:
        """Return a contiguous copy of `data`, which is on the host, converted to `dtype` if that is given.

        It is ready on every stream, and lives as `alloc`'s memory does. In a capture, each replay restores
        it. NumPy's records become uint8, with a last axis for each one's bytes. A NumPy array is converted as
        by `astype`. Python numbers that do not fit raise `ArgumentError`, and data that is not numbers
        `ArgumentTypeError`.
        """
        array = _operands().to_array(self._context, data, dtype)
        tensor = self.empty(array.shape, array.dtype)
        self._transfers.write_now(tensor, array)

        def restore(queue: Queue) -> None:
            original = self.empty(tensor.shape, tensor.dtype)
            self._transfers.write_now(original, array)
            self._transfers.copy(queue, tensor, original, True)

        write_at_each_replay(tensor, restore)
        return tensor

    def compile(
        self,
        source: str | os.PathLike[str],
        *,
        options: str | Sequence[str] = (),
        include_dirs: Folder | Sequence[Folder] = (),
        defines: Mapping[str, object] = MappingProxyType({}),
        filename: str | None = None,
        language: str = "cuda",
    ) -> Module:
        """Return a module of the CUDA C in `source`, text or a `Path`, compiled or from the disk cache.

        `options` are the compiler's flags. `include_dirs` are searched for headers, after the file's own
        folder for those in quotes. `defines` maps macros to their values, or to None. Messages call the
        source `filename`. Host code is left out. Faults in the rest raise `CompileError`.

        `language` names another language, such as `"ascend_c"`, on a device that has `compile_<language>`.
        A name that is not among its capabilities raises `ArgumentError`. The module stays loaded while it, a
        kernel of it or their work lives.
        """
        if not isinstance(language, str) or language not in self._languages:
            usable = [each for each, name in self._languages.items() if self.capabilities[name]]
            raise ArgumentError(
                f"unknown language {language!r}; {self} compiles {', '.join(usable) or 'none'}"
            )
        self._context.need(self._languages[language])
        text, name = read_source(source, filename)
        if (flags := compiler_flags(options, include_dirs, defines)) and language == "cuda":
            self._context.need("compile_options")
        again = Compilation(self.compile, text, options=flags, filename=name, language=language)
        may_load = self._context.can_load_code(0)
        return self._module(name, again, "module_compile", text, name, may_load, flags, language)

    def load(self, image: bytes | str | os.PathLike[str]) -> Module:
        """Return a module of compiled code. `image` is its bytes, its text (PTX) or a `Path`.

        It stays loaded as one from `compile` does. An image that the device refuses raises `CompileError`,
        and a file that cannot be read `OSError`.
        """
        self._context.need("kernels")
        if isinstance(image, os.PathLike):
            with open(image, "rb") as file:
                image = file.read()
        if not isinstance(image, (bytes, bytearray, memoryview, str)):
            wrong_type(image, "image", "bytes, a str or a Path")
        data = image.encode() if isinstance(image, str) else bytes(image)
        again = partial(self.load, data)
        return self._module(
            "loaded from an image", again, "module_load", data, self._context.can_load_code(0)
        )

    def triton(self, function: Any) -> TritonKernel:
        """Return `function`, from `triton.jit`, as one that `[grid](*args, **constants)` launches here.

        It may have `triton.autotune` and `triton.heuristics` too. Anything else raises `ArgumentTypeError`,
        and a device that lacks `triton` `UnsupportedError`. The device keeps the result, with the code that
        it has compiled, as long as `function` lives.
        """
        from infinirt_core._api.triton import triton_kernel

        return triton_kernel(self, function)

    def extension(self, name: str) -> Any:
        """Return what the device's plugin offers under `name`, or None. The plugin documents and owns it."""
        return self._driver.call("extension", name) if "extension" in self._driver.hooks else None

    def _module(self, name: str, again: Callable[[], Module], hook: str, *arguments: object) -> Module:
        self._context.collect()
        return Module(self._transfers, self._driver.call(hook, *arguments), name, again)

    def set_memory_limit(self, nbytes: int | None) -> None:
        """Cap the device memory that infinirt takes at `nbytes`, its cache included. None lifts the cap.

        An allocation that would pass it raises `OutOfMemoryError`, once queued work and the cache have given
        back what they can. If more is held already, this does a `trim`, and memory in use stays.
        """
        allocator = self._allocator
        allocator.limit = limit = None if nbytes is None else as_size(nbytes, "the limit")
        if limit is not None and allocator.in_use + allocator.cached > limit:
            self.trim()

    def memory_stats(self) -> MemoryStats:
        """Count the device's memory, after letting go of what finished work held. It does not wait."""
        self._context.collect()
        allocator = self._allocator
        return MemoryStats(allocator.in_use, allocator.cached, allocator.peak, allocator.in_graphs)

    def trim(self) -> None:
        """Wait as `synchronize` does, and give cached device and pinned memory back to the driver."""
        self.synchronize()
        self._allocator.trim()
        self._pinned_allocator.trim()
        self._context.handles.destroy_spares()


@cache
def _operands() -> Any:
    from infinirt_core._interop import operands  # It needs NumPy, which is slow to import.

    return operands

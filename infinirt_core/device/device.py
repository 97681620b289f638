"""A device: makes memory, streams, events and modules."""

from __future__ import annotations

import itertools
import os
import threading
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING
from weakref import WeakSet

from infinirt_core.device.allocating import Allocating
from infinirt_core.device.allocator import Pool
from infinirt_core.device.buffer import Buffer
from infinirt_core.device.checks import as_size, wrong_type
from infinirt_core.device.driver import Driver
from infinirt_core.device.dtype import DTypeLike
from infinirt_core.device.emulation import emulate_missing_hooks
from infinirt_core.device.event import Event
from infinirt_core.device.module import Module
from infinirt_core.device.queue import Queue, active_captures, admit_outside_captures, deadline_after
from infinirt_core.device.stream import Stream
from infinirt_core.device.tensor import ShapeLike, TensorView
from infinirt_core.device.upkeep import collect, destroy_spares, destroy_unused, drain_all
from infinirt_core.plugin.binding import bind_device
from infinirt_core.plugin.capabilities import negotiate
from infinirt_core.plugin.errors import (
    ArgumentError,
    DeviceMismatchError,
    ResourceLimitError,
    UnsupportedError,
)
from infinirt_core.plugin.records import NativeCalls
from infinirt_core.plugin.trust import graph_doubt

if TYPE_CHECKING:
    import numpy.typing as npt

    from infinirt_core.device.sharing import SharedBuffer
    from infinirt_core.device.transfers import Transfers
    from infinirt_core.device.work import Recorder
    from infinirt_core.graph.nodes import Recording
    from infinirt_core.plugin.discovery import PluginInfo

MAX_SOURCE_LENGTH = 16 << 20
_PINNED_BUDGET = 1 << 30
_DLPACK_CUDA = 2


@dataclass(frozen=True)
class MemoryStats:
    """Bytes of device memory: held by views, queued work and graphs; kept for reuse; and the most in use.

    `graphs` is the part of `in_use` that graphs hold.
    """

    in_use: int
    cached: int
    peak: int
    graphs: int


class Device(Allocating):
    """One device of one backend. `infinirt_core.device` gives the same object each time."""

    def __init__(self, plugin: PluginInfo, index: int) -> None:
        self._info = plugin.devices[index]
        self.type = plugin.name
        self.index = index
        self.name = self._info.name
        hooks = bind_device(plugin.hooks, index)
        calls = hooks.get("native_calls", NativeCalls)()
        self._driver = driver = Driver(self, str(self), hooks, calls)
        claims = driver.call("capabilities") if "capabilities" in driver.hooks else {}
        self._offer = driver.hook_names(), claims
        doubt = "" if self._info.verified else graph_doubt(self.type, self._info)
        self.capabilities = MappingProxyType(negotiate(*self._offer, self._info.verified, doubt))
        emulate_missing_hooks(self)
        self._use_pools(
            Pool(driver, False, driver.call("mem_info")[1] // 4), Pool(driver, True, _PINNED_BUDGET)
        )
        driver.host_pool, driver.has_host_access = self._host_pool, bool(self.capabilities["host_access"])
        self._is_cuda = self._info.dlpack_type == _DLPACK_CUDA
        self._graphs: WeakSet[Recording] = WeakSet()
        self._lane = Queue(driver, f"the transfer stream of {self}", True)
        self._quarantine_lock = threading.RLock()
        self._stream_numbers = itertools.count(1)

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({self}, {self.name})"

    @cached_property
    def default_stream(self) -> Stream:
        """The stream that flat functions use for `stream=None`. It is ordered with no other."""
        return self.stream(name="default")

    def stream(self, *, name: str | None = None, high_priority: bool = False) -> Stream:
        """Create a stream. Errors and drawings call it by `name`, or by its number."""
        destroy_unused(self._driver)
        label = next(self._stream_numbers) if name is None else repr(name)
        return Stream(self._driver, f"stream {label} of {self}", high_priority)

    def event(self, *, timing: bool = False) -> Event:
        """Create an event. One that keeps time costs more to record."""
        if timing:
            self._need("timing")
        if self._driver.graveyard:
            destroy_unused(self._driver)
        return Event(self._driver, timing)

    def wrap_stream(self, stream: object) -> Stream:
        """Use another library's stream: a handle, or an object with `__cuda_stream__`, kept alive."""
        if hasattr(stream, "__cuda_stream__"):
            self._need_cuda()
            handle = stream.__cuda_stream__()[1]
        elif hasattr(stream, "cuda_stream"):
            self._need_cuda()
            handle = stream.cuda_stream
        else:
            handle = as_size(stream, "a stream's handle")
        if "is_own_stream" in self._driver.hooks and not self._driver.call("is_own_stream", handle):
            raise DeviceMismatchError(f"the stream {handle:#x} is not of {self}")
        if self.capabilities["host_access"] and not any(
            queue.handle == handle for queue in self._driver.queues
        ):
            raise ArgumentError(f"{handle:#x} is no stream of {self}")
        self._driver.expect_default_streams()
        return Stream(self._driver, f"the borrowed stream {handle:#x} of {self}", False, (handle, stream))

    def alloc_shared(self, nbytes: int) -> Buffer:
        """Allocate device memory that other processes on this host can open, through `Buffer.share`."""
        from infinirt_core.device.sharing import allocate_shared

        self._need("shared_memory")
        return allocate_shared(self, nbytes)

    def open_shared(self, shared: SharedBuffer) -> Buffer:
        """Open another process's buffer, which that process must still hold. Nothing orders their work."""
        from infinirt_core.device.sharing import open_shared

        self._need("shared_memory")
        return open_shared(self, shared)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> TensorView:
        """A tensor of zeros, ready on every stream. In a capture, each replay zeroes it again."""
        tensor = self.empty(shape, dtype)
        self._transfers.zero_now(tensor)
        if capture := self._capture_on_this_thread():
            tensor._memory.forget_contents()
            self._transfers.fill(capture.origin, tensor, 0)
            capture.share_origin()
        return tensor

    def asarray(self, data: npt.ArrayLike, dtype: DTypeLike | None = None) -> TensorView:
        """A copy of host data, ready on every stream. In a capture, each replay restores it."""
        array = self._transfers.to_array(data, dtype)
        tensor = self.empty(array.shape, array.dtype)
        self._transfers.write_now(tensor, array)
        if capture := self._capture_on_this_thread():
            original = self.empty(tensor.shape, tensor.dtype)
            self._transfers.write_now(original, array)
            tensor._memory.forget_contents()
            self._transfers.copy(capture.origin, tensor, original)
            capture.share_origin()
        return tensor

    def compile(self, source: str, *, filename: str = "kernel.cu") -> Module:
        """Compile CUDA C, or take it from the disk cache. Compiler messages call it `filename`."""
        self._need("compile")
        if not isinstance(source, str):
            wrong_type(source, "source", "a str")
        if len(source) > MAX_SOURCE_LENGTH:
            raise ResourceLimitError(f"the source has {len(source)} characters, over {MAX_SOURCE_LENGTH}")
        if "\0" in source or not (name := os.fspath(filename)).isprintable():
            raise ArgumentError("the source holds a NUL character, or its file name a control character")
        collect(self._driver)
        loaded = self._driver.call("module_compile", source.removeprefix("\ufeff"), name)
        return Module(self._driver, loaded, name)

    def load(self, image: bytes | str | os.PathLike[str]) -> Module:
        """Load compiled code: its bytes, its text (PTX), or a `Path` to either."""
        self._need("kernels")
        if isinstance(image, os.PathLike):
            with open(image, "rb") as file:
                image = file.read()
        if not isinstance(image, (bytes, bytearray, memoryview, str)):
            wrong_type(image, "image", "bytes, a str or a Path")
        collect(self._driver)
        data = image.encode() if isinstance(image, str) else bytes(image)
        return Module(self._driver, self._driver.call("module_load", data), "loaded from an image")

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all our streams, then, unless there is a `timeout`, for other libraries' too."""
        deadline = deadline_after(timeout)
        self._driver.usable()
        if active_captures() and (capture := self._capture_on_this_thread()):
            capture.forbid("waiting for the device")
        admit_outside_captures("waiting for the device")
        drain_all(self._driver, deadline)
        if timeout is None:
            self._await_other_libraries()

    def _await_other_libraries(self) -> bool:
        """Say whether it could be done: waiting for the whole device would spoil a capture."""
        if active_captures() or "device_synchronize" not in self._driver.hooks:
            return False
        if not (self._pool.quarantine_length() or self._host_pool.quarantine_length()):
            self._driver.call("device_synchronize")
            return True
        with self._quarantine_lock:
            counts = {pool: pool.quarantine_length() for pool in (self._pool, self._host_pool)}
            self._driver.call("device_synchronize")
            for pool, count in counts.items():
                pool.end_quarantine(count)
        return True

    def mem_info(self) -> tuple[int, int]:
        """The bytes that can still be allocated, our cache among them, and the total."""
        free, total = self._driver.call("mem_info")
        return min(free + self._pool.cached, total), total

    def memory_stats(self) -> MemoryStats:
        collect(self._driver)
        return MemoryStats(self._pool.in_use, self._pool.cached, self._pool.peak, self._pool.held_by_graphs())

    def trim(self) -> None:
        """Wait for the device, and give cached device and pinned memory back to the driver."""
        self.synchronize()
        self._pool.trim()
        self._host_pool.trim()
        destroy_spares(self._driver)

    @cached_property
    def _transfers(self) -> Transfers:
        from infinirt_core.device.transfers import Transfers  # It needs NumPy, which is slow to import.

        return Transfers(self)

    def _need(self, capability: str) -> None:
        if not self.capabilities[capability]:
            raise UnsupportedError(f"{self} lacks {capability!r}: {self.capabilities[capability].reason}")

    def _need_cuda(self) -> None:
        if not self._is_cuda:
            raise UnsupportedError(f"{self} is not a CUDA device")

    def _owns(self, address: int) -> bool:
        return self._pool.contains(address) or self._host_pool.contains(address)

    def _dlpack_device(self) -> tuple[int, int]:
        if self._info.dlpack_type is None:
            raise UnsupportedError(f"DLPack has no device type for {self.type}")
        return self._info.dlpack_type, self.index

    def _capture_on_this_thread(self) -> Recorder | None:
        for capture in reversed(tuple(active_captures())):
            if capture.origin.driver is self._driver and capture.is_on_this_thread():
                return capture
        return None

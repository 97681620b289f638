"""What a library's plugin sees of a device and of a capture."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Any, NoReturn

from infinirt_core._memory.allocator import drop_caches

if TYPE_CHECKING:
    from infinirt_core.plugin.arrays import Backend


class OpenBackend:
    """The `Backend` that a library's plugin is given for a device."""

    def __init__(self, device: Any) -> None:
        self.device, self._context, self._driver = device, device._context, device._driver
        self.dlpack_type: int | None = self._context.dlpack_type
        self.index: int = self._context.index
        self.has_host_access: bool = self._context.has_host_access

    def has_hook(self, name: str) -> bool:
        return name in self._driver.hooks

    def call(self, hook: str, *arguments: object) -> Any:
        return self._driver.call(hook, *arguments)

    def begin_capture(self, stream: int) -> None:
        self._driver.begin_capture(stream)

    def discard_capture(self, stream: int) -> None:
        self._driver.destroy("graph_destroy", self._driver.end_capture(stream))

    def wait_until_idle(self) -> None:
        self._context.await_all(inf)

    def keep_until_idle(self, value: object) -> object:
        return self._context.handles.own_until_idle("", value)

    def collect(self) -> None:
        self._context.collect()

    def release_graphs(self) -> bool:
        return drop_caches(self._context)


class Site:
    """The `CaptureSite` that a library's watcher is given for a capture."""

    def __init__(self, capture: Any, device: Any, pool: object) -> None:
        self._capture = capture
        self.backend: Backend = OpenBackend(device)
        self.stream: int = capture.origin.handle
        self.is_graphed: bool = capture.is_graphed
        self.is_relaxed: bool = capture.mode == "relaxed"
        # Only results that are copied out at once are safe from the replays of graphs that share memory.
        self.pool = pool if self.is_graphed else None

    def refuse(self, reason: str) -> NoReturn:
        self._capture.refuse(reason)
        raise AssertionError(reason)

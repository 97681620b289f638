"""The built-in plugins for array libraries. Each is loaded only once the program has imported its library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, Protocol

_PLUGINS = {"torch": "infinirt_core.libraries.torch"}
_loaded: dict[str, Library] = {}


class Library(Protocol):
    """What the core asks of such a plugin, which is a module."""

    NAME: str
    # The method that a call of a model runs.
    CALLED_METHOD: str
    # The attributes of a model that hold its parts by name, and those that no call of it depends on.
    PART_TABLES: Collection[str]
    INERT_ATTRIBUTES: Collection[str]
    # The exact types that `plain_holder` takes.
    PLAIN_ARRAYS: Collection[type]

    def lend(self, array: Any) -> tuple[Any, object, int]:
        """Prepare an import: the array to take by DLPack, what holds its memory, and its stream or zero."""

    def plain_holder(self, array: Any, index: int | None, stream: int) -> object:
        """What holds the memory of an array of real numbers, or None if using it needs `lend`.

        It does if the library's work on the CUDA device `index` goes to another stream. None is the host.
        """

    def check_reversed_export(self) -> None:
        """Raise `BufferError` if it is the library that asks for a reversed view, and it cannot take one."""

    def current_stream(self, context: Any) -> int:
        """The stream that the library's kernels for a device go to now, or zero if it does not use that."""

    def handle_of(self, stream: object, context: Any) -> int | None:
        """The handle of one of the library's streams, or None if it is none of those for such a device."""

    def fingerprint_of(self, array: Any, host_is_device: bool) -> Callable[[Any], object] | None:
        """The function that tells when a graph's use of an array is stale, if its layout does not."""

    def layout_of(self, array: Any) -> object:
        """An array's address, shape, strides and type."""

    def is_model(self, value: object) -> bool:
        """Whether it is a tree of parts that hold arrays."""

    def forward_of(self, model: Any) -> Callable[..., Any]:
        """The method that has a model's signature."""

    def is_handle(self, value: object) -> bool:
        """Whether it is told by its identity alone, whatever it holds."""

    def watch(self, capture: Any) -> Any:
        """Give the `Watcher` for a capture that begins on this thread."""

    def native_graph(self, foreign: object, context: Any) -> Any:
        """The `NativeGraph` behind one of the library's graphs, or None if it is no such."""

    def graphed_calls(self, options: Any, cache: Any, lock: Any) -> Any:
        """Give the object that takes the calls of a graphed function which computes with the library."""


def loaded_libraries() -> list[Library]:
    return [library for name in _PLUGINS if (library := library_named(name)) is not None]


def library_named(package: str) -> Library | None:
    if package not in _loaded and package in _PLUGINS and sys.modules.get(package) is not None:
        plugin: Any = import_module(_PLUGINS[package])
        _loaded[package] = plugin
    return _loaded.get(package)

"""The interface of an array library's plugin, which registers under the entry points `infinirt.libraries`.

An entry point has the name of the library's module, and is loaded only once the program has imported that.
An implementation names only the arguments that it uses. Hooks are called from any thread.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from infinirt_core.plugin.arrays import ArrayInfo, Backend, Following, GraphDevice, Memory, Watcher
from infinirt_core.plugin.hookspecs import hookspec
from infinirt_core.plugin.ops import NativeGraph


class ArrayHooks:
    """Every library's plugin has these. With them, its arrays go to our kernels and graphed functions."""

    @hookspec
    def array_type(self) -> type:
        """Give the base class of the library's arrays."""

    @hookspec
    def lend(self, array: Any) -> tuple[Any, object, int]:
        """Prepare an import: give the array to take by DLPack, what holds its memory, and its stream or 0."""

    @hookspec
    def from_tensor(self, tensor: Any) -> Any:
        """Give one of our tensors as the library's array, ordered before its current stream."""

    @hookspec
    def memory_of(self, array: Any) -> Memory:
        """Give the whole block that an array lies in, or (0, 0) if it has no one block."""


class StreamHooks:
    """These are optional. `dlpack_type` and `index` name a device."""

    @hookspec
    def current_stream(self, dlpack_type: int | None, index: int) -> int:
        """Give the stream that the library's kernels for a device go to now, or 0 if it does not use that."""

    @hookspec
    def stream_handle(self, stream: object, dlpack_type: int | None, index: int) -> int | None:
        """Give the handle of one of the library's streams, or None if it is none of those for the device."""

    @hookspec
    def use_stream(self, stream: Any) -> AbstractContextManager[object]:
        """Give a block that sends the library's work to our `stream`, during a graphed call's capture."""

    @hookspec
    def watch_capture(self) -> Watcher:
        """Give the watcher for a capture that begins on this thread."""

    @hookspec
    def native_graph(self, foreign: object, backend: Backend) -> NativeGraph | None:
        """Give the backend's graph behind one of the library's, or None if it is no such."""

    @hookspec
    def plain_holder(self, array_type: type) -> Callable[[Any, int | None, int], object] | None:
        """Give a quick way round `lend` for a type: from an array, a CUDA device's index and a stream.

        That gives what holds the array's memory, or None if it needs `lend`. The host's index is None.
        """

    @hookspec
    def check_reversed_export(self, importer: str) -> None:
        """Raise `BufferError` if the module `importer` cannot take negative strides. It is "" if unknown."""

    @hookspec
    def resets_at_exit(self) -> int | None:
        """Give the DLPack type of the devices that the library resets at exit. Our work there ends first."""


class StateHooks:
    """These are optional. They tell a graphed call what the library's native code reads."""

    @hookspec
    def following(self) -> Following:
        """Say how the library's objects are followed."""

    @hookspec
    def fingerprint(self, value: Any, host_is_device: bool) -> Callable[[Any], object] | None:
        """Give a function whose result changes with the state of an array or of a native object.

        None leaves an array to be told by DLPack's C exchange table, and an object by its identity.
        """

    @hookspec
    def hidden_reads(self, frame: FrameType) -> Iterable[tuple[str, Any, Any]] | None:
        """List what native code read to choose the generated code that a frame starts, or give None.

        Each is `("attribute", owner, name)`, `("item", owner, key)`, `("contents", owner, None)`, or
        `("function", code, None)` for the variables of the functions whose code it replaces. A frame that
        compiles gives `("set-up", reason, None)`, and is not watched; with no reason, it is never refused.
        """

    @hookspec
    def wrap_graphed(self, graphed: Any) -> Any:
        """Give what `rt.graphed` returns for one of the library's models, or None for another callable."""

    @hookspec
    def forward_of(self, function: object) -> Callable[..., Any] | None:
        """Give the function that has the signature of one of the library's models, or None."""


class GraphHooks:
    """A plugin with all of these has its library's functions captured with no stream among their arguments.

    Each may raise `Uncapturable`. `kind` is that of an `ArrayInfo`.
    """

    @hookspec
    def describe_array(self, array: Any) -> ArrayInfo:
        """Describe an argument or a result."""

    @hookspec
    def new_array(self, kind: Hashable, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, int]:
        """Make an array on the current stream, and give its address too."""

    @hookspec
    def view_array(
        self, base: Any, kind: Hashable, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        """View the memory of `base`, from `offset` bytes after its first element."""

    @hookspec
    def settings(self) -> Hashable:
        """Give the settings that choose the library's kernels, or None while it captures or traces calls."""

    @hookspec
    def graph_device(
        self, function: object, arrays: Sequence[Any], open_backend: Callable[[int, int], Backend]
    ) -> GraphDevice:
        """Give the device of a call with these arrays. `open_backend` takes a DLPack type and an index."""


class ModelHooks:
    """A library of models that is built on an array library has this hook, and no other."""

    @hookspec
    def graphed_type(self, function: object) -> type | None:
        """Give the subclass of `Graphed` that `rt.graphed` makes for one of the library's models, or None.

        It is called as `Graphed` is. A graphed module takes the methods that its `methods` names from it.
        A subclass for its own functions may set `is_part`, so that their changing shapes give no warning.
        """


LIBRARY_HOOK_GROUPS = (ArrayHooks, StreamHooks, StateHooks, GraphHooks, ModelHooks)

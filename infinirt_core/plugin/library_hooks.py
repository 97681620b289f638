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
    """These are required. They let the library's arrays go to kernels and graphed functions."""

    @hookspec
    def array_type(self) -> type:
        """Return the base class of the library's arrays."""

    @hookspec
    def lend(self, array: Any) -> tuple[Any, object, int]:
        """Return the array to import by DLPack, the object that owns its memory, and its stream or 0."""

    @hookspec
    def from_tensor(self, tensor: Any) -> Any:
        """View a `TensorView` as the library's array. The library's current stream must wait for its work."""

    @hookspec
    def memory_of(self, array: Any) -> Memory:
        """Return the address and size of an array's allocation, or (0, 0) if it has no single one."""


class StreamHooks:
    """These are optional. `dlpack_type` and `index` name a device."""

    @hookspec
    def current_stream(self, dlpack_type: int | None, index: int) -> int:
        """Return the library's current stream on a device, or 0 if the library does not use that device."""

    @hookspec
    def stream_handle(self, stream: object, dlpack_type: int | None, index: int) -> int | None:
        """Return the handle of `stream`, or None if it is not one of the library's streams on that device."""

    @hookspec
    def use_stream(self, stream: Any) -> AbstractContextManager[object]:
        """Return a block that sends the library's work to `stream`, a `Stream`, during a graphed capture."""

    @hookspec
    def watch_capture(self) -> Watcher:
        """Return the watcher for a capture that begins on this thread."""

    @hookspec
    def native_graph(self, foreign: object, backend: Backend) -> NativeGraph | None:
        """Return the backend's graph behind `foreign`, or None if that is not one of the library's graphs."""

    @hookspec
    def plain_holder(self, array_type: type) -> Callable[[Any, int | None, int], object] | None:
        """Return a fast path that replaces `lend` for arrays of one type, or None.

        The fast path takes an array, a CUDA device's index (None for the host) and a stream. It returns the
        object that owns the array's memory, or None to fall back to `lend`.
        """

    @hookspec
    def check_reversed_export(self, importer: str) -> None:
        """Raise `BufferError` if the module named `importer` ("" if unknown) cannot take negative strides."""

    @hookspec
    def resets_at_exit(self) -> int | None:
        """Return the DLPack type of the devices that the library resets at exit. The core finishes first."""


class StateHooks:
    """These are optional. They tell the guards what the library's native code reads."""

    @hookspec
    def following(self) -> Following:
        """Return the rules by which guards treat the library's objects."""

    @hookspec
    def fingerprint(self, value: Any, host_is_device: bool) -> Callable[[Any], object] | None:
        """Return a function whose result changes with the state of an array or a native object, or None.

        With None, guards check an array through DLPack's C exchange table, and any other object by identity.
        """

    @hookspec
    def hidden_reads(self, frame: FrameType) -> Iterable[tuple[str, Any, Any]] | None:
        """If `frame` starts generated code, list what native code read to choose that code. Else return None.

        Each entry is `("attribute", owner, name)`, `("item", owner, key)`, `("contents", owner, None)`, or
        `("function", code, None)` for the variables of the functions that the generated code replaces. For a
        frame that compiles, give `("set-up", reason, None)`: the core does not watch that frame, and with no
        reason, never refuses the call for it.
        """

    @hookspec
    def wrap_graphed(self, graphed: Any) -> Any:
        """Return what `rt.graphed` gives for one of the library's models, or None for any other callable."""

    @hookspec
    def forward_of(self, function: object) -> Callable[..., Any] | None:
        """Return the function that has the signature of one of the library's models, or None."""


class GraphHooks:
    """A plugin has all of these or none. They let `rt.graphed` capture functions that take no stream.

    Each may raise `Uncapturable`. `kind` is that of an `ArrayInfo`.
    """

    @hookspec
    def describe_array(self, array: Any) -> ArrayInfo:
        """Describe an argument or a result."""

    @hookspec
    def new_array(self, kind: Hashable, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, int]:
        """Allocate an array on the current stream, and return it with its address."""

    @hookspec
    def view_array(
        self, base: Any, kind: Hashable, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        """View the memory of `base`, from `offset` bytes after its first element."""

    @hookspec
    def settings(self) -> Hashable:
        """Return the settings that choose the library's kernels, or None while it is capturing or tracing."""

    @hookspec
    def graph_device(
        self, function: object, arrays: Sequence[Any], open_backend: Callable[[int, int], Backend]
    ) -> GraphDevice:
        """Return the device of a call with these arrays. `open_backend` takes a DLPack type and an index."""


class ModelHooks:
    """A library of models that is built on an array library has this hook, and no other."""

    @hookspec
    def graphed_type(self, function: object) -> type | None:
        """Return the subclass of `Graphed` for one of the library's models, or None for any other callable.

        `rt.graphed` constructs it as it does `Graphed`. The graphed module exposes the methods that the
        subclass lists in `methods`. A subclass for the plugin's internal functions may set `is_part`, which
        silences the warning about changing shapes.
        """


LIBRARY_HOOK_GROUPS = (ArrayHooks, StreamHooks, StateHooks, GraphHooks, ModelHooks)

"""Other libraries' arrays and graphs, as ours."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from infinirt_core._api import selection
from infinirt_core._api.device import Device
from infinirt_core._api.graph import Graph
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.context import Context
from infinirt_core._graph.lock import ReplayLock
from infinirt_core._graph.nodes import calling_line
from infinirt_core._graph.record.read_native import read_native_graph
from infinirt_core._graph.record.site import OpenBackend
from infinirt_core._graph.recording import Recording
from infinirt_core._interop.dlpack import HOST, import_for
from infinirt_core._interop.dlpack_export import order_before
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core.plugin.discovery import load_plugin, plugin_names
from infinirt_core.plugin.errors import UnsupportedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.checks import wrong_type
    from infinirt_core._interop.dlpack import device_for, import_tensor

# By DLPack's type and index, with the one that was used last.
_contexts = cython.declare(dict, {})
_last_place = cython.declare(tuple, None)
_last_context = cython.declare(Context, None)


@cython.annotation_typing(False)
def from_dlpack(producer: Any, stream: Stream | None = None) -> TensorView:
    """Return a view of `producer`, another library's array, in place. The view keeps its memory alive.

    Its pending work is ordered before `stream`, or without one, waited for. Neither is done in a capture.
    An array that cannot be used in place raises `ArgumentError`, and one of a device that no plugin drives
    `UnsupportedError`.
    """
    return _import(producer, stream)


@cython.cfunc
def _import(producer: Any, stream: Any) -> TensorView:
    if stream is not None and not isinstance(stream, Stream):
        wrong_type(stream, "stream", "a Stream")
    if type(producer) is TensorView:
        if stream is not None:
            producer._admit(stream._use().driver, False)
            order_before(stream._transfers.context, False, stream._use().handle)
        return producer
    view: TensorView = TensorView.__new__(TensorView)
    try:
        if stream is None:
            import_tensor(_context_at(device_for(producer)), producer, None, view)
        else:
            import_for(stream._transfers.context, producer, stream._use(), view)
    except AttributeError:
        if not hasattr(producer, "__dlpack__"):
            wrong_type(producer, "the producer", "an array with a __dlpack__ method")
        raise
    return view


@cython.cfunc
def _context_at(place: tuple[Any, ...]) -> Context:
    global _last_place, _last_context
    if place is not _last_place or _last_context.driver.lost is not None:
        if place not in _contexts or _contexts[place].driver.lost is not None:
            _contexts[place] = device_at(*place)._context
        _last_place, _last_context = place, _contexts[place]
    context: Context = _last_context
    return context


def device_at(kind: int, index: int) -> Device:
    """The device of a DLPack type."""
    for name in ["cpu"] if kind == HOST else plugin_names():
        plugin = load_plugin(name)
        if plugin.devices and plugin.devices[0].dlpack_type == kind:
            return selection.open_device(plugin, index)
    raise UnsupportedError(f"no working plugin has the DLPack device type {kind}")


@cython.annotation_typing(False)
def optimize(
    foreign_graph: object, *, device: Device | str | None = None, keep: Iterable[object] = ()
) -> Graph:
    """Return an optimised copy of `foreign_graph`, from PyTorch (`keep_graph=True`), CuPy or cuda.core.

    The copy keeps that graph alive, with the memory that it owns, and the objects in `keep`: name there
    the arrays that were made before the capture. Other libraries' kernels keep their order.

    `device` is the one that it was captured on, by default the first that can import graphs. A graph that
    draws PyTorch's random numbers, allocates or has conditional nodes raises `UnsupportedError`.
    """
    if isinstance(foreign_graph, Graph):
        return foreign_graph
    chosen = selection.device(device, require="foreign_graphs")
    transfers = chosen._transfers
    context = transfers.context
    recording = Recording(transfers, f"the graph imported at {calling_line()}")
    unwrapped = (library.native_graph(foreign_graph, OpenBackend(chosen)) for library in loaded_libraries())
    copied = context.driver.call("graph_import", next(filter(None, unwrapped), foreign_graph))
    recording.native = context.handles.own("graph_destroy", copied)
    recording.keep_alive, recording.locks = (foreign_graph, tuple(keep)), (ReplayLock(),)
    recording.is_imported = recording.can_replay_native = True
    recording.set_resources([])
    recording.set_nodes([], [])
    read_native_graph(recording, {})
    graph = Graph()
    graph._recording = recording
    graph._prepared()
    return graph

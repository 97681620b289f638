# cython: annotation_typing=False
"""Flat functions with CUDA's names and argument order.

They return what CUDA passes out, and raise on failure.
Handles are infinirt's objects. `stream=None` is the current device's default stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.infinirt_core._engine.abi import copy_direction
from cython.cimports.libc.math import INFINITY

from infinirt_core._api.buffer import Buffer
from infinirt_core._api.current import runtime_device_type, select_index
from infinirt_core._api.device_calls import DeviceCalls
from infinirt_core._api.event import Event
from infinirt_core._api.graph import CaptureBlock, Graph, GraphExec
from infinirt_core._api.lookup import device_of
from infinirt_core._api.module import Kernel
from infinirt_core._api.selection import ready_plugin
from infinirt_core._api.stream import Copyable, Dims, Stream
from infinirt_core._engine.queue import Queue
from infinirt_core._graph.record.capture import StreamCaptureMode
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentError, CaptureError, ClosedError
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._api.buffer import new_buffer
    from infinirt_core._api.current import current_device
    from infinirt_core._api.event import as_event
    from infinirt_core._api.stream import as_stream
    from infinirt_core._engine.checks import as_int, as_size, wrong_type
    from infinirt_core._memory.region import byte_view
    from infinirt_core._transfer.regions import fill_directly

__all__ = [
    "EventFlags", "MemcpyKind", "StreamCaptureMode", "device_synchronize", "event_create",
    "event_create_with_flags", "event_destroy", "event_elapsed_time", "event_query", "event_record",
    "event_synchronize", "free", "free_async", "free_host", "get_device", "get_device_count", "graph_destroy",
    "graph_exec_destroy", "graph_instantiate", "graph_launch", "launch_kernel", "malloc", "malloc_async",
    "malloc_host", "mem_get_info", "memcpy", "memcpy_async", "memset", "memset_async", "set_device",
    "stream_begin_capture", "stream_create", "stream_destroy", "stream_end_capture", "stream_synchronize",
    "stream_wait_event",
]  # fmt: skip


class EventFlags(IntFlag):
    """CUDA's event flags. Every long wait sleeps, so `BLOCKING_SYNC` changes nothing."""

    DEFAULT = 0
    BLOCKING_SYNC = 1
    DISABLE_TIMING = 2


_DISABLE_TIMING = cython.declare(cython.int, EventFlags.DISABLE_TIMING)
_devices = cython.declare(dict, device_of)


def set_device(index: int) -> None:
    """Choose this thread's device by its `index` in its backend (see `set_runtime_device_type`).

    An index with no device raises `DeviceNotFoundError`, and a negative one `ArgumentError`.
    """
    select_index(as_size(index, "a device index"))


def get_device() -> int:
    """Return the index of this thread's device."""
    return current_device()._context.index


def get_device_count() -> int:
    """Return how many devices this thread's backend has."""
    return len(ready_plugin(runtime_device_type()).devices)


def device_synchronize() -> None:
    """Wait for all work on this thread's device, and raise a failure that no wait has yet.

    In a capture it raises `CaptureError`.
    """
    current_device()._synchronize(None)


def malloc(nbytes: int) -> Buffer:
    """Return `nbytes` of device memory, which live until `free`, or raise `OutOfMemoryError`."""
    return _keep(current_device()._allocator, nbytes)


def malloc_host(nbytes: int) -> Buffer:
    """As `malloc`, for pinned host memory, which lives until `free_host`."""
    return _keep(current_device()._pinned_allocator, nbytes)


def malloc_async(nbytes: int, stream: Stream | None = None) -> Buffer:
    """As `malloc`, on the stream's device. It does not wait for the stream."""
    chosen = _stream(stream)
    chosen._use()
    return _keep(chosen._transfers.allocator, nbytes)


def free(buffer: Buffer | None) -> None:
    """Free a `buffer` that `malloc` returned. Work that is already queued on it still finishes.

    None is ignored. A second free raises `ClosedError`, and a slice or pinned memory `ArgumentError`.
    """
    _release(buffer, False)


def free_host(buffer: Buffer | None) -> None:
    """As `free`, for what `malloc_host` returned."""
    _release(buffer, True)


def free_async(buffer: Buffer | None, stream: Stream | None = None) -> None:
    """As `free`. In a capture, the memory becomes a temporary of the graph.

    Another device's memory raises `DeviceMismatchError`.
    """
    queue = _stream(stream)._use()
    if isinstance(buffer, Region):
        cython.cast(Region, buffer)._admit(queue.driver, False)
    _release(buffer, False)
    if buffer is not None and queue.recorder is not None:
        queue.recorder.disown(buffer._allocation)  # type: ignore[attr-defined]


def mem_get_info() -> tuple[int, int]:
    """Return the bytes that can still be allocated on this thread's device, and the total."""
    return current_device()._mem_info()


def memcpy(dst: Copyable, src: Copyable, count: int, kind: MemcpyKind) -> None:
    """As `memcpy_async`, after the work on all our streams, and wait for the copy.

    It raises a failure of that work, and `CaptureError` if a capture forbids the wait.
    """
    stream = _blocking_stream(dst, src)
    _copy(stream, dst, src, count, kind)
    stream._synchronize(None)


def memcpy_async(
    dst: Copyable, src: Copyable, count: int, kind: MemcpyKind, stream: Stream | None = None
) -> None:
    """Queue a copy of the first `count` bytes of `src` into `dst`, as `Stream.copy` does.

    The work keeps both alive. `ArgumentError` means that a side is too short or not contiguous, that `dst`
    is read-only, or that a side is not where `kind` says.
    """
    _copy(_stream(stream), dst, src, count, kind)


def memset(dst: Copyable, value: int, count: int) -> None:
    """As `memset_async`, after the work on all our streams, and wait for the fill.

    It raises a failure of that work, and `CaptureError` if a capture forbids the wait.
    """
    stream = _blocking_stream(dst, None)
    _fill(stream, dst, value, count)
    stream._synchronize(None)


def memset_async(dst: Copyable, value: int, count: int, stream: Stream | None = None) -> None:
    """Queue setting the first `count` bytes of `dst` to `value`, from -128 to 255.

    The work keeps `dst` alive. `ArgumentError` means that it is too short, not contiguous or read-only.
    """
    _fill(_stream(stream), dst, value, count)


def launch_kernel(
    kernel: Kernel,
    grid: Dims,
    block: Dims,
    args: Sequence[Any],
    shared: int = 0,
    stream: Stream | None = None,
) -> None:
    """As `Stream.launch`, with the kernel's arguments in the tuple or list `args`."""
    if not isinstance(args, (tuple, list)):
        wrong_type(args, "args", "a tuple or a list")
    _stream(stream)._launch(kernel, grid, block, tuple(args), shared, None, False)


def stream_create() -> Stream:
    """Return a new stream on this thread's device. It lives until it is destroyed or dropped."""
    return current_device()._new_stream(None, False)


def stream_destroy(stream: Stream) -> None:
    """Close a stream. Its queued work still finishes. The default stream raises `ArgumentError`."""
    as_stream(stream)._use()
    if as_stream(stream)._is_default:
        raise ArgumentError("the default stream cannot be destroyed")
    stream.close()


def stream_synchronize(stream: Stream | None = None) -> None:
    """Wait for the work queued on the stream so far, and raise any failure of it.

    It raises `CaptureError` if a capture forbids the wait.
    """
    _stream(stream)._synchronize(None)


def stream_wait_event(stream: Stream | None, event: Event, flags: int = 0) -> None:
    """Hold the stream's later work until `event` is reached. The host does not wait.

    `flags` must be 0, or it raises `ArgumentError`. Another device's event raises `DeviceMismatchError`,
    and in a capture, one that was recorded outside it `CaptureError`.
    """
    as_int(flags, "flags", 0, 0)
    as_event(event)._hold_back(_stream(stream)._use())


def event_create() -> Event:
    """As `event_create_with_flags`, for an event that keeps time, as in CUDA."""
    return event_create_with_flags(EventFlags.DEFAULT)


def event_create_with_flags(flags: int) -> Event:
    """Return a new event on this thread's device. It lives until it is destroyed or dropped.

    `flags` combines `EventFlags`, and any other bit raises `ArgumentError`.
    """
    device = current_device()
    timing = not as_int(flags, "flags", 0, 3) & _DISABLE_TIMING
    return device._new_event(timing and "timing" in device._context.native)


def event_record(event: Event, stream: Stream | None = None) -> None:
    """Make `event` stand for the work queued on the stream so far.

    Another device's event raises `DeviceMismatchError`.
    """
    as_event(event)._record_on(_stream(stream)._use())


def event_query(event: Event) -> bool:
    """As `Event.query`: say whether the work of `event` is done, without waiting."""
    return as_event(event).query()


def event_synchronize(event: Event) -> None:
    """As `Event.synchronize`: wait for the work of `event`, and raise any failure of it."""
    as_event(event).synchronize()


def event_destroy(event: Event) -> None:
    """Close `event`. Streams that already wait for it still do. Later use raises `ClosedError`."""
    as_event(event)._use(cython.cast(Event, event)._context.driver)
    event.close()


def event_elapsed_time(start: Event, end: Event) -> float:
    """Wait for both events, and return the milliseconds from `start` to `end`.

    `StateError` means that one keeps no time, or was never recorded.
    """
    return as_event(start).elapsed_time(end)


def stream_begin_capture(stream: Stream, mode: StreamCaptureMode = StreamCaptureMode.THREAD_LOCAL) -> None:
    """Record the stream's work instead of running it, until `stream_end_capture`.

    `mode` says which threads must keep to the capture, as for `Stream.capture`. A stream that is capturing
    already raises `CaptureError`.
    """
    _stream(stream).capture(mode).begin()


def stream_end_capture(stream: Stream) -> Graph:
    """Return the recorded graph, which keeps its memory and kernels alive.

    `CaptureError` means that the stream did not begin a capture, or that the capture was spoilt.
    """
    queue = _stream(stream)._use()
    capture = queue.recorder
    if not isinstance(capture, CaptureBlock):
        raise CaptureError(f"{queue.name} is not capturing")
    if capture.origin is not queue:
        capture.forbid(f"ending the capture on {queue.name}, which did not begin it,")
    return capture.end()


def graph_instantiate(graph: Graph, optimize: bool = True) -> GraphExec:
    """Return an executable of `graph`, which keeps its memory and kernels alive and outlives it.

    Without `optimize`, it keeps the captured order.
    """
    if not isinstance(graph, Graph):
        wrong_type(graph, "graph", "a Graph")
    return graph.instantiate(optimize)


def graph_launch(executable: GraphExec, stream: Stream | None = None) -> None:
    """Queue one replay of `executable`, which the work keeps alive.

    `ClosedError` means that memory which it uses was freed, and `DeviceMismatchError` that the stream is
    another device's. A graph with `Param`s needs `GraphExec.launch`, and raises `ArgumentTypeError` here.
    """
    chosen = _stream(stream)
    _executable(executable)._launch(chosen, chosen._use(), None)


def graph_destroy(graph: Graph) -> None:
    """Close `graph`. Its executables stay usable. Later use raises `ClosedError`."""
    if not isinstance(graph, Graph):
        wrong_type(graph, "graph", "a Graph")
    graph._use()
    graph.close()


def graph_exec_destroy(executable: GraphExec) -> None:
    """Close `executable`. Its queued replays still finish. Later use raises `ClosedError`."""
    if _executable(executable)._recording is None:
        raise ClosedError(f"{executable!r} was closed")
    executable.close()


@cython.cfunc
@cython.annotation_typing(True)
def _stream(stream: object) -> Stream:
    if isinstance(stream, Stream):
        return cython.cast(Stream, stream)
    return current_device()._default() if stream is None else as_stream(stream)


@cython.cfunc
@cython.inline
@cython.annotation_typing(True)
def _copy(stream: Stream, dst: object, src: object, count: object, kind: object) -> cython.int:
    queue: Queue = stream._use()
    queue.admit("a copy")
    nbytes = as_size(count, "count")
    target, source = _prefix(stream, dst, nbytes, "dst"), _prefix(stream, src, nbytes, "src")
    _check_kind(kind, _is_on_host(target), _is_on_host(source))
    return stream._transfers.copy(queue, target, source, False)


@cython.cfunc
@cython.inline
@cython.annotation_typing(True)
def _fill(stream: Stream, dst: object, value: object, count: object) -> cython.int:
    queue: Queue = stream._use()
    queue.admit("a fill")
    byte, nbytes = as_int(value, "the fill byte", -128, 255) & 255, as_size(count, "count")
    target = _prefix(stream, dst, nbytes, "dst")
    if not (isinstance(target, Region) and fill_directly(queue, cython.cast(Region, target), byte)):
        stream._transfers.fill(queue, target, byte)
    return 0


@cython.cfunc
@cython.annotation_typing(True)
def _blocking_stream(dst: object, src: object) -> Stream:
    """Wait for the device that owns the memory, and return its default stream."""
    side = dst if isinstance(dst, Region) else src
    context = cython.cast(Region, side)._allocation.context if isinstance(side, Region) else None
    device: DeviceCalls = current_device() if context is None else _devices[context]
    stream: Stream = device._default()
    stream._use().admit_wait("a blocking call")
    stream._transfers.context.drain_all(INFINITY)
    return stream


@cython.cfunc
@cython.annotation_typing(True)
def _executable(executable: object) -> GraphExec:
    if not isinstance(executable, GraphExec):
        wrong_type(executable, "executable", "a GraphExec, from graph_instantiate")
    return cython.cast(GraphExec, executable)


@cython.cfunc
@cython.annotation_typing(True)
def _check_kind(kind: object, to_host: cython.bint, from_host: cython.bint) -> cython.int:
    actual: cython.int = copy_direction(to_host, from_host)
    if kind is not _KINDS[actual] and as_int(kind, "kind", 0, 3) != actual:
        given = MemcpyKind(as_int(kind, "kind", 0, 3))
        raise ArgumentError(f"kind is {given.name}, but this copy is {_KINDS[actual].name}")
    return 0


_KINDS = cython.declare(tuple, tuple(MemcpyKind))


@cython.cfunc
@cython.annotation_typing(True)
def _prefix(stream: Stream, side: Any, count: cython.size_t, what: str) -> Any:
    """The first `count` bytes of one side of a copy, as a region or an array."""
    if isinstance(side, Region):
        given: Region = cython.cast(Region, side)
        if given.nbytes == count and given.is_contiguous:
            return side
    whole = stream._operand(side, what)
    region: Region | None = cython.cast(Region, whole) if isinstance(whole, Region) else None
    nbytes: cython.size_t = whole.nbytes if region is None else region.nbytes
    if count > nbytes:
        raise ArgumentError(f"count is {count}, but {what} has only {nbytes} bytes")
    if not (whole.flags.c_contiguous if region is None else region.is_contiguous):
        raise ArgumentError(f"{what} is not contiguous; Stream.copy and Stream.fill take strided memory")
    if count == nbytes:
        return whole
    if region is not None:
        return byte_view(region._allocation, region._offset, count)
    stream._transfers.arrays().admit(None, whole)
    return whole.reshape(-1).view("uint8")[:count]


@cython.cfunc
@cython.annotation_typing(True)
def _is_on_host(side: object) -> cython.bint:
    return not isinstance(side, Region) or cython.cast(Region, side)._allocation.is_host


@cython.cfunc
@cython.annotation_typing(True)
def _keep(allocator: Allocator, nbytes: object) -> Buffer:
    buffer: Buffer = new_buffer(allocator, nbytes)
    buffer._allocation.is_kept = True
    Py_INCREF(buffer._allocation)
    return buffer


@cython.cfunc
@cython.annotation_typing(True)
def _release(given: object, host: cython.bint) -> cython.int:
    if given is None:
        return 0
    if not isinstance(given, Buffer):
        wrong_type(given, "the memory to free", "a Buffer")
    buffer: Buffer = cython.cast(Buffer, given)
    allocation: Allocation = buffer._allocation
    allocation.use()
    if buffer._offset or buffer.nbytes != allocation.nbytes:
        raise ArgumentError(f"{buffer!r} is a slice; free the whole allocation")
    if allocation.is_host != host:
        raise ArgumentError(f"{allocation} must be freed by {'free_host' if allocation.is_host else 'free'}")
    allocation.close()
    return 0

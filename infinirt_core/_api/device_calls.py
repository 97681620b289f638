# cython: annotation_typing=False
"""The part of a device that is on the per-call path."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from infinirt_core._api.assigning import repeat_element, write_at_each_replay
from infinirt_core._api.event import Event
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core._api.tensor import ShapeLike
    from infinirt_core._engine.dtype import DTypeLike
    from infinirt_core._memory.region import Region
    from infinirt_core._transfer.route import Transfers
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._api.assigning import assign_now, element_of
    from infinirt_core._api.buffer import Buffer, new_buffer
    from infinirt_core._engine.captures import _captures, admit_outside_captures, capture_on_this_thread
    from infinirt_core._engine.checks import deadline_after
    from infinirt_core._memory.allocator import Allocator, await_other_libraries


class DeviceCalls:
    """The base of the public `Device`."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._context = self._transfers.context
        self._driver = self._context.driver
        self._allocator, self._pinned_allocator = transfers.allocator, transfers.pinned_allocator
        self._default_stream: Stream | None = None
        self._numbered_streams = 0

    def alloc(self, nbytes: int) -> Buffer:
        """Return `nbytes` of device memory with undefined contents, or raise `OutOfMemoryError`.

        It is ready on every stream, and lives as long as a view, queued work or a graph uses it.
        """
        return new_buffer(self._allocator, nbytes)

    def alloc_host(self, nbytes: int) -> Buffer:
        """As `alloc`, for pinned host memory, which queued copies read and write when they run."""
        return new_buffer(self._pinned_allocator, nbytes)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> TensorView:
        """As `alloc`, for a contiguous tensor. `shape` is a length or several, and `dtype` the element type.

        A negative length, or more than 16 of them, raises `ArgumentError`.
        """
        return _empty(self._allocator, shape, dtype)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> TensorView:
        """As `empty`, with every element zero when this returns. In a capture, each replay zeroes it again.

        It raises `CaptureError` while another library captures a wrapped stream.
        """
        return self._filled(_empty(self._allocator, shape, dtype), b"\0")

    def full(self, shape: ShapeLike, value: complex, dtype: DTypeLike = "float32") -> TensorView:
        """As `zeros`, with every element set to `value`, which must fit `dtype` as for `Stream.assign`."""
        tensor = _empty(self._allocator, shape, dtype)
        return self._filled(tensor, element_of(value, tensor._dtype))

    @property
    def default_stream(self) -> Stream:
        """The stream that flat functions use for `stream=None`. It is ordered with no other."""
        return self._default()

    def stream(self, *, name: str | None = None, high_priority: bool = False) -> Stream:
        """Return a new stream, which lives until it is closed or dropped and its work is done.

        Errors and drawings call it by `name`, or by its number. With `high_priority`, its waiting blocks
        start before other streams' where the device has priorities. `ResourceLimitError` means that there are
        too many streams.
        """
        return self._new_stream(name, high_priority)

    def event(self, *, timing: bool = False) -> Event:
        """Return a new event, which lives until it is closed or dropped and no stream waits for it.

        With `timing` it keeps time, and costs more to record. A device that cannot raises `UnsupportedError`.
        """
        return self._new_event(timing)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all our streams, then, unless there is a `timeout` in seconds, for other libraries' too.

        It raises a failure of queued work that no wait has raised yet, `WaitTimeoutError` when the time is
        up, and `CaptureError` in a capture.
        """
        self._synchronize(timeout)

    def mem_info(self) -> tuple[int, int]:
        """Return the bytes that can still be allocated, our cache among them, and the total."""
        return self._mem_info()

    def _filled(self, tensor: TensorView, element: bytes) -> TensorView:
        assign_now(self._transfers, tensor, element)
        if _captures:
            write_at_each_replay(
                tensor, partial(repeat_element, self._transfers, dst=tensor, element=element)
            )
        return tensor

    def _duplicate(self, region: Region) -> Region:
        """A dense copy in the same kind of memory, made once the work queued on the device is done."""
        region._admit(self._driver, False)
        allocator = self._pinned_allocator if region._allocation.is_host else self._allocator
        copy: Region
        if isinstance(region, TensorView):
            copy = _empty(allocator, region.shape, region._dtype)
        else:
            copy = new_buffer(allocator, region.nbytes)
        self._synchronize(None)
        stream = self._default()
        queue = stream._use()
        queue.admit("a copy")
        self._transfers.copy(queue, copy, region, False)
        stream._synchronize(None)
        return copy

    def _default(self) -> Stream:
        if self._default_stream is None:
            queue = self._context.new_queue(f"stream 'default' of {self._driver.name}", False, None)
            stream = Stream(self._transfers, queue, True)
            if self._default_stream is None:  # Another thread may have come first.
                self._default_stream = stream
        return self._default_stream

    def _new_stream(self, name: object, high_priority: bool) -> Stream:
        if name is None:
            self._numbered_streams += 1
        label = f"{self._numbered_streams}" if name is None else repr(name)
        queue = self._context.new_queue(f"stream {label} of {self._driver.name}", high_priority, None)
        return Stream(self._transfers, queue, False)

    def _new_event(self, timing: bool) -> Event:
        if timing:
            self._context.need("timing")
        self._context.destroy_unused()
        return Event(self._context, timing)

    def _synchronize(self, timeout: object) -> int:
        deadline = deadline_after(timeout)
        self._driver.usable()
        if (capture := capture_on_this_thread(self._driver)) is not None:
            capture.forbid("waiting for the device")
        admit_outside_captures("waiting for the device")
        self._context.drain_all(deadline)
        if timeout is None:
            await_other_libraries(self._context, (self._allocator, self._pinned_allocator))
        if self._allocator.owes_trim and self._context.collect():
            self._allocator.trim()
        if self._pinned_allocator.owes_trim and self._context.collect():
            self._pinned_allocator.trim()
        return 0

    def _mem_info(self) -> tuple[Any, ...]:
        free, total = self._driver.mem_info()
        allocator = self._allocator
        room = total if allocator.limit is None else max(allocator.limit - allocator.in_use, 0)
        return min(free + allocator.cached, room, total), total


@cython.cfunc
@cython.annotation_typing(True)
def _empty(allocator: Allocator, shape: object, dtype: object) -> TensorView:
    tensor: TensorView = TensorView.__new__(TensorView)
    tensor._allocate(allocator, shape, dtype)
    return tensor

"""Streams: the per-call path."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

from infinirt_core._api import control
from infinirt_core._api.assigning import assign
from infinirt_core._api.declaring import DeclaredBlock, declared_accesses
from infinirt_core._api.event import Event
from infinirt_core._api.graph import CaptureBlock
from infinirt_core._api.lookup import device_of
from infinirt_core._engine.context import Context
from infinirt_core._engine.host_call import HostWork, name_of
from infinirt_core._engine.param import Param
from infinirt_core._engine.queue import Queue, QueueOwner
from infinirt_core._kernels.launch import Launcher
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers

if TYPE_CHECKING:
    import numpy.typing as npt

    from infinirt_core import cython_types as cython
    from infinirt_core._api.buffer import Buffer
    from infinirt_core._api.device import Device
    from infinirt_core._api.module import Kernel
    from infinirt_core._api.tensor import TensorView
    from infinirt_core._graph.record.pool import GraphPool
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._api.event import as_event
    from infinirt_core._engine.checks import as_int, as_lengths, deadline_after, wrong_type
    from infinirt_core._engine.lifetimes import new_handle
    from infinirt_core._transfer.regions import fill_directly

Dims: TypeAlias = "int | Sequence[int] | npt.NDArray[Any]"
Grid: TypeAlias = "Dims | Param | Sequence[int | Param]"
Copyable: TypeAlias = Any
"""A `Buffer`, a `TensorView`, a `Param`, a host buffer such as a NumPy array, or another library's array."""

# NumPy's array type, once a copy has met one. Importing NumPy is slow.
_ndarray = cython.declare(object, None)
_Param = cython.declare(object, Param)


class Stream(QueueOwner):
    """An ordered queue of work. Calls return at once; the work keeps alive all that it uses."""

    def __init__(self, transfers: Transfers, queue: Queue, is_default: cython.bint) -> None:
        self._transfers = transfers
        self._queue = queue
        self._claim = new_handle(0, transfers.context.closed_queues, queue)
        self._is_default = is_default

    @property
    def device(self) -> Device:
        """The device that it queues work on."""
        return device_of[self._transfers.context]

    @property
    def handle(self) -> int:
        """The backend's own handle, for other libraries. Keep the stream alive while they use it."""
        queue = self._use()
        if queue.recorder is not None:
            queue.recorder.expose(queue)
        else:
            queue.driver.catch_up(queue.handle)
        queue.is_shared = True
        return queue.handle

    def __cuda_stream__(self) -> tuple[int, int]:
        self._transfers.context.need_cuda()
        return 0, self.handle

    @property
    def is_capturing(self) -> bool:
        """Say whether its work goes into one of our captures."""
        return self._queue.recorder is not None

    @cython.annotation_typing(False)
    def launch(
        self,
        kernel: Kernel,
        grid: Grid,
        block: Dims,
        *args: Any,
        shared: int = 0,
        cluster: Dims | None = None,
        cooperative: bool = False,
    ) -> None:
        """Queue a kernel on `grid` blocks of `block` threads, with `shared` bytes of dynamic shared memory.

        `args` has a value or a `Param` for each parameter, and the work keeps them alive. A pointer takes a
        buffer, a contiguous tensor of its pointee's type, `strided(view)`, a raw address or None, and on the
        CPU a NumPy array. A struct takes a NumPy structured scalar. An argument that does not fit raises
        `ArgumentError` or `ArgumentTypeError`, and nothing is queued.

        A length of the grid may be a `Param`, or zero, which launches nothing. `cluster` groups the blocks.
        With `cooperative`, all blocks run at once. If they do not fit, a GPU raises `ResourceLimitError`, and
        the CPU `OutOfMemoryError` at the next wait.
        """
        self._launch(kernel, grid, block, args, shared, cluster, cooperative)

    def copy(self, dst: Copyable, src: Copyable) -> None:
        """Queue a copy from `src` to `dst`: buffers, tensors, or NumPy's or other libraries' arrays.

        Sides of different dtypes raise `ArgumentTypeError`, and of different sizes `ArgumentError`. So do
        different shapes, if both sides have the same number of axes or both are strided; otherwise elements
        go over in order. A host array that is the source has been read when this returns, except in a
        capture. One that is the destination is complete after the next wait.
        """
        queue: Queue = self._use()
        queue.admit("a copy")
        if isinstance(dst, Region) and isinstance(src, Region):
            self._transfers.copy(queue, dst, src, True)
        elif type(dst) is _Param or type(src) is _Param:
            control.defer(queue, "copy", Stream.copy, (dst, src))
        else:
            target, source = self._operand(dst, "dst"), self._operand(src, "src")
            if queue.loan is not None and not (isinstance(target, Region) and isinstance(source, Region)):
                queue.refuse_in_foreign_capture("a copy of a host array")
            # Plain bytes become an array of uint8, and may still go into a tensor of any type.
            are_typed = (target is dst or hasattr(dst, "dtype")) and (source is src or hasattr(src, "dtype"))
            self._transfers.copy(queue, target, source, are_typed)

    @cython.annotation_typing(False)
    def copy_peer(self, dst: Buffer | TensorView, src: Buffer | TensorView) -> None:
        """Queue a copy to `dst` from `src`, on another device, after the work queued there so far.

        Where the devices cannot copy directly, it waits for that work, and copies through the host.
        """
        from infinirt_core._interop.ipc import copy_directly

        queue = self._use()
        queue.admit_wait("a peer copy")
        for side, name in ((dst, "dst"), (src, "src")):
            if not isinstance(side, Region):
                wrong_type(side, name, "a Buffer or a TensorView")
        dst._admit(queue.driver, True)
        src._admit(src._allocation.context.driver, False)
        if src._allocation.context is self._transfers.context:
            self.copy(dst, src)
        elif not copy_directly(queue, dst, src):
            staged = src.numpy()
            self.copy(dst, staged if src._dtype else staged.data)

    @cython.annotation_typing(False)
    def fill(self, dst: Copyable, byte: int) -> None:
        """Queue setting every byte of `dst` to `byte`, which is from 0 to 255, or raise `ArgumentError`."""
        queue = self._use()
        queue.admit("a fill")
        value = as_int(byte, "the fill byte", 0, 255)
        if isinstance(dst, Region) and fill_directly(queue, cython.cast(Region, dst), value):
            return
        if type(dst) is _Param:
            control.defer(queue, "fill", Stream.fill, (dst, value))
        else:
            self._transfers.fill(queue, self._operand(dst, "dst"), value)

    @cython.annotation_typing(False)
    def assign(self, dst: Copyable, value: complex | Param) -> None:
        """Queue setting every element of the tensor `dst`, which may be strided, to the number `value`.

        A float is rounded to the dtype. A number out of its range raises `ArgumentError`, and a float for an
        integer tensor `ArgumentTypeError`.
        """
        queue: Queue = self._use()
        queue.admit("a fill")
        if type(dst) is _Param or type(value) is _Param:
            control.defer(queue, "assign", Stream.assign, (dst, value))
        else:
            assign(self._transfers, queue, dst, value)

    def call(
        self, function: Callable[..., object], *args: object, reads: Any = None, writes: Any = None
    ) -> None:
        """Queue `function(*args)`. It runs on another thread, and must not use the device.

        If it raises, this stream's next wait raises `HostFunctionError`. In a graph, it gets each `Param`'s
        value. Give `reads` or `writes`, as for `declare`, to promise that it touches and waits for nothing
        else. A graph may then run it in any order that those allow, and beside other work.
        """
        queue: Queue = self._use()
        queue.admit("a host function")
        if not callable(function):
            wrong_type(function, "a host function", "callable")
        if Param in map(type, args):
            control.defer(queue, name_of(function), Stream.call, (function, *args))
        elif reads is None and writes is None:
            self._transfers.call(queue, function, args, ())
        else:
            self._transfers.context.preload()
            queue.submit(HostWork(queue.driver, function, args, self._declared(reads, writes), True))

    def declare(self, *, reads: Any = (), writes: Any = ()) -> AbstractContextManager[None]:
        """Return a `with` block in which other libraries' work on this stream touches only what is named.

        `reads` and `writes` are each a tensor, a buffer or another library's array, or a list of them, which
        the work keeps alive. A graph keeps the block's work in order, and may move it wherever those allow.
        Name the library's own scratch memory too, if other blocks share it. A read-only array in `writes`
        raises `ArgumentError`.
        """
        return DeclaredBlock(self._use(), self._declared(reads, writes))

    def eager(self, function: Callable[..., object], *args: object) -> None:
        """Call `function(stream, *args)`: now, or in a capture, at each replay with the launching stream.

        It is for what cannot be captured. It runs on the launching thread, and may queue work and wait.
        """
        queue: Queue = self._use()
        queue.admit("an eager segment")
        if not callable(function):
            wrong_type(function, "an eager segment", "callable")
        if queue.recorder is not None or Param in map(type, args):
            control.defer(queue, name_of(function), Stream.eager, (function, *args))
        else:
            function(self, *args)

    @cython.annotation_typing(False)
    def run_if(self, flag: TensorView, body: Callable[[Stream], object]) -> None:
        """Do what `body(stream)` queues if the one element of `flag` is not zero when its turn comes.

        In a capture the body is recorded once, on a stream of its own, and the test is part of the graph.
        Outside one, the call waits for the stream. A flag that is no integer or bool raises `ArgumentError`.
        """
        control.conditional(self, flag, body, loops=False)

    @cython.annotation_typing(False)
    def run_while(self, flag: TensorView, body: Callable[[Stream], object]) -> None:
        """As `run_if`, again and again until the flag is zero."""
        control.conditional(self, flag, body, loops=True)

    @cython.annotation_typing(False)
    def record(self, event: Event | None = None) -> Event:
        """Mark the work queued so far with `event`, or with a new one, and return it.

        `Event` says what a record in a capture does.
        """
        queue = self._use()
        if event is None:
            event = Event(self._transfers.context, False)
        as_event(event)._record_on(queue)
        return event

    @cython.annotation_typing(False)
    def wait(self, event: Event) -> None:
        """Hold later work on this stream until the event is reached. The host does not wait."""
        as_event(event)._hold_back(self._use())

    def query(self) -> bool:
        """Say whether all queued work is done, and if so, raise any failure of it. It does not wait."""
        queue: Queue = self._use()
        queue.admit_wait("a query")
        idle = queue.is_idle()
        if idle:
            queue.waited()
        return idle

    @cython.annotation_typing(False)
    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far, for at most `timeout` seconds, and raise any failure of it.

        It raises `WaitTimeoutError` when the time is up, and `CaptureError` if a capture forbids the wait.
        """
        self._synchronize(timeout)

    def __await__(self) -> Generator[Any, None, None]:
        """Wait in asyncio for the work queued so far."""
        self._use().admit_wait("a wait")
        return self.record()._awaited(True)

    @cython.annotation_typing(False)
    def capture(
        self, mode: str = "thread_local", *, pool: GraphPool | None = None, foreign_work: bool | None = None
    ) -> CaptureBlock:
        """Return a block that records work in place of running it: `with stream.capture() as graph`.

        By `mode`, work and waits outside the capture raise `CaptureError` in this thread (`"thread_local"`),
        in every thread (`"global"`) or in none (`"relaxed"`). `foreign_work=False` states that no other
        library queues work on the captured streams, which emulated capture could not see. Graphs that are
        given one `pool` share the memory of their temporaries.
        """
        return CaptureBlock(self, self._use(), self._transfers, mode, pool, foreign_work)

    def close(self) -> None:
        """Give the stream up. Work that is already queued still finishes. A default stream stays open."""
        if self._is_default:
            return
        if self._queue.recorder is not None and self._queue.recorder.origin is self._queue:
            self._queue.recorder.forbid(f"closing {self._queue.name}")
        self._claim = None

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._queue.name}>"

    def _launch(
        self,
        kernel: object,
        grid: object,
        block: object,
        args: tuple[Any, ...],
        shared: object,
        cluster: object,
        cooperative: object,
    ) -> cython.int:
        queue: Queue = self._use()
        queue.admit("a launch")
        if not isinstance(kernel, Launcher):
            wrong_type(kernel, "the first argument of a launch", "a Kernel")
        if cython.cast(Launcher, kernel)._enqueue(queue, grid, block, args, shared, cluster, cooperative):
            control.keep_params(queue, kernel.name, (*args, *as_lengths(grid)))  # type: ignore[attr-defined]
        return 0

    def _declared(self, reads: object, writes: object) -> tuple[Any, ...]:
        return declared_accesses(self._transfers, self._operand, reads, writes)

    def _operand(self, value: Any, what: str) -> Any:
        """One side of a copy as a region or a NumPy array."""
        global _ndarray
        if isinstance(value, Region) or (type(value) is _ndarray and value.dtype.names is None):
            return value
        from infinirt_core._interop.operands import ARRAY_TYPE, copy_operand

        _ndarray = ARRAY_TYPE
        return copy_operand(self._transfers.context, value, self._queue, what)

    def _synchronize(self, timeout: object) -> cython.int:
        queue: Queue = self._use()
        context: Context = self._transfers.context
        queue.admit_wait("a wait")
        queue.wait(deadline_after(timeout))
        if context.handles.to_destroy:
            context.destroy_unused()
        if context.download_fences:
            context.downloads.forget_finished()
        return 0


def as_stream(value: object) -> Stream:
    if not isinstance(value, Stream):
        wrong_type(value, "stream", "a Stream")
    return cython.cast(Stream, value)

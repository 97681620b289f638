"""Streams: the per-call path."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from cython.cimports.infinirt_core.device.strided import copy_strided

from infinirt_core.device import control
from infinirt_core.device.driver import Driver
from infinirt_core.device.event import Event
from infinirt_core.device.host_call import host_work
from infinirt_core.device.kernel import Kernel
from infinirt_core.device.memory import Region
from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Handle
from infinirt_core.device.tensor import TensorView
from infinirt_core.device.upkeep import destroy_unused
from infinirt_core.plugin.errors import ClosedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.checks import as_int, wrong_type
    from infinirt_core.device.device import Device
    from infinirt_core.device.queue import current_observers, deadline_after
    from infinirt_core.device.staging import download_dense, upload_dense
    from infinirt_core.device.transfers import Copyable
    from infinirt_core.graph.capture import Capture
    from infinirt_core.graph.pool import GraphPool
else:
    import cython

Dims: TypeAlias = int | Sequence[int]

_new_capture: Callable[..., Capture]


def provide_capture(factory: Callable[..., Capture]) -> None:
    """Set what `Stream.capture` returns. It comes from the graph package, above this one."""
    global _new_capture
    _new_capture = factory


class Stream:
    """An ordered queue of work. Calls return at once; the work keeps alive all that it uses."""

    def __init__(self, driver: Driver, name: str, high_priority: cython.bint, borrowed: Any = None) -> None:
        self._queue = Queue(driver, name, high_priority, borrowed)
        self._claim: Handle | None = Handle(0, driver.orphans, self._queue)

    @property
    def device(self) -> Device:
        return self._queue.driver.device

    @property
    def handle(self) -> int:
        """The backend's own handle, for other libraries. Keep the stream alive while they use it."""
        queue = self._use()
        if queue.recorder is not None:
            queue.recorder.expose(queue)
        else:
            queue.driver.catch_up(queue.handle)
        queue.shared = True
        return queue.handle

    def __cuda_stream__(self) -> tuple[int, int]:
        self.device._need_cuda()
        return 0, self.handle

    @property
    def is_capturing(self) -> bool:
        return self._queue.recorder is not None

    @cython.annotation_typing(False)
    def launch(self, kernel: Kernel, grid: Dims, block: Dims, *args: Any, shared: int = 0) -> None:
        """Queue a kernel on `grid` blocks of `block` threads, with `shared` bytes of shared memory."""
        self._launch(kernel, grid, block, args, shared)

    def copy(self, dst: Copyable, src: Copyable) -> None:
        """Queue a copy between buffers, tensors, and NumPy's or other libraries' arrays, of one size.

        An array that is the source has been read when this returns, except in a capture. An array that is
        the destination is complete after the next wait.
        """
        queue: Queue = self._use()
        queue.admit("a copy")
        if isinstance(dst, Region) and isinstance(src, Region):
            target: Region = cython.cast(Region, dst)
            source: Region = cython.cast(Region, src)
            alike = target._dtype is source._dtype and target.nbytes == source.nbytes
            if alike and self._copy_bytes(target, source, target.nbytes):
                return
            if (
                alike
                and type(dst) is TensorView
                and type(src) is TensorView
                and copy_strided(queue, dst, src)
            ):
                return
        elif isinstance(dst, Region):
            if upload_dense(queue, cython.cast(Region, dst), src, -1):
                return
        elif isinstance(src, Region) and download_dense(queue, dst, cython.cast(Region, src), -1):
            return
        queue.driver.device._transfers.copy(queue, dst, src)

    @cython.annotation_typing(False)
    def copy_peer(self, dst: Region, src: Region) -> None:
        """Queue a copy from another device's memory, once the work queued on that device so far is done."""
        from infinirt_core.device.sharing import copy_peer

        copy_peer(self, dst, src)

    @cython.annotation_typing(False)
    def fill(self, dst: Copyable, byte: int) -> None:
        """Queue setting every byte of `dst` to `byte`."""
        queue = self._use()
        queue.admit("a fill")
        value = as_int(byte, "the fill byte", 0, 255)
        if not isinstance(dst, Region) or not self._fill_bytes(dst, value, cython.cast(Region, dst).nbytes):
            queue.driver.device._transfers.fill(queue, dst, value)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Queue `function(*args)`. It runs on another thread, and must not use the device.

        If it raises, the next wait raises `HostFunctionError`.
        """
        queue: Queue = self._use()
        queue.admit("a host function")
        if not callable(function):
            wrong_type(function, "a host function", "callable")
        queue.submit(host_work(queue.driver, function, args))

    def eager(self, function: Callable[..., object], *args: object) -> None:
        """Call `function(stream, *args)`: now, or in a capture, at each replay with the launching stream.

        It is for what cannot be captured. It runs on the launching thread, and may queue work and wait.
        """
        control.eager(self, function, args)

    @cython.annotation_typing(False)
    def run_if(self, flag: Region, body: Callable[[Stream], object]) -> None:
        """Do what `body(stream)` queues if the one element of `flag` is not zero when its turn comes.

        In a capture the body is recorded once, on a stream of its own, and the test is part of the graph.
        """
        control.conditional(self, flag, body, loops=False)

    @cython.annotation_typing(False)
    def run_while(self, flag: Region, body: Callable[[Stream], object]) -> None:
        """As `run_if`, again and again until the flag is zero."""
        control.conditional(self, flag, body, loops=True)

    @cython.annotation_typing(False)
    def record(self, event: Event | None = None) -> Event:
        """Mark the work queued so far with `event`, or with a new one, and return it."""
        queue = self._use()
        if event is None:
            event = Event(queue.driver, False)
        as_event(event)._record_on(queue)
        return event

    @cython.annotation_typing(False)
    def wait(self, event: Event) -> None:
        """Hold later work on this stream until the event is reached. The host does not wait."""
        as_event(event)._hold_back(self._use())

    def query(self) -> bool:
        """Say whether all queued work is done."""
        queue: Queue = self._use()
        queue.admit_wait("a query")
        idle = queue.is_idle()
        if idle:
            self._waited()
        return idle

    @cython.annotation_typing(False)
    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far, for at most `timeout` seconds, and raise any failure of it."""
        self._synchronize(timeout)

    def __await__(self) -> Generator[Any, None, None]:
        """Wait in asyncio for the work queued so far."""
        self._use().admit_wait("a wait")
        return self.record().__await__()

    @cython.annotation_typing(False)
    def capture(
        self, mode: str = "thread_local", *, pool: GraphPool | None = None, foreign_work: bool | None = None
    ) -> Capture:
        """Record work in place of running it: `with stream.capture() as graph`.

        Work and waits outside the capture are errors in this thread (`"thread_local"`), in every thread
        (`"global"`) or in none (`"relaxed"`). `foreign_work=False` states that no other library queues
        work on the captured streams, which emulated capture could not see. Graphs that are given one
        `pool` share the memory of their temporaries.
        """
        return _new_capture(self, mode, pool, foreign_work)

    def close(self) -> None:
        """Give the stream up. Work that is already queued still finishes."""
        if self._queue.recorder is not None and self._queue.recorder.origin is self._queue:
            self._queue.recorder.forbid(f"closing {self._queue.name}")
        self._claim = None

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self._queue.name}>"

    def _use(self) -> Queue:
        if self._claim is None:
            raise ClosedError(f"{self._queue.name} was closed")
        return self._queue

    def _launch(
        self, kernel: object, grid: object, block: object, args: tuple[Any, ...], shared: object
    ) -> cython.int:
        queue: Queue = self._use()
        queue.admit("a launch")
        if not isinstance(kernel, Kernel):
            wrong_type(kernel, "the first argument of a launch", "a Kernel")
        return cython.cast(Kernel, kernel)._enqueue(queue, grid, block, args, shared)

    def _copy_bytes(self, dst: Region, src: Region, nbytes: cython.size_t) -> cython.bint:
        """Queue the copy if it is one driver call, and say whether it was."""
        queue: Queue = self._queue
        dst._admit(queue.driver, True)
        src._admit(queue.driver, False)
        if queue.is_diverted() or not (dst.is_contiguous and src.is_contiguous):
            return False
        kind: cython.int = (not dst._memory.host) + 2 * (not src._memory.host)
        if kind == 0 or nbytes == 0 or (dst._low < src._low + nbytes and src._low < dst._low + nbytes):
            return False
        queue.copy(dst._memory.resource, dst._address, src._memory.resource, src._address, nbytes, kind)
        return True

    def _fill_bytes(self, dst: Region, byte: cython.int, nbytes: cython.size_t) -> cython.bint:
        """Queue the fill if it is one driver call, and say whether it was."""
        queue: Queue = self._queue
        dst._admit(queue.driver, True)
        if queue.is_diverted() or dst._memory.host or not dst.is_contiguous or nbytes == 0:
            return False
        queue.submitting(dst._memory.resource)
        try:
            queue.driver.fill(dst._address, byte, nbytes, queue.handle)
        finally:
            queue.submitted()
        return True

    def _synchronize(self, timeout: object) -> cython.int:
        queue: Queue = self._use()
        queue.admit_wait("a wait")
        queue.drain(deadline_after(timeout))
        if queue.driver.graveyard:
            destroy_unused(queue.driver)
        if queue.driver.downloads:
            queue.driver.device._transfers.forget_finished_downloads()
        return self._waited()

    def _waited(self) -> cython.int:
        if (observers := current_observers()) is not None:
            observers.host_waited(driver=self._queue.driver, point=self._queue)
        return self._queue.driver.raise_failure()


def as_stream(value: object) -> Stream:
    if not isinstance(value, Stream):
        wrong_type(value, "stream", "a Stream")
    return cython.cast(Stream, value)


def as_event(value: object) -> Event:
    if not isinstance(value, Event):
        wrong_type(value, "event", "an Event")
    return cython.cast(Event, value)

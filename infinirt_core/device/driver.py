"""One device's hooks, bound once: a C function where the plugin gave one, else its Python body."""

from __future__ import annotations

import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.infinirt_core.device.abi import (
    GetCurrentFn,
    Launch,
    LaunchFn,
    SetCurrentFn,
    SlotPointers,
    WordFn,
    current_interpreter,
    first_thread,
    next_thread,
    sched_yield,
)
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec
from cython.cimports.posix.unistd import usleep

from infinirt_core.device.resource import Handle
from infinirt_core.plugin.binding import Hook, check_required
from infinirt_core.plugin.errors import (
    DeviceError,
    DeviceLostError,
    Error,
    StateError,
    UnsupportedError,
    WaitTimeoutError,
)
from infinirt_core.plugin.ops import SLOT_BYTES, CopyOp, FillOp, HostOp, KernelOp, Op
from infinirt_core.plugin.records import MemcpyKind, NativeCalls

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.backlog import Backlog
    from infinirt_core.device.device import Device
    from infinirt_core.device.queue import Queue
    from infinirt_core.device.work import EagerOp
else:
    import cython

SIGNAL_INTERVAL = cython.declare(cython.double, 0.02)
SPIN_TIME = cython.declare(cython.double, 0.1)
SHORT_WAIT = cython.declare(cython.double, 0.002)


class Driver:
    """Calls into the backend with the device made current, and turns failures into errors."""

    def __init__(self, device: Device, name: str, hooks: dict[str, Hook], calls: NativeCalls) -> None:
        self.device = device
        self.name = name
        self.hooks = hooks
        self.queues: list[Queue] = []
        self.orphans: list[Queue] = []
        self.spare_events: list[int] = []
        self.spare_streams: list[int] = []
        self.graveyard: list[tuple[str, int]] = []
        self.burials: list[tuple[str, object]] = []
        # The arrays that queued downloads will write: their bounds, a queue and its fence.
        self.downloads: deque[tuple[int, int, Queue, Handle]] = deque()
        self.host_pool: Any = None
        self.has_host_access = False
        self.host_threads: set[int] = set()
        self.host_functions = self.strided_kernel = 0
        self.has_room = False
        self.is_preloaded = "preload" not in hooks
        self.lost: Error | None = None
        self.failure: BaseException | None = None
        # Set only while an emulated host function is pending. Calls on streams then go through it.
        self.backlog: Backlog | None = None
        self.bind(calls)
        check_required(self.hook_names())
        # Immortal, so that nothing which queued work uses is freed under it at interpreter exit.
        Py_INCREF(self)

    def bind(self, calls: NativeCalls) -> None:
        self.not_ready = calls.not_ready
        self.never_blocks = calls.never_blocks
        self.copy_takes_kind = calls.copy_takes_kind
        self.launch_fn = cython.cast(LaunchFn, cython.cast(cython.size_t, calls.launch))
        self.fill_fn = _function(calls.fill)
        self.record_fn = _function(calls.event_record)
        self.event_query_fn = _function(calls.event_query)
        self.event_wait_fn = _function(calls.event_wait)
        self.wait_event_fn = _function(calls.stream_wait_event)
        self.stream_query_fn = _function(calls.stream_query)
        self.graph_launch_fn = _function(calls.graph_launch)
        self.host_call_fn = _function(calls.host_call)
        self.is_capturing_fn = _function(calls.is_capturing)
        for kind, address in enumerate(calls.copy or (0, 0, 0, 0)):
            self.copy_fn[kind] = _function(address)  # type: ignore[attr-defined]
        if calls.activation is not None:
            self.get_current = cython.cast(GetCurrentFn, cython.cast(cython.size_t, calls.activation.get))
            self.set_current = cython.cast(SetCurrentFn, cython.cast(cython.size_t, calls.activation.set))
            self.token = calls.activation.token
            self.stays = calls.activation.stays
            self.on_failure = calls.activation.on_failure
        self.calls = calls

    def hook_names(self) -> set[str]:
        """The hooks that this device has, in either form."""
        return {*self.hooks, *[name for name, given in vars(self.calls).items() if given]}

    def enter(self) -> cython.size_t:
        """Make the device current, and return what `leave` should restore."""
        previous: cython.size_t = 0
        if self.get_current == cython.NULL:
            return self.token
        had_none: cython.bint = self.get_current(cython.address(previous)) != 0
        if had_none or previous != self.token:
            self.set_current(self.token)
        if had_none or (self.stays and previous == 0):
            return self.token
        return previous

    def leave(self, previous: cython.size_t) -> None:
        if previous != self.token:
            self.set_current(previous)

    def run(
        self,
        function: WordFn,
        a: cython.size_t,
        b: cython.size_t,
        c: cython.size_t,
        d: cython.size_t,
        e: cython.size_t,
    ) -> cython.int:
        status: cython.int
        previous: cython.size_t = self.enter()
        if self.never_blocks:
            status = function(a, b, c, d, e)
        else:
            # A full queue blocks the call, perhaps behind a host function that needs the GIL.
            with cython.nogil:
                status = function(a, b, c, d, e)
        self.leave(previous)
        return status

    def run_anywhere(
        self,
        function: WordFn,
        a: cython.size_t,
        b: cython.size_t,
        c: cython.size_t,
        d: cython.size_t,
        e: cython.size_t,
    ) -> cython.int:
        """As `run`, for a call whose stream or event says which device it is for."""
        status: cython.int
        if self.on_failure:
            if self.keeps_gil():
                status = function(a, b, c, d, e)
            else:
                with cython.nogil:
                    status = function(a, b, c, d, e)
            if status == 0 or status == self.not_ready:
                return status
        return self.run(function, a, b, c, d, e)

    def keeps_gil(self) -> cython.bint:
        """Releasing it is half the cost of a call, and of no use if it cannot block and no thread waits.

        The stream's queue sets `has_room` for the one call that follows.
        """
        has_room: cython.bint = self.has_room
        self.has_room = False
        is_alone: cython.bint = next_thread(first_thread(current_interpreter())) == cython.NULL
        return has_room and is_alone and self.host_functions == 0

    def expect_default_streams(self) -> None:
        """Another library's stream may be a default one, whose handle does not say which device it is of."""
        self.on_failure = False

    def spin(self, query: WordFn, handle: cython.size_t, seconds: cython.double) -> cython.int:
        """Ask until the answer is not "not ready", or the time is up."""
        previous: cython.size_t = self.enter()
        start: cython.double = _now()
        status: cython.int = query(handle, 0, 0, 0, 0)
        while status == self.not_ready and _now() < start + seconds:
            if _now() > start + SHORT_WAIT / 4:
                sched_yield()
            status = query(handle, 0, 0, 0, 0)
        self.leave(previous)
        return status

    def is_capturing(self, stream: cython.size_t) -> cython.bint:
        state: cython.int = 0
        if self.is_capturing_fn != cython.NULL:
            self.run(self.is_capturing_fn, stream, cython.cast(cython.size_t, cython.address(state)), 0, 0, 0)
        return state != 0

    def stream_done_soon(self, stream: cython.size_t) -> cython.bint:
        """As `stream_done`, but give short work the time to finish, which is cheaper than an event."""
        status: cython.int
        if (
            self.backlog is not None
            or self.stream_query_fn == cython.NULL
            or self.event_wait_fn != cython.NULL
        ):
            return self.stream_done(stream)
        with cython.nogil:
            status = self.spin(self.stream_query_fn, stream, SHORT_WAIT)
        return status != self.not_ready and self.check(status, "queued work") == 0

    def check(self, status: cython.int, call: str) -> cython.int:
        if status == 0:
            return 0
        if "describe_error" in self.hooks:
            error = self.call("describe_error", status, call)
        else:
            error = DeviceError(f"{call} failed on {self.name} with status {status}", code=status)
        if isinstance(error, DeviceLostError):
            self.lost = error
        raise error

    def usable(self) -> cython.int:
        if self.lost is not None:
            raise DeviceLostError(
                f"{self.name} cannot be used any more: {self.lost}", code=self.lost.code, text=self.lost.text
            )
        if self.host_threads and threading.get_ident() in self.host_threads:
            raise StateError(f"a host function cannot use {self.name}, which may be waiting for it")
        return 0

    def call(self, hook: str, *arguments: object) -> Any:
        """Call a hook's Python body."""
        self.usable()
        if hook not in self.hooks:
            raise UnsupportedError(f"{self.name} cannot do this: its plugin has no {hook} hook")
        previous: cython.size_t = self.enter()
        try:
            return self.hooks[hook](*arguments)
        except DeviceLostError as error:
            self.lost = error
            raise
        finally:
            self.leave(previous)

    def launch(self, launch: cython.pointer[Launch], stream: cython.size_t) -> cython.int:
        params = cython.declare(SlotPointers)
        index: cython.uint
        status: cython.int
        grid: cython.p_uint = launch.grid
        block: cython.p_uint = launch.block
        if (backlog := self.backlog) is not None:
            return backlog.issue(pack(launch), stream)
        for index in range(launch.count):
            params[index] = launch.slots + index
        if self.launch_fn == cython.NULL:
            geometry = (grid[0], grid[1], grid[2]), (block[0], block[1], block[2]), launch.shared
            self.call("launch", launch.kernel, *geometry, cython.cast(cython.size_t, params), stream)
            return 0
        if self.on_failure:
            if self.keeps_gil():
                status = _launch(self.launch_fn, launch, stream, params)
            else:
                with cython.nogil:
                    status = _launch(self.launch_fn, launch, stream, params)
            if status == 0:
                return 0
        previous: cython.size_t = self.enter()
        if self.never_blocks:
            status = _launch(self.launch_fn, launch, stream, params)
        else:
            with cython.nogil:
                status = _launch(self.launch_fn, launch, stream, params)
        self.leave(previous)
        return self.check(status, "launch")

    def copy(
        self,
        dst: cython.size_t,
        src: cython.size_t,
        nbytes: cython.size_t,
        kind: cython.int,
        stream: cython.size_t,
    ) -> cython.int:
        function: WordFn = self.copy_fn[kind]  # type: ignore[attr-defined]
        if (backlog := self.backlog) is not None:
            return backlog.issue(CopyOp(dst, src, nbytes, MemcpyKind(kind)), stream)
        if function == cython.NULL:
            self.call("copy", dst, src, nbytes, MemcpyKind(kind), stream)
            return 0
        if self.copy_takes_kind:
            return self.check(self.run_anywhere(function, dst, src, nbytes, kind, stream), "copy")
        return self.check(self.run_anywhere(function, dst, src, nbytes, stream, 0), "copy")

    def fill(
        self, dst: cython.size_t, byte: cython.int, nbytes: cython.size_t, stream: cython.size_t
    ) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.issue(FillOp(dst, byte, nbytes), stream)
        if self.fill_fn == cython.NULL:
            self.call("fill", dst, byte, nbytes, stream)
            return 0
        return self.check(self.run_anywhere(self.fill_fn, dst, byte, nbytes, stream, 0), "fill")

    def host_call(
        self, function: cython.size_t, argument: cython.size_t, stream: cython.size_t
    ) -> cython.int:
        if self.host_call_fn == cython.NULL:
            self.call("host_call", function, argument, stream)
            return 0
        return self.check(self.run_anywhere(self.host_call_fn, stream, function, argument, 0, 0), "host_call")

    def graph_launch(self, executable: cython.size_t, stream: cython.size_t) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.graph_launch(executable, stream)
        if self.graph_launch_fn == cython.NULL:
            self.call("graph_launch", executable, stream)
            return 0
        return self.check(
            self.run_anywhere(self.graph_launch_fn, executable, stream, 0, 0, 0), "graph_launch"
        )

    def record(self, event: cython.size_t, stream: cython.size_t) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.record(event, stream)
        if self.record_fn == cython.NULL:
            self.call("event_record", event, stream)
            return 0
        return self.check(self.run_anywhere(self.record_fn, event, stream, 0, 0, 0), "event_record")

    def wait_event(self, stream: cython.size_t, event: cython.size_t) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.wait_event(stream, event)
        if self.wait_event_fn == cython.NULL:
            self.call("stream_wait_event", stream, event)
            return 0
        return self.check(self.run(self.wait_event_fn, stream, event, 0, 0, 0), "stream_wait_event")

    def event_done(self, event: cython.size_t) -> cython.bint:
        if (backlog := self.backlog) is not None and backlog.holds_event(event):
            return False
        if self.event_query_fn == cython.NULL:
            return bool(self.call("event_query", event))
        status: cython.int = self.run_anywhere(self.event_query_fn, event, 0, 0, 0, 0)
        return status != self.not_ready and self.check(status, "queued work") == 0

    def stream_done(self, stream: cython.size_t) -> cython.bint:
        if (backlog := self.backlog) is not None and backlog.holds_stream(stream):
            return False
        if self.stream_query_fn == cython.NULL:
            return bool(self.call("stream_query", stream))
        status: cython.int = self.run_anywhere(self.stream_query_fn, stream, 0, 0, 0, 0)
        return status != self.not_ready and self.check(status, "queued work") == 0

    def event_done_soon(
        self, event: cython.size_t, waited: cython.double, left: cython.double
    ) -> cython.bint:
        """Pass a short time without the GIL, and say whether the event is reached."""
        status: cython.int
        seconds: cython.double = min(left, SIGNAL_INTERVAL)
        can_block: cython.bint = self.backlog is None
        if can_block and self.event_wait_fn != cython.NULL:
            with cython.nogil:
                previous: cython.size_t = self.enter()
                status = self.event_wait_fn(event, cython.cast(cython.size_t, seconds * 1e9), 0, 0, 0)
                self.leave(previous)
            return status != self.not_ready and self.check(status, "queued work") == 0
        if can_block and "event_wait" in self.hooks:
            return bool(self.call("event_wait", event, seconds))
        # The vendors' own waits answer neither Ctrl-C nor a timeout. Sleeps add under 1% to a wait.
        if can_block and self.event_query_fn != cython.NULL and waited < SPIN_TIME:
            with cython.nogil:
                status = self.spin(self.event_query_fn, event, seconds)
            return status != self.not_ready and self.check(status, "queued work") == 0
        with cython.nogil:
            if waited < SHORT_WAIT:
                sched_yield()
            else:
                usleep(cython.cast(cython.uint, min(waited / 128, seconds, 0.001) * 1e6))
        return self.event_done(event)

    def await_event(self, event: cython.size_t, deadline: cython.double) -> cython.int:
        start: cython.double = _now()
        now: cython.double = start
        while not self.event_done_soon(event, now - start, max(deadline - now, 0.0)):
            PyErr_CheckSignals()
            now = _now()
            if now >= deadline:
                raise WaitTimeoutError(f"work on {self.name} was still running at the timeout")
        return 0

    def issue(self, op: Op | EagerOp, stream: cython.size_t) -> cython.int:
        """Queue an operation that was described as an object."""
        launch = cython.declare(Launch)
        previous: cython.size_t = self.enter()  # In a capture, a first try that failed would spoil it.
        try:
            if isinstance(op, KernelOp):
                unpack(op, cython.address(launch))
                return self.launch(cython.address(launch), stream)
            if isinstance(op, CopyOp):
                return self.copy(op.dst, op.src, op.nbytes, op.direction, stream)
            if isinstance(op, FillOp):
                return self.fill(op.dst, op.byte, op.nbytes, stream)
            if isinstance(op, HostOp):
                return self.host_call(op.function, op.argument, stream)
        finally:
            self.leave(previous)
        raise UnsupportedError(f"a {op.kind} node runs only in the graph that captured it")

    def catch_up(self, stream: int) -> None:
        """Wait until the backend has all of a stream's work, so that another library's comes after it."""
        if (backlog := self.backlog) is not None:
            backlog.await_stream(stream)

    def defer(self, failure: BaseException) -> None:
        """Keep an asynchronous failure for the next wait. The first one is the cause of the rest."""
        if self.failure is None:
            self.failure = failure

    def raise_failure(self) -> cython.int:
        if self.failure is not None:
            failure, self.failure = self.failure, None
            raise failure
        return 0

    def own(self, destroy: str, value: cython.size_t) -> Handle:
        """Wrap a handle, so that the hook `destroy` gets it once nothing uses it."""
        return Handle(value, self.graveyard, (destroy, value))

    def event(self, timing: cython.bint) -> Handle:
        """A native event. One that keeps no time is used again once nothing needs it."""
        if timing:
            return self.own("event_destroy", self.call("event_create", True))
        event = self.spare_events.pop() if self.spare_events else self.call("event_create", False)
        return Handle(event, self.spare_events, event)

    def own_until_quiet(self, destroy: str, value: object) -> Handle:
        """As `own`, for what a driver destroys only after waiting for the whole device.

        With no hook in `destroy`, the value is just dropped then.
        """
        return Handle(0, self.burials, (destroy, value))


def pack(launch: cython.pointer[Launch]) -> KernelOp:
    arguments = cython.cast(cython.p_char, launch.slots)[: launch.count * SLOT_BYTES]
    return KernelOp(launch.kernel, tuple(launch.grid), tuple(launch.block), launch.shared, arguments)


def unpack(op: KernelOp, launch: cython.pointer[Launch]) -> cython.int:
    """Describe a launch in C. The result points into `op`."""
    arguments: bytes = op.arguments
    launch.kernel, launch.grid, launch.block = op.kernel, op.grid, op.block
    launch.shared, launch.count = op.shared, len(arguments) // SLOT_BYTES
    launch.slots = cython.cast(cython.p_ulonglong, cython.cast(cython.p_char, arguments))
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _now() -> cython.double:
    """The clock of `time.monotonic`."""
    time = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(time))
    seconds: cython.double = time.tv_sec + time.tv_nsec * 1e-9
    return seconds


@cython.cfunc
@cython.exceptval(check=False)
def _function(address: cython.size_t) -> WordFn:
    return cython.cast(WordFn, address)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _launch(
    function: LaunchFn, launch: cython.pointer[Launch], stream: cython.size_t, params: cython.pp_void
) -> cython.int:
    grid: cython.p_uint = launch.grid
    block: cython.p_uint = launch.block
    status: cython.int = function(
        launch.kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2],
        launch.shared, stream, params, cython.NULL,
    )  # fmt: skip
    return status

"""One device's hooks, bound once: a C function where the plugin gave one, else its Python body."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, Protocol

from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.infinirt_core._engine.abi import (
    RELAXED_CAPTURE,
    ExchangeModeFn,
    GetCurrentFn,
    Launch,
    LaunchFn,
    SetCurrentFn,
    SlotPointers,
    Word,
    WordFn,
    begin_launch,
    current_interpreter,
    first_thread,
    has_attributes,
    next_thread,
    sched_yield,
    slot_bytes,
)
from cython.cimports.infinirt_core.plugin._launch_config import (
    CLUSTER_DIMENSION,
    COOPERATIVE,
    LaunchAttributes,
    LaunchConfig,
)
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec
from cython.cimports.posix.unistd import usleep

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
else:
    import cython

SIGNAL_INTERVAL = cython.declare(cython.double, 0.02)
SPIN_TIME = cython.declare(cython.double, 0.1)
SHORT_WAIT = cython.declare(cython.double, 0.002)
# The last launch that `pack` saw, and its geometry, which the next shares if it is alike.
_packed = cython.declare(Launch)
_grid = cython.declare(tuple, (0, 0, 0))
_block = cython.declare(tuple, (0, 0, 0))


class Deferral(Protocol):
    """Takes the calls on streams while some of them cannot go to the backend yet."""

    def issue(self, op: Op, stream: int) -> int: ...
    def graph_launch(self, executable: int, stream: int) -> int: ...
    def record(self, event: int, stream: int) -> int: ...
    def wait_event(self, stream: int, event: int) -> int: ...
    def holds_event(self, event: int) -> bool: ...
    def holds_stream(self, stream: int) -> bool: ...
    def await_stream(self, stream: int) -> None: ...


class Driver:
    """Calls into the backend with the device made current, and turns failures into errors."""

    def __init__(self, name: str, hooks: dict[str, Hook], calls: NativeCalls) -> None:
        self.name = name
        self.hooks = hooks
        self.host_threads: set[int] = set()
        self.host_functions = 0
        self.has_room = False
        self.lost: Error | None = None
        self.backlog: Deferral | None = None
        self.bind(calls)
        check_required(self.hook_names())

    def bind(self, calls: NativeCalls) -> None:
        self.not_ready = calls.not_ready
        self.never_blocks = calls.never_blocks
        self.copy_takes_kind = calls.copy_takes_kind
        self.launch_fn = cython.cast(LaunchFn, cython.cast(cython.size_t, calls.launch))
        self.launch_ex_fn = _function(calls.launch_ex)
        self.fill_fn = _function(calls.fill)
        self.record_fn = _function(calls.event_record)
        self.event_query_fn = _function(calls.event_query)
        self.event_wait_fn = _function(calls.event_wait)
        self.wait_event_fn = _function(calls.stream_wait_event)
        self.stream_query_fn = _function(calls.stream_query)
        self.graph_launch_fn = _function(calls.graph_launch)
        self.host_call_fn = _function(calls.host_call)
        self.is_capturing_fn = _function(calls.is_capturing)
        self.capture_begin_fn = _function(calls.capture_begin)
        self.capture_end_fn = _function(calls.capture_end)
        self.instantiate_fn = _function(calls.graph_instantiate)
        self.synchronize_fn = _function(calls.device_synchronize)
        self.mem_info_fn = _function(calls.mem_info)
        self.elapsed_fn = _function(calls.event_elapsed)
        self.destroyers = {
            "graph_destroy": calls.graph_destroy,
            "graph_exec_destroy": calls.graph_exec_destroy,
        }
        for kind, address in enumerate(calls.copy or (0, 0, 0, 0)):
            self.copy_fn[kind] = _function(address)  # type: ignore[attr-defined]
        if calls.activation is not None:
            self.get_current = cython.cast(GetCurrentFn, cython.cast(cython.size_t, calls.activation.get))
            self.set_current = cython.cast(SetCurrentFn, cython.cast(cython.size_t, calls.activation.set))
            self.exchange_mode = cython.cast(
                ExchangeModeFn, cython.cast(cython.size_t, calls.activation.exchange_capture_mode)
            )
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

    def swap_capture_mode(self, mode: cython.int) -> cython.int:
        """Set this thread's capture mode, and return the one that it had.

        Unless the mode is relaxed, a query or an allocation spoils a capture that another library makes.
        """
        if self.exchange_mode != cython.NULL:
            self.exchange_mode(cython.address(mode))
        return mode

    def call_in_context(self, function: WordFn, a: Word, b: Word, c: Word, d: Word, e: Word) -> cython.int:
        previous: cython.size_t = self.enter()
        status: cython.int = _call(function, self.never_blocks, a, b, c, d, e)
        self.leave(previous)
        return status

    def call_or_retry(self, function: WordFn, a: Word, b: Word, c: Word, d: Word, e: Word) -> cython.int:
        """Make a call whose stream or event names the device, which is made current only if that fails."""
        if self.on_failure:
            status: cython.int = _call(function, self.keeps_gil(), a, b, c, d, e)
            if status == 0 or status == self.not_ready:
                return status
        return self.call_in_context(function, a, b, c, d, e)

    def call_relaxed(self, function: WordFn, call: str, a: Word, b: Word, c: Word) -> cython.int:
        """Call a C function as `call` does a hook."""
        self.usable()
        mode: cython.int = self.swap_capture_mode(RELAXED_CAPTURE)
        status: cython.int = self.call_in_context(function, a, b, c, 0, 0)
        self.swap_capture_mode(mode)
        return self.check(status, call)

    def keeps_gil(self) -> cython.bint:
        """Return whether the next driver call may keep the GIL. Releasing the GIL is half our overhead.

        Keeping it is safe only when the stream has room, no host function is pending, and no other Python
        thread exists.
        """
        has_room: cython.bint = self.has_room
        self.has_room = False
        return has_room and is_only_thread() and self.host_functions == 0

    def expect_default_streams(self) -> None:
        """Make the device current for every call, since a default stream's handle names no device."""
        self.on_failure = False

    def spin(self, query: WordFn, handle: cython.size_t, seconds: cython.double) -> cython.int:
        """Ask until the answer is not "not ready", or the time is up."""
        previous: cython.size_t = self.enter()
        mode: cython.int = self.swap_capture_mode(RELAXED_CAPTURE)
        start: cython.double = _now()
        status: cython.int = query(handle, 0, 0, 0, 0)
        while status == self.not_ready and _now() < start + seconds:
            if _now() > start + SHORT_WAIT / 4:
                sched_yield()
            status = query(handle, 0, 0, 0, 0)
        self.swap_capture_mode(mode)
        self.leave(previous)
        return status

    def is_done(self, query: WordFn, handle: cython.size_t) -> cython.bint:
        mode: cython.int = self.swap_capture_mode(RELAXED_CAPTURE)
        self.has_room = True  # This call queues nothing.
        status: cython.int = self.call_or_retry(query, handle, 0, 0, 0, 0)
        self.swap_capture_mode(mode)
        return self.means_done(status)

    def is_capturing(self, stream: cython.size_t) -> cython.bint:
        state: cython.int = 0
        if self.is_capturing_fn != cython.NULL:
            self.has_room = True  # This call queues nothing.
            answer: cython.size_t = cython.cast(cython.size_t, cython.address(state))
            self.call_or_retry(self.is_capturing_fn, stream, answer, 0, 0, 0)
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
        return self.means_done(status)

    def means_done(self, status: cython.int) -> cython.bint:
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
        mode: cython.int = self.swap_capture_mode(RELAXED_CAPTURE)
        try:
            return self.hooks[hook](*arguments)
        except DeviceLostError as error:
            self.lost = error
            raise
        finally:
            self.swap_capture_mode(mode)
            self.leave(previous)

    def launch(self, launch: cython.pointer[Launch], stream: cython.size_t) -> cython.int:
        params = cython.declare(SlotPointers)
        index: cython.uint
        grid: cython.p_uint = launch.grid
        block: cython.p_uint = launch.block
        if (backlog := self.backlog) is not None:
            return backlog.issue(pack(launch), stream)
        for index in range(launch.count):
            params[index] = launch.slots + index
        for index in range(launch.wide_count):
            params[launch.wide[index]] = launch.slots + launch.slots[launch.wide[index]]
        if has_attributes(launch):
            return self.launch_ex(launch, cython.cast(cython.size_t, params), stream)
        if self.launch_fn == cython.NULL:
            geometry = (grid[0], grid[1], grid[2]), (block[0], block[1], block[2]), launch.shared
            self.call("launch", launch.kernel, *geometry, cython.cast(cython.size_t, params), stream)
            return 0
        function, described = cython.cast(Word, self.launch_fn), cython.cast(Word, launch)
        status = self.call_or_retry(_launch, function, described, stream, cython.cast(Word, params), 0)
        return self.check(status, "launch")

    def launch_ex(
        self, launch: cython.pointer[Launch], params: cython.size_t, stream: cython.size_t
    ) -> cython.int:
        config = cython.declare(LaunchConfig)
        attributes = cython.declare(LaunchAttributes)
        if self.launch_ex_fn == cython.NULL:
            self.call("launch_ex", pack(launch), params, stream)
            return 0
        memset(attributes, 0, cython.sizeof(attributes))
        attributes[0].id, attributes[0].value[0] = COOPERATIVE, launch.cooperative
        attributes[1].id = CLUSTER_DIMENSION
        memcpy(attributes[1].value, launch.cluster, cython.sizeof(launch.cluster))
        config.grid, config.block = launch.grid, launch.block
        config.shared, config.stream = launch.shared, stream
        config.attributes = attributes
        config.attribute_count = 2 if launch.cluster[0] else 1
        address: cython.size_t = cython.cast(cython.size_t, cython.address(config))
        return self.check(
            self.call_in_context(self.launch_ex_fn, address, launch.kernel, params, 0, 0), "launch"
        )

    def copy(self, dst: Word, src: Word, nbytes: Word, kind: cython.int, stream: Word) -> cython.int:
        function: WordFn = self.copy_fn[kind]  # type: ignore[attr-defined]
        if (backlog := self.backlog) is not None:
            return backlog.issue(CopyOp(dst, src, nbytes, MemcpyKind(kind)), stream)
        if function == cython.NULL:
            self.call("copy", dst, src, nbytes, MemcpyKind(kind), stream)
            return 0
        if self.copy_takes_kind:
            return self.check(self.call_or_retry(function, dst, src, nbytes, kind, stream), "copy")
        return self.check(self.call_or_retry(function, dst, src, nbytes, stream, 0), "copy")

    def fill(self, dst: Word, byte: cython.int, nbytes: Word, stream: Word) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.issue(FillOp(dst, byte, nbytes), stream)
        if self.fill_fn == cython.NULL:
            self.call("fill", dst, byte, nbytes, stream)
            return 0
        return self.check(self.call_or_retry(self.fill_fn, dst, byte, nbytes, stream, 0), "fill")

    def host_call(self, function: Word, argument: Word, stream: Word) -> cython.int:
        if self.host_call_fn == cython.NULL:
            self.call("host_call", function, argument, stream)
            return 0
        if (backlog := self.backlog) is not None:
            return backlog.issue(HostOp(function, argument), stream)
        return self.check(
            self.call_or_retry(self.host_call_fn, stream, function, argument, 0, 0), "host_call"
        )

    def graph_launch(self, executable: cython.size_t, stream: cython.size_t) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.graph_launch(executable, stream)
        if self.graph_launch_fn == cython.NULL:
            self.call("graph_launch", executable, stream)
            return 0
        return self.check(
            self.call_or_retry(self.graph_launch_fn, executable, stream, 0, 0, 0), "graph_launch"
        )

    def record(self, event: cython.size_t, stream: cython.size_t) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.record(event, stream)
        if self.record_fn == cython.NULL:
            self.call("event_record", event, stream)
            return 0
        return self.check(self.call_or_retry(self.record_fn, event, stream, 0, 0, 0), "event_record")

    def record_in_context(self, event: cython.size_t, stream: cython.size_t) -> None:
        """As `record`, with the device made current first. A failed try would spoil a capture."""
        previous: cython.size_t = self.enter()
        try:
            self.record(event, stream)
        finally:
            self.leave(previous)

    def wait_event(self, stream: cython.size_t, event: cython.size_t) -> cython.int:
        if (backlog := self.backlog) is not None:
            return backlog.wait_event(stream, event)
        if self.wait_event_fn == cython.NULL:
            self.call("stream_wait_event", stream, event)
            return 0
        return self.check(
            self.call_in_context(self.wait_event_fn, stream, event, 0, 0, 0), "stream_wait_event"
        )

    def event_done(self, event: cython.size_t) -> cython.bint:
        if (backlog := self.backlog) is not None and backlog.holds_event(event):
            return False
        if self.event_query_fn == cython.NULL:
            return bool(self.call("event_query", event))
        return self.is_done(self.event_query_fn, event)

    def stream_done(self, stream: cython.size_t) -> cython.bint:
        if (backlog := self.backlog) is not None and backlog.holds_stream(stream):
            return False
        if self.stream_query_fn == cython.NULL:
            return bool(self.call("stream_query", stream))
        return self.is_done(self.stream_query_fn, stream)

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
            return self.means_done(status)
        if can_block and "event_wait" in self.hooks:
            return bool(self.call("event_wait", event, seconds))
        # The vendors' own waits answer neither Ctrl-C nor a timeout. Sleeps add under 1% to a wait.
        if can_block and self.event_query_fn != cython.NULL and waited < SPIN_TIME:
            with cython.nogil:
                status = self.spin(self.event_query_fn, event, seconds)
            return self.means_done(status)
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

    def begin_capture(self, stream: cython.size_t) -> cython.int:
        if self.capture_begin_fn == cython.NULL:
            self.call("capture_begin", stream)
            return 0
        status: cython.int = self.call_in_context(self.capture_begin_fn, stream, RELAXED_CAPTURE, 0, 0, 0)
        return self.check(status, "capture_begin")

    def end_capture(self, stream: cython.size_t) -> cython.size_t:
        graph: cython.size_t = 0
        if self.capture_end_fn == cython.NULL:
            graph = self.call("capture_end", stream)
        else:
            answer: cython.size_t = cython.cast(cython.size_t, cython.address(graph))
            self.check(self.call_in_context(self.capture_end_fn, stream, answer, 0, 0, 0), "capture_end")
        return graph

    def instantiate(self, graph: cython.size_t) -> cython.size_t:
        executable: cython.size_t = 0
        if self.instantiate_fn == cython.NULL:
            executable = self.call("graph_instantiate", graph)
        else:
            self.usable()
            answer: cython.size_t = cython.cast(cython.size_t, cython.address(executable))
            self.check(self.call_in_context(self.instantiate_fn, answer, graph, 0, 0, 0), "graph_instantiate")
        return executable

    def destroy(self, hook: str, handle: Any) -> cython.int:
        function: WordFn = _function(self.destroyers.get(hook, 0))
        if function == cython.NULL:
            self.call(hook, handle)
            return 0
        self.usable()
        return self.check(self.call_in_context(function, handle, 0, 0, 0, 0), hook)

    def can_synchronize(self) -> cython.bint:
        return self.synchronize_fn != cython.NULL or "device_synchronize" in self.hooks

    def synchronize(self) -> cython.int:
        """Wait for all work on the device, other libraries' too."""
        if self.synchronize_fn == cython.NULL:
            self.call("device_synchronize")
            return 0
        return self.call_relaxed(self.synchronize_fn, "device_synchronize", 0, 0, 0)

    def mem_info(self) -> tuple[Any, ...]:
        """The free and total bytes."""
        free: cython.size_t = 0
        total: cython.size_t = 0
        if self.mem_info_fn == cython.NULL:
            return tuple(self.call("mem_info"))
        at_free: Word = cython.cast(Word, cython.address(free))
        self.call_relaxed(self.mem_info_fn, "mem_info", at_free, cython.cast(Word, cython.address(total)), 0)
        return free, total

    def elapsed(self, start: cython.size_t, end: cython.size_t) -> cython.double:
        """The milliseconds between two timing events that were reached."""
        milliseconds: cython.float = 0
        if self.elapsed_fn == cython.NULL:
            return float(self.call("event_elapsed", start, end))
        answer: cython.size_t = cython.cast(cython.size_t, cython.address(milliseconds))
        self.call_relaxed(self.elapsed_fn, "event_elapsed", answer, start, end)
        return milliseconds

    def issue(self, op: Op, stream: cython.size_t) -> cython.int:
        """Queue an operation that was described as an object."""
        launch = cython.declare(Launch)
        previous: cython.size_t = self.enter()  # In a capture, a first try that failed would spoil it.
        try:
            if isinstance(op, KernelOp):
                arguments: bytes = op.arguments
                wide: bytes = op.wide
                slots = cython.cast(cython.p_ulonglong, cython.cast(cython.p_char, arguments))
                begin_launch(cython.address(launch), op.kernel, slots)
                launch.grid, launch.block = op.grid, op.block
                if op.cluster is not None:
                    launch.cluster = op.cluster
                launch.shared, launch.count = op.shared, len(arguments) // SLOT_BYTES
                launch.cooperative, launch.wide, launch.wide_count = op.cooperative, wide, len(wide)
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


def is_only_thread() -> cython.bint:
    is_alone: cython.bint = next_thread(first_thread(current_interpreter())) == cython.NULL
    return is_alone


def pack(launch: cython.pointer[Launch]) -> KernelOp:
    global _packed, _grid, _block
    if memcmp(_packed.grid, launch.grid, cython.sizeof(launch.grid) + cython.sizeof(launch.block)):
        grid = launch.grid[0], launch.grid[1], launch.grid[2]
        block = launch.block[0], launch.block[1], launch.block[2]
        _packed, _grid, _block = launch[0], grid, block
    op = KernelOp(launch.kernel, _grid, _block, launch.shared, slot_bytes(launch))
    if launch.wide_count:
        op.wide = launch.wide[: launch.wide_count]
    if has_attributes(launch):
        op.cluster = (launch.cluster[0], launch.cluster[1], launch.cluster[2]) if launch.cluster[0] else None
        op.cooperative = launch.cooperative
    return op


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
@cython.inline
@cython.exceptval(check=False)
def _call(function: WordFn, with_gil: cython.bint, a: Word, b: Word, c: Word, d: Word, e: Word) -> cython.int:
    """A full stream blocks the call, perhaps behind a host function that needs the GIL."""
    status: cython.int
    if with_gil:
        status = function(a, b, c, d, e)
    else:
        with cython.nogil:
            status = function(a, b, c, d, e)
    return status


@cython.cfunc
@cython.exceptval(check=False)
def _function(address: cython.size_t) -> WordFn:
    return cython.cast(WordFn, address)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _launch(function: Word, described: Word, stream: Word, params: Word, unused: Word) -> cython.int:
    """The backend's launch as a `WordFn`, so that it shares the other calls' handling of the GIL."""
    launch: cython.pointer[Launch] = cython.cast(cython.pointer[Launch], described)
    grid: cython.p_uint = launch.grid
    block: cython.p_uint = launch.block
    status: cython.int = cython.cast(LaunchFn, function)(
        launch.kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2],
        launch.shared, stream, cython.cast(cython.pp_void, params), cython.NULL,
    )  # fmt: skip
    return status

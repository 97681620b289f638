"""Streams and events. Each stream is a list of commands and a native thread that runs them.

The functions in `CALLS` have the signatures of `NativeCalls`. They never block, so their callers hold
the GIL, which keeps two of them from appending at once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.backends.cpu.workers.plans import replay
from cython.cimports.infinirt_core.backends.cpu.workers.structs import Command, Event, Plan, Stream
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.infinirt_core.plugin._launch_config import LaunchConfig
from cython.cimports.infinirt_core.plugin._threads.bodies import (
    COPY,
    FILL,
    HOST,
    describe,
    describe_bytes,
    describe_launch,
)
from cython.cimports.infinirt_core.plugin._threads.jobs import count_shares, run_alone, run_task, wake_crew
from cython.cimports.infinirt_core.plugin._threads.posix import (
    FOREVER,
    IN_ORDER,
    atomic_load,
    atomic_swap,
)
from cython.cimports.infinirt_core.plugin._threads.structs import Counter, Crew, Function, Geometry, Task
from cython.cimports.infinirt_core.plugin._threads.threads import (
    counter_advance,
    counter_await,
    counter_init,
    counter_value,
    now,
    start_thread,
)
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy

from infinirt_core.plugin import NativeCalls
from infinirt_core.plugin.errors import ResourceLimitError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

NO_MEMORY = cython.declare(cython.int, 2)
NOT_READY = cython.declare(cython.int, 600)
# Moving this much takes less time than handing it to the stream's thread.
AT_ONCE_BYTES = cython.declare(cython.size_t, 16 << 10)


def create_stream(crew: cython.size_t) -> int:
    """Start a stream. It is never freed, since events refer to it; an idle one can be used again."""
    stream: cython.pointer[Stream] = cython.cast(cython.pointer[Stream], zeroed(1, cython.sizeof(Stream)))
    first: cython.pointer[Command] = _new_command(0)
    if first != cython.NULL:
        stream.crew = cython.cast(cython.pointer[Crew], crew)
        stream.head = stream.tail = first
        counter_init(cython.address(stream.submitted))
        counter_init(cython.address(stream.completed))
        if start_thread(_serve, stream):
            return cython.cast(cython.size_t, stream)
    free(stream)
    free(first)
    raise ResourceLimitError("the system gave no thread for another CPU stream")


def create_event(timing: cython.bint) -> int:
    event: cython.pointer[Event] = cython.cast(cython.pointer[Event], zeroed(1, cython.sizeof(Event)))
    event.timing = timing
    return cython.cast(cython.size_t, event)


def destroy_event(event: cython.size_t) -> None:
    free(cython.cast(cython.p_void, event))


def event_nanoseconds(event: cython.size_t) -> int:
    return int(cython.cast(cython.pointer[Event], event).time)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _serve(argument: cython.p_void) -> cython.p_void:
    stream: cython.pointer[Stream] = cython.cast(cython.pointer[Stream], argument)
    done: cython.size_t = 0
    while True:
        counter_await(cython.address(stream.submitted), done + 1, FOREVER)
        known: cython.size_t = counter_value(cython.address(stream.submitted))
        while done < known:
            command: cython.pointer[Command] = stream.head.next
            free(stream.head)
            stream.head = command
            status: cython.int = run_task(stream.crew, cython.address(command.task))
            if status and not atomic_load(cython.address(stream.fault), IN_ORDER):
                atomic_swap(cython.address(stream.fault_ticket), done + 1, IN_ORDER)
                atomic_swap(cython.address(stream.fault), status, IN_ORDER)
            done = counter_advance(cython.address(stream.completed))


@cython.cfunc
@cython.exceptval(check=False)
def _new_command(slot_count: cython.size_t) -> cython.pointer[Command]:
    size: cython.size_t = cython.sizeof(Command) + slot_count * cython.sizeof(cython.ulonglong)
    command: cython.pointer[Command] = cython.cast(cython.pointer[Command], malloc(size))
    if command != cython.NULL:
        command.task.slots = cython.cast(cython.p_ulonglong, command + 1)
    return command


@cython.cfunc
@cython.exceptval(check=False)
def _append(stream: cython.pointer[Stream], command: cython.pointer[Command]) -> cython.int:
    stream.tail.next = command
    stream.tail = command
    counter_advance(cython.address(stream.submitted))
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _append_move(
    stream: cython.pointer[Stream], task: cython.pointer[Task], nbytes: cython.size_t
) -> cython.int:
    """Queue a copy or fill, or do it now if it is short and its turn has come."""
    submitted: cython.size_t = counter_value(cython.address(stream.submitted))
    is_idle: cython.bint = counter_value(cython.address(stream.completed)) == submitted
    if is_idle and nbytes <= AT_ONCE_BYTES:
        status: cython.int = run_alone(task, 1)
        return status
    command: cython.pointer[Command] = _new_command(task.function.slot_count)
    if command == cython.NULL:
        return NO_MEMORY
    slots: cython.p_ulonglong = command.task.slots
    memcpy(slots, task.slots, task.function.slot_count * cython.sizeof(cython.ulonglong))
    command.task = task[0]
    command.task.slots = slots
    _append(stream, command)
    if is_idle and count_shares(stream.crew, task) > 1:
        wake_crew(stream.crew)  # While the stream's thread wakes, and not after it.
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _append_call(
    stream: cython.pointer[Stream], function: cython.pointer[Function], a: cython.size_t, b: cython.size_t
) -> cython.int:
    command: cython.pointer[Command] = _new_command(2)
    if command == cython.NULL:
        return NO_MEMORY
    describe(cython.address(command.task), function, 1)
    command.task.slots[0], command.task.slots[1] = a, b
    return _append(stream, command)


@cython.cfunc
@cython.exceptval(check=False)
def _append_bytes(
    stream: cython.pointer[Stream],
    function: cython.pointer[Function],
    dst: cython.size_t,
    source: cython.size_t,
    nbytes: cython.size_t,
) -> cython.int:
    task = cython.declare(Task)
    slots = cython.declare(cython.ulonglong[3])  # type: ignore[valid-type, misc]
    task.slots = slots
    describe_bytes(cython.address(task), function, dst, source, nbytes)
    return _append_move(stream, cython.address(task), nbytes)


@cython.cfunc
@cython.exceptval(check=False)
def _launch(
    function: cython.pointer[Function],
    gx: cython.uint,
    gy: cython.uint,
    gz: cython.uint,
    bx: cython.uint,
    by: cython.uint,
    bz: cython.uint,
    shared: cython.uint,
    stream: cython.pointer[Stream],
    params: cython.pointer[cython.p_ulonglong],
) -> cython.int:
    index: cython.size_t
    geometry = cython.declare(Geometry, [gx, gy, gz, bx, by, bz, shared])
    task = cython.declare(Task)
    describe_launch(cython.address(task), function, geometry)
    if task.grain:  # One of our own, whose parameters are the core's slots, in a row.
        task.slots = params[0]
        return _append_move(stream, cython.address(task), task.slots[3] * task.slots[4])
    command: cython.pointer[Command] = _new_command(function.slot_count)
    if command == cython.NULL:
        return NO_MEMORY
    describe_launch(cython.address(command.task), function, geometry)
    for index in range(function.slot_count):
        command.task.slots[index] = params[index][0]
    return _append(stream, command)


@cython.cfunc
@cython.exceptval(check=False)
def _launch_ex(
    config: cython.pointer[LaunchConfig],
    function: cython.pointer[Function],
    params: cython.pointer[cython.p_ulonglong],
) -> cython.int:
    """A kernel's handle already says whether it is cooperative."""
    grid: cython.p_uint = config.grid
    block: cython.p_uint = config.block
    stream: cython.pointer[Stream] = cython.cast(cython.pointer[Stream], config.stream)
    return _launch(
        function, grid[0], grid[1], grid[2], block[0], block[1], block[2], config.shared, stream, params
    )


@cython.cfunc
@cython.exceptval(check=False)
def _copy(
    dst: cython.size_t, src: cython.size_t, nbytes: cython.size_t, stream: cython.pointer[Stream]
) -> cython.int:
    return _append_bytes(stream, cython.address(COPY), dst, src, nbytes)


@cython.cfunc
@cython.exceptval(check=False)
def _fill(
    dst: cython.size_t, byte: cython.size_t, nbytes: cython.size_t, stream: cython.pointer[Stream]
) -> cython.int:
    return _append_bytes(stream, cython.address(FILL), dst, byte, nbytes)


@cython.cfunc
@cython.exceptval(check=False)
def _host_call(
    stream: cython.pointer[Stream], function: cython.size_t, argument: cython.size_t
) -> cython.int:
    return _append_call(stream, cython.address(HOST), function, argument)


@cython.cfunc
@cython.exceptval(check=False)
def _graph_launch(plan: cython.pointer[Plan], stream: cython.pointer[Stream]) -> cython.int:
    staged: cython.size_t = 0 if plan.staged == cython.NULL else plan.slot_count
    command: cython.pointer[Command] = _new_command(2 + staged)
    if command == cython.NULL:
        return NO_MEMORY
    describe(cython.address(command.task), cython.address(REPLAY), 1)
    command.task.slots[0], command.task.slots[1] = cython.cast(cython.size_t, plan), plan.launches
    if staged:
        memcpy(command.task.slots + 2, plan.staged, staged * cython.sizeof(cython.ulonglong))
    plan.launches += 1
    return _append(stream, command)


@cython.cfunc
@cython.exceptval(check=False)
def _event_record(event: cython.pointer[Event], stream: cython.pointer[Stream]) -> cython.int:
    if event.timing and _append_call(stream, cython.address(STAMP), cython.cast(cython.size_t, event), 0):
        return NO_MEMORY
    event.stream, event.ticket = stream, counter_value(cython.address(stream.submitted))
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _stream_wait_event(stream: cython.pointer[Stream], event: cython.pointer[Event]) -> cython.int:
    if event.stream == cython.NULL or event.stream == stream:
        return 0
    counter: cython.size_t = cython.cast(cython.size_t, cython.address(event.stream.completed))
    return _append_call(stream, cython.address(WAIT), counter, event.ticket)


@cython.cfunc
@cython.exceptval(check=False)
def _stream_query(stream: cython.pointer[Stream]) -> cython.int:
    return _outcome(stream, counter_value(cython.address(stream.submitted)), 0)


@cython.cfunc
@cython.exceptval(check=False)
def _event_query(event: cython.pointer[Event]) -> cython.int:
    return _event_wait(event, 0)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _event_wait(event: cython.pointer[Event], nanoseconds: cython.size_t) -> cython.int:
    return _outcome(event.stream, event.ticket, nanoseconds) if event.stream != cython.NULL else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _outcome(stream: cython.pointer[Stream], ticket: cython.size_t, nanoseconds: cython.size_t) -> cython.int:
    """A failure among the first `ticket` commands, told once, or else whether they are done.

    A query tells of a failure at once, since a stream that has waited for this one may need to know.
    """
    is_done: cython.bint = counter_await(cython.address(stream.completed), ticket, nanoseconds)
    status: cython.int = 0
    has_failed: cython.bint = (is_done or nanoseconds == 0) and atomic_load(
        cython.address(stream.fault), IN_ORDER
    )
    if has_failed and atomic_load(cython.address(stream.fault_ticket), IN_ORDER) <= ticket:
        status = atomic_swap(cython.address(stream.fault), 0, IN_ORDER)
    return status if status or is_done else NOT_READY


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _wait(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    counter_await(cython.cast(cython.pointer[Counter], slots[0]), slots[1], FOREVER)
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _stamp(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    cython.cast(cython.pointer[Event], slots[0]).time = now()
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _replay(
    slots: cython.p_ulonglong, geometry: cython.p_uint, first: cython.size_t, end: cython.size_t
) -> cython.int:
    status: cython.int = replay(cython.cast(cython.pointer[Plan], slots[0]), slots[1], slots + 2)
    return status


WAIT = cython.declare(Function, Function(_wait, 2, 0, False))
STAMP = cython.declare(Function, Function(_stamp, 1, 0, False))
REPLAY = cython.declare(Function, Function(_replay, 2, 0, False))

CALLS = NativeCalls(
    not_ready=NOT_READY,
    never_blocks=True,
    launch=cython.cast(cython.size_t, _launch),
    launch_ex=cython.cast(cython.size_t, _launch_ex),
    copy=(cython.cast(cython.size_t, _copy),) * 4,
    fill=cython.cast(cython.size_t, _fill),
    event_record=cython.cast(cython.size_t, _event_record),
    event_query=cython.cast(cython.size_t, _event_query),
    event_wait=cython.cast(cython.size_t, _event_wait),
    stream_wait_event=cython.cast(cython.size_t, _stream_wait_event),
    stream_query=cython.cast(cython.size_t, _stream_query),
    graph_launch=cython.cast(cython.size_t, _graph_launch),
    host_call=cython.cast(cython.size_t, _host_call),
)

"""Executable graphs: arrays of tasks, replayed on one thread, or on all where that pays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.backends.cpu.workers.structs import Plan, Section
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.infinirt_core.plugin._threads.bodies import (
    COPY,
    FILL,
    HOST,
    describe,
    describe_bytes,
    describe_launch,
)
from cython.cimports.infinirt_core.plugin._threads.jobs import (
    count_pieces,
    cut,
    most_pieces,
    run_alone,
    run_shared,
)
from cython.cimports.infinirt_core.plugin._threads.posix import FOREVER
from cython.cimports.infinirt_core.plugin._threads.structs import Crew, Function, Geometry, Job, Piece, Task
from cython.cimports.infinirt_core.plugin._threads.threads import (
    counter_advance,
    counter_await,
    counter_init,
    now,
)
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy

from infinirt_core.plugin import SLOT_BYTES, CopyOp, FillOp, HostOp, KernelOp, Op, Step

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# What sharing costs: to wake the helpers, and for each piece that a thread claims.
WAKING_NS = cython.declare(cython.size_t, 10_000)
CLAIMING_NS = cython.declare(cython.size_t, 150)


def new_plan(crew: cython.size_t, steps: Sequence[Step], offsets: dict[Step, int]) -> int:
    """Lay steps out for the workers, and put the place of each step's slots in `offsets`."""
    sections = _sections(steps)
    plan: cython.pointer[Plan] = cython.cast(cython.pointer[Plan], zeroed(1, cython.sizeof(Plan)))
    try:
        plan.crew = cython.cast(cython.pointer[Crew], crew)
        counter_init(cython.address(plan.replays))
        slots = sum([_slot_count(step.op) for step in steps])
        edges = sum([len(step.after) for step in steps])
        plan.tasks = cython.cast(cython.pointer[Task], zeroed(len(steps), cython.sizeof(Task)))
        plan.sections = cython.cast(cython.pointer[Section], zeroed(len(sections), cython.sizeof(Section)))
        plan.slot_count = slots
        plan.slots = cython.cast(cython.p_ulonglong, zeroed(slots, SLOT_BYTES))
        plan.edges = cython.cast(
            cython.pointer[cython.pointer[Task]], zeroed(edges, cython.sizeof(cython.p_void))
        )
        plan.pieces = cython.cast(
            cython.pointer[Piece], zeroed(_lay_out(plan, sections, offsets), cython.sizeof(Piece))
        )
    except BaseException:
        free_plan(cython.cast(cython.size_t, plan))
        raise
    return cython.cast(cython.size_t, plan)


def stage_slots(address: cython.size_t) -> int:
    """Return a copy of the plan's slots. Each launch takes them as they are then, for its own replay."""
    plan: cython.pointer[Plan] = cython.cast(cython.pointer[Plan], address)
    plan.staged = cython.cast(cython.p_ulonglong, zeroed(plan.slot_count, SLOT_BYTES))
    memcpy(plan.staged, plan.slots, plan.slot_count * cython.sizeof(cython.ulonglong))
    return cython.cast(cython.size_t, plan.staged)


def free_plan(address: cython.size_t) -> None:
    plan: cython.pointer[Plan] = cython.cast(cython.pointer[Plan], address)
    free(plan.tasks)
    free(plan.sections)
    free(plan.slots)
    free(plan.staged)
    free(plan.edges)
    free(plan.pieces)
    free(plan)


def _sections(steps: Sequence[Step]) -> list[dict[Step, int]]:
    """Split at undeclared host functions, which may block, and give each step its depth in its section."""
    sections: list[dict[Step, int]] = [{}]
    for step in steps:
        if isinstance(step.op, HostOp) and not step.op.is_declared:
            sections += [{step: 0}, {}]
        else:
            depths = sections[-1]
            depths[step] = max([depths.get(earlier, -1) for earlier in step.after], default=-1) + 1
    return [section for section in sections if section]


def _slot_count(op: Op) -> int:
    return len(op.arguments) // SLOT_BYTES if isinstance(op, KernelOp) else 3


@cython.cfunc
def _lay_out(
    plan: cython.pointer[Plan], sections: list[dict[Step, int]], offsets: dict[Step, int]
) -> cython.size_t:
    """Fill the plan's arrays, and return the most pieces that its tasks can be cut into."""
    task: cython.pointer[Task] = plan.tasks
    slots: cython.p_ulonglong = plan.slots
    edge: cython.pointer[cython.pointer[Task]] = plan.edges
    pieces: cython.size_t = 0
    for depths in sections:
        section: cython.pointer[Section] = plan.sections + plan.section_count
        plan.section_count += 1
        section.tasks, section.count = task, len(depths)
        section.can_share = max(depths.values()) + 1 < len(depths)
        places: dict[Step, int] = {}
        for step in sorted(depths, key=depths.__getitem__):
            places[step] = len(places)
            task.slots, task.dependencies = slots, edge
            offsets[step] = slots - plan.slots
            _describe_op(task, step.op)
            for earlier in step.after:
                if earlier in places:
                    edge[0] = section.tasks + cython.cast(cython.size_t, places[earlier])
                    edge += 1
                    task.dependency_count += 1
            section.can_share = (section.can_share or task.units > 1) and plan.crew.size > 1
            pieces += most_pieces(plan.crew, task)
            slots += cython.cast(cython.size_t, _slot_count(step.op))
            task += 1
    return pieces


@cython.cfunc
def _describe_op(task: cython.pointer[Task], op: Op) -> cython.int:
    geometry = cython.declare(Geometry)
    if isinstance(op, KernelOp):
        arguments: bytes = op.arguments
        geometry = [*op.grid, *op.block, op.shared]
        memcpy(task.slots, cython.cast(cython.p_char, arguments), len(arguments))
        describe_launch(
            task, cython.cast(cython.pointer[Function], cython.cast(cython.size_t, op.kernel)), geometry
        )
    elif isinstance(op, CopyOp):
        describe_bytes(task, cython.address(COPY), op.dst, op.src, op.nbytes)
    elif isinstance(op, FillOp):
        describe_bytes(task, cython.address(FILL), op.dst, op.byte, op.nbytes)
    else:
        assert isinstance(op, HostOp)
        describe(task, cython.address(HOST), 1)
        task.slots[0], task.slots[1] = op.function, op.argument
    return 0


def replay(plan: cython.pointer[Plan], ticket: cython.size_t, staged: cython.p_ulonglong) -> cython.int:
    """Run the plan, after the `ticket` launches of it that were queued before this one."""
    status: cython.int = 0
    index: cython.size_t
    counter_await(cython.address(plan.replays), ticket, FOREVER)
    if plan.staged != cython.NULL:
        memcpy(plan.slots, staged, plan.slot_count * cython.sizeof(cython.ulonglong))
    for index in range(plan.section_count):
        status = _run_section(plan, plan.sections + index)
        if status:
            break
    counter_advance(cython.address(plan.replays))
    return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _run_section(plan: cython.pointer[Plan], section: cython.pointer[Section]) -> cython.int:
    status: cython.int
    index: cython.size_t
    if section.alone_below_ns or not section.can_share:
        start: cython.size_t = now() if section.can_share else 0
        status = run_alone(section.tasks, section.count)
        if start and now() - start > section.alone_below_ns:
            section.alone_below_ns = 0
        return status
    job = cython.declare(Job)
    end: cython.pointer[Piece] = plan.pieces
    for index in range(section.count):
        section.tasks[index].pieces = count_pieces(plan.crew, section.tasks + index)
        end = cut(section.tasks + index, end)
    job.pieces, job.piece_count = plan.pieces, end - plan.pieces
    status = run_shared(plan.crew, cython.address(job))
    _weigh(section, plan.crew.size, job.piece_count)
    return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _weigh(section: cython.pointer[Section], threads: cython.size_t, pieces: cython.size_t) -> cython.void:
    """Decide from the tasks' times whether sharing pays. Their `nanoseconds` become their earliest ends."""
    work: cython.size_t = 0
    longest_path: cython.size_t = 0
    index: cython.size_t
    edge: cython.size_t
    for index in range(section.count):
        task: cython.pointer[Task] = section.tasks + index
        start: cython.size_t = 0
        for edge in range(task.dependency_count):
            start = max(start, task.dependencies[edge].nanoseconds)
        work += task.nanoseconds
        task.nanoseconds = start + task.nanoseconds // min(task.pieces, threads)
        longest_path = max(longest_path, task.nanoseconds)
    if max(longest_path, work // threads) + CLAIMING_NS * pieces + WAKING_NS >= work:
        section.alone_below_ns = 2 * work + WAKING_NS

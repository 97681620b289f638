"""Turns a recording into what can be launched."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cython.cimports.libc.math import INFINITY

from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.work import ByteAccess, KernelWork, Work
from infinirt_core._graph.passes.pipeline import make_plan, plan_branches
from infinirt_core._graph.passes.plan import Plan, PlannedStep
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.arguments import PatchedProgram
from infinirt_core._graph.replay.program import EmulatedProgram, Program
from infinirt_core._graph.replay.trial import BRANCHED, CAPTURED, OPTIMISED, Trial
from infinirt_core.plugin.errors import Error, ResourceLimitError, UnsupportedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import touches_memory
    from infinirt_core._graph.passes.early_launch import block_count

# A graph that shrank by this factor, and whose nodes are small, needs no trial.
CLEAR_SHRINKAGE = cython.declare(cython.Py_ssize_t, 4)
# So many small kernels that start early, in one chain, need none either.
LONG_CHAIN = cython.declare(cython.Py_ssize_t, 8)
SMALL_NODE_BYTES = cython.declare(cython.size_t, 1 << 20)
FEW_BLOCKS = cython.declare(cython.size_t, 16)
# A graph of up to so many nodes is also timed with its branches alone.
FEW_NODES = cython.declare(cython.Py_ssize_t, 32)
# A segment of fewer nodes than this is launched sooner call by call than as a graph.
SHORTEST_SEGMENT = cython.declare(cython.Py_ssize_t, 3)
_CALL_KINDS = cython.declare(set, {"kernel", "copy", "fill", "host"})


class Lowering:
    def __init__(self, recording: Recording, arguments: Any, optimize: cython.bint) -> None:
        self.recording = recording
        self.context: Context = recording.context
        self.arguments = arguments
        self.plan: Plan | None = None
        self.trial: Trial | None = None
        self.lower(optimize)

    def lower(self, optimize: cython.bint) -> cython.int:
        recording: Recording = self.recording
        self.context.destroy_unused()
        if not (reason := _reason_to_emulate(recording)):
            try:
                return _lower_natively(self, optimize)
            except UnsupportedError as error:
                if recording.has_foreign_work or not recording.kinds <= _CALL_KINDS:
                    raise
                reason = f"{self.context.driver.name} declined it: {error}"
        self.plan = None
        self.program: Program = EmulatedProgram(recording.works, recording)
        self.verdict = f"replayed call by call: {reason}"
        return 0

    def optimise(self) -> cython.int:
        self.plan = make_plan(self.recording, True)
        if _changes_nothing(self.plan):
            self.program, self.verdict = self.as_captured(), "replayed as captured: no pass changed it"
            return 0
        self.program, self.verdict = self.build(self.plan), "replayed as optimised"
        if not _clearly_wins(self.plan) and "timing" in self.context.native:
            programs = {OPTIMISED: self.program, CAPTURED: self.as_captured()}
            if _may_gain_ungrouped(self.plan) and not _changes_nothing(plan := plan_branches(self.recording)):
                programs[BRANCHED] = self.build(plan)
            self.trial = Trial(programs)
            self.verdict = "its first launches will time it against the captured order"
        return 0

    def as_captured(self) -> Program:
        recording: Recording = self.recording
        if recording.native is not None and recording.can_replay_native:
            return _program(self.context, self.instantiate(recording.native), recording)
        # For calls in one line, a native capture is the sooner way to a graph, as no step is described.
        can_capture = "foreign_capture" in self.context.native and _is_only_calls(recording)
        if "graph_build" in self.context.driver.hooks and not (can_capture and recording.is_one_chain):
            return self.build(make_plan(recording, False))
        try:
            graph: Handle = self.capture_again()
        except ResourceLimitError:
            self.make_room()
            graph = self.capture_again()
        return _program(self.context, self.instantiate(graph), recording)

    def build(self, plan: Plan) -> Program:
        recording: Recording = self.recording
        driver, steps = self.context.driver, plan.to_steps()
        origin = 0 if recording.native is None else recording.native.value
        graph: Handle = self.context.handles.own("graph_destroy", driver.call("graph_build", steps, origin))
        executable: Handle = self.instantiate(graph)
        if plan.tables or plan.conditionals:
            self.context.transfer_queue.drain(INFINITY)
        if self.arguments is None:
            if driver.never_blocks:  # The CPU's graph holds all the steps, and destroying it costs nothing.
                del graph
                self.context.destroy_unused()
            return _program(self.context, executable, plan if plan.tables or plan.conditionals else recording)
        patches = driver.call("graph_patches", graph.value, executable.value)
        works = [recording.works[step.nodes[0]] for step in steps if step.patchable]
        return PatchedProgram(executable, (plan, graph, patches), self.arguments, works, patches)

    def capture_again(self) -> Handle:
        """Make a native graph by capturing the calls on a stream of its own."""
        context: Context = self.context
        work: Work
        stream: Handle = context.handles.stream(False)
        context.driver.usable()
        context.private_captures += 1
        previous: cython.size_t = context.driver.enter()  # A first try that failed would spoil the capture.
        try:
            try:
                context.driver.begin_capture(stream.value)
                for work in self.recording.works:
                    context.driver.has_room = True  # A call that is captured does not block.
                    work.issue(context.driver, stream.value)
            except BaseException:
                with suppress(Error):
                    context.handles.own("graph_destroy", context.driver.end_capture(stream.value))
                raise
            return context.handles.own("graph_destroy", context.driver.end_capture(stream.value))
        finally:
            context.driver.leave(previous)
            context.private_captures -= 1

    def instantiate(self, graph: Handle) -> Handle:
        try:
            executable: cython.size_t = self.context.driver.instantiate(graph.value)
        except ResourceLimitError:
            self.make_room()
            executable = self.context.driver.instantiate(graph.value)
        return self.context.handles.own("graph_exec_destroy", executable)

    def make_room(self) -> None:
        """Executables that were dropped still count against a limit while their replays are queued."""
        self.context.collect()
        while self.context.await_any():
            self.context.collect()


@cython.cfunc
def _lower_natively(lowering: Lowering, optimize: cython.bint) -> cython.int:
    obstacle = lowering.recording.unreadable_reason or ("" if optimize else "optimize=False")
    if not obstacle and "graph_branches" not in lowering.context.native:
        obstacle = lowering.context.capabilities["graph_branches"].reason
    if not obstacle:
        return lowering.optimise()
    lowering.program, lowering.verdict = lowering.as_captured(), f"replayed as captured: {obstacle}"
    return 0


@cython.cfunc
def _program(context: Context, executable: Handle, keep: object) -> Program:
    program: Program = Program(executable, keep)
    if not context.driver.calls.orders_replays:
        program.number = 0
    return program


@cython.cfunc
def _is_only_calls(recording: Recording) -> cython.bint:
    return not recording.param_names and recording.kinds <= _CALL_KINDS


@cython.cfunc
def _reason_to_emulate(recording: Recording) -> str:
    context: Context = recording.context
    if not recording.locks and len(recording.works) < SHORTEST_SEGMENT and _is_only_calls(recording):
        return "it is short"
    lacking = None
    if "graph" not in context.native:
        lacking = "graph"
    elif "host" in recording.kinds and "host_functions" not in context.native:
        lacking = "host_functions"
    elif "fill" in recording.kinds and "fill" not in context.native and "graph_build" in context.driver.hooks:
        lacking = "fill"  # A native capture, though, sees the copies of an emulated fill.
    return "" if lacking is None else context.capabilities[lacking].reason


@cython.cfunc
def _changes_nothing(plan: Plan) -> cython.bint:
    step: PlannedStep
    earlier: PlannedStep
    if len(plan.steps) != len(plan.works) or plan.conditionals:
        return False
    for step in plan.steps:
        captured: tuple[Any, ...] = plan.recording.after[step.first]
        if step.op is not None or step.variant or step.early or len(step.after) != len(captured):
            return False
        if step.after and {earlier.first for earlier in step.after} != set(captured):
            return False
    return True


@cython.cfunc
def _may_gain_ungrouped(plan: Plan) -> cython.bint:
    """A grouped step waits for all that its nodes do, which can cost a small graph more than it saves."""
    return len(plan.steps) < len(plan.works) <= FEW_NODES and plan.recording.kinds <= _CALL_KINDS


@cython.cfunc
def _clearly_wins(plan: Plan) -> cython.bint:
    step: PlannedStep
    work: Work
    access: ByteAccess
    if len(plan.steps) * CLEAR_SHRINKAGE > len(plan.works):
        # Kernels that start early can lose only by taking the room of those before them.
        for step in plan.steps[1:]:
            if not (step.early and step.kernel and block_count(plan, step) <= FEW_BLOCKS):
                return False
            work = plan.works[step.first]
            if type(work) is KernelWork and cython.cast(KernelWork, work).launch.shared:
                return False
        return len(plan.steps) > LONG_CHAIN
    touched: cython.size_t = 0
    for work in plan.works:
        for access in work.accesses:
            touched += access.below + access.above if touches_memory(access) else 0
    return touched <= SMALL_NODE_BYTES * len(plan.works)

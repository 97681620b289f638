"""Replaces the captured order with the order that the nodes' reads and writes need.

A node whose effects are not all known is a barrier: it stays after all that came before it, and before all
that came after. Where streams fork around one, the whole forked part stays as captured, since the work on one
stream may be waiting for another's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core._graph.passes.history import History
from infinirt_core._graph.passes.plan import Plan, PlannedStep
from infinirt_core._graph.recording import Recording
from infinirt_core._memory.allocation import Allocation

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graph.passes.plan import new_step
    from infinirt_core._graph.recording import join_points

NAME = "true dependencies"

LINKS_SHOWN = cython.declare(cython.int, 3)
FOLLOWED = cython.declare(cython.Py_ssize_t, -1)


def run(plan: Plan) -> cython.int:
    recording: Recording = plan.recording
    history: History = History(recording.works)
    step: PlannedStep
    index: cython.Py_ssize_t = 0
    # The first node after the latest barrier.
    free_from: cython.Py_ssize_t = 0
    for start, end in [*_barriers(plan), (len(recording.works), len(recording.works))]:
        last_barrier = (plan.steps[-1],) if plan.steps else ()
        for index in range(free_from, start):
            plan.steps.append(step := new_step(index, recording.works[index], ()))
            step.after = history.add(step, recording.works[index], free_from) or last_barrier
        if start < end:
            _keep_as_captured(plan, start, end, _ends(plan.steps[free_from:]) or last_barrier)
        free_from = end
    plan.renumber()
    plan.note(NAME, f"the longest chain has {plan.height} of the {len(plan.steps)} nodes")
    return _note_longest_chain(plan)


@cython.cfunc
def _barriers(plan: Plan) -> list[Any]:
    """The runs of nodes that keep their places, each as its first index and the one after its last."""
    recording: Recording = plan.recording
    runs: list[Any] = []
    is_join: bytearray | None = None
    index: cython.Py_ssize_t
    end: cython.Py_ssize_t = 0
    for index in range(len(recording.works)):
        reason = _reason_to_stay(recording.works[index])
        if reason is None and recording.fixed is not None and index in recording.fixed:
            reason = "it is of an executable made with optimize=False"
        if reason is None:
            continue
        plan.blocked(NAME, index, f"keeps its place: {reason}")
        if index >= end:
            is_join = join_points(recording.after) if is_join is None else is_join
            end = is_join.find(1, index) + 1 or len(recording.works)
            runs.append((is_join.rfind(1, 0, index) + 1, end))
    return runs


@cython.cfunc
def _reason_to_stay(work: Work) -> Any:
    access: ByteAccess
    if work.opaque:
        return work.opaque
    for access in work.accesses:
        if type(access.owner) is Allocation and cython.cast(Allocation, access.owner).is_watched:
            return "it uses host memory, shared memory or a module's variable, which others may be watching"
    return None


@cython.cfunc
def _ends(steps: list[Any]) -> tuple[Any, ...]:
    """Those of the steps that none of the others follows."""
    step: PlannedStep
    earlier: PlannedStep
    for step in steps:
        step.scratch = 0
        for earlier in step.after:
            earlier.scratch = FOLLOWED
    return tuple([step for step in steps if step.scratch != FOLLOWED])


@cython.cfunc
def _keep_as_captured(
    plan: Plan, start: cython.Py_ssize_t, end: cython.Py_ssize_t, entry: tuple[Any, ...]
) -> cython.int:
    recording: Recording = plan.recording
    index: cython.Py_ssize_t
    earlier: cython.Py_ssize_t
    for index in range(start, end):
        after = tuple([plan.steps[earlier] for earlier in recording.after[index] if earlier >= start])
        step: PlannedStep = new_step(index, recording.works[index], after or entry)
        step.is_fixed = end - start > 1 or (recording.fixed is not None and index in recording.fixed)
        plan.steps.append(step)
    return 0


@cython.cfunc
def _note_longest_chain(plan: Plan) -> cython.int:
    later: PlannedStep | None = _at_depth(plan.steps, plan.height - 1)
    for _ in range(LINKS_SHOWN):
        if later is None or (earlier := _at_depth(later.after, later.depth - 1)) is None:
            break
        plan.blocked(NAME, later.first, earlier.first)
        later = earlier
    return 0


@cython.cfunc
def _at_depth(steps: Sequence[PlannedStep], depth: cython.Py_ssize_t) -> PlannedStep | None:
    step: PlannedStep
    for step in steps:
        if step.depth == depth:
            return step
    return None

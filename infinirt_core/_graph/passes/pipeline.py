"""Runs the passes in their order, and words what they have to say."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from infinirt_core._engine.work import READ, WRITE, Work
from infinirt_core._graph.control import ConditionalWork
from infinirt_core._graph.nodes import describe
from infinirt_core._graph.passes import (
    dependencies,
    early_launch,
    fuse_copies,
    merge_launches,
    prune,
    queue_roots,
)
from infinirt_core._graph.passes.plan import Plan
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.ops import ConditionalOp


def make_plan(recording: Recording, optimize: bool) -> Plan:
    plan, driver = Plan(recording), recording.context.driver
    if "conditional" in recording.kinds:
        _plan_bodies(plan, optimize)
    if not optimize:
        plan.link_as_captured()
        return plan
    dependencies.run(plan)
    _run_if_able(plan, fuse_copies)
    _run_if_able(plan, merge_launches)
    if "foreign" in recording.kinds:
        queue_roots.run(plan)
    prune.run(plan)
    for extra in driver.call("graph_passes") if "graph_passes" in driver.hooks else ():
        plan.run_plugin_pass(extra)
    _run_if_able(plan, early_launch)
    plan.upload_tables()
    return plan


def plan_branches(recording: Recording) -> Plan:
    """The true dependencies and no other change, for a recording of plain calls."""
    plan = Plan(recording)
    dependencies.run(plan)
    prune.run(plan)
    return plan


def _plan_bodies(plan: Plan, optimize: bool) -> None:
    for index, work in enumerate(plan.works):
        if isinstance(work, ConditionalWork):
            body = make_plan(work.body, optimize and index not in (plan.recording.fixed or ()))
            op = ConditionalOp(work.flag._address, work.flag.nbytes, work.loops, body.to_steps())
            plan.conditionals[index] = op, body


def _run_if_able(plan: Plan, optional: Any) -> None:
    if optional.CAPABILITY in plan.context.native:
        optional.run(plan)
    else:
        reason = plan.context.capabilities[optional.CAPABILITY].reason
        plan.notes[optional.NAME] = [f"not used on {plan.context.driver.name}: {reason}", [], 0]


def explain(plan: Plan) -> Iterator[str]:
    recording, works = plan.recording, plan.works
    for name, (text, blockers, more) in plan.notes.items():
        yield f"{name}: {text}"
        for index, reason in blockers:
            if isinstance(reason, str):
                yield f"    {describe(recording, index)} {reason}"
            elif conflict := hazard(works[reason], works[index]):
                later, earlier = describe(recording, index), describe(recording, reason)
                yield f"    {later} waits for {earlier}: {conflict}"
        if more:
            yield f"    and {more} more nodes"


def hazard(earlier: Work, later: Work) -> str:
    """Why one node must follow another, as far as their declared accesses say."""
    for first, second in product(earlier.accesses, later.accesses):
        is_same = first.symbol is not None and first.symbol == second.symbol
        overlaps = (
            first.is_in_memory and second.is_in_memory and first.low < second.high and second.low < first.high
        )
        if (is_same or overlaps) and (first.mode | second.mode) & WRITE:
            if is_same and first.owner is not None:
                return "both may use their module's global variables"
            if not first.mode & WRITE:
                return "write after read"
            return "read after write" if second.mode & READ else "write after write"
    return ""

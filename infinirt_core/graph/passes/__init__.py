"""The optimiser. Each pass changes only the time that a replay takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from infinirt_core.graph.passes import dependencies, early_launch, fuse_copies, merge_launches, prune
from infinirt_core.graph.plan import Plan

if TYPE_CHECKING:
    from infinirt_core.graph.nodes import Recording


class _OptionalPass(Protocol):
    NAME: str
    CAPABILITY: str

    def run(self, plan: Plan) -> None: ...


def make_plan(recording: Recording) -> Plan:
    plan = Plan(recording)
    driver = recording.driver
    dependencies.run(plan)
    _run_if_able(plan, fuse_copies)
    _run_if_able(plan, merge_launches)
    prune.run(plan)
    for extra in driver.call("graph_passes") if "graph_passes" in driver.hooks else ():
        plan.steps, text = extra.run(plan.steps)
        plan.reordered()
        plan.note(extra.name, text)
    _run_if_able(plan, early_launch)
    plan.upload_tables()
    return plan


def _run_if_able(plan: Plan, optional: _OptionalPass) -> None:
    capability = plan.driver.device.capabilities[optional.CAPABILITY]
    if capability:
        optional.run(plan)
    else:
        plan.note(optional.NAME, f"not used on {plan.driver.name}: {capability.reason}")

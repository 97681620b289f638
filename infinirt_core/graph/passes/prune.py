"""Drops most edges that other edges imply, in time proportional to the number of edges."""

from __future__ import annotations

from infinirt_core.graph.plan import Plan
from infinirt_core.plugin.ops import Step


def run(plan: Plan) -> None:
    order = {step: place for place, step in enumerate(plan.steps)}
    # The steps are laid out in chains. Of a step's predecessors on one chain, the last implies the rest.
    chain_of: dict[Step, int] = {}
    ends: set[Step] = set()
    for step in plan.steps:
        if len(step.after) > 1:
            last = {chain_of[earlier]: earlier for earlier in sorted(step.after, key=order.__getitem__)}
            for earlier in tuple(last.values()):
                for implied in earlier.after[:4]:
                    if order[last.get(chain_of[implied], step)] <= order[implied]:
                        del last[chain_of[implied]]
            step.after = sorted(last.values(), key=order.__getitem__, reverse=True)
        extended = next((earlier for earlier in step.after if earlier in ends), None)
        chain_of[step] = order[step] if extended is None else chain_of[extended]
        ends.discard(extended)
        ends.add(step)

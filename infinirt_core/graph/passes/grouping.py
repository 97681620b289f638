"""Combines independent steps. Steps of one depth can be combined without making a cycle."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from infinirt_core.graph.plan import Plan
from infinirt_core.plugin.ops import Step


def combine_independent(
    plan: Plan, key: Callable[[Step], Hashable | None], combine: Callable[[list[Step]], Step | None]
) -> list[Step]:
    """Replace each group of steps of one depth and key by the step that `combine` makes, if it makes one.

    Return the new steps.
    """
    if plan.is_one_chain():
        return []
    keys = {step: found for step in plan.steps if (found := key(step)) is not None}
    if len(keys) < 2:
        return []
    depth = plan.depths()
    groups: dict[Hashable, list[Step]] = {}
    for step, found in keys.items():
        groups.setdefault((depth[step], found), []).append(step)
    replaced: dict[Step, Step] = {}
    for group in groups.values():
        if len(group) > 1 and (combined := combine(group)) is not None:
            for step in group:
                combined.after += step.after
                combined.nodes += step.nodes
                replaced[step] = combined
    if replaced:
        plan.reordered()
        in_order = sorted(plan.steps, key=depth.__getitem__)
        plan.steps = list(dict.fromkeys([replaced.get(step, step) for step in in_order]))
        for step in plan.steps:
            step.after = list(dict.fromkeys([replaced.get(earlier, earlier) for earlier in step.after]))
    return list(dict.fromkeys(replaced.values()))

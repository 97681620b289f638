"""Combines independent steps. Steps of one depth can be combined without making a cycle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._graph.passes.plan import Plan, PlannedStep

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython


class Combiner:
    """A subclass says which steps go together, and what replaces them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.node_count = self.step_count = 0
        self.smallest_group = 2

    def key(self, step: PlannedStep) -> object:
        """What the steps of a group have in common, or None for a step that stays alone."""
        return None

    def divide(self, group: list[Any]) -> list[Any]:
        return [group]

    def combine(self, group: list[Any]) -> PlannedStep | None:
        """A step with no edges that does the work of them all, if there can be one."""
        return None

    def run(self) -> cython.int:
        plan: Plan = self.plan
        step: PlannedStep
        earlier: PlannedStep
        if plan.height == len(plan.steps) and self.smallest_group > 1:
            return 0
        groups: dict[object, list[PlannedStep]] = {}
        for step in plan.steps:
            if not step.is_fixed and (key := self.key(step)) is not None:
                groups.setdefault((step.depth, key), []).append(step)
        replacements: list[Any] = plan.steps[:]
        for whole in groups.values():
            for group in self.divide(whole):
                is_enough: cython.bint = len(group) >= self.smallest_group
                combined: PlannedStep | None = self.combine(group) if is_enough else None
                if combined is not None:
                    _stand_for(combined, group, replacements)
                    self.node_count, self.step_count = self.node_count + len(group), self.step_count + 1
        if self.step_count:
            by_depth: list[Any] = [[] for _ in range(plan.height)]
            for step in dict.fromkeys(replacements):
                step.after = tuple(dict.fromkeys([replacements[earlier.place] for earlier in step.after]))
                by_depth[step.depth].append(step)
            plan.steps = [step for steps in by_depth for step in steps]
            plan.renumber()
        return 0


@cython.cfunc
def _stand_for(combined: PlannedStep, group: list[Any], replacements: list[Any]) -> cython.int:
    step: PlannedStep = group[0]
    combined.first, combined.depth, combined.nodes = step.first, step.depth, []
    after: list[Any] = []
    for step in group:
        after += step.after
        combined.nodes.append(step.first)
        replacements[step.place] = combined
    combined.after = tuple(after)
    return 0

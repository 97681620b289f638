"""Lets a kernel start while the one before it finishes (programmatic dependent launch).

Both are replaced by variants that wait by themselves, before they first touch memory. A kernel whose
author placed the wait later keeps it there only if what it reads before is written nowhere in the graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

from infinirt_core.graph.footprint import Footprint
from infinirt_core.graph.plan import Plan
from infinirt_core.plugin.ops import KernelOp, Step, Wait
from infinirt_core.plugin.records import KernelVariant

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

NAME = "early launch"
CAPABILITY = "early_launch"


def run(plan: Plan) -> None:
    chooser, nodes = _Chooser(plan), plan.nodes
    for chain in _chains(plan):
        after_unknown_writes = False
        variants = []
        for step in chain:
            after_unknown_writes = after_unknown_writes or bool(nodes[step.nodes[0]].work.opaque)
            variants.append(chooser.choose(step, after_unknown_writes))
        for place in range(1, len(chain)):
            chain[place].early = bool(variants[place - 1] and variants[place])
        for step, variant in zip(chain, variants, strict=True):
            if variant is not None and isinstance(step.op, KernelOp):
                op = step.op
                step.op = KernelOp(variant.handle, op.grid, op.block, op.shared, op.arguments)
    count = sum(step.early for step in plan.steps)
    text = f"{count} kernels start early, and {chooser.placed} wait where their authors placed the wait"
    plan.note(NAME, text, chooser.blockers)


def _chains(plan: Plan) -> Iterator[list[Step]]:
    """Runs of our own kernels with nothing beside them. A waiting kernel would take a branch's place."""
    depth = plan.depths()
    width = Counter(depth.values())
    chain: list[Step] = []
    for step in plan.steps:
        if width[depth[step]] > 1 or not _is_ours(plan, step):
            continue
        if len(step.after) == 1 and chain and step.after[0] is chain[-1]:
            chain.append(step)
            continue
        if len(chain) > 1:
            yield chain
        chain = [step]
    if len(chain) > 1:
        yield chain


@cython.cfunc
def _is_ours(plan: Plan, step: Step) -> bool:
    """Whether it is a kernel whose accesses we know. A plugin's pass may have changed it."""
    if step in plan.kernels:
        return True
    return (
        isinstance(step.op, KernelOp)
        and len(step.nodes) == 1
        and step.op is plan.nodes[step.nodes[0]].work.op
    )


class _Chooser:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._with_no_placed_wait: dict[object, KernelVariant] = {}
        self.placed = 0
        self.blockers: list[tuple[int, str]] = []

    def choose(self, step: Step, after_unknown_writes: bool) -> KernelVariant | None:
        assert isinstance(step.op, KernelOp)
        kernel, merged = self._plan.kernels.get(step) or (step.op.kernel, False)
        if (known := self._with_no_placed_wait.get((kernel, merged, step.op.block))) is not None:
            return known
        variant = placed = self._plan.variant(kernel, merged, Wait.AS_PLACED)
        if not isinstance(variant, str):
            race = (
                "work of unknown reach runs before it" if after_unknown_writes else self._race(step, variant)
            )
            if not race and prod(step.op.block) <= variant.max_threads:
                self.placed += 1
                return variant
            self.blockers.append((step.nodes[0], f"waits at its entry: {race or 'it needs more registers'}"))
        variant = self._plan.variant(kernel, merged, Wait.AT_ENTRY)
        if not isinstance(variant, str) and prod(step.op.block) <= variant.max_threads:
            if isinstance(placed, str):
                self._with_no_placed_wait[kernel, merged, step.op.block] = variant
            return variant
        reason = variant if isinstance(variant, str) else "it would need more registers"
        self.blockers.append((step.nodes[0], f"cannot start early: {reason}"))
        return None

    def _race(self, step: Step, variant: KernelVariant) -> str:
        for index in step.nodes:
            for touch in self._plan.nodes[index].work.touches:
                if touch.param in variant.early_params and self._footprint.is_written(touch.low, touch.high):
                    return f"it reads argument {touch.param} before its wait, and the graph writes that"
        return ""

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(touch for node in self._plan.nodes for touch in node.work.touches)

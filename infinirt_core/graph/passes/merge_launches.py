"""Turns independent launches of one kernel into one launch, with a layer of blocks for each."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from infinirt_core.graph.passes.grouping import combine_independent
from infinirt_core.graph.plan import Plan
from infinirt_core.plugin.ops import KernelOp, Step, Wait

NAME = "merged launches"
CAPABILITY = "merged_launches"

_MAX_LAYERS = 65535
# A launch with more threads than this fills a device by itself.
_MAX_THREADS = 1 << 18


def run(plan: Plan) -> None:
    blockers: list[tuple[int, str]] = []

    def key(step: Step) -> Hashable | None:
        op = step.op
        if not isinstance(op, KernelOp) or step.patchable or step in plan.kernels:
            return None
        work = plan.work(step)
        if work.kernel is None or work.opaque:
            return None
        return op.kernel, op.grid, op.block, op.shared, step.nodes[0] // _MAX_LAYERS

    def merge(group: list[Step]) -> Step | None:
        merged = _merge(plan, [step.op for step in group if isinstance(step.op, KernelOp)])
        if isinstance(merged, Step):
            return merged
        blockers.append((group[0].nodes[0], f"is not merged with {len(group) - 1} like it: {merged}"))
        return None

    merged = combine_independent(plan, key, merge)
    count = sum(len(step.nodes) for step in merged)
    plan.note(NAME, f"{count} launches became {len(merged)}", blockers)


def _merge(plan: Plan, ops: list[KernelOp]) -> Step | str:
    first = ops[0]
    if first.grid[2] != 1:
        return "its grid has three dimensions"
    if prod(first.grid) * prod(first.block) > _MAX_THREADS:
        return "it fills the device by itself"
    variant = plan.variant(first.kernel, True, Wait.NEVER)
    if isinstance(variant, str):
        return variant
    if prod(first.block) > variant.max_threads:
        return "its merged form needs more registers than such a block has"
    table = plan.add_table(b"".join([op.arguments for op in ops]))
    step = Step(KernelOp(variant.handle, (*first.grid[:2], len(ops)), first.block, first.shared, table))
    plan.kernels[step] = first.kernel, True
    return step

"""Turns independent device copies and fills into one kernel over a table."""

from __future__ import annotations

from array import array

from infinirt_core.graph.passes.grouping import combine_independent
from infinirt_core.graph.plan import Plan
from infinirt_core.plugin.ops import CopyOp, FillOp, KernelOp, Step
from infinirt_core.plugin.records import MemcpyKind

NAME = "fused copies"
CAPABILITY = "fused_copies"

_THREADS = 256
_SMALLEST_CHUNK = 16 << 10
# Large copies are cut into larger chunks, so that the table stays small beside the list of nodes.
_CHUNKS = 4096
_CHUNKS_PER_NODE = 4


def run(plan: Plan) -> None:
    fused = combine_independent(plan, lambda step: _row(step) and True, lambda group: _fuse(plan, group))
    count = sum(len(step.nodes) for step in fused)
    alone = [
        (step.nodes[0], "has no independent copy or fill beside it" if _row(step) else "moves host memory")
        for step in plan.steps
        if isinstance(step.op, (CopyOp, FillOp))
    ]
    plan.note(NAME, f"{count} copies and fills became {len(fused)} kernel(s)", alone)


def _row(step: Step) -> tuple[int, int, int, int] | None:
    op = step.op
    if isinstance(op, FillOp):
        return op.dst, 0, op.nbytes, op.byte
    if isinstance(op, CopyOp) and op.direction is MemcpyKind.DEVICE_TO_DEVICE:
        return op.dst, op.src, op.nbytes, 0
    return None


def _fuse(plan: Plan, group: list[Step]) -> Step:
    rows = [row for step in group if (row := _row(step))]
    share = sum(row[2] for row in rows) // max(_CHUNKS, _CHUNKS_PER_NODE * len(rows))
    chunk = max(share // _SMALLEST_CHUNK, 1) * _SMALLEST_CHUNK
    table = array("Q")
    for dst, src, nbytes, byte in rows:
        for offset in range(0, nbytes, chunk):
            table.extend((dst + offset, src and src + offset, min(chunk, nbytes - offset), byte))
    kernel = plan.driver.call("batch_kernel")
    step = Step(
        KernelOp(kernel, (len(table) // 4, 1, 1), (_THREADS, 1, 1), 0, plan.add_table(table.tobytes()))
    )
    plan.kernels[step] = kernel, False
    return step

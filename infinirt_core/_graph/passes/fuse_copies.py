"""Turns independent device copies and fills into one kernel over a table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.work import ByteAccess, CopyWork, FillWork, Work
from infinirt_core._graph.passes.grouping import Combiner
from infinirt_core._graph.passes.plan import Plan, PlannedStep
from infinirt_core.plugin.ops import KernelOp
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import access_address

NAME = "fused copies"
CAPABILITY = "fused_copies"

_THREADS = 256
DEVICE_TO_DEVICE = cython.declare(cython.int, MemcpyKind.DEVICE_TO_DEVICE)
SMALLEST_CHUNK = cython.declare(cython.size_t, 16 << 10)
# Large copies are cut into larger chunks, so that the table stays small beside the list of nodes.
CHUNKS = cython.declare(cython.size_t, 4096)
CHUNKS_PER_NODE = cython.declare(cython.size_t, 4)
ROW_BYTES = cython.declare(cython.size_t, 32)


def run(plan: Plan) -> cython.int:
    step: PlannedStep
    fuser: _Fuser = _Fuser(plan)
    # Libraries scatter small fills among their kernels, and one such node slows a branched graph.
    if "foreign" in plan.recording.kinds and plan.height < len(plan.steps):
        fuser.smallest_group = 1
    if "copy" in plan.recording.kinds or "fill" in plan.recording.kinds:
        fuser.run()
        for step in plan.steps:
            if step.op is None and type(plan.works[step.first]) in (CopyWork, FillWork):
                is_on_device = fuser.key(step) is not None
                reason = "has no independent copy or fill beside it" if is_on_device else "moves host memory"
                plan.blocked(NAME, step.first, reason)
    return plan.note(NAME, f"{fuser.node_count} copies and fills became {fuser.step_count} kernel(s)")


@cython.final
@cython.cclass
class _Fuser(Combiner):
    @cython.cfunc
    def key(self, step: PlannedStep) -> object:
        work = self.plan.works[step.first]
        is_copy = type(work) is CopyWork and cython.cast(CopyWork, work).direction == DEVICE_TO_DEVICE
        return True if is_copy or type(work) is FillWork else None

    @cython.cfunc
    @cython.cdivision(True)
    def combine(self, group: list[Any]) -> PlannedStep | None:
        step: PlannedStep
        work: Work
        dst: ByteAccess
        works = [self.plan.works[step.first] for step in group]
        total: cython.size_t = 0
        for work in works:
            total += cython.cast(ByteAccess, work.accesses[0]).above
        share: cython.size_t = total // max(CHUNKS, CHUNKS_PER_NODE * len(works))
        chunk: cython.size_t = max(share - share % SMALLEST_CHUNK, SMALLEST_CHUNK)
        table = bytearray(ROW_BYTES * (total // chunk + len(works)))
        rows: cython.p_ulonglong = cython.cast(cython.p_ulonglong, cython.cast(cython.p_char, table))
        count: cython.size_t = 0
        for work in works:
            dst, is_fill = work.accesses[0], type(work) is FillWork
            offset: cython.size_t = 0
            while offset < dst.above:
                rows[4 * count] = access_address(dst) + offset
                rows[4 * count + 1] = 0 if is_fill else access_address(work.accesses[1]) + offset
                rows[4 * count + 2] = min(chunk, dst.above - offset)
                rows[4 * count + 3] = cython.cast(FillWork, work).byte if is_fill else 0
                count, offset = count + 1, offset + chunk
        fused: PlannedStep = PlannedStep.__new__(PlannedStep)
        fused.kernel = self.plan.context.builtin_kernel("batch_kernel")
        arguments = self.plan.add_table(table[: ROW_BYTES * count])
        fused.op = KernelOp(fused.kernel, (count, 1, 1), (_THREADS, 1, 1), 0, arguments)
        return fused

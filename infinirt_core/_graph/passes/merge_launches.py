"""Turns independent launches of one kernel into one launch, with a layer of blocks for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import Launch, Slots, has_attributes

from infinirt_core._engine.work import KernelWork
from infinirt_core._graph.passes.grouping import Combiner
from infinirt_core._graph.passes.plan import Plan, PlannedStep
from infinirt_core.plugin.ops import KernelOp, Wait

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import block_threads, grid_blocks

NAME = "merged launches"
CAPABILITY = "merged_launches"

MAX_LAYERS = cython.declare(cython.Py_ssize_t, 65535)
# A launch with more threads than this fills a device by itself.
DEVICE_THREADS = cython.declare(cython.size_t, 1 << 18)


def run(plan: Plan) -> cython.int:
    merger: _Merger = _Merger(plan)
    merger.run()
    return plan.note(NAME, f"{merger.node_count} launches became {merger.step_count}")


@cython.final
@cython.cclass
class _Merger(Combiner):
    @cython.cfunc
    def key(self, step: PlannedStep) -> object:
        if step.op is not None or not step.kernel:
            return None
        work: KernelWork = self.plan.works[step.first]
        if work.kernel is None or work.opaque or work.params or has_attributes(cython.address(work.launch)):
            return None
        start: cython.p_char = cython.cast(cython.p_char, cython.address(work.launch))
        geometry = start[: cython.cast(cython.p_char, cython.address(work.launch.count)) - start]
        return geometry if step.first < MAX_LAYERS else (geometry, step.first // MAX_LAYERS)

    @cython.cfunc
    def divide(self, group: list[Any]) -> list[Any]:
        """Two halves that each fill the device twice hide each other's start and end.

        A step goes where the step before it went, so that independent chains stay independent.
        """
        step: PlannedStep = group[0]
        if len(group) < 4 or len(group) * _threads(self.plan.works[step.first]) < 4 * DEVICE_THREADS:
            return [group]
        by_half: list[Any] = [[], [], []]
        for step in group:
            by_half[cython.cast(PlannedStep, step.after[0]).half if step.after else 0].append(step)
        in_order = by_half[1] + by_half[0] + by_half[2]
        halves = [in_order[: len(group) // 2], in_order[len(group) // 2 :]]
        for number in range(2):
            for step in halves[number]:
                step.half = number + 1
        return halves

    @cython.cfunc
    def combine(self, group: list[Any]) -> PlannedStep | None:
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        step: PlannedStep = group[0]
        work: KernelWork = self.plan.works[step.first]
        # Past twice what a device holds, starting blocks is the cost. Each then runs two of the launches.
        rows: cython.int = (
            2 if len(group) % 2 == 0 and len(group) * _threads(work) >= 2 * DEVICE_THREADS else 1
        )
        variant = self.variant_for(step, work, rows)
        if type(variant) is str:
            self.plan.blocked(NAME, step.first, f"is not merged with {len(group) - 1} like it: {variant}")
            return None
        table = bytearray()
        for step in group:
            cython.cast(KernelWork, self.plan.works[step.first]).resolve(cython.address(launch), slots)
            table += cython.cast(cython.p_char, slots)[: len(work.arguments)]
        merged: PlannedStep = PlannedStep.__new__(PlannedStep)
        merged.kernel, merged.rows = work.launch.kernel, variant.rows
        grid = work.launch.grid[0], work.launch.grid[1], len(group) // merged.rows
        block = work.launch.block[0], work.launch.block[1], work.launch.block[2]
        merged.op = KernelOp(variant.handle, grid, block, work.launch.shared, self.plan.add_table(table))
        return merged

    @cython.cfunc
    def variant_for(self, step: PlannedStep, work: KernelWork, rows: cython.int) -> Any:
        if work.launch.grid[2] != 1:
            return "its grid has three dimensions"
        if _threads(work) > DEVICE_THREADS:
            return "it fills the device by itself"
        variant = self.plan.variant(step, rows, Wait.NEVER, False)
        if type(variant) is not str and block_threads(work) > variant.max_threads:
            return "its merged form needs more registers than such a block has"
        return variant


@cython.cfunc
@cython.exceptval(check=False)
def _threads(work: KernelWork) -> cython.size_t:
    return grid_blocks(work) * block_threads(work)

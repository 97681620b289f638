"""Lets a kernel start while the one before it finishes (programmatic dependent launch).

Both are replaced by variants that wait by themselves, before they first touch memory. A kernel whose
author placed the wait later keeps it there only if no earlier node writes what it reads before. Another
library's kernel has no variant, and starts early if it is known to wait as it is.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import has_attributes

from infinirt_core._engine.work import ByteAccess, KernelWork, Work
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graph.passes.plan import Plan, PlannedStep
from infinirt_core._memory.allocation import Allocation
from infinirt_core.plugin.ops import Wait

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import GRID_X, WRITE, block_threads, grid_blocks

NAME = "early launch"
CAPABILITY = "early_launch"

# Signalling the next kernel costs each block some time. A grid of more blocks than this does not signal, and
# the next kernel starts as its last block ends.
SIGNALLING_BLOCKS = cython.declare(cython.size_t, 1000)


def run(plan: Plan) -> cython.int:
    chooser: _Chooser = _Chooser(plan)
    count: cython.Py_ssize_t = 0
    step: PlannedStep
    for chain in _chains(plan):
        follows_unknown_writes: cython.bint = False
        follows_a_variant: cython.bint = False
        for step in cython.cast(list, chain) if len(chain) > 1 else []:
            follows_unknown_writes = follows_unknown_writes or bool(
                cython.cast(Work, plan.works[step.first]).opaque
            )
            step.variant = chooser.choose(step, follows_unknown_writes)
            step.early = follows_a_variant and step.variant != 0
            follows_a_variant = step.variant != 0
            count += step.early
    if "foreign" in plan.recording.kinds:
        count += _start_foreign_kernels(plan, chooser)
    text = f"{count} kernels start early, and {chooser.placed} wait where their authors placed the wait"
    return plan.note(NAME, text)


@cython.cfunc
def _start_foreign_kernels(plan: Plan, chooser: _Chooser) -> cython.Py_ssize_t:
    """`scratch` says whether work of unknown reach may still be running when a step starts."""
    step: PlannedStep
    earlier: PlannedStep
    count: cython.Py_ssize_t = 0
    for step in plan.steps:
        step.scratch = False
        if len(step.after) != 1 or plan.kind_of(earlier := step.after[0]) != "foreign":
            continue
        step.scratch = earlier.scratch or bool(cython.cast(Work, plan.works[earlier.first]).opaque)
        reads = None if step.is_fixed else getattr(plan.works[step.first], "early_reads", None)
        if reads is None:
            continue
        if reads and (step.scratch or any([chooser.is_written_before(step.first, each) for each in reads])):
            plan.blocked(
                NAME, step.first, "cannot start early: an earlier node may write what it reads first"
            )
            step.scratch = False
        else:
            step.early = True
            chooser.placed += bool(reads)
            count += 1
    return count


@cython.cfunc
def _chains(plan: Plan) -> list[Any]:
    """Runs of our own kernels. One that signals has none beside it, whose room its follower would take."""
    step: PlannedStep
    widths: list[int] = [0] * plan.height
    for step in plan.steps:
        widths[step.depth] += 1
        step.scratch = -1  # The chain that it is the end of.
    chains: list[Any] = []
    for step in plan.steps:
        if step.is_fixed or not step.kernel or not _has_plain_geometry(plan.works[step.first]):
            continue
        if widths[step.depth] > 1 and block_count(plan, step) <= SIGNALLING_BLOCKS:
            continue
        earlier: PlannedStep | None = step.after[0] if len(step.after) == 1 else None
        if earlier is not None and earlier.scratch >= 0:
            step.scratch, earlier.scratch = earlier.scratch, -1
            cython.cast(list, chains[step.scratch]).append(step)
        else:
            step.scratch = len(chains)
            chains.append([step])
    return chains


@cython.cfunc
def _has_plain_geometry(work: Work) -> cython.bint:
    """A node that a grid of zero disables cannot wait for the kernel before it."""
    if type(work) is KernelWork and has_attributes(cython.address(cython.cast(KernelWork, work).launch)):
        return False
    return not work.params or min(work.params)[0] > GRID_X


def block_count(plan: Plan, step: PlannedStep) -> cython.size_t:
    return grid_blocks(plan.works[step.first]) if step.op is None else prod(step.op.grid)


@cython.final
@cython.cclass
class _Chooser:
    plan: Plan
    placed: cython.Py_ssize_t
    # The handle of the variant that waits at its entry, for kernels whose authors placed no wait.
    variants: dict[object, Any]
    footprints: dict[int, Footprint]
    whole: Footprint | None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.variants = {}
        self.footprints = {}

    @cython.cfunc
    def choose(self, step: PlannedStep, follows_unknown_writes: cython.bint) -> cython.size_t:
        """The handle of the variant to use, or zero."""
        plan: Plan = self.plan
        signals: cython.bint = block_count(plan, step) <= SIGNALLING_BLOCKS
        threads: cython.uint = (
            block_threads(plan.works[step.first]) if step.op is None else prod(step.op.block)
        )
        key = step.kernel, step.rows, signals, threads
        if (at_entry := self.variants.get(key)) is not None:
            return at_entry  # type: ignore[no-any-return]
        placed = plan.variant(step, step.rows, Wait.AS_PLACED, signals)
        if type(placed) is not str:
            race = (
                "work of unknown reach runs before it" if follows_unknown_writes else self.race(step, placed)
            )
            if not race and _fits(placed, step, threads):
                self.placed += 1
                return placed.handle  # type: ignore[no-any-return]
            plan.blocked(NAME, step.first, f"waits at its entry: {race or 'it needs more registers'}")
        variant = plan.variant(step, step.rows, Wait.AT_ENTRY, signals)
        if type(variant) is not str and _fits(variant, step, threads):
            if type(placed) is str:
                self.variants[key] = variant.handle
            return variant.handle  # type: ignore[no-any-return]
        reason = variant if type(variant) is str else "it would need more registers"
        plan.blocked(NAME, step.first, f"cannot start early: {reason}")
        return 0

    @cython.cfunc
    def race(self, step: PlannedStep, variant: Any) -> str:
        access: ByteAccess
        index: cython.Py_ssize_t
        early_params = variant.early_params
        for index in step.node_indices():
            work: KernelWork = self.plan.works[index]
            for access in work.accesses:
                if access.param in early_params:
                    if self.is_written_before(index, work.kernel._reach(access)):
                        return f"it reads argument {access.param} before its wait, after a node writes that"
                    if type(access.owner) is Allocation and cython.cast(Allocation, access.owner).is_watched:
                        return f"it reads argument {access.param} before its wait, and others may write that"
        return ""

    @cython.cfunc
    def is_written_before(self, end: cython.Py_ssize_t, access: ByteAccess) -> cython.bint:
        """Each footprint covers a run of nodes, as in a Fenwick tree, so that few runs make up any prefix."""
        footprint: Footprint | None
        if self.whole is None:
            self.whole = _writes_of(self.plan.works)
        if not self.whole.is_written(access):  # As weights are not.
            return False
        while end:
            start: cython.Py_ssize_t = end & (end - 1)
            if (footprint := self.footprints.get(end)) is None:
                footprint = self.footprints[end] = _writes_of(self.plan.works[start:end])
            if footprint.is_written(access):
                return True
            end = start
        return False


@cython.cfunc
def _writes_of(works: list[Any]) -> Footprint:
    work: Work
    access: ByteAccess
    writes: list[ByteAccess] = []
    for work in works:
        for access in work.accesses:
            if access.mode & WRITE:
                writes.append(access)
    return Footprint(writes)


@cython.cfunc
def _fits(variant: Any, step: PlannedStep, threads: cython.uint) -> cython.bint:
    return bool(threads <= variant.max_threads and variant.rows == max(step.rows, 1))

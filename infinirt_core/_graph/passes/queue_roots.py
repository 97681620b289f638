"""Puts small steps that depend on nothing, and that are not needed soon, in one chain beside the rest.

A GPU starts a graph's roots one by one before it gets on with any of their followers. A model has a few for
each layer, which prepare a normalisation or a position, and they would hold up the first layer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core._graph.passes.plan import Plan, PlannedStep

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import touches_memory

NAME = "queued roots"

# A step that touches more bytes than this is reckoned to take as long as several small ones.
SMALL_BYTES = cython.declare(cython.size_t, 64 << 10)
LARGE_COST = cython.declare(cython.Py_ssize_t, 3)


def run(plan: Plan) -> cython.int:
    """`scratch` is the cost of the longest path from a step to the end."""
    step: PlannedStep
    earlier: PlannedStep
    for step in plan.steps:
        step.scratch = 0
    longest: cython.Py_ssize_t = 0
    roots: list[Any] = []
    for step in reversed(plan.steps):
        is_small: cython.bint = _is_small(plan, step)
        step.scratch += 1 if is_small else LARGE_COST
        longest = max(longest, step.scratch)
        for earlier in step.after:
            earlier.scratch = max(earlier.scratch, step.scratch)
        if is_small and not step.after and not step.is_fixed:
            roots.append((-step.scratch, step.place))
    chain: list[Any] = []
    for _, place in sorted(roots):
        step = plan.steps[place]
        if len(chain) + step.scratch < longest:
            step.after = tuple(chain[-1:])
            chain.append(step)
    if len(chain) > 1:
        plan.steps = list(dict.fromkeys([*chain, *plan.steps]))
        plan.renumber()
        plan.note(NAME, f"{len(chain)} small nodes that depend on nothing run in one chain beside the rest")
    return 0


@cython.cfunc
def _is_small(plan: Plan, step: PlannedStep) -> cython.bint:
    access: ByteAccess
    nbytes: cython.size_t = 0
    for index in step.node_indices():
        for access in cython.cast(Work, plan.works[index]).accesses:
            nbytes += access.below + access.above if touches_memory(access) else 0
    return nbytes <= SMALL_BYTES

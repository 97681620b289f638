"""Drops most edges that other edges imply, in time proportional to the number of edges."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._graph.passes.plan import Plan, PlannedStep

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

LOOKED_AT = cython.declare(cython.Py_ssize_t, 4)
# Finding every implied edge takes a bit for each pair of steps.
MOST_EXACT_STEPS = cython.declare(cython.Py_ssize_t, 20_000)


def run(plan: Plan) -> cython.int:
    """The steps are laid out in chains, and `scratch` is each one's chain."""
    step: PlannedStep
    earlier: PlannedStep
    if "foreign" in plan.recording.kinds and len(plan.steps) <= MOST_EXACT_STEPS:
        return _drop_all_implied(plan)
    is_end = bytearray(len(plan.steps))
    for step in plan.steps:
        if len(step.after) > 1:
            step.after = _needed(plan, step.after)
        step.scratch = step.place
        for earlier in step.after:
            if is_end[earlier.place]:
                step.scratch, is_end[earlier.place] = earlier.scratch, 0
                break
        is_end[step.place] = 1
    return 0


@cython.cfunc
def _drop_all_implied(plan: Plan) -> cython.int:
    """A library reuses memory, which gives many edges that reach far back. Each would slow every replay."""
    step: PlannedStep
    earlier: PlannedStep
    # For each step, a bit for itself and for each step that it follows.
    reached: list[Any] = []
    for step in plan.steps:
        ancestors: Any = 0
        needed = []
        for place in sorted([earlier.place for earlier in step.after], reverse=True):
            if not ancestors >> place & 1:
                needed.append(plan.steps[place])
                ancestors |= reached[place]
        step.after = tuple(needed)
        own: Any = step.place  # As a Python integer, so that the shift cannot overflow.
        reached.append(ancestors | 1 << own)
    return 0


@cython.cfunc
def _needed(plan: Plan, after: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of a step's predecessors on one chain, the last implies the rest."""
    earlier: PlannedStep
    implied: PlannedStep
    last: dict[int, int] = {}
    for earlier in after:
        last[earlier.scratch] = max(
            earlier.place, cython.cast(cython.Py_ssize_t, last.get(earlier.scratch, 0))
        )
    for place in list(last.values()):
        earlier = plan.steps[place]
        for implied in earlier.after[:LOOKED_AT]:
            if last.get(implied.scratch, implied.place + 1) <= implied.place:
                del last[implied.scratch]
    return tuple([plan.steps[place] for place in sorted(last.values(), reverse=True)])

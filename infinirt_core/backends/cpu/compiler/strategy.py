"""Decides whether a kernel runs a warp or a thread at a time."""

from __future__ import annotations

from infinirt_core.backends.cpu.compiler.divergence import Divergence
from infinirt_core.backends.cpu.compiler.flow import Flow, is_convergent
from infinirt_core.backends.cpu.compiler.ir import LANES
from infinirt_core.backends.cpu.compiler.specials import needs_lanes
from infinirt_core.backends.ptx.syntax import Address, Statement

# Rough costs for a whole warp, in cycles, and how often a loop is taken to go round.
_SCALAR, _VECTOR, _ROW, _GATHER = 0.25, 1.0, 3.0, 64.0
_TRIPS = 16


def can_run_by_thread(flow: Flow) -> bool:
    """Whether no thread can tell that the others of its warp are not beside it."""
    statements = (each for block in flow.blocks for each in block.statements)
    return not any(block.yields for block in flow.blocks) and not any(map(_involves_the_warp, statements))


def _involves_the_warp(statement: Statement) -> bool:
    is_shared = "shared" in statement.spaces or "volatile" in statement.modifiers
    return is_shared or is_convergent(statement) or statement.opcode in ("activemask", "mbarrier") or any(map(needs_lanes, statement.sources()))


def is_sooner_by_thread(flow: Flow, divergence: Divergence) -> bool:
    """Whether gathers cost more than vectors save."""
    by_warp = by_thread = 0.0
    for block in flow.blocks:
        weight = _TRIPS ** min(block.depth, 3)
        by_thread += weight * LANES * _SCALAR * len(block.statements)
        by_warp += weight * sum(_cost(each, divergence) for each in block.statements)
    return by_thread < by_warp


def _cost(statement: Statement, divergence: Divergence) -> float:
    address = next((each for each in statement.operands if isinstance(each, Address)), None)
    if address is None:
        return _SCALAR if all(divergence.shape(name).is_exact for name in statement.results()) else _VECTOR
    shape = divergence.shape(address.base)
    if shape.is_uniform:
        return _SCALAR
    steps = {abs(after - before) for before, after in zip(shape.offsets, shape.offsets[1 : shape.group], strict=False)}
    is_gather = shape.group < 4 or min(steps) > 32 or statement.opcode in ("atom", "red")
    return _GATHER if is_gather else _ROW * LANES / shape.group

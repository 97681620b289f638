"""Decides whether a kernel runs a warp or a thread at a time."""

from __future__ import annotations

from infinirt_core.backends.cpu.compiler.divergence import LaneDivergence
from infinirt_core.backends.cpu.compiler.flow import BasicBlock, Flow, is_convergent
from infinirt_core.backends.cpu.compiler.ir import LANES
from infinirt_core.backends.cpu.compiler.specials import needs_lanes
from infinirt_core.backends.ptx.syntax import Address, Statement

# Rough costs for a whole warp, in cycles, and how often a loop is taken to go round.
_SCALAR, _VECTOR, _ROW, _GATHER, _SCATTER = 0.25, 1.0, 3.0, 48.0, 80.0
# The cycles that one thread waits for a float's result.
_LATENCIES = {"add": 2.0, "sub": 2.0, "mul": 3.0, "fma": 4.0}
_TRIPS = 16


def can_run_by_thread(flow: Flow) -> bool:
    """Whether no thread can tell that the others of its warp are not beside it."""
    statements = (each for block in flow.blocks for each in block.statements)
    return not any(block.yields for block in flow.blocks) and not any(map(_involves_the_warp, statements))


def _involves_the_warp(statement: Statement) -> bool:
    is_shared = "shared" in statement.spaces or "volatile" in statement.modifiers
    return (
        is_shared
        or is_convergent(statement)
        or statement.opcode in ("activemask", "mbarrier")
        or any(map(needs_lanes, statement.sources()))
    )


def is_sooner_by_thread(flow: Flow, divergence: LaneDivergence) -> bool:
    """Whether gathers cost more than vectors save."""
    by_warp = by_thread = 0.0
    for block in flow.blocks:
        weight = _TRIPS ** min(block.depth, 3)
        latency, work = _carried_latency(block), _SCALAR * len(block.statements)
        # LLVM may find vectors in a thread's own loop, unless a float's old value holds it up.
        by_thread += weight * LANES * (max(work, latency) if latency or not block.depth else work / 2)
        by_warp += weight * sum(_cost(each, divergence) for each in block.statements)
    return by_thread < by_warp


def _cost(statement: Statement, divergence: LaneDivergence) -> float:
    address = next((each for each in statement.operands if isinstance(each, Address)), None)
    if address is None:
        return _SCALAR if all(divergence.shape(name).is_exact for name in statement.results()) else _VECTOR
    shape = divergence.shape(address.base)
    if shape.is_uniform:
        return _SCALAR
    if statement.opcode in ("atom", "red") or shape.is_scattered:
        return _GATHER if statement.opcode == "ld" else _SCATTER
    return _ROW * LANES / shape.group


def _carried_latency(block: BasicBlock) -> float:
    """The longest chain of float operations from a register's old value to its new, such as a running sum."""
    longest = 0.0
    for carried in (
        block.live_in & block.live_out & {name for each in block.statements for name in each.results()}
    ):
        ready = {carried: 0.0}
        for statement in block.statements:
            if starts := [ready[name] for name in statement.sources() if name in ready]:
                is_float = statement.modifiers[-1:] in (("f32",), ("f64",))
                ready.update(
                    dict.fromkeys(
                        statement.results(), max(starts) + is_float * _LATENCIES.get(statement.opcode, 0)
                    )
                )
        longest = max(longest, ready[carried])
    return longest

"""Makes lanes wait at each barrier and warp collective that the order of blocks does not gather them at.

Such lanes park at a block that comes after all ordinary ones, so the lanes that they await run first, by
whatever path. That costs uniformity, so it is done only where some lanes may be elsewhere and still matter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from infinirt_core.backends.cpu.compiler.divergence import WHOLE_WARP, LaneDivergence
from infinirt_core.backends.cpu.compiler.flow import (
    BasicBlock,
    Flow,
    Meeting,
    is_barrier,
    is_convergent,
    is_warp_barrier,
)
from infinirt_core.backends.ptx.syntax import Statement, integer, is_literal

# The last operand of these names their members. Any other instruction takes the whole warp.
_WITH_MEMBERS = {"shfl", "vote", "match", "redux", "elect", "bar"}
# A second copy of a larger kernel, with a way out at each meeting, would hold up its first launch too much.
_MOST_STATEMENTS_TO_COPY, _MOST_MEETINGS_TO_COPY = 1500, 20


def arrange_meetings(flow: Flow, analyse: Callable[[], LaneDivergence]) -> LaneDivergence:
    """Return the analysis of the flow as it then is."""
    if any(block.is_retry for block in flow.blocks) and _has_partial_meeting(flow):
        _reorder(flow, [])  # The lanes that hold a lock may meet while the others poll it.
    divergence = analyse()
    while _add_meetings(flow, divergence):
        divergence = analyse()
    return divergence


def is_worth_speculating(flow: Flow) -> bool:
    """Whether to start in a copy of the code that takes it that no lane parks.

    Parked lanes fall behind in a loop, so its counters and addresses become vectors. Yet few ever park.
    """
    size = sum(len(block.statements) for block in flow.blocks)
    parkings = [block for block in flow.blocks if block.is_parking]
    is_small = size <= _MOST_STATEMENTS_TO_COPY and len(parkings) <= _MOST_MEETINGS_TO_COPY
    return is_small and any(block.depth for block in parkings)


def can_hand_over(flow: Flow, speculative: LaneDivergence, general: LaneDivergence) -> bool:
    """Whether the general code can take over every register in the form that the speculative code has it."""
    names = set().union(*(block.live_in for block in flow.blocks))
    pairs = ((speculative.shape(name), general.shape(name)) for name in names)
    return all(
        given.is_exact and (given.offsets, given.wraps) == (taken.offsets, taken.wraps)
        for given, taken in pairs
        if taken.is_exact
    )


def _add_meetings(flow: Flow, divergence: LaneDivergence) -> bool:
    """Return whether any was needed. If so `divergence` is stale, and the new one may call for more."""
    needed = list(_find_needed(flow, divergence))
    if not needed:
        return False
    parkings = []
    for block, meeting in reversed(needed):
        arrival, met = flow.cut(block, block.statements.index(meeting.statement))
        parkings.append(parking := BasicBlock(block.rank, meeting=meeting, depth=block.depth))
        arrival.meeting, arrival.successors, parking.successors = meeting, [met, parking], [met, parking]
    _reorder(flow, parkings[::-1])
    return True


def _reorder(flow: Flow, parkings: list[BasicBlock]) -> None:
    """Lanes that poll may be waiting for parked lanes, so they come later still."""
    flow.blocks = [*sorted([*flow.blocks[:-1], *parkings], key=lambda each: each.is_retry), flow.exit]
    flow.update()


def _has_partial_meeting(flow: Flow) -> bool:
    constants = _find_constants(flow)
    statements = (each for block in flow.blocks for each in block.statements if is_convergent(each))
    return any(_members(each, constants) != WHOLE_WARP for each in statements)


def _find_needed(flow: Flow, divergence: LaneDivergence) -> Iterator[tuple[BasicBlock, Meeting]]:
    constants, ahead = _find_constants(flow), _find_ahead(flow)
    guarded = {block.meeting.statement for block in flow.blocks if block.meeting}
    for block in flow.blocks:
        elsewhere = set().union(*(ahead[each] for each in divergence.waiting[block]))
        has_twins = sum(each.parks_at_warp_barrier for each in divergence.waiting[block]) > 1
        # The sets of members that are known to be all here.
        gathered: set[str] = set()
        for statement in block.statements if elsewhere else ():
            if is_convergent(statement) and (members := _members(statement, constants)):
                # A barrier awaits even the lanes that only have some work to finish before they end.
                may_be_absent = is_barrier(statement) or statement.opcode in elsewhere
                if statement not in guarded and may_be_absent and gathered.isdisjoint((members, WHOLE_WARP)):
                    guarded.add(statement)
                    yield block, Meeting(statement, members)
                if statement in guarded and not (has_twins and is_warp_barrier(statement)):
                    gathered.add(members)
            gathered.difference_update(statement.results())
            if statement.opcode == "activemask":
                gathered.update(statement.results())


def _members(statement: Statement, constants: dict[str, str]) -> str:
    """The oldest forms of collective await no lane."""
    if is_barrier(statement) or statement.opcode not in _WITH_MEMBERS:
        return WHOLE_WARP
    if "sync" not in statement.modifiers:
        return ""
    members: str = constants.get(statement.operands[-1], statement.operands[-1])
    return str(integer(members) & int(WHOLE_WARP)) if is_literal(members) else members


def _find_constants(flow: Flow) -> dict[str, str]:
    """The registers that are only ever given one literal."""
    given: defaultdict[str, set[str]] = defaultdict(set)
    for statement in (each for block in flow.blocks for each in block.statements):
        is_copy = statement.opcode == "mov" and all(isinstance(each, str) for each in statement.operands)
        for name in statement.results():
            given[name].add(statement.operands[1] if is_copy and is_literal(statement.operands[1]) else name)
    return {name: values.pop() for name, values in given.items() if len(values) == 1}


def _find_ahead(flow: Flow) -> dict[BasicBlock, set[str]]:
    """Map each block to the opcodes that its lanes can reach up to a barrier, which counts as "barrier".

    No lane gets past a barrier while others of its warp wait at a collective.
    """
    ahead = {
        block: {"barrier" if is_barrier(each) else each.opcode for each in block.statements}
        for block in flow.blocks
    }
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(flow.blocks):
            for successor in () if block.barrier else block.successors:
                has_changed |= not ahead[successor] <= ahead[block]
                ahead[block] |= ahead[successor]
    return ahead

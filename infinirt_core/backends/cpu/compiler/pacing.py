"""Keeps a warp from overwriting shared memory that the others have yet to read, long before.

Many kernels read a result after a barrier, work for long, and overwrite it with no second barrier. That is a
race, but a GPU's warps advance together, so it never shows there. Here a warp would run from one barrier to
the next alone, so it yields before such a write.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from infinirt_core.backends.cpu.compiler.flow import BasicBlock, Flow, strong_components
from infinirt_core.backends.ptx.syntax import Address, Statement

# So many instructions count as long work, as any loop does.
_LONG = 256

# For each shared variable that has been read since the last barrier or yield, the instructions since then.
_Ages: TypeAlias = dict[int, int]


def keep_warps_in_step(flow: Flow, mentions: Mapping[Statement, set[int]]) -> None:
    """Add the yields that keep a block's warps in step.

    No yield lies in a loop that has no barrier, so a yield runs about as seldom as a barrier.
    """
    starts = [each for block in flow.blocks if block.barrier for each in block.successors]
    if not starts or not mentions:
        return
    accesses = _Accesses(flow, mentions)
    following = {block: [] if block.barrier else block.successors for block in flow.blocks}
    entering: defaultdict[BasicBlock, _Ages] = defaultdict(dict)
    for component in strong_components(starts, following):
        ages: _Ages = {}
        for block in component:
            _merge(ages, entering[block])
        if _is_loop(component):
            ages = _pace_loop(flow, component, ages, accesses)
        else:
            ages = _pace_block(flow, component[0], ages, accesses)
        for successor in (each for block in component for each in following[block]):
            _merge(entering[successor], ages)
    flow.update()


class _Accesses:
    """The shared variables, by offset, that each statement may read and write."""

    def __init__(self, flow: Flow, mentions: Mapping[Statement, set[int]]) -> None:
        statements = [each for block in flow.blocks for each in block.statements]
        origins = _find_origins(statements, mentions)
        everything = set().union(*mentions.values())
        self.reads: defaultdict[Statement, set[int]] = defaultdict(set)
        self.writes: defaultdict[Statement, set[int]] = defaultdict(set)
        for statement in statements:
            if statement.opcode != "mbarrier" and (address := _address_of(statement)):
                known = mentions.get(statement) or origins[address.base]
                variables = known or (everything if "shared" in statement.spaces else set())
                is_write = not statement.has_result or statement.opcode == "atom"
                (self.writes if is_write else self.reads)[statement] = variables


def _address_of(statement: Statement) -> Address | None:
    return next((each for each in statement.operands if isinstance(each, Address)), None)


def _find_origins(
    statements: list[Statement], mentions: Mapping[Statement, set[int]]
) -> defaultdict[str, set[int]]:
    """Map each register to the shared variables from whose addresses it is computed."""
    users: defaultdict[str, list[Statement]] = defaultdict(list)
    for statement in statements:
        for name in () if _address_of(statement) else statement.sources():
            users[name].append(statement)
    origins: defaultdict[str, set[int]] = defaultdict(set)
    pending = [(each, variables) for each, variables in mentions.items() if not _address_of(each)]
    while pending:
        statement, variables = pending.pop()
        for name in statement.results():
            if not variables <= origins[name]:
                origins[name] |= variables
                pending += [(each, variables) for each in users[name]]
    return origins


def _pace_block(flow: Flow, block: BasicBlock, ages: _Ages, accesses: _Accesses) -> _Ages:
    for statement in block.statements:
        if any(ages.get(each, 0) >= _LONG for each in accesses.writes[statement]):
            pause, block = flow.cut(block, block.statements.index(statement))
            pause.yields, ages = True, {}
        ages = {variable: age + 1 for variable, age in ages.items()}
        ages |= {each: 0 for each in accesses.reads[statement] if ages.get(each, 0) < _LONG}
    return ages


def _pace_loop(flow: Flow, loop: list[BasicBlock], ages: _Ages, accesses: _Accesses) -> _Ages:
    statements = [each for block in loop for each in block.statements]
    if any(accesses.writes[each] & ages.keys() for each in statements):
        ages, pauses = {}, dict[BasicBlock, BasicBlock]()
        for block in set(flow.blocks).difference(loop):
            for entry in set(block.successors).intersection(loop).difference(pauses):
                pauses[entry] = BasicBlock(
                    entry.rank, successors=[entry], yields=True, depth=max(entry.depth - 1, 0)
                )
                flow.blocks.insert(flow.blocks.index(entry), pauses[entry])
            block.successors = [pauses.get(each, each) for each in block.successors]
    read = set().union(*(accesses.reads[each] for each in statements))
    inner = {each: _LONG if _can_loop_without_reading(loop, each, accesses) else 0 for each in read}
    return inner | dict.fromkeys(ages, _LONG)


def _can_loop_without_reading(loop: list[BasicBlock], variable: int, accesses: _Accesses) -> bool:
    rest = {block for block in loop if all(variable not in accesses.reads[each] for each in block.statements)}
    following = {block: [each for each in block.successors if each in rest] for block in rest}
    return any(map(_is_loop, strong_components(rest, following)))


def _is_loop(component: list[BasicBlock]) -> bool:
    """Every loop has a latch besides its head."""
    return len(component) > 1


def _merge(ages: _Ages, others: _Ages) -> None:
    for variable, age in others.items():
        ages[variable] = max(age, ages.get(variable, 0))

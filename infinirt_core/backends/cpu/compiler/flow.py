"""Basic blocks, in the order in which a warp prefers them, and the registers that are live at each.

A warp always runs the earliest block that some of its lanes wait at. So a loop's blocks are kept together,
and lanes that part meet again as soon as they can. Where they must meet and the order does not ensure it,
`meetings` makes them wait.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from infinirt_core.backends.ptx.syntax import LABEL, Statement

WARP_OPCODES = {"shfl", "vote", "match", "redux", "elect"}
MATRIX_OPCODES = {"mma", "wmma", "ldmatrix", "stmatrix", "movmatrix"}


def is_barrier(statement: Statement) -> bool:
    return statement.opcode in ("bar", "barrier") and "warp" not in statement.modifiers


def is_convergent(statement: Statement) -> bool:
    """Whether lanes must run it together."""
    return (
        statement.opcode in WARP_OPCODES
        or statement.opcode in MATRIX_OPCODES
        or statement.opcode in ("bar", "barrier")
    )


def is_warp_barrier(statement: Statement) -> bool:
    return statement.opcode in ("bar", "barrier") and "warp" in statement.modifiers


def _polls(statement: Statement) -> bool:
    """Whether its result can change through another thread's doing."""
    if statement.opcode == "ld":
        return not {"volatile", "relaxed", "acquire", "cv"}.isdisjoint(statement.modifiers)
    return statement.opcode in ("atom", "mbarrier")


class Meeting(NamedTuple):
    """A barrier or a warp collective, and the literal or the register that names the lanes it awaits."""

    statement: Statement
    members: str

    @property
    def name(self) -> str:
        return "barrier" if self.statement.opcode in ("bar", "barrier") else "collective"


@dataclass(eq=False)
class BasicBlock:
    """Statements that a warp runs from first to last, with no branch between them.

    With a `test`, lanes for which it holds go to the first successor, and the rest to the second.

    A block with a `meeting` is empty. Lanes whose members have all come go to its first successor, and the
    rest park at its second, which has the same meeting and successors.

    A warp lets the others run after a block that ends in a barrier, and in one that `yields`. That is either
    a block in which lanes retry after they have polled in vain, or one that keeps the warps in step.
    """

    rank: float
    statements: list[Statement] = field(default_factory=list)
    successors: list[BasicBlock] = field(default_factory=list)
    test: str = ""
    meeting: Meeting | None = None
    yields: bool = False
    is_retry: bool = False
    index: int = 0
    # How many loops it lies in.
    depth: int = 0
    live_in: set[str] = field(default_factory=set)
    live_out: set[str] = field(default_factory=set)

    @property
    def barrier(self) -> Statement | None:
        return self.statements[-1] if self.statements and is_barrier(self.statements[-1]) else None

    @property
    def is_parking(self) -> bool:
        return self.meeting is not None and self.successors[1] is self

    @property
    def parks_at_warp_barrier(self) -> bool:
        return self.is_parking and self.meeting is not None and is_warp_barrier(self.meeting.statement)

    @property
    def suspends(self) -> bool:
        return self.yields or self.barrier is not None


class Flow:
    """The last of `blocks` is empty, and is where threads end."""

    def __init__(self, statements: list[Statement], registers: Mapping[str, str]) -> None:
        self._registers = registers
        self.exit = BasicBlock(len(statements) + 1)
        entry = self._split(statements)
        ordered, retries = self._order(
            [each for each in reachable([entry]) if each is not self.exit], entry, 0
        )
        self.blocks = [*_merged([*ordered, *retries]), self.exit]
        self.update()

    def update(self) -> None:
        """Number the blocks and find the live registers, as is needed after a change to the blocks."""
        for index, block in enumerate(self.blocks):
            block.index, block.live_out = index, set()
        self._find_live()

    def cut(self, block: BasicBlock, place: int) -> tuple[BasicBlock, BasicBlock]:
        """Part a block before its statement at `place`. Return a new empty block there, and the remainder."""
        rest = BasicBlock(
            block.rank, block.statements[place:], block.successors, block.test, depth=block.depth
        )
        between = BasicBlock(block.rank, successors=[rest], depth=block.depth)
        block.statements, block.successors, block.test = block.statements[:place], [between], ""
        after = self.blocks.index(block) + 1
        self.blocks[after:after] = between, rest
        return between, rest

    def uses(self, statement: Statement) -> list[str]:
        return [name for name in statement.sources() if name in self._registers]

    def live_after(self, wanted: Statement) -> set[str]:
        for block in (each for each in self.blocks if wanted in each.statements):
            return self._live_before(block, block.statements[block.statements.index(wanted) + 1 :])
        return set()

    def _split(self, statements: list[Statement]) -> BasicBlock:
        labelled: defaultdict[str, BasicBlock] = defaultdict(lambda: BasicBlock(0))
        entry = block = BasicBlock(0)
        for place, statement in enumerate(statements, 1):
            following = BasicBlock(place)
            if statement.opcode == LABEL:
                following = labelled[statement.operands[0]]
                following.rank, block.successors = place, [following]
            elif statement.opcode == "bra":
                block.test = statement.guard
                block.successors = [labelled[statement.operands[0]]]
                if block.test:
                    block.successors.append(following)
            elif statement.opcode == "exit":
                block.successors = [self.exit]
            elif is_convergent(statement):
                own = BasicBlock(place - 0.5, [statement], [following])
                block.successors = [own]
            else:
                block.statements.append(statement)
                if statement.opcode != "trap" and statement.name != "service.__assertfail":
                    continue
                block.successors = [self.exit]
            block = following
        return entry

    def _order(
        self, blocks: list[BasicBlock], header: BasicBlock, depth: int
    ) -> tuple[list[BasicBlock], list[BasicBlock]]:
        """Order a loop's blocks, or all. Return also the retries that are not placed yet.

        Lanes that poll in vain wait in a retry block, as late as can be, so that the one they await runs.
        """
        ordered: list[BasicBlock] = []
        retries: list[BasicBlock] = []
        for component in _components(blocks, header):
            if any(is_convergent(each) for block in component for each in block.statements):
                ordered, retries = [*ordered, *retries], []
            if len(component) == 1 and (
                component[0] is header or component[0] not in component[0].successors
            ):
                component[0].depth = depth
                ordered += component
                continue
            entered = {each for block in blocks if block not in component for each in block.successors}
            head = min(entered.intersection(component) or component, key=lambda block: block.rank)
            inner, inner_retries = self._order(component, head, depth + 1)
            latch = BasicBlock(head.rank, successors=[head], depth=depth + 1)
            latch.yields = latch.is_retry = self._is_polling(component)
            for block in (*inner, *inner_retries):
                block.successors = [latch if each is head else each for each in block.successors]
            if any(is_convergent(each) for block in inner for each in block.statements):
                ordered += [*inner, *inner_retries, latch]
            else:
                ordered += inner if latch.yields else [*inner, latch]
                retries += [*inner_retries, *[latch] * latch.yields]
        return ordered, retries

    def _is_polling(self, loop: list[BasicBlock]) -> bool:
        statements = [each for block in loop for each in block.statements]
        if not any(map(_polls, statements)):
            return False
        deciding, count = {block.test.lstrip("!") for block in loop}, 0
        while count < len(deciding):
            count = len(deciding)
            deciding.update(
                *(each.sources() for each in statements if not deciding.isdisjoint(each.results()))
            )
        return any(_polls(each) and not deciding.isdisjoint(each.results()) for each in statements)

    def _live_before(self, block: BasicBlock, statements: list[Statement]) -> set[str]:
        live = block.live_out | ({block.test.lstrip("!")} & self._registers.keys())
        for statement in reversed(statements):
            live.difference_update(statement.results())
            live.update(self.uses(statement))
        return live

    def _find_live(self) -> None:
        defined = {
            block: {name for each in block.statements for name in each.results()} for block in self.blocks
        }
        for block in self.blocks:
            block.live_in = self._live_before(block, block.statements)
        has_changed = True
        while has_changed:
            has_changed = False
            for block in reversed(self.blocks):
                if gained := set().union(*(each.live_in for each in block.successors)) - block.live_out:
                    block.live_out |= gained
                    block.live_in |= gained - defined[block]
                    has_changed = True


def reachable(starts: Iterable[BasicBlock]) -> list[BasicBlock]:
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for block in found:
        found += (fresh := [each for each in dict.fromkeys(block.successors) if each not in seen])
        seen.update(fresh)
    return found


def strong_components(
    roots: Iterable[BasicBlock], following: Mapping[BasicBlock, list[BasicBlock]]
) -> list[list[BasicBlock]]:
    """The strongly connected components that the roots lead to, each before those that it leads to."""
    finished = _postorder(roots, following)
    preceding: defaultdict[BasicBlock, list[BasicBlock]] = defaultdict(list)
    for block in finished:
        for each in following[block]:
            preceding[each].append(block)
    components, seen = [], set()
    for root in reversed(finished):
        if root not in seen:
            seen.add(root)
            components.append(members := [root])
            for block in members:
                members += (fresh := [each for each in dict.fromkeys(preceding[block]) if each not in seen])
                seen.update(fresh)
    return components


def _components(blocks: list[BasicBlock], header: BasicBlock) -> list[list[BasicBlock]]:
    """The strongly connected components, without the edges to `header`, in dependency order.

    Where there is a choice, one that starts with a warp's meeting goes last, so that all lanes reach theirs.
    Of the rest, the one that leads to the fewest goes first. Lanes then wait at only a few blocks at a time,
    however many cases a switch has.
    """
    inside = set(blocks) - {header}
    following = {block: [each for each in block.successors if each in inside] for block in blocks}
    components = strong_components([header], following)
    owners = {block: number for number, members in enumerate(components) for block in members}
    targets = [
        {owners[each] for block in members for each in following[block]} - {number}
        for number, members in enumerate(components)
    ]
    unplaced_sources = Counter(target for each in targets for target in each)
    descendants = [1 << number for number in range(len(components))]
    for number in reversed(range(len(components))):
        for target in targets[number]:
            descendants[number] |= descendants[target]
    ready, ordered = [(False, 0, 0.0, 0)], []
    while ready:
        ordered.append(components[number := heapq.heappop(ready)[-1]])
        for target in targets[number]:
            unplaced_sources[target] -= 1
            if not unplaced_sources[target]:
                first = components[target][0]
                is_meeting = any(map(is_convergent, first.statements[:1]))
                heapq.heappush(ready, (is_meeting, descendants[target].bit_count(), first.rank, target))
    return ordered


def _postorder(
    roots: Iterable[BasicBlock], following: Mapping[BasicBlock, list[BasicBlock]]
) -> list[BasicBlock]:
    finished, seen = [], set()
    for root in (each for each in roots if each not in seen):
        seen.add(root)
        stack = [(root, iter(following[root]))]
        while stack:
            if (block := next((each for each in stack[-1][1] if each not in seen), None)) is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(block)
                stack.append((block, iter(following[block])))
    return finished


def _merged(blocks: list[BasicBlock]) -> list[BasicBlock]:
    """Join each block to the one before it, where that is its only way in."""
    entries: defaultdict[BasicBlock, int] = defaultdict(int)
    for successor in (each for block in blocks for each in block.successors):
        entries[successor] += 1
    merged = blocks[:1]
    for block in blocks[1:]:
        last = merged[-1]
        if last.successors == [block] and entries[block] == 1 and not (last.suspends or block.yields):
            last.statements += block.statements
            last.successors, last.test = block.successors, block.test
        else:
            merged.append(block)
    return merged

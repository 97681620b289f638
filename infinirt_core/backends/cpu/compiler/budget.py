"""Keeps a large kernel's first launch short, by choosing what LLVM does not see written out.

LLVM's time grows with the vector code in one function, and faster still with the vectors that live across its
branches. So past a budget, runs of statements become calls of shared functions, and registers stay in memory.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from infinirt_core.backends.cpu.compiler.divergence import LaneDivergence
from infinirt_core.backends.cpu.compiler.flow import MATRIX_OPCODES, BasicBlock, Flow, is_barrier
from infinirt_core.backends.cpu.compiler.shapes import LaneShape
from infinirt_core.backends.ptx.syntax import Address, Statement, is_literal

# These are much cheaper with a constant that LLVM can see. The rest are given theirs as arguments.
FOLDING = {"div", "rem", "shl", "shr", "shf", "bfe", "bfi", "prmt", "lop3", "shfl", "vote", "redux", "match"}

# LLVM's time for a block, a call and a statement on scalars, where a plain one on vectors takes 1.
_BLOCK, _CALL, _SCALAR = 5.0, 0.4, 0.2
# Beside calls, a statement takes longer, since it loads and stores its registers.
_IN_MEMORY = 2
_COSTS = {
    **dict.fromkeys(("cvt", "setp", "set", "min", "max", "shfl", "prmt", "bfe", "bfi", "sqrt", "rcp"), 2),
    **dict.fromkeys(("rsqrt", "div", "rem", "popc", "clz", "brev", "bfind", "dp4a", "dp2a", "redux"), 5),
    **dict.fromkeys(("ex2", "lg2", "sin", "cos", "tanh", "match", "atom", "red", "cp"), 10),
}
_HALVES = {"f16": 8, "bf16": 8, "f16x2": 16, "bf16x2": 16}
# The most vectors that may be live at the starts of all blocks together.
_MOST_LIVE = 3000
_SHORTEST_RUN, _USUAL_RUN, _LONGEST_RUN = 8, 8, 32
# A run shares a function if it comes so often.
_FEWEST_REPEATS = 4

Run: TypeAlias = list[Statement]


class CodeBudget(NamedTuple):
    cost: int
    calls_accesses: bool = False


# For a kernel; for a copy of it that seldom runs; and for checking mode, whose checks take most of the time.
USUAL, SELDOM_RUN, CHECKED = CodeBudget(2200), CodeBudget(300), CodeBudget(300, calls_accesses=True)


def choose_calls(flow: Flow, divergence: LaneDivergence, budget: CodeBudget) -> list[Run]:
    """The runs to call. The innermost loops are written out first, and in those the cheapest runs."""
    statements = [each for block in flow.blocks for each in block.statements]
    # These make a long call anyway.
    calls = [
        [each]
        for each in statements
        if each.opcode in MATRIX_OPCODES or (budget.calls_accesses and _address_shape(each, divergence))
    ]
    taken = {run[0] for run in calls}
    costs = {
        each: _cost(each, divergence) for each in statements if each not in taken and not is_barrier(each)
    }
    left = budget.cost - _BLOCK * len(flow.blocks) - _CALL * len(calls)
    if sum(costs.values()) <= left:
        return calls
    candidates = []
    for block, run in _repeated_runs(flow, divergence, costs.__contains__):
        cost = sum(costs[each] for each in run)
        call = _CALL * len(run) ** 0.5
        left -= min(cost, call)
        if cost > call:
            candidates.append((block.depth, cost, cost - call, run))
    for _, _, extra, run in sorted(candidates, key=lambda each: (-each[0], each[1])):
        left -= extra * _IN_MEMORY
        if left < 0:
            calls.append(run)
    return calls


def choose_in_memory(flow: Flow, divergence: LaneDivergence, calls: list[Run]) -> set[str]:
    """The registers that calls pass, and if too many others are live at once, the longest lived."""
    spans = Counter(name for block in flow.blocks for name in block.live_in)
    mentions = Counter(block.test.lstrip("!") for block in flow.blocks)
    for block in flow.blocks if calls else ():
        mentions.update(name for each in block.statements for name in (*each.results(), *each.sources()))
    chosen = set()
    for run in calls:
        results = [name for each in run for name in each.results()]
        own = Counter([*results, *(name for each in run for name in flow.uses(each))])
        chosen |= {
            name
            for name, count in own.items()
            if (name in spans or count < mentions[name])
            and (name in results or not divergence.shape(name).is_exact)
        }
    vectors = sorted(
        (span, name)
        for name, span in spans.items()
        if name not in chosen and not divergence.shape(name).is_exact
    )
    excess = sum(span for span, _ in vectors) - _MOST_LIVE
    while excess > 0:
        span, name = vectors.pop()
        chosen.add(name)
        excess -= span
    return chosen


def _repeated_runs(
    flow: Flow, divergence: LaneDivergence, may_join: Callable[[Statement], bool]
) -> Iterator[tuple[BasicBlock, Run]]:
    """Runs that unrolling has repeated, and each other statement by itself."""
    runs = [(block, run, _pattern(run, divergence)) for block in flow.blocks for run in _cut(block, may_join)]
    repeats = Counter(pattern for _, _, pattern in runs)
    for block, run, pattern in runs:
        yield from (
            [(block, run)] if repeats[pattern] >= _FEWEST_REPEATS else ((block, [each]) for each in run)
        )


def _cut(block: BasicBlock, may_join: Callable[[Statement], bool]) -> Iterator[Run]:
    """A run ends where a checksum of its last names says so. Copies of the same code are then cut alike."""
    run: Run = []
    for statement in block.statements:
        if may_join(statement):
            run.append(statement)
        names = "".join(each.name for each in run[-3:])
        may_end = len(run) >= _SHORTEST_RUN and zlib.crc32(names.encode()) % _USUAL_RUN == 0
        if run and (may_end or len(run) == _LONGEST_RUN or not may_join(statement)):
            yield run
            run = []
    if run:
        yield run


def _pattern(run: Run, divergence: LaneDivergence) -> tuple[object, ...]:
    """Runs with one pattern are likely to have the same code."""
    numbers: dict[str, int] = {}
    parts: list[object] = []
    for statement in run:
        parts.append(statement.name)
        for name in (*statement.results(), *statement.sources()):
            shape = divergence.shape(name)
            parts.append((numbers.setdefault(name, len(numbers)), shape.is_exact, shape.offsets))
        if statement.opcode in FOLDING:
            parts += [each for each in statement.operands if isinstance(each, str) and is_literal(each)]
    return tuple(parts)


def _address_shape(statement: Statement, divergence: LaneDivergence) -> LaneShape | None:
    addresses = (each for each in statement.operands if isinstance(each, Address))
    return next((divergence.shape(each.base) for each in addresses), None)


def _cost(statement: Statement, divergence: LaneDivergence) -> float:
    opcode, results, address = statement.opcode, statement.results(), _address_shape(statement, divergence)
    if opcode in ("ld", "st") and address is not None:
        elements = len(results or statement.sources()[1:]) or 1
        return elements * (
            _SCALAR if address.is_uniform else 3 if address.is_exact and not address.is_scattered else 8
        )
    if address is None and all(divergence.shape(name).is_exact for name in results):
        return _SCALAR
    kind = statement.modifiers[-1] if statement.modifiers else ""
    cost = _COSTS.get(opcode, 1) * (2 if kind.endswith("64") or "wide" in statement.modifiers else 1)
    return cost if opcode == "cvt" else cost + _HALVES.get(kind, 0)

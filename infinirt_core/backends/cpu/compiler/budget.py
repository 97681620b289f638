"""Keeps a large kernel's first launch short, by choosing what LLVM does not see written out.

LLVM's time grows with the vector code in one function, and faster still with the vectors that live across its
branches. So past a budget, statements become calls of shared functions, and registers stay in memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler.divergence import Divergence
from infinirt_core.backends.cpu.compiler.flow import MATRIX_OPCODES, Flow
from infinirt_core.backends.cpu.compiler.shapes import Shape
from infinirt_core.backends.ptx.syntax import Address, Statement

# LLVM's time for a block, a call and a statement on scalars, where a plain one on vectors takes 1.
_BLOCK, _CALL, _SCALAR = 2.0, 0.4, 0.2
_COSTS = {
    **dict.fromkeys(
        ("cvt", "setp", "set", "min", "max", "shfl", "prmt", "bfe", "bfi", "sqrt", "rcp", "rsqrt"), 2
    ),
    **dict.fromkeys(("div", "rem", "popc", "clz", "brev", "bfind", "dp4a", "dp2a", "redux", "match"), 5),
    **dict.fromkeys(("ex2", "lg2", "sin", "cos", "tanh", "atom", "red", "cp"), 10),
}
_HALVES = {"f16": 8, "bf16": 8, "f16x2": 16, "bf16x2": 16}
# The most vectors that may be live at the starts of all blocks together.
_MOST_LIVE = 3000
_FEW_ACCESSES = 24


class Budget(NamedTuple):
    cost: int
    calls_accesses: bool = False


# For a kernel; for a copy of it that seldom runs; and for checking mode, whose checks take most of the time.
USUAL, SELDOM_RUN, CHECKED = Budget(2200), Budget(300), Budget(300, calls_accesses=True)


def choose_calls(flow: Flow, divergence: Divergence, budget: Budget) -> set[Statement]:
    """The statements to call. The innermost loops are written out first, and in those the cheapest statements."""
    called, candidates, left = set(), [], budget.cost - _BLOCK * len(flow.blocks)
    for block in flow.blocks:
        for statement in block.statements:
            is_access = _address_shape(statement, divergence) is not None
            # These make a long call anyway.
            if statement.opcode in MATRIX_OPCODES or (budget.calls_accesses and is_access):
                called.add(statement)
            elif cost := _cost(statement, divergence):
                candidates.append((block.depth, cost, statement))
            else:
                left -= _SCALAR
    left -= _CALL * (len(called) + len(candidates))
    for _, cost, statement in sorted(candidates, key=lambda each: (-each[0], each[1])):
        left -= cost - _CALL
        if left < 0:
            called.add(statement)
    return called


def choose_in_memory(flow: Flow, divergence: Divergence, called: set[Statement]) -> set[str]:
    """The registers that calls pass, and if too many others are live at once, the longest lived."""
    chosen = {name for each in called for name in (*each.results(), *_vectors(flow.uses(each), divergence))}
    counts = Counter(name for block in flow.blocks for name in block.live_in - chosen)
    spans = sorted((counts[name], name) for name in _vectors(list(counts), divergence))
    excess = sum(span for span, _ in spans) - _MOST_LIVE
    while excess > 0:
        span, name = spans.pop()
        chosen.add(name)
        excess -= span
    return chosen


def has_many_accesses(flow: Flow, divergence: Divergence) -> bool:
    """Whether loads and stores should share the loops that they fall back on, at the price of a call."""
    addresses = (_address_shape(each, divergence) for block in flow.blocks for each in block.statements)
    return sum(each is not None and not each.is_uniform for each in addresses) > _FEW_ACCESSES


def _address_shape(statement: Statement, divergence: Divergence) -> Shape | None:
    return next(
        (divergence.shape(each.base) for each in statement.operands if isinstance(each, Address)), None
    )


def _vectors(names: list[str], divergence: Divergence) -> Iterator[str]:
    return (name for name in names if not divergence.shape(name).is_exact)


def _cost(statement: Statement, divergence: Divergence) -> float:
    """Zero for a statement on scalars."""
    modifiers, results = statement.modifiers, statement.results()
    address = _address_shape(statement, divergence)
    if statement.opcode in ("ld", "st") and address is not None:
        elements = len(results or statement.sources()[1:]) or 1
        return (
            0 if address.is_uniform else elements * (8 if address.is_scattered or not address.is_exact else 3)
        )
    if address is None and not any(_vectors(results, divergence)):
        return 0
    kind = modifiers[-1] if modifiers else ""
    cost = _COSTS.get(statement.opcode, 1) * (2 if kind.endswith("64") or "wide" in modifiers else 1)
    return cost + _HALVES.get(kind, 0) * (statement.opcode != "cvt") * (3 if statement.opcode == "fma" else 1)

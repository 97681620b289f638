"""Joins a thread's loads of neighbouring elements, so that scattered lanes need one gather for all."""

from __future__ import annotations

from dataclasses import replace

from infinirt_core.backends.cpu.compiler.divergence import LaneDivergence
from infinirt_core.backends.cpu.compiler.flow import BasicBlock
from infinirt_core.backends.ptx.syntax import Address, Statement

_MOST_ELEMENTS = 4
# With any of these between two loads, the second may see another value.
_ORDERING = {"st", "atom", "red", "cp", "service", "mbarrier", "membar", "fence", "bar", "barrier"}
_ORDERING |= {"stmatrix", "wmma"}


def coalesce_loads(block: BasicBlock, divergence: LaneDivergence, written_once: set[str]) -> None:
    """A later load moves up to the first, which is safe for a register that nothing else writes."""
    # For each instruction's name and base register, the place of the load that the next may join.
    open_loads: dict[tuple[str, str], int] = {}
    kept: list[Statement] = []
    for statement in block.statements:
        if statement.opcode in _ORDERING or (statement.opcode == "ld" and not _is_plain(statement)):
            open_loads.clear()
        elif (
            statement.opcode == "ld"
            and isinstance(statement.operands[0], str)
            and divergence.shape(statement.operands[1].base).is_scattered
        ):
            target, (base, offset) = statement.operands[:2]
            first = open_loads.get((statement.name, base))
            if (
                first is not None
                and target in written_once
                and target not in block.live_in
                and _end(kept[first]) == offset
            ):
                targets, address = kept[first].operands
                kept[first] = replace(kept[first], operands=[[*targets, target], address])
                continue
            statement = replace(statement, operands=[[target], Address(base, offset)])
            open_loads[statement.name, base] = len(kept)
        kept.append(statement)
        results = statement.results()
        open_loads = {key: place for key, place in open_loads.items() if key[1] not in results}
    block.statements = kept


def _is_plain(load: Statement) -> bool:
    return set(load.modifiers[:-1]) <= {"global", "nc", "param", "const", "shared", "local", "v2", "v4"}


def _end(load: Statement) -> int | None:
    """The offset after its last element, if it has room for another."""
    count = len(load.operands[0])
    return (
        load.operands[1].offset + count * int(load.modifiers[-1][1:]) // 8 if count < _MOST_ELEMENTS else None
    )

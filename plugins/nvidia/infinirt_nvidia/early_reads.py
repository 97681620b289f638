"""Works out what a kernel does before the wait that its author placed."""

from __future__ import annotations

from functools import lru_cache

from infinirt_core.backends.ptx import LABEL, WAIT, Analysis, Statement, analyse, global_accesses, read_ptx
from infinirt_core.plugin.errors import Error, UnsupportedError


def is_wait(statement: Statement) -> bool:
    return statement.opcode == WAIT or statement.name == "griddepcontrol.wait"


def before_wait(statements: list[Statement]) -> set[int]:
    """The statements that a thread can reach without passing a wait."""
    labels = {each.operands[0]: place for place, each in enumerate(statements) if each.opcode == LABEL}
    reached: set[int] = set()
    pending = [0]
    while pending:
        place = pending.pop()
        if place in reached or place >= len(statements):
            continue
        if is_wait(statement := statements[place]) and not statement.guard:
            continue
        reached.add(place)
        if statement.opcode == "bra":
            pending.append(labels[statement.operands[0]])
        if statement.guard or statement.opcode not in ("bra", "ret", "exit"):
            pending.append(place + 1)
    return reached


def early_params(analysis: Analysis, early: list[Statement]) -> frozenset[int]:
    """The parameters that the early statements may read through. Raise if they do more than read."""
    found: set[int] = set()
    for statement in early:
        refusal = UnsupportedError(f"it may run {statement.name} before its wait")
        if statement.opcode in ("call", "brx"):
            raise refusal
        for address, _, writes in global_accesses(statement):
            params = analysis.params_behind(address)
            if params is None or (writes and not analysis.is_on_chip(address)):
                raise refusal
            found |= params
    return frozenset(found)


def is_constant_load(statement: Statement) -> bool:
    """Say whether a statement is a read-only load, which the assembler may move above the wait."""
    return statement.opcode == "ldu" or (statement.opcode == "ld" and "nc" in statement.modifiers)


@lru_cache(1024)
def params_before_wait(ptx: str) -> frozenset[int] | None:
    """Return the parameters that a module's one kernel may read through before it waits.

    Return None if it cannot start early as it is. It must wait on every path, since the next kernel waits
    only for this one.
    """
    try:
        if (
            "griddepcontrol.wait" not in ptx
            or (unit := read_ptx(ptx.encode())) is None
            or len(unit.kernels) != 1
        ):
            return None
        (kernel,) = unit.parsed.kernels.values()
        statements = kernel.code.statements
        early = before_wait(statements)
        if len(statements) - 1 in early or any(statements[at].opcode in ("ret", "exit") for at in early):
            return None
        analysis = analyse(unit.parsed, kernel, unit.describe(*unit.kernels).params or ())
        return early_params(
            analysis, [each for at, each in enumerate(statements) if at in early or is_constant_load(each)]
        )
    except Error:
        return None

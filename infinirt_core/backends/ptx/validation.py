"""Finds the undefined names in PTX that no compiler of ours wrote."""

from __future__ import annotations

from infinirt_core.backends.ptx.syntax import DIRECTIVE, LABEL, UNPARSED, Function, Module, Statement
from infinirt_core.plugin.errors import CompileError


def check_names(module: Module) -> None:
    """Raise if an instruction jumps to a label or writes a register that its function lacks."""
    if not module.header.startswith(".version"):
        raise CompileError("the PTX does not begin with its .version")
    for function in module.functions.values():
        labels = {each.operands[0] for each in function.code.statements if each.opcode == LABEL}
        for statement in function.code.statements:
            for name in _undefined(function, statement, labels):
                text = " ".join(statement.text.split())
                raise CompileError(f"{function.name} has no {name.partition('@')[0]}, which `{text}` uses")


def _undefined(function: Function, statement: Statement, labels: set[str]) -> list[str]:
    if statement.opcode == "bra":
        return [name for name in statement.operands if name not in labels]
    if statement.opcode in (DIRECTIVE, LABEL, UNPARSED):
        return []
    declared = function.code.registers, [each.name for each in (*function.params, *function.results)]
    return [name for name in statement.results() if not any(name in names for names in declared)]

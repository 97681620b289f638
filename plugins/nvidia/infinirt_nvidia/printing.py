"""Writes PTX for one kernel of a module, with its statements changed."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from infinirt_core.backends.ptx import WAIT, Function, Module, Statement, Variable


def print_module(
    module: Module,
    items: Collection[Variable | Function],
    print_function: Callable[[Function], str],
    print_variable: Callable[[Variable], str] = lambda variable: variable.text,
) -> str:
    """The `items`, in their order, with the declarations of their functions. Source lines are left out."""
    names, parts = {item.name for item in items}, [re.sub(r",\s*debug", "", module.header)]
    for item in (item for item in module.items if item.name in names):
        if isinstance(item, Variable):
            parts.append(print_variable(item))
        else:
            parts.append(f"{item.head};" if item.body is None else print_function(item))
    return "\n".join([*parts, ""])


def print_body(head: str, lines: list[str]) -> str:
    return "\n".join([head, "{", *lines, "}"])


def without_marks(statements: list[Statement]) -> list[Statement]:
    return [statement for statement in statements if statement.opcode != WAIT]


def with_modifiers(statement: Statement, opcode: str, modifiers: Collection[str]) -> str:
    """Return the statement's text, with another opcode and other modifiers."""
    name = re.compile(rf"(?<![\w%$]){statement.opcode}(\s*\.[\w:]+)+")
    return name.sub(".".join([opcode, *modifiers]), statement.text, count=1)

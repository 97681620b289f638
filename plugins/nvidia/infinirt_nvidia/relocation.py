"""Makes a template's instance, which is a module of its own to the driver, use its module's variables."""

from __future__ import annotations

import re
from collections.abc import Mapping

from infinirt_core.backends.ptx import Function, Module, Statement, Variable
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_nvidia.printing import print_body, print_module, with_modifiers, without_marks


def relocate(module: Module, kernel: Function, addresses: Mapping[str, int]) -> str:
    """PTX in which those variables are at those addresses, and so all constants are in global memory."""
    needs = module.needs(kernel)
    statements = [each for item in needs if isinstance(item, Function) for each in item.code.statements]
    own = [item for item in needs if isinstance(item, Variable) and item.name not in addresses]
    if any(each.opcode == "call" and each.call()[1] not in module.functions for each in statements) or any(
        name in addresses for variable in own for name in variable.mentions()
    ):
        raise UnsupportedError(
            "this template reaches the module's variables through pointers, so instantiate it in the source"
        )

    def print_function(function: Function) -> str:
        lines = [_relocated(each, addresses) for each in without_marks(function.code.statements)]
        return print_body(function.head, lines)

    def print_variable(variable: Variable) -> str:
        return variable.text.replace(".const", ".global", 1)

    items = [
        each for each in module.items if isinstance(each, Variable) or not each.is_kernel or each is kernel
    ]
    return print_module(module, items, print_function, print_variable)


def _relocated(statement: Statement, addresses: Mapping[str, int]) -> str:
    text = statement.text
    if "const" in statement.modifiers:
        modifiers = ["global" if each == "const" else each for each in statement.modifiers]
        text = with_modifiers(statement, statement.opcode, modifiers)
    for name in addresses.keys() & statement.sources():
        offset = sum(getattr(each, "offset", 0) for each in statement.operands)
        text = re.sub(rf"(?<![\w%$.]){re.escape(name)}(?![\w$.])[-+\s\d]*", "%infinirt_address", text)
        setting = f".reg .b64 %infinirt_address; mov.u64 %infinirt_address, {addresses[name] + offset};"
        text = f"{{ {setting} {text} }}"
    return text

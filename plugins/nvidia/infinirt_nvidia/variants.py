"""Rewrites a kernel's PTX so that it can be merged with its like, or start early."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from infinirt_core.backends.ptx import DIRECTIVE, Address, Function, Statement, Unit, analyse
from infinirt_core.plugin import SLOT_BYTES, Wait
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_nvidia.early_reads import before_wait, early_params, is_constant_load, is_wait
from infinirt_nvidia.printing import print_body, print_module, with_modifiers, without_marks

_WAIT = Statement("griddepcontrol", ("wait",), text="griddepcontrol.wait;")
_LET_NEXT_START = "griddepcontrol.launch_dependents;"
_TABLE = "infinirt_table"
_LAUNCH_SHAPE = re.compile(r"%n?ctaid\.z|%n?ctaid\b(?!\.)|%gridid|%n?cluster\w*|\.\w*cluster\w*|%envreg")
# With one of these, a block's threads may meet, and so cannot go on to another launch's work one by one.
_COOPERATING = {"bar", "barrier", "mbarrier", "activemask", "call", "brx", "shfl", "vote", "sync", "aligned"}


class Request(NamedTuple):
    """The arguments of the `kernel_variant` hook."""

    merged: bool = False
    wait: Wait = Wait.NEVER
    rows: int = 1
    signals: bool = True


class Variant(NamedTuple):
    text: str
    early_params: frozenset[int]
    rows: int


def rewrite(unit: Unit, symbol: str, request: Request) -> Variant:
    """A module with only this kernel, changed as `kernel_variant` describes."""
    module, info = unit.parsed, unit.describe(symbol)
    kernel, (merged, wait, rows, signals) = module.kernels[symbol], request
    if info.opaque or info.stateful:
        raise UnsupportedError(info.opaque or "it prints, or uses its module's variables")
    needs = module.needs(kernel)
    bodies = {each: without_marks(each.code.statements) for each in needs if isinstance(each, Function)}
    if not unit.is_exact and any(map(_may_fuse, bodies.values())):
        raise UnsupportedError("the driver may fuse its multiplications and additions in another way")
    reads: frozenset[int] = frozenset()
    if wait is not Wait.NEVER:
        bodies = {function: list(map(_ordinary_load, statements)) for function, statements in bodies.items()}
    if wait is Wait.AT_ENTRY:
        bodies[kernel] = _wait_at_entry(bodies[kernel])
    elif wait is Wait.AS_PLACED:
        statements = kernel.code.statements
        if not any(map(is_wait, statements)):
            raise UnsupportedError("its author placed no wait")
        early = before_wait(statements)
        reads = early_params(analyse(module, kernel, info.params or ()), [statements[at] for at in early])
        bodies[kernel] = _wait_as_placed(statements, early)
    rows = rows if merged and not any(map(_cooperates, bodies[kernel])) else 1

    def print_function(function: Function) -> str:
        head, statements = function.head, bodies[function]
        if merged:
            statements = _in_one_layer(function, statements)
        if merged and function is kernel:
            head = f".visible .entry {symbol}(.param .u64 {_TABLE}){kernel.directives}"
            statements = _from_table(kernel, statements, rows)
        lines = [_rounded(each) if unit.is_exact else each.text for each in statements]
        starts_next = function is kernel and wait is not Wait.NEVER and signals
        return print_body(head, [_LET_NEXT_START] * starts_next + lines)

    text = print_module(module, needs, print_function)
    return Variant(text if wait is Wait.NEVER else _for_hopper(text), reads, rows)


def _for_hopper(text: str) -> str:
    """The wait needs PTX 7.8 and sm_90, which runs what was written for earlier targets."""
    text = re.sub(r"\.version ([1-6]\.\d|7\.[0-7])\b", ".version 7.8", text, count=1)
    return re.sub(r"\.target sm_[1-8]\d\b", ".target sm_90", text, count=1)


def _is_unrounded(statement: Statement) -> bool:
    is_float = statement.opcode in ("add", "sub", "mul") and "f" in statement.modifiers[-1]
    return is_float and {"rn", "rz", "rm", "rp"}.isdisjoint(statement.modifiers)


def _rounded(statement: Statement) -> str:
    """A rounding that is spelled out keeps the assembler from fusing, as it was told for the original."""
    if _is_unrounded(statement):
        return with_modifiers(statement, statement.opcode, ("rn", *statement.modifiers))
    return statement.text


def _may_fuse(statements: list[Statement]) -> bool:
    """Whether a product that need not be rounded can reach such a sum. Quotients end in a product."""
    products: set[str] = set()
    count = -1
    while count < len(products):
        count = len(products)
        for each in statements:
            is_passed_on = each.opcode in ("mov", "neg", "abs") and not products.isdisjoint(each.sources())
            is_approximate = "approx" in each.modifiers or "full" in each.modifiers
            if is_passed_on or is_approximate or (each.opcode == "mul" and _is_unrounded(each)):
                products.update(each.results())
    sums = (each for each in statements if each.opcode != "mul" and _is_unrounded(each))
    return any(not products.isdisjoint(each.sources()) for each in sums)


def _ordinary_load(statement: Statement) -> Statement:
    if not is_constant_load(statement):
        return statement
    modifiers = tuple(each for each in statement.modifiers if each != "nc")
    return replace(
        statement, opcode="ld", modifiers=modifiers, text=with_modifiers(statement, "ld", modifiers)
    )


def _wait_at_entry(statements: list[Statement]) -> list[Statement]:
    place = next((at for at, each in enumerate(statements) if not _is_arithmetic(each)), len(statements))
    return [*statements[:place], _WAIT, *statements[place:]]


def _is_arithmetic(statement: Statement) -> bool:
    if statement.opcode == DIRECTIVE or (statement.opcode == "ld" and statement.spaces == ["param"]):
        return True
    return statement.has_result and not any(isinstance(each, Address) for each in statement.operands)


def _wait_as_placed(statements: list[Statement], early: set[int]) -> list[Statement]:
    rewritten = []
    for place, statement in enumerate(statements):
        if is_wait(statement) or (place in early and statement.opcode in ("ret", "exit")):
            # The next kernel waits only for this one, which therefore must not end before the last.
            guard = re.match(r"(@\s*!?\s*[\w%$]+\s)?", statement.text)
            rewritten.append(replace(_WAIT, text=(guard[0] if guard else "") + _WAIT.text))
        if not is_wait(statement):
            rewritten.append(statement if place in early else _ordinary_load(statement))
    runs_off_the_end = len(statements) - 1 in early and statements[-1].name not in ("ret", "exit")
    return rewritten + [_WAIT] * runs_off_the_end


def _cooperates(statement: Statement) -> bool:
    return "shared" in statement.spaces or not _COOPERATING.isdisjoint(
        [statement.opcode, *statement.modifiers]
    )


def _in_one_layer(function: Function, statements: list[Statement]) -> list[Statement]:
    """Show the code a grid that is one block deep."""

    def flattened(move: Statement) -> Statement:
        text = move.text.replace("%nctaid.z", "1").replace("%ctaid.z", "0")
        return replace(move, text=text) if move.opcode == "mov" else move

    statements = list(map(flattened, statements))
    for text in (function.directives, *(each.text for each in statements)):
        if found := _LAUNCH_SHAPE.search(text):
            raise UnsupportedError(f"it depends on the shape of its launch, through {found[0]}")
    return statements


def _from_table(kernel: Function, statements: list[Statement], rows: int) -> list[Statement]:
    """Load the arguments from layer `blockIdx.z`'s rows of a table."""
    starts, row_bytes = {}, SLOT_BYTES * len(kernel.params)
    for index, param in enumerate(kernel.params):
        starts[param.name] = index * SLOT_BYTES if param.size <= SLOT_BYTES else row_bytes
        row_bytes += 0 if param.size <= SLOT_BYTES else -(-param.size // SLOT_BYTES) * SLOT_BYTES
        if param.alignment > SLOT_BYTES:
            raise UnsupportedError(f"it takes a struct that is aligned to {param.alignment} bytes")

    def changed(statement: Statement) -> Statement:
        if rows > 1 and statement.opcode in ("ret", "exit"):
            return replace(
                statement, text=re.sub(r"\b(ret|exit)(\.uni)?\s*;", "bra $infinirt_next;", statement.text)
            )
        if starts.keys().isdisjoint(statement.sources()):
            return statement
        if statement.opcode != "ld":
            raise UnsupportedError("it takes the address of a parameter")
        base, offset = statement.operands[1]
        kinds = [each for each in statement.modifiers if not each.startswith("param")]
        text = with_modifiers(statement, "ld", ["global", "nc", *kinds])
        return replace(statement, text=f"{text[: text.index('[')]}[%infinirt_row+{starts[base] + offset}];")

    before = f"""
.reg .b64 %infinirt_row;
.reg .b32 %infinirt_layer;
ld.param.u64 %infinirt_row, [{_TABLE}];
cvta.to.global.u64 %infinirt_row, %infinirt_row;
mov.u32 %infinirt_layer, %ctaid.z;
mad.wide.u32 %infinirt_row, %infinirt_layer, {rows * row_bytes}, %infinirt_row;
"""
    after = ""
    if rows > 1:
        before += f".reg .b32 %infinirt_left;\n.reg .pred %infinirt_more;\nmov.u32 %infinirt_left, {rows};\n"
        before += "$infinirt_start:"
        after = f"""
$infinirt_next:
add.u64 %infinirt_row, %infinirt_row, {row_bytes};
sub.u32 %infinirt_left, %infinirt_left, 1;
setp.ne.u32 %infinirt_more, %infinirt_left, 0;
@%infinirt_more bra $infinirt_start;
ret;
"""
    return [Statement(DIRECTIVE, text=before), *map(changed, statements), Statement(DIRECTIVE, text=after)]

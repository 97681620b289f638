"""Rewrites a kernel's PTX so that it can be merged with its like, or start early."""

from __future__ import annotations

import re
from typing import NamedTuple

from infinirt_core.plugin import SLOT_BYTES, Wait
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_nvidia.early_reads import before_wait, early_params, split
from infinirt_nvidia.ptx import WAIT, Entry, Ptx

_LET_NEXT_START = "griddepcontrol.launch_dependents;"
_TABLE = "infinirt_table"
_UNROUNDED = re.compile(r"\b(add|sub|mul)(?=(?:\.ftz|\.sat)*\.b?f(?:16|32|64))")
_CONSTANT_LOAD = re.compile(r"\b(?:ldu|(ld\.global\S*?)\.nc)(?=[.\s])")
_LAUNCH_SHAPE = re.compile(r"%n?ctaid\.z|%n?ctaid\b(?!\.)|%gridid|%n?cluster\w*|\.\w*cluster\w*|%envreg")


# With one of these, a block's threads may meet, and so cannot go on to another launch's work one by one.
_COOPERATION = re.compile(
    r"\b(bar|barrier|mbarrier|shfl|vote|match|redux|activemask|call|brx)\b|\.shared|\.sync|\.aligned"
)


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


def rewrite(module: Ptx, entry: Entry, request: Request) -> Variant:
    """A module with only this kernel, changed as `kernel_variant` describes."""
    merged, wait, rows, signals = request
    if module.is_stateful(entry):
        raise UnsupportedError("it prints, or uses its module's global variables")
    common, statements, parameters = module.common.replace(WAIT, ""), entry.statements(), entry.parameters
    reads: frozenset[int] = frozenset()
    if wait is Wait.AS_PLACED:
        statements, reads = _wait_as_placed(entry, statements)
    elif wait is Wait.AT_ENTRY:
        statements = _wait_at_entry(statements)
    else:
        statements = [statement for statement in statements if statement != WAIT]
    body = "\n".join(statements)
    if wait is not Wait.NEVER:
        if re.search(r"\b(tex|tld4)\.", body + common):
            raise UnsupportedError("it reads textures, which can move above a wait")
        common = _ordinary_loads(common)
    rows = rows if merged and not _COOPERATION.search(body) else 1
    if merged:
        common, body, parameters = _merge(entry, common, body, rows)
    if wait is not Wait.NEVER and signals:
        body = f"{_LET_NEXT_START}\n{body}"
    text = f"{common}\n.visible .entry {entry.name}({parameters}){entry.directives}{{\n{body}\n}}\n"
    # A rounding that is spelled out keeps the assembler from fusing, as it was told for the original.
    return Variant(_UNROUNDED.sub(r"\1.rn", text), reads, rows)


def _ordinary_loads(code: str) -> str:
    """The assembler may move a load that is marked as constant above the wait."""
    return _CONSTANT_LOAD.sub(lambda load: load[1] or "ld", code)


def _wait_at_entry(statements: list[str]) -> list[str]:
    statements = [_ordinary_loads(statement) for statement in statements if statement != WAIT]
    place = next(
        (place for place, each in enumerate(statements) if not _is_arithmetic(each)), len(statements)
    )
    return [*statements[:place], WAIT, *statements[place:]]


def _is_arithmetic(statement: str) -> bool:
    _, opcode, operands = split(statement)
    if opcode.startswith((".", "ld.param")):
        return True
    return bool(opcode) and "[" not in operands and not re.match(r"bra|brx|call|ret|exit|trap", opcode)


def _wait_as_placed(entry: Entry, statements: list[str]) -> tuple[list[str], frozenset[int]]:
    if WAIT not in statements:
        raise UnsupportedError("its author placed no wait")
    early = before_wait(statements)
    reads = early_params(entry, statements, early)
    rewritten = []
    for place, statement in enumerate(statements):
        guard, opcode, _ = split(statement)
        if place in early and opcode.partition(".")[0] in ("ret", "exit"):
            # The next kernel waits only for this one, which therefore must not end before the last.
            rewritten.append(guard + WAIT)
        rewritten.append(statement if place in early else _ordinary_loads(statement))
    return rewritten, reads


def _merge(entry: Entry, common: str, body: str, rows: int) -> tuple[str, str, str]:
    """Load the arguments from layer `blockIdx.z`'s rows of a table, and show the kernel one layer."""
    names = entry.param_names
    for index, name in enumerate(names):
        body = re.sub(
            rf"ld\.param(?:::\w+)?(\S*\s+[^;\[]*)\[{re.escape(name)}(?:\+(\d+))?\]",
            lambda load: f"ld.global.nc{load[1]}[%infinirt_row+{index * SLOT_BYTES + int(load[2] or 0)}]",  # noqa: B023
            body,
        )
    if not set(re.findall(r"[\w$]+", body)).isdisjoint(names):
        raise UnsupportedError("it takes the address of a parameter")
    common, body = (
        re.sub(
            r"(mov\.[ub]32\s+[%\w]+,\s*)%(n?)ctaid\.z", lambda move: move[1] + ("1" if move[2] else "0"), code
        )
        for code in (common, body)
    )
    if found := _LAUNCH_SHAPE.search(entry.directives + body + common):
        raise UnsupportedError(f"it depends on the shape of its launch, through {found[0]}")
    prelude = f"""
.reg .b64 %infinirt_row;
.reg .b32 %infinirt_layer;
ld.param.u64 %infinirt_row, [{_TABLE}];
cvta.to.global.u64 %infinirt_row, %infinirt_row;
mov.u32 %infinirt_layer, %ctaid.z;
mad.wide.u32 %infinirt_row, %infinirt_layer, {rows * len(names) * SLOT_BYTES}, %infinirt_row;
"""
    if rows > 1:
        body = _repeated(body, rows, len(names) * SLOT_BYTES)
    return common, prelude + body, f".param .u64 {_TABLE}"


def _repeated(body: str, rows: int, row_bytes: int) -> str:
    body = re.sub(r"\b(?:ret|exit)(?:\.uni)?\s*;", "bra $infinirt_next;", body)
    return f"""
.reg .b32 %infinirt_left;
.reg .pred %infinirt_more;
mov.u32 %infinirt_left, {rows};
$infinirt_start:
{body}
$infinirt_next:
add.u64 %infinirt_row, %infinirt_row, {row_bytes};
sub.u32 %infinirt_left, %infinirt_left, 1;
setp.ne.u32 %infinirt_more, %infinirt_left, 0;
@%infinirt_more bra $infinirt_start;
ret;
"""

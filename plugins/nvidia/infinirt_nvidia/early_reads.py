"""Works out what a kernel does before the wait that its author placed."""

from __future__ import annotations

import re
from collections import defaultdict

from infinirt_core.plugin.errors import UnsupportedError
from infinirt_nvidia.ptx import WAIT, Entry

_INSTRUCTION = re.compile(r"(@!?[\w%$]+\s+)?([\w.:]+)\s*(.*);", re.DOTALL)
_NAME = re.compile(r"[%A-Za-z_$][\w$]*")
_FIRST_OPERAND = re.compile(r"\{[^}]*\}|[^,]*")
_HARMLESS = re.compile(r"(ld|st|atom|red)\S*\.(param|shared|local|const)|prefetch|cp\.async\.bulk\.prefetch")
_READ = re.compile(r"ldu?\.|cp\.async\.c[ag]\.")


def split(statement: str) -> tuple[str, str, str]:
    """An instruction's guard, opcode and operands. All are empty for a label or a brace."""
    found = _INSTRUCTION.fullmatch(statement)
    return (found[1] or "", found[2], found[3]) if found else ("", "", "")


def before_wait(statements: list[str]) -> set[int]:
    """The statements that a thread can reach without passing a wait."""
    labels = defaultdict(list)
    for place, statement in enumerate(statements):
        if statement.endswith(":"):
            labels[statement[:-1].strip()].append(place)
    reached: set[int] = set()
    pending = [0]
    while pending:
        place = pending.pop()
        if place in reached or place >= len(statements) or statements[place] == WAIT:
            continue
        reached.add(place)
        guard, opcode, operands = split(statements[place])
        root = opcode.partition(".")[0]
        if root == "bra":
            pending += labels[operands.strip()]
        if guard or root not in ("bra", "ret", "exit"):
            pending.append(place + 1)
    return reached


def early_params(entry: Entry, statements: list[str], early: set[int]) -> frozenset[int]:
    """The parameters that the early statements may read through. Raise if they do more than read."""
    origins = _origins(entry, statements)
    found: set[int] = set()
    for place in early:
        _, opcode, operands = split(statements[place])
        addresses = re.findall(r"\[([^\]]*)\]", operands)
        if opcode.startswith(".") or _HARMLESS.match(opcode):
            continue
        if _READ.match(opcode):
            found.update(*(origins[name] for name in _NAME.findall(addresses[-1])))
        elif addresses or opcode.partition(".")[0] in ("call", "brx"):
            raise UnsupportedError(f"it may run {opcode} before its wait")
    return frozenset(found)


def _origins(entry: Entry, statements: list[str]) -> defaultdict[str, set[int]]:
    """For each register, the parameters that its value may come from."""
    origins: defaultdict[str, set[int]] = defaultdict(set)
    for index, name in enumerate(entry.param_names):
        origins[name].add(index)
    flows: defaultdict[str, list[str]] = defaultdict(list)
    for statement in statements:
        _, opcode, operands = split(statement)
        first = _FIRST_OPERAND.match(operands)
        if opcode.startswith(".") or first is None or "[" in first[0]:
            continue
        targets, sources = _NAME.findall(first[0]), _NAME.findall(operands[first.end() :])
        if "[" in operands and not (opcode.startswith("ld.param") and origins.get(sources[0])):
            # What comes from memory may be any parameter's pointer, if it is wide enough to be one.
            sources = entry.param_names if re.search(r"64|128", opcode) else []
        for source in sources:
            flows[source] += targets
    pending = entry.param_names
    while pending:
        source = pending.pop()
        for target in flows[source]:
            if not origins[source] <= origins[target]:
                origins[target] |= origins[source]
                pending.append(target)
    return origins

"""What a function's bytecode says of the state that it can reach."""

from __future__ import annotations

import dis
from dataclasses import dataclass, field
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import dropwhile, takewhile
from types import CodeType
from weakref import WeakKeyDictionary

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_USES = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_CELL_USES = {"LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_DEREF", "DELETE_DEREF"}
# How many values on the stack each takes, down to the object that it changes.
_STORES = {"STORE_ATTR": 1, "DELETE_ATTR": 1, "STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}
# These add to a container and tell nothing of what it holds.
ADDERS = {"append", "appendleft", "extend", "add"}
_CHANGERS = {"pop", "popleft", "popitem", "insert", "remove", "discard", "clear", "update", "setdefault"}
_LOOKUPS = {"getattr", "hasattr"}
_REFLECTION = {"vars", "globals", "__dict__", "asdict", "astuple", "replace", "attrgetter", "methodcaller"}


@dataclass
class Names:
    """`read` has the attributes, globals and closure variables whose contents may matter.

    `added_to` has those that are only appended to, and `chains` each variable with the attributes taken from
    it.
    """

    read: set[str] = field(default_factory=set)
    added_to: set[str] = field(default_factory=set)
    chains: set[tuple[str, ...]] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    is_reflective: bool = False
    may_store: bool = False

    def include(self, other: Names, surely_runs: bool = True) -> None:
        self.read |= other.read
        self.added_to |= other.added_to
        self.chains |= other.chains
        self.globals |= other.globals
        self.imports |= other.imports
        self.is_reflective |= other.is_reflective and surely_runs
        self.may_store |= other.may_store and surely_runs


_known: WeakKeyDictionary[CodeType, Names] = WeakKeyDictionary()


def names_in(code: CodeType) -> Names:
    """For a function, with the functions and comprehensions inside it."""
    if code not in _known:
        _known[code] = _read(code, set(code.co_freevars))
    return _known[code]


def _read(code: CodeType, outer_cells: set[str]) -> Names:
    names = Names()
    is_constructor = code.co_name in ("__init__", "__post_init__")
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        if opname in _ATTRIBUTE_LOADS | _GLOBAL_USES | _CELL_USES:
            following = (instructions[later] for later in range(place + 1, len(instructions)))
            chain = [
                each.argval for each in takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, following)
            ]
            (names.added_to if chain and chain[0] in ADDERS else names.read).add(name)
            if opname not in _ATTRIBUTE_LOADS:
                names.chains.add((name, *chain))
            if opname in _GLOBAL_USES:
                names.globals.add(name)
            is_dynamic = name in _LOOKUPS and not _has_constant_name(instructions[place + 2 : place + 12])
            names.is_reflective |= is_dynamic or name in _REFLECTION
            is_outer = opname in _GLOBAL_USES or name in outer_cells
            names.may_store |= name == "setattr" or (is_outer and not opname.startswith(("LOAD", "IMPORT")))
            names.may_store |= name in _CHANGERS and not _is_local(code, instructions, place, 1)
        elif opname in _STORES and not is_constructor:
            names.may_store |= not _is_local(code, instructions, place, _STORES[opname])
            names.read.update([name] if isinstance(name, str) else [])
        elif opname == "IMPORT_NAME":
            names.imports.add(name)
        elif _is_name(instruction):
            names.read.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.include(_read(constant, outer_cells))
        elif isinstance(constant, tuple):  # A class pattern's attributes, or names for getattr.
            names.read.update(each for each in constant if isinstance(each, str))
    return names


def _has_constant_name(rest: list[dis.Instruction]) -> bool:
    """Whether a call of `getattr`, after its first variable, has a plain string for the attribute's name."""
    arguments = list(dropwhile(lambda each: each.opname in ("LOAD_ATTR", "PUSH_NULL"), rest))
    simple = list(
        takewhile(
            lambda each: each.opname.startswith("LOAD") and each.opname not in _ATTRIBUTE_LOADS, arguments
        )
    )
    return (
        0 < len(simple) < len(arguments) and _is_name(simple[0]) and "CALL" in arguments[len(simple)].opname
    )


def _is_name(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


def _is_local(code: CodeType, instructions: list[dis.Instruction], place: int, depth: int) -> bool:
    """Whether the value at that depth of the stack comes from a local variable that is no argument."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    while depth > 0 and place > 0:
        place -= 1
        depth -= dis.stack_effect(instructions[place].opcode, instructions[place].arg)
    source = instructions[place]
    name = source.argval[-depth] if isinstance(source.argval, tuple) and source.argval else source.argval
    return source.opname.startswith("LOAD_FAST") and name not in code.co_varnames[:count]

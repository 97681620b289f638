"""The PTX parser. A statement that it does not understand is kept, with the opcode `UNPARSED`."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeAlias

from infinirt_core.plugin.errors import CompileError

# INFINIRT_WAIT() leaves this comment, so that the kernel itself is unchanged. It is parsed as `WAIT`.
WAIT_MARK = "// infinirt.wait"
WAIT, LABEL, DIRECTIVE, UNPARSED = "infinirt_wait", "label", "directive", "unparsed"

_NAME = r"[%$A-Za-z_][\w$]*"
_NUMBER = r"[-+]?(?:0[xXfFdDbB]\w+|\d+\.?\d*(?:[eE][-+]?\d+)?U?)"
_STRING = r'"(?:\\.|[^"\\])*"'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_UP_TO_SEMICOLON = rf'(?:[^;"]+(?=[;"])|{_STRING})*;'
_TOP_LEVEL = re.compile(
    r"\s*(?:(?P<line>\.(?:version|target|address_size|file)\b[^\n]*)"
    r"|\.section\b[^{]*\{[^}]*\}"
    r"|(?P<head>(?:\.\w+\s+)*\.(?:entry|func)\b(?:\.pragma[^;]*;|[^{;])*)(?P<opening>[{;])"
    rf"|(?P<other>{_UP_TO_SEMICOLON}))"
)
_HEAD = re.compile(
    r"\.(entry|func)\s*(?:\.attribute\s*\((?:[^()]|\([^)]*\))*\)\s*)?"
    rf"(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?(.*)",
    re.DOTALL,
)
_STATEMENT = re.compile(
    rf"\s*(?:(?P<line>\.(?:loc|file)\b[^\n]*)|(?P<brace>[{{}}])|(?P<label>{_NAME})\s*:(?!:)"
    rf"|(?P<other>{_UP_TO_SEMICOLON}))"
)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({_NAME})\s+)?([a-z]\w*)((?:\s*\.[\w:]+)*)(.*);", re.DOTALL)
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\[{(]+)\s*(?:,|$)")
_ATOM = re.compile(rf"(!?)\s*({_NAME})((?:\.\w+)?)|{_NUMBER}")
_SUM = re.compile(rf"(?:({_NAME})\s*)?((?:[-+\s]*(?:0[xX][\da-fA-F]+|\d+)U?\s*)*)")
_DECLARATION = re.compile(r"((?:\s*\.(?:attribute\s*\([^)]*\)|align\s+\d+|[\w:]+))+)\s*([^=;]*)=?([^;]*)")
_DECLARED = re.compile(rf"({_NAME})\s*(?:<(\d+)>)?((?:\s*\[\s*\d*\s*\])*)")
_TYPE = re.compile(r"\.(pred|[usbf](\d+)(x2)?)\b")
_SPACE = re.compile(r"\.(reg|param|local|shared|const|global)\b")
_LOCATION = re.compile(r"\.loc\s+(\d+\s+\d+\s+\d+)(?:.*inlined_at\s+(\d+\s+\d+\s+\d+))?")


class Address(NamedTuple):
    """`[base + offset]`, or as the source of a `mov`, a variable's address. `base` may be empty."""

    base: str
    offset: int


# A register, a variable, a label or a literal, with "!" if it is negated; a list of them; or an address.
Operand: TypeAlias = "str | list[str] | Address"


@dataclass(slots=True, eq=False)
class Statement:
    """An instruction, a label or a directive. `text` is as written.

    A name that an inner scope declares has "@" and a number added, so that each is unique in its function.
    `lines` holds the file and line of its source, then of each call that it was inlined at.
    """

    opcode: str
    modifiers: tuple[str, ...] = ()
    operands: list[Any] = field(default_factory=list)
    guard: str = ""
    text: str = ""
    lines: tuple[tuple[int, int], ...] = ()
    # Analyses ask for these very often, so operands must not change in place.
    _results: list[str] | None = field(default=None, init=False, repr=False)
    _sources: list[str] | None = field(default=None, init=False, repr=False)

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    @property
    def spaces(self) -> list[str]:
        kinds = (modifier.partition(":")[0] for modifier in self.modifiers)
        return [kind for kind in kinds if kind in ("global", "shared", "local", "const", "param")]

    @property
    def has_result(self) -> bool:
        """Whether the statement writes its first operand."""
        if self.opcode in ("bar", "barrier"):
            return "red" in self.modifiers
        if self.opcode in ("call", "bra", "brx", "nanosleep", LABEL, DIRECTIVE) or not self.operands:
            return False
        return not isinstance(self.operands[0], Address)

    def results(self) -> list[str]:
        if self._results is None:
            self._results = names_in(self.operands[:1]) if self.has_result else []
        return self._results

    def sources(self) -> list[str]:
        if self._sources is None:
            self._sources = names_in([self.guard, *self.operands[self.has_result :]])
        return self._sources

    def call(self) -> tuple[list[str], str, list[str]]:
        """A call's results, its callee and its arguments."""
        operands = self.operands if isinstance(self.operands[0], list) else [[], *self.operands]
        has_arguments = len(operands) > 2 and isinstance(operands[2], list)
        return operands[0], operands[1], operands[2] if has_arguments else []


@dataclass(slots=True)
class Variable:
    name: str
    space: str
    type: str
    size: int
    alignment: int
    is_array: bool
    is_extern: bool
    is_pointer: bool
    initializer: str
    text: str

    def mentions(self) -> list[str]:
        """List the variables and functions whose addresses are in this variable's initializer."""
        return [name for name in re.findall(rf"(?<![\w.]){_NAME}", self.initializer) if name != "generic"]


class Function:
    """A kernel, a function, or with no `body`, the declaration of one."""

    def __init__(self, head: str, body: list[re.Match[str]] | None) -> None:
        if (found := _HEAD.search(head)) is None:
            raise CompileError(f"the PTX has a function that cannot be read: {head[:80]!r}")
        self.head, self.name, self.directives, self.is_kernel = head, found[3], found[5], found[1] == "entry"
        self.results, self.params = (
            [each for part in (text or "").split(",") for each in _declare(part)]
            for text in found.group(2, 4)
        )
        self.body = body

    def dimensions(self, directive: str) -> tuple[int, int, int] | None:
        """The lengths after a directive such as `.reqntid`."""
        found = re.search(rf"\.{directive}\s+([\d,\s]+)", self.directives)
        x, y, z, *_ = [*map(int, re.findall(r"\d+", found[1] if found else "")), 1, 1, 1]
        return (x, y, z) if found else None

    @cached_property
    def code(self) -> Body:
        return Body(self.body or [])


class Body:
    """A function's statements, the types of the registers that they use, and its own variables."""

    def __init__(self, tokens: list[re.Match[str]]) -> None:
        self.statements: list[Statement] = []
        self.registers: dict[str, str] = {}
        self.variables: dict[str, Variable] = {}
        self._inlined_at: dict[str, tuple[tuple[int, int], ...]] = {}
        # What each name stands for: its suffix, and a register's type. "%r<" stands for a range of registers.
        self._scope: ChainMap[str, tuple[str, str]] = ChainMap()
        lines: tuple[tuple[int, int], ...] = ()
        for token, scope in list(self._declare_all(tokens)):
            self._scope = scope
            if token["line"]:
                lines = self._locate(token["line"]) or lines
            else:
                self.statements.append(statement := self._read(token))
                statement.lines = lines

    def _declare_all(self, tokens: list[re.Match[str]]) -> Iterator[tuple[re.Match[str], Any]]:
        """A label is used before its place, so all names are entered first."""
        scope, suffixes = self._scope, [""]
        for place, token in enumerate(tokens):
            if token["brace"] == "{":
                scope, suffixes = scope.new_child(), [*suffixes, f"@{place}"]
            elif token["brace"]:
                scope, suffixes = scope.parents, suffixes[:-1]
            elif token["label"]:
                scope[token["label"]] = suffixes[-1], ""
            elif token["other"] and _SPACE.match(token["other"].removeprefix(".extern").lstrip()):
                for variable in _declare(token["other"]):
                    scope[variable.name] = suffixes[-1], variable.type if variable.space == "reg" else ""
                    if variable.space != "reg":
                        variable.name += suffixes[-1]
                        self.variables[variable.name] = variable
            yield token, scope

    def _locate(self, text: str) -> tuple[tuple[int, int], ...]:
        if (found := _LOCATION.match(text)) is None:
            return ()
        file, line, _ = map(int, found[1].split())
        lines = self._inlined_at[found[1]] = ((file, line), *self._inlined_at.get(found[2], ()))
        return lines if line else ()

    def _read(self, token: re.Match[str]) -> Statement:
        text = token[0].lstrip()
        if token["label"]:
            return Statement(LABEL, (), [self._resolve(token["label"])], text=text)
        if text.startswith(".branchtargets"):
            return Statement(
                DIRECTIVE, (), [list(map(self._resolve, re.findall(_NAME, text)[1:]))], text=text
            )
        if text[0] in ".{};":
            return Statement(DIRECTIVE, text=text)
        try:
            found: Any = _INSTRUCTION.fullmatch(text)
            guard = found[1] + self._resolve(found[2]) if found[2] else ""
            modifiers = tuple("".join(found[4].split()).split(".")[1:])
        except TypeError:
            return Statement(UNPARSED, text=text)
        try:
            return Statement(found[3], modifiers, list(self._operands(found[5].strip())), guard, text)
        except ValueError:
            return Statement(UNPARSED, (found[3], *modifiers), text=text)

    def _operands(self, text: str) -> Iterator[Operand]:
        place = 0
        while place < len(text):
            if (found := _OPERAND.match(text, place)) is None:
                raise ValueError(text)
            operand, place = found[1].strip(), found.end()
            if not operand:
                raise CompileError(f"the PTX lacks an operand in `{text}`")
            if operand[0] == "[":
                yield self._address(operand[1:-1].strip())
            elif operand[0] in "{(" or "|" in operand:
                yield [
                    self._atom(each.strip())
                    for each in re.split("[,|]", operand.strip("{}()"))
                    if each.strip()
                ]
            else:
                yield self._atom(operand) if _ATOM.fullmatch(operand) else self._address(operand)

    def _atom(self, text: str) -> str:
        if (found := _ATOM.fullmatch(text)) is None:
            raise ValueError(text)
        if found[2] is None:
            return text
        if (found[3] and not found[2].startswith("%")) or (found[3] and self._find(found[2]) is not None):
            raise ValueError(text)  # A part of a register.
        return found[1] + self._resolve(found[2]) + found[3]

    def _address(self, text: str) -> Address:
        if (found := _SUM.fullmatch(text)) is None:
            raise ValueError(text)
        terms = re.findall(r"([-+\s]*)(\w+)", found[2])
        offset = sum(integer(number) * (-1) ** signs.count("-") for signs, number in terms)
        return Address(self._resolve(found[1]) if found[1] else "", offset)

    def _find(self, name: str) -> tuple[str, str] | None:
        stem = name.rstrip("0123456789")
        for names in self._scope.maps:
            if found := names.get(name) or (names.get(f"{stem}<") if stem != name else None):
                return found
        return None

    def _resolve(self, name: str) -> str:
        suffix, kind = self._find(name) or ("", "")
        if kind:
            self.registers[name + suffix] = kind
        return name + suffix


class Module:
    """Parsed PTX. `items` are its variables and functions in order, and `header` its version and target."""

    def __init__(self, text: str) -> None:
        text = _COMMENT.sub(_without_comment, text).rstrip()
        self.header = ""
        self.files: dict[int, str] = {}
        self.items: list[Variable | Function] = []
        place = 0
        while place < len(text):
            if (found := _TOP_LEVEL.match(text, place)) is None:
                raise CompileError(f"the PTX cannot be read from here on: {text[place:].strip()[:80]!r}")
            place = found.end()
            if found["head"]:
                body, place = _scan_body(text, place) if found["opening"] == "{" else (None, place)
                self.items.append(Function(found["head"], body))
            elif found["other"] and _SPACE.search(found["other"].partition("=")[0]):
                self.items += _declare(found["other"])
            elif file := re.match(r'\.file\s+(\d+)\s+"(.*)"', found["line"] or ""):
                self.files[int(file[1])] = file[2]
            elif found["line"]:
                self.header += found["line"] + "\n"
        self.variables = {each.name: each for each in self.items if isinstance(each, Variable)}
        functions = [each for each in self.items if isinstance(each, Function)]
        self.functions = {
            each.name: each for each in sorted(functions, key=lambda each: each.body is not None)
        }
        self.kernels = {name: each for name, each in self.functions.items() if each.is_kernel and each.body}

    @cached_property
    def addressed(self) -> list[Function]:
        """The functions whose addresses are taken."""
        statements = [each for function in self.functions.values() for each in function.code.statements]
        names = {name for each in statements if each.opcode != "call" for name in each.sources()}
        names.update(*(variable.mentions() for variable in self.variables.values()))
        return [each for name, each in self.functions.items() if name in names and not each.is_kernel]

    def needs(self, function: Function) -> list[Variable | Function]:
        """List a function, and the functions and variables that it reaches through calls and initializers."""
        known: dict[str, Variable | Function] = {**self.variables, **self.functions}
        found: list[Variable | Function] = [known.pop(function.name)]
        for item in found:
            if isinstance(item, Variable):
                names = item.mentions()
            else:
                names = [name for statement in item.code.statements for name in _mentions(statement)]
                calls = [each.call()[1] for each in item.code.statements if each.opcode == "call"]
                if not self.functions.keys() >= set(calls):
                    names += [each.name for each in self.addressed]
            found += [known.pop(name) for name in dict.fromkeys(names) if name in known]
        return found

    def variables_of(self, function: Function) -> list[Variable]:
        """List the variables that a function reaches: the module's, and those of each function."""
        return [
            variable
            for each in self.needs(function)
            for variable in ([each] if isinstance(each, Variable) else each.code.variables.values())
        ]


def integer(literal: str) -> int:
    """The value of an integer literal, or the bits of a hexadecimal float."""
    digits = literal.rstrip("U").lower()
    if digits.startswith(("0f", "0d")):
        return int(digits[2:], 16)
    return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)


def is_literal(operand: str) -> bool:
    return operand[0] in "0123456789+-"


def names_in(operands: Iterable[Operand]) -> list[str]:
    names: list[str] = []
    for operand in operands:
        names += (
            [operand.base]
            if isinstance(operand, Address)
            else [operand]
            if isinstance(operand, str)
            else operand
        )
    return [name.lstrip("!") for name in names if name and name != "_" and not is_literal(name)]


def _mentions(statement: Statement) -> list[str]:
    return re.findall(_NAME, statement.text) if statement.opcode == UNPARSED else names_in(statement.operands)


def _without_comment(found: re.Match[str]) -> str:
    return found[0] if found[0][0] == '"' else f"{WAIT};" if found[0].strip() == WAIT_MARK else " "


def _scan_body(text: str, place: int) -> tuple[list[re.Match[str]], int]:
    tokens: list[re.Match[str]] = []
    depth = 1
    while token := _STATEMENT.match(text, place):
        place = token.end()
        depth += {"{": 1, "}": -1}.get(token["brace"], 0)
        if not depth:
            return tokens, place
        tokens.append(token)
    raise CompileError(f"a function in the PTX does not end: {text[place:].strip()[:80]!r}")


def _declare(text: str) -> list[Variable]:
    """The variables of one declaration. A range of registers is named as "%r<"."""
    if (found := _DECLARATION.match(text)) is None:
        return []
    words, space, kind = found[1], _SPACE.search(found[1]), _TYPE.search(found[1])
    lanes, aligned = re.search(r"\.v(\d)\b", words), re.search(r"\.align\s+(\d+)", words)
    item = (int(kind[2] or 8) // 8 * (2 if kind[3] else 1) if kind else 8) * (int(lanes[1]) if lanes else 1)
    is_pointer, variables = ".ptr" in words, []
    for name, count, axes in _DECLARED.findall(found[2]):
        unsized = found[3].count(",") + 1 if found[3].strip() else 0
        length = prod(int(each or unsized) for each in re.findall(r"\[\s*(\d*)", axes))
        variables.append(
            Variable(
                name + "<" * bool(count), space[1] if space else "", kind[1] if kind else "", item * length,
                int(aligned[1]) if aligned and not is_pointer else item, bool(axes), ".extern" in words,
                is_pointer, found[3].strip(), text.strip(),
            )
        )  # fmt: skip
    return variables

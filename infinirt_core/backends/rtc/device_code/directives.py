"""What a file's directives say, whatever the conditions around them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from infinirt_core.backends.rtc.lexing import DIRECTIVE, WORD, words_in

_DEFINITION = re.compile(rb"\s*(\w+)(\([^()]*\))?")


class Macro(NamedTuple):
    """One `#define`. `start` is the offset of `body` in its file."""

    name: bytes
    has_params: bool
    body: bytes
    start: int


class Branch(NamedTuple):
    condition: bytes
    start: int
    end: int


class Macros:
    """Every definition of each macro."""

    def __init__(self, codes: Iterable[bytes]) -> None:
        self.definitions: dict[bytes, list[Macro]] = defaultdict(list)
        for code in codes:
            for macro in macros_in(code):
                self.definitions[macro.name].append(macro)
        self._words = {name: words_in(self.bodies({name})) for name in self.definitions}

    def __contains__(self, name: bytes) -> bool:
        return name in self.definitions

    def bodies(self, words: set[bytes]) -> bytes:
        return b"\n".join(macro.body for word in words for macro in self.definitions.get(word, ()))

    def expanded(self, words: set[bytes]) -> set[bytes]:
        """Return `words`, and all that they may expand to."""
        found, pending = set(words), list(words)
        while pending:
            pending += (new := self._words.get(pending.pop(), set()) - found)
            found |= new
        return found


def macros_in(code: bytes) -> Iterator[Macro]:
    for directive in DIRECTIVE.finditer(code):
        if directive[1] == b"define" and (head := _DEFINITION.match(code, *directive.span(2))):
            yield Macro(head[1], bool(head[2]), code[head.end() : directive.end()], head.end())


def conditionals_in(code: bytes) -> Iterator[list[Branch]]:
    """The branches of each `#if`, the inner ones first."""
    nested: list[list[re.Match[bytes]]] = []
    for directive in DIRECTIVE.finditer(code):
        if directive[1].startswith(b"if"):
            nested.append([directive])
        elif nested and directive[1].startswith((b"el", b"endif")):
            nested[-1].append(directive)
            if directive[1] == b"endif":
                lines = nested.pop()
                yield [Branch(a[2].strip(), a.end(), b.start()) for a, b in pairwise(lines)]


def is_include_guard(code: bytes, branches: list[Branch]) -> bool:
    first = branches[0]
    macro = next(macros_in(code[first.start : first.end]), None)
    is_its_own = macro is not None and WORD.findall(first.condition)[-1:] == [macro.name]
    return is_its_own and len(branches) == 1 and macro is not None and not macro.body.strip()

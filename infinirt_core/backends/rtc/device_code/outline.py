"""Divides a file into declarations.

The grammar knows nothing of macros, and after an error it may misplace all that follows. So brackets decide
where each declaration ends, and the grammar reads one at a time, with its braces emptied.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from infinirt_core.backends.rtc.device_code.directives import Macros, conditionals_in, macros_in
from infinirt_core.backends.rtc.device_code.syntax import Kind, Syntax, parse
from infinirt_core.backends.rtc.lexing import DIRECTIVE, WORD, blank, words_in

_ATTRIBUTE = re.compile(
    rb"__(?:global|device|host|constant|shared|managed|(?:force|no|)inline|restrict|grid_constant|launch_bounds"
    rb"|cluster_dims|maxnreg|align|attribute|declspec|builtin_align)(?:__)?|alignas"
)
_SPECIFIERS = words_in(b"static inline extern constexpr")
_BRACKET = re.compile(rb"[(){}]")
_DELIMITER = re.compile(rb"[({;]")
_VISIBLE = re.compile(rb"\S")
_OPENING = re.compile(rb"\s*\(")
_SCOPE = re.compile(rb'(?:(?:inline\s+)?namespace\b[\w\s:]*|extern\s*""\s*)\{')
_LABEL = re.compile(rb"(?:public|protected|private)\s*:|;")
_AFTER_BRACES = re.compile(rb"\s*(?:[,;{(.)>]|\w+\s*;|catch\b)")
_NEXT_DECLARATION = re.compile(rb"[^\S\n]*\n\s*(?!const\b|noexcept\b)[\w}]|\s*\Z")
_ENUM = re.compile(rb"\benum\b")


@dataclass(eq=False)
class Declaration:
    file: FileOutline
    start: int
    end: int
    syntax: Syntax
    parent: Declaration | None
    members: list[Declaration] = field(default_factory=list)

    @cached_property
    def head(self) -> bytes:
        """The declaration's code, less a function's body or a class's members."""
        code, span = self.file.code, self.syntax.body
        if span is None:
            return code[self.start : self.end]
        start = code.find(b"{", span[0]) if self.syntax.kind is not Kind.FUNCTION else span[0]
        return code[self.start : start] + code[span[1] : self.end]

    @cached_property
    def body(self) -> bytes:
        span = self.syntax.body
        return self.file.code[slice(*span)] if span and self.syntax.kind is Kind.FUNCTION else b""

    def with_members(self) -> Iterator[Declaration]:
        yield self
        for member in self.members:
            yield from member.with_members()


class FileOutline:
    """A file's declarations at the scope of a namespace. If its brackets do not pair, it has none.

    `lines` is the file less its comments, and `code` is that less its directives.
    """

    def __init__(self, text: bytes, lines: bytes, macros: Macros) -> None:
        self.text, self.lines, self._macros = text, lines, macros
        self.code = DIRECTIVE.sub(blank, lines)
        self._plain = _one_way_through(lines, self.code)
        self.declarations: list[Declaration] = []
        if (partners := _paired(self._plain)) is not None:
            self._partners = partners
            self._plain = self._without_attributes(self._plain)
            self.declarations = list(self._divide(0, len(text), None))

    @cached_property
    def loose_words(self) -> set[bytes]:
        """The words of code that is in no declaration."""
        ends, starts = (
            [0, *(each.end for each in self.declarations)],
            [each.start for each in self.declarations],
        )
        gaps = zip(ends, [*starts, len(self.code)], strict=True)
        return words_in(b" ".join(self.code[start:end] for start, end in gaps))

    def line_of(self, offset: int) -> int:
        return bisect_left(self._line_ends, offset) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [each.start() for each in re.finditer(rb"\n", self.text)]

    def set_aside(self) -> None:
        """Leave the file whole, since it is part of another's declaration."""
        self.declarations, self.loose_words = [], set()

    def launchers_in_macros(self) -> Iterator[tuple[int, int]]:
        """The span of each function that launches kernels, in a macro that also defines one."""
        for macro in macros_in(self.lines):
            if b"__global__" in macro.body and b"<<<" in macro.body:
                body = re.sub(rb"\s*##\s*", lambda found: b"_" * len(found[0]), macro.body).replace(
                    b"#", b" "
                )
                for each in FileOutline(body, body, self._macros).declarations:
                    if b"<<<" in each.body and not re.search(rb"__global__|__device__", each.head):
                        yield macro.start + each.start, macro.start + each.end

    def _closing(self, opening: int) -> int:
        return self._partners[opening] + 1

    def _past_arguments(self, offset: int) -> int:
        opening = _OPENING.match(self._plain, offset)
        return self._closing(opening.end() - 1) if opening else offset

    def _without_attributes(self, code: bytes) -> bytes:
        """Blank out attributes. Each leaves a form feed, so that its declaration still starts there."""
        attributes = {word for word in words_in(code) if self._is_attribute(word, frozenset())}
        plain = bytearray(code)
        for word in WORD.finditer(code):
            if word[0] in attributes:
                takes_none = word[0] in self._macros and not self._macros.definitions[word[0]][0].has_params
                end = word.end() if takes_none else self._past_arguments(word.end())
                plain[word.start() : end] = b"\f".ljust(end - word.start())
        return bytes(plain)

    def _is_attribute(self, word: bytes, expanding: frozenset[bytes]) -> bool:
        if word not in self._macros or word in expanding:
            return _ATTRIBUTE.fullmatch(word) is not None
        outside = hollowed(self._macros.bodies({word}), b"(", b")")
        return not re.search(rb'[^\w\s()"]', outside) and all(
            each in _SPECIFIERS or self._is_attribute(each, expanding | {word}) for each in words_in(outside)
        )

    def _divide(self, offset: int, limit: int, parent: Declaration | None) -> Iterator[Declaration]:
        plain = self._plain
        while visible := _VISIBLE.search(plain, offset, limit):
            first = visible.start()
            start = first if (attribute := plain.find(b"\f", offset, first)) < 0 else attribute
            if label := _LABEL.match(plain, first):
                offset = label.end()
            elif scope := _SCOPE.match(plain, first):
                offset = self._closing(scope.end() - 1)
                yield from self._divide(scope.end(), offset - 1, parent)
            else:
                offset = self._end_of_invocation(first) or self._end_of_declaration(first, limit)
                yield self._read(start, offset, parent)

    def _end_of_invocation(self, start: int) -> int | None:
        """Find the end of a macro that stands for whole declarations, and so needs no semicolon."""
        if (name := WORD.match(self._plain, start)) is None:
            return None
        end = self._past_arguments(name.end())
        if name[0] in self._macros:
            last = self._macros.bodies({name[0]}).rstrip()[-1:]
            if last in (b";", b"{", b"}"):
                return end
        is_call = end > name.end() and (name[0].isupper() or name[0] in self._macros)
        return end if is_call and _NEXT_DECLARATION.match(self._plain, end) else None

    def _end_of_declaration(self, start: int, limit: int) -> int:
        offset, has_params = start, False
        while found := _DELIMITER.search(self._plain, offset, limit):
            if found[0] == b";":
                return found.end()
            offset = self._closing(found.start())
            first = WORD.match(self._plain, start)
            has_params |= found[0] == b"(" or (first is not None and first[0] in self._macros)
            is_body = found[0] == b"{" and has_params and not self._plain.startswith(b"typedef", start)
            if is_body and not _AFTER_BRACES.match(self._plain, offset, limit):
                return offset
        return limit

    def _read(self, start: int, end: int, parent: Declaration | None) -> Declaration:
        code = self._plain[start:end].replace(b"\f", b" ")
        is_enum = _ENUM.search(code.partition(b"{")[0].partition(b"(")[0])
        syntax = parse(
            code if is_enum else hollowed(code, b"{", b"}"), parent.syntax.names if parent else None
        )
        if any(name in self._macros for name in syntax.names):
            syntax = Syntax()
        if syntax.body:
            syntax = syntax._replace(body=(start + syntax.body[0], start + syntax.body[1]))
        declaration = Declaration(self, start, end, syntax, parent)
        if syntax.body and syntax.kind is not Kind.FUNCTION:
            opening = self._plain.find(b"{", syntax.body[0])
            declaration.members = list(self._divide(opening + 1, self._closing(opening) - 1, declaration))
        return declaration


def hollowed(code: bytes, opening: bytes, closing: bytes) -> bytes:
    """The code with all between such brackets blanked."""
    hollow, depth, start = bytearray(code), 0, 0
    for bracket in _BRACKET.finditer(code):
        if bracket[0] == opening:
            start, depth = start if depth else bracket.end(), depth + 1
        elif bracket[0] == closing and depth:
            depth -= 1
            if not depth:
                hollow[start : bracket.start()] = b" " * (bracket.start() - start)
    return bytes(hollow)


def _paired(code: bytes) -> dict[int, int] | None:
    """The offset of the bracket that closes each opening one, or None if some do not pair."""
    partners, unclosed = {}, []
    for bracket in _BRACKET.finditer(code):
        if bracket[0] in b"({":
            unclosed.append(bracket)
        elif unclosed and unclosed[-1][0] + bracket[0] in (b"()", b"{}"):
            partners[unclosed.pop().start()] = bracket.start()
        else:
            return None
    return None if unclosed else partners


def _one_way_through(lines: bytes, code: bytes) -> bytes:
    """The code less each `#if 0`, and with only the first of branches that each open or close a bracket."""
    plain = bytearray(code)
    for branches in conditionals_in(lines):
        possible = [each for each in branches if each.condition != b"0"]
        if any(_paired(bytes(plain[each.start : each.end])) is None for each in possible):
            del possible[1:]
        for each in set(branches).difference(possible):
            plain[each.start : each.end] = b" " * (each.end - each.start)
    return bytes(plain)

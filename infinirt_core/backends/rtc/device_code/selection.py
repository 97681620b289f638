"""Chooses the declarations that one compilation sees, and what more may go once it has failed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from infinirt_core.backends.rtc.device_code.catalog import CALLED_UNNAMED, Catalog
from infinirt_core.backends.rtc.device_code.outline import Declaration
from infinirt_core.backends.rtc.device_code.syntax import Kind
from infinirt_core.backends.rtc.diagnostics import Diagnostic
from infinirt_core.backends.rtc.lexing import words_in


class Cut(Enum):
    # A function's body calls an undefined function, and any other name is an incomplete class.
    PLACEHOLDER = auto()
    PROTOTYPE = auto()
    WHOLE = auto()


class Rejection(NamedTuple):
    cut: Cut
    error: str


class Selection:
    """The declarations that device code needs.

    `kept` has what the kernels and the `wanted` names lead to, and `reached` every word on the way.
    """

    def __init__(
        self, catalog: Catalog, wanted: set[bytes], rejected: Mapping[Declaration, Rejection]
    ) -> None:
        self.catalog, self._rejected = catalog, rejected
        self.kept: set[Declaration] = set()
        self.reached: set[bytes] = set()
        # The words that kept code uses, and does not merely declare.
        self._used = set(wanted)
        roots = list(filter(self._is_root, catalog.declarations))
        bindings = {each for each in roots if catalog.is_binding(each) and catalog.is_balanced(each)}
        self._pending = [each for each in roots if each not in bindings]
        self._reach(wanted.union(*(file.loose_words for file in catalog.files.values())))
        while self._pending:
            while self._pending:
                self._keep(self._pending.pop())
            if b"##" in catalog.macros.bodies(self.reached):
                self._reach({name for name in catalog.by_name if _is_pasted(name, self.reached)})
            needed = set(filter(self._may_overload_used, bindings))
            self._pending += needed
            bindings -= needed

    def cut_of(self, declaration: Declaration) -> Cut | None:
        return self._rejected[declaration].cut if declaration in self._rejected else None

    def rejections(self, diagnostics: Iterable[Diagnostic]) -> dict[Declaration, Rejection]:
        """What more to leave out for these errors. A member that cannot go takes its class with it."""
        rejections: dict[Declaration, Rejection] = {}
        for error in (each for each in diagnostics if each.is_error):
            for blamed in self._blamed(error):
                at: Declaration | None = blamed
                while at is not None and not self.catalog.is_protected(at):
                    if cut := self._next_cut(at, error.text):
                        first_error = self._rejected[at].error if at in self._rejected else error.text
                        rejections.setdefault(at, Rejection(cut, first_error))
                        break
                    at = at.parent
        return rejections

    def _is_root(self, declaration: Declaration) -> bool:
        catalog = self.catalog
        if b"__global__" in catalog.head_words[declaration] or not catalog.includes.is_complete:
            return (
                declaration.parent is None
            )  # A header that a macro names was not read, and may use anything.
        is_member = declaration.parent is not None or declaration.syntax.owner in catalog.by_name
        return not is_member and catalog.is_used_unnamed(declaration)

    def _reach(self, words: set[bytes]) -> None:
        new = self.catalog.macros.expanded(words - self.reached) - self.reached
        self.reached |= new
        self._pending += self.catalog.named(new)

    def _keep(self, declaration: Declaration) -> None:
        catalog, syntax, cut = self.catalog, declaration.syntax, self.cut_of(declaration)
        owners = [declaration.parent] if declaration.parent else catalog.by_name.get(syntax.owner, [])
        lacks_owner = owners and not any(each in self.kept and not self.cut_of(each) for each in owners)
        if declaration in self.kept or cut is Cut.WHOLE or lacks_owner:
            return
        self.kept.add(declaration)
        self._reach(catalog.head_words[declaration])
        if cut is not None:
            return
        words = words_in(declaration.body if syntax.kind is Kind.FUNCTION else declaration.head)
        words = catalog.macros.expanded(words.union(catalog.fragment_words.get(declaration, ())))
        self._reach(words)
        if syntax.kind is not Kind.OPAQUE or catalog.is_marked(declaration):
            self._used |= words
        defined_outside = [each for name in syntax.names for each in catalog.by_owner.get(name, ())]
        for member in (*declaration.members, *defined_outside):
            may_be_used = catalog.is_used_unnamed(member) or not catalog.includes.is_complete
            if may_be_used or member.syntax.names & self.reached:
                self._pending.append(member)

    def _blamed(self, error: Diagnostic) -> list[Declaration]:
        """The innermost declarations on the first of the error's lines that is the user's."""
        for name, line in error.places:
            if file := self.catalog.file_named(name):
                return self._on_line(file.declarations, line)
        return []

    def _on_line(self, declarations: Sequence[Declaration], line: int) -> list[Declaration]:
        found = []
        for each in declarations:
            if each in self.kept and each.file.line_of(each.start) <= line <= each.file.line_of(each.end - 1):
                found += self._on_line(each.members, line) or [each]
        return found

    def _next_cut(self, declaration: Declaration, error: str) -> Cut | None:
        """What more may go of a declaration with an error, without changing the meaning of what stays."""
        catalog, syntax, cut = self.catalog, declaration.syntax, self.cut_of(declaration)
        if syntax.kind is Kind.FUNCTION:
            if syntax.body and cut is None:
                return Cut.PLACEHOLDER
            if self._is_never_called(declaration) and not catalog.is_virtual(declaration):
                return Cut.WHOLE
            return Cut.PROTOTYPE if cut is Cut.PLACEHOLDER else None
        # These may be data members, without which their class would have another layout.
        is_data = (
            syntax.kind in (Kind.VARIABLE, Kind.OPAQUE) and b"static" not in catalog.head_words[declaration]
        )
        if declaration.parent is not None and is_data:
            return None
        if syntax.kind is Kind.OPAQUE:
            must_stay = "static assertion failed" in error or not catalog.is_balanced(declaration)
            return None if must_stay or self._may_overload_used(declaration) else Cut.WHOLE
        if cut is None:
            # An alias may be another name for a number, whose overloads would then miss their calls.
            may_be_number = (
                syntax.kind is Kind.ALIAS and not syntax.body and not self._takes_host_type(declaration)
            )
            return None if may_be_number else Cut.PLACEHOLDER
        is_foreign = bool(syntax.owner) or not catalog.has_own_template(declaration)
        return (
            Cut.WHOLE
            if is_foreign or (syntax.is_specialization and self._takes_host_type(declaration))
            else None
        )

    def _is_never_called(self, function: Declaration) -> bool:
        """Whether no call in device code can resolve to this declaration."""
        syntax = function.syntax
        is_declared_elsewhere = bool(syntax.owner) and b"template" not in self.catalog.head_words[function]
        return (
            not syntax.names & (self._used | CALLED_UNNAMED)
            or is_declared_elsewhere
            or self.catalog.calls_runtime(function)
            or self._takes_host_type(function)
        )

    def _takes_host_type(self, declaration: Declaration) -> bool:
        named = self.catalog.named(self.catalog.head_words[declaration] - declaration.syntax.names)
        return self.catalog.names_host_type(declaration) or any(
            each.syntax.kind in (Kind.CLASS, Kind.ALIAS) and each in self._rejected for each in named
        )

    def _may_overload_used(self, opaque: Declaration) -> bool:
        return not self.catalog.calls_runtime(opaque) and bool(
            self.catalog.overloaded_by(opaque) & self._used
        )


def _is_pasted(name: bytes, words: set[bytes]) -> bool:
    """Whether some of the words, joined, spell the name."""
    ends = [0]
    for end in range(1, len(name) + 1):
        if any(name[start:end] in words for start in ends):
            ends.append(end)
    return ends[-1] == len(name)

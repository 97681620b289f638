"""Leaves out the host code of a file that does not compile as it is.

First goes what no kernel leads to. That is judged by name, so a name keeps all its overloads and specialisations.
Then goes what the compiler rejects. It leaves a placeholder, so that a kernel which does need it fails to compile
and never falls back on another meaning of the name.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

from infinirt_core.backends.rtc.diagnostics import Diagnostic, failure, joined, read_log
from infinirt_core.backends.rtc.directives import Macros, conditionals_in, is_include_guard, macros_in
from infinirt_core.backends.rtc.headers import Includes
from infinirt_core.backends.rtc.lexing import DIRECTIVE, logical_lines, words_in
from infinirt_core.backends.rtc.outline import Declaration, Outline, hollowed
from infinirt_core.backends.rtc.stand_ins import MACRO_PREFIXES, defined_by_stand_ins
from infinirt_core.backends.rtc.syntax import OPERATOR, Kind
from infinirt_core.plugin.errors import CompileError

if TYPE_CHECKING:
    from infinirt_core.backends.rtc.compiler import Built

_DEVICE_MARKS = words_in(b"__device__ __constant__ __shared__ __managed__")
# The language and libraries call these, though the source need not name them.
_CALLED_UNNAMED = words_in(b"begin end get swap") | {OPERATOR}
_HOST_TYPE = re.compile(
    rb"\b(?:at|c10|torch|py|pybind11|cv|boost|tensorflow|chrono)\s*::(?!\s*(?:acc|opmath)_type)"
    rb"|\bstd\s*::\s*(?!\w+_t\b)|\b(?:Tensor|FILE|[io]?f?stream|string|(?:host_|device_)?vector)\b"
    rb"|\b(?:cu[a-z]+[A-Z]|nccl[A-Z]|CU[a-z])\w+"
)
_LAUNCH = re.compile(rb"<<\s*<|\bcuda(?:Malloc|Mem|Free|Launch|Get|Set|DeviceSync|Stream[A-Z]|Event[A-Z])")
_DECLARED = re.compile(rb"(\w+)\s*[(<]")
_ONLY_IN_A_FUNCTION = re.compile(rb"include|pragma\s+(?:unroll|omp|nounroll)")
_STUB = "infinirt_left_out_"
_STUB_CALL = re.compile(rf'[^\n]*"[\w:]*?{_STUB}(\d+)[^\n]*')
_QUOTED = re.compile(r'"([^"\n]+)"')
_MISSING = re.compile(r'"([^"\n]+)" was not found')


class Cut(Enum):
    # A function's body calls an undefined function, and any other name is an incomplete class.
    PLACEHOLDER = auto()
    PROTOTYPE = auto()
    WHOLE = auto()


class DeviceCode:
    """`definitions` has the command line's `#define` and `#undef` lines, and messages call the source `names`."""

    def __init__(self, text: bytes, names: Sequence[str], includes: Includes, definitions: bytes) -> None:
        self.includes, self._definitions = includes, definitions
        texts = {"": text, **includes.texts}
        lines = {path: logical_lines(each) for path, each in texts.items()}
        self._macros = Macros([*lines.values(), definitions, defined_by_stand_ins()])
        self._files = {path: Outline(each, lines[path], self._macros) for path, each in texts.items()}
        self._main = self._files[""]
        self._by_spelling = self._files | dict.fromkeys(names, self._main)
        self._fragment_words = self._set_fragments_aside()
        self._all = [each for file in self._files.values() for top in file.declarations for each in top.with_members()]
        self._by_name: defaultdict[bytes, list[Declaration]] = defaultdict(list)
        self._defined_outside: defaultdict[bytes, list[Declaration]] = defaultdict(list)
        for each in self._all:
            for name in each.syntax.names:
                self._by_name[name].append(each)
            self._defined_outside[each.syntax.owner].append(each)
        self._head_words = {each: self._macros.expanded(words_in(each.head)) for each in self._all}
        # What is left out though its name is needed, and why. A successful compilation adds what it found.
        self._rejected = dict(self._launchers())

    def compile(self, expressions: Sequence[str], attempt: Callable[[Includes, bytes, Mapping[str, bytes]], Built]) -> Built:
        """Call `attempt` on less and less, until it succeeds or only device code is at fault."""
        wanted = words_in(" ".join(expressions).encode(errors="replace"))
        rejected = dict(self._rejected)
        while True:
            selection = _Selection(self, wanted, rejected)
            try:
                built = attempt(self.includes, *selection.texts())
            except CompileError as error:
                if not (more := selection.cuts_for(read_log(str(error)))):
                    raise failure(selection.explained(str(error)), error.code) from None
                rejected |= more
            else:
                selection.check_conditions(_MISSING.findall(built.log))
                self._rejected = rejected
                return built

    def _launchers(self) -> Iterator[tuple[Declaration, tuple[Cut, str]]]:
        """These need no trial, and NVRTC may crash as it recovers from the many errors of host code."""
        for each in self._all:
            if each.body and b"__CUDA_ARCH__" not in each.file.lines[each.start : each.end] and self._launches(each):
                place = f"{self._name_of(each.file)}({each.file.line_of(each.start)})"
                yield each, (Cut.PLACEHOLDER, f"{place}: error: this function calls the host's CUDA runtime")

    def _name_of(self, file: Outline) -> str:
        return next(name for name, each in self._by_spelling.items() if name and each is file)

    def _included_by(self, path: str) -> Iterator[tuple[int, str]]:
        for directive in DIRECTIVE.finditer(self._files[path].lines):
            if other := self.includes.header_of(path, directive):
                yield directive.start(), other

    def _set_fragments_aside(self) -> dict[Declaration, set[bytes]]:
        """A header that is included within a declaration is part of it, and has none of its own."""
        words: defaultdict[Declaration, set[bytes]] = defaultdict(set)
        fragments = set()
        for path, file in self._files.items():
            for offset, first in self._included_by(path):
                for around in (each for each in file.declarations if each.start < offset < each.end):
                    parts = [first]
                    for part in parts:
                        parts += {other for _, other in self._included_by(part)}.difference(parts)
                        words[around] |= words_in(self._files[part].code)
                    fragments.update(parts)
        for path in fragments:
            self._files[path].declarations.clear()
        return dict(words)

    def _is_protected(self, declaration: Declaration) -> bool:
        """Whether its errors are the user's to see, even if nothing uses it."""
        words = self._head_words[declaration]
        if b"__global__" in words:
            return True
        is_shared_function = declaration.syntax.kind is not Kind.VARIABLE and declaration.file is not self._main
        return bool(words & _DEVICE_MARKS) and b"__host__" not in words and not is_shared_function

    def _is_used_unnamed(self, declaration: Declaration) -> bool:
        syntax, parent, words = declaration.syntax, declaration.parent, self._head_words[declaration]
        if syntax.kind is Kind.OPAQUE or words & _DEVICE_MARKS or syntax.names & _CALLED_UNNAMED:
            return True
        if parent is not None:
            return syntax.kind is not Kind.FUNCTION or bool(words & {b"virtual", b"override", b"final"})
        return syntax.is_specialization and not self._has_own_template(declaration)

    def _has_own_template(self, declaration: Declaration) -> bool:
        others = (each for name in declaration.syntax.names for each in self._by_name[name])
        return any(not each.syntax.is_specialization for each in others)

    def _spelled_out(self, code: bytes) -> bytes:
        return code + b"\n" + self._macros.bodies(self._macros.expanded(words_in(code)))

    def _launches(self, declaration: Declaration) -> bool:
        """Whether it launches kernels or calls the runtime, which shows that it is for the host."""
        code = declaration.head if declaration.syntax.kind is Kind.OPAQUE else declaration.body
        return not self._head_words[declaration] & _DEVICE_MARKS and bool(_LAUNCH.search(self._spelled_out(code)))


class _Selection:
    """The declarations that one attempt keeps."""

    def __init__(self, code: DeviceCode, wanted: set[bytes], rejected: Mapping[Declaration, tuple[Cut, str]]) -> None:
        self._code, self._rejected = code, rejected
        self._kept: set[Declaration] = set()
        self._reached: set[bytes] = set()
        self._used = set(wanted)
        self._pending = [each for each in code._all if self._is_root(each)]
        self._reach(wanted.union(*(file.loose_words for file in code._files.values())))
        while self._pending:
            while self._pending:
                self._keep(self._pending.pop())
            if b"##" in code._macros.bodies(self._reached):
                self._reach({name for name in code._by_name if _is_pasted(name, self._reached)})

    def texts(self) -> tuple[bytes, dict[str, bytes]]:
        """The source, and the user's headers by path."""
        texts = {path: self._text_of(file) for path, file in self._code._files.items()}
        return texts.pop(""), texts

    def cuts_for(self, diagnostics: Iterable[Diagnostic]) -> dict[Declaration, tuple[Cut, str]]:
        cuts: dict[Declaration, tuple[Cut, str]] = {}
        for error in (each for each in diagnostics if each.is_error):
            for blamed in self._blamed(error):
                at: Declaration | None = blamed
                while at is not None and not self._code._is_protected(at):
                    if cut := self._next_cut(at, error.text):
                        cuts.setdefault(at, (cut, self._rejected.get(at, (cut, error.text))[1]))
                        break
                    at = at.parent
        return cuts

    def explained(self, log: str) -> str:
        """The log, after the errors of what was left out and then proved to be needed."""
        causes: list[str] = []

        def called_stub(found: re.Match[str]) -> str:
            function = self._code._all[int(found[1])]
            causes.append(self._rejected[function][1])
            name = b"".join(function.syntax.names).decode()
            return f'error: device code calls "{name}", which does not compile for the device'

        diagnostics = read_log(_STUB_CALL.sub(called_stub, log))
        texts = [*causes, *(each.text for each in diagnostics if each.is_error)]
        for text in texts:
            for name in words_in(" ".join(_QUOTED.findall(text.partition("\n")[0])).encode()):
                others = [self._rejected[each][1] for each in self._code._by_name.get(name, ()) if each in self._rejected]
                new = [each for each in dict.fromkeys(others) if each not in texts]
                texts += new
                causes += new
        missing = [each.text.partition("\n")[0] for each in diagnostics if _MISSING.search(each.text)]
        if not re.search("is undefined|has no member|must be a|not a", "".join(texts)):
            missing.clear()
        missing = [f'error: cannot open source file "{name}"' for name in _MISSING.findall("\n".join(missing))]
        return joined(["\n".join(missing), *reversed(causes), _STUB_CALL.sub(called_stub, log)])

    def check_conditions(self, missing: Sequence[str]) -> None:
        """Raise `CompileError` if device code depends on a macro that a header which is left out may define."""
        code = self._code
        suspects = {prefix: name for name in code.includes.left_out for prefix in _prefixes_of(name)}
        suspects |= dict.fromkeys([b""] * bool(missing), ", ".join(missing))
        for path, file in code._files.items() if suspects else ():
            for offset, macro in self._undecided(path):
                for header in (name for prefix, name in suspects.items() if macro.startswith(prefix)):
                    name = macro.decode()
                    raise failure(
                        f"{code._name_of(file)}({file.line_of(offset)}): error: device code depends on the macro "
                        f"{name}, which {header} may define, and that header is not at hand; add its folder to "
                        f"include_dirs, put {name} in defines, or pass the option -U{name}"
                    )

    def _undecided(self, path: str) -> Iterator[tuple[int, bytes]]:
        """The macros that no file defines for certain, and that conditions around device code test."""
        code, file = self._code, self._code._files[path]
        for branches in conditionals_in(file.lines):
            start, end = branches[0].start, branches[-1].end
            tested = code._macros.expanded(words_in(b" ".join(each.condition for each in branches)))
            unknown = [each for each in tested - self._decided if each[:1].isalpha()]
            if not unknown or is_include_guard(file.lines, branches):
                continue
            if (
                any(each.start < end and start < each.end for each in self._innermost[file])
                or any(macro.name in self._reached for macro in macros_in(file.lines[start:end]))
                or any(start < offset < end for offset, _ in code._included_by(path))
            ):
                yield start, min(unknown)

    @cached_property
    def _decided(self) -> set[bytes]:
        decided = words_in(self._code._definitions + b" defined true false and or not")
        decided.update(macro.name for macro in macros_in(defined_by_stand_ins()))
        for file in self._code._files.values():
            branches = [each for group in conditionals_in(file.lines) for each in group]
            tests = [(each.start, each.end, words_in(each.condition)) for each in branches]
            for macro in macros_in(file.lines):
                if not any(start < macro.start < end and macro.name in words for start, end, words in tests):
                    decided.add(macro.name)
        return decided

    @cached_property
    def _innermost(self) -> defaultdict[Outline, list[Declaration]]:
        kept = defaultdict(list)
        for each in self._kept:
            if self._cut_of(each) is None:
                kept[each.file].append(each)
        return kept

    def _cut_of(self, declaration: Declaration) -> Cut | None:
        return self._rejected[declaration][0] if declaration in self._rejected else None

    def _is_root(self, declaration: Declaration) -> bool:
        code = self._code
        if declaration.parent is not None:
            return False
        if declaration.syntax.owner in code._by_name and b"__global__" not in code._head_words[declaration]:
            return False
        # A header that a macro names was not read, and may use anything.
        return code._is_protected(declaration) or code._is_used_unnamed(declaration) or not code.includes.is_complete

    def _reach(self, words: set[bytes]) -> None:
        new = self._code._macros.expanded(words - self._reached) - self._reached
        self._reached |= new
        self._pending += [each for word in new for each in self._code._by_name.get(word, ())]

    def _keep(self, declaration: Declaration) -> None:
        code, syntax, cut = self._code, declaration.syntax, self._cut_of(declaration)
        owners = [declaration.parent] if declaration.parent else code._by_name.get(syntax.owner, [])
        has_owner = not owners or any(each in self._kept and not self._cut_of(each) for each in owners)
        if declaration in self._kept or cut is Cut.WHOLE or not has_owner:
            return
        self._kept.add(declaration)
        is_function = syntax.kind is Kind.FUNCTION
        words = set(code._fragment_words.get(declaration, ()))
        if cut is None:
            words |= words_in(declaration.body if is_function else declaration.head)
            self._used |= code._macros.expanded(words)
        self._reach(words | code._head_words[declaration] if cut is None or is_function or syntax.body else set())
        if cut is None and not is_function:
            outside = [each for name in syntax.names for each in code._defined_outside.get(name, ())]
            self._pending += [
                each for each in (*declaration.members, *outside)
                if each.syntax.names & self._reached or code._is_used_unnamed(each)
            ]

    def _blamed(self, error: Diagnostic) -> list[Declaration]:
        """The innermost declarations on the first of the error's lines that is the user's."""
        for path, line in error.places:
            if file := self._code._by_spelling.get(path):
                return self._on_line(file.declarations, line)
        return []

    def _on_line(self, declarations: Sequence[Declaration], line: int) -> list[Declaration]:
        found = []
        for each in declarations:
            if each in self._kept and each.file.line_of(each.start) <= line <= each.file.line_of(each.end - 1):
                found += self._on_line(each.members, line) or [each]
        return found

    def _next_cut(self, declaration: Declaration, error: str) -> Cut | None:
        """What more may go of a declaration with an error, without changing the meaning of what stays."""
        code, syntax, cut = self._code, declaration.syntax, self._cut_of(declaration)
        words, is_member = code._head_words[declaration], declaration.parent is not None
        if syntax.kind is Kind.OPAQUE:
            return Cut.WHOLE if not is_member and self._declares_nothing_used(declaration, error) else None
        if syntax.kind is Kind.FUNCTION:
            if syntax.body and cut is None:
                return Cut.PLACEHOLDER
            is_unused = not syntax.names & (self._used | _CALLED_UNNAMED)
            is_declared_elsewhere = syntax.owner and not syntax.is_specialization and b"template" not in words
            may_go = is_unused or is_declared_elsewhere or code._launches(declaration) or self._takes_host_type(declaration)
            if may_go and b"virtual" not in words:
                return Cut.WHOLE
            return Cut.PROTOTYPE if cut is Cut.PLACEHOLDER else None
        if syntax.kind is Kind.VARIABLE and is_member and b"static" not in words:
            return None
        if cut is None:
            # An alias may be another name for a number, and then its overloads would take other calls.
            is_plain_alias = syntax.kind is Kind.ALIAS and not syntax.body
            return None if is_plain_alias and not self._takes_host_type(declaration) else Cut.PLACEHOLDER
        is_foreign = bool(syntax.owner) or not code._has_own_template(declaration)
        return Cut.WHOLE if is_foreign or (syntax.is_specialization and self._takes_host_type(declaration)) else None

    def _takes_host_type(self, declaration: Declaration) -> bool:
        code = self._code
        named = (each for word in code._head_words[declaration] for each in code._by_name.get(word, ()))
        return bool(_HOST_TYPE.search(code._spelled_out(declaration.head))) or any(
            each.syntax.kind in (Kind.CLASS, Kind.ALIAS) and each in self._rejected and each is not declaration
            for each in named
        )

    def _declares_nothing_used(self, opaque: Declaration, error: str) -> bool:
        code, spelled = self._code, self._code._spelled_out(opaque.head)
        if "static assertion failed" in error or spelled.count(b"{") != spelled.count(b"}"):
            return False
        overloads = {name for name in words_in(hollowed(opaque.head, b"{", b"}")) if any(
            each.syntax.kind is Kind.FUNCTION for each in code._by_name.get(name, ())
        )}
        names = overloads.union(_DECLARED.findall(hollowed(spelled, b"{", b"}")))
        elsewhere = (each for each in self._kept if each.syntax.kind is not Kind.OPAQUE or code._is_protected(each))
        used = code._macros.expanded(set().union(*(words_in(each.body or each.head) for each in elsewhere if not self._cut_of(each) and (each.body or each.syntax.kind is not Kind.FUNCTION))))
        return code._launches(opaque) or not any(name in used and code._by_name.get(name) for name in names)

    def _text_of(self, file: Outline) -> bytes:
        edits = list(self._edits(file.declarations))
        edits += [
            (offset + each.start, offset + each.end, b"")
            for offset, each in file.in_macros()
            if b"<<<" in each.body and b"__global__" not in each.head
        ]
        pieces, offset = [], 0
        for start, end, placeholder in sorted(edits):
            pieces += [file.text[offset:start], placeholder, _only_directives(file, start, end)]
            offset = end
        return b"".join([*pieces, file.text[offset:]])

    def _edits(self, declarations: Sequence[Declaration]) -> Iterator[tuple[int, int, bytes]]:
        """The spans to leave out, each with what takes its place."""
        for each in declarations:
            syntax, cut = each.syntax, self._cut_of(each)
            if each not in self._kept:
                yield each.start, each.end, b""
            elif cut is None:
                yield from self._edits(each.members)
            elif syntax.body and syntax.kind is Kind.FUNCTION and cut is Cut.PLACEHOLDER:
                stub = f"{_STUB}{self._code._all.index(each)}()"
                yield *syntax.body, f"{{ extern void {stub}; {stub}; }}".encode()
            elif syntax.body and syntax.kind in (Kind.FUNCTION, Kind.CLASS):
                yield syntax.body[0], each.end, b";"
            else:
                yield each.start, each.end, b"".join(b"struct %b;" % name for name in sorted(syntax.names))


def _only_directives(file: Outline, start: int, end: int) -> bytes:
    """What stays of a span: its line ends, and the directives that reach beyond it."""
    pieces, offset = [], start
    is_in_macro = not file.code[start:end].strip()
    for directive in DIRECTIVE.finditer(file.lines, start, end):
        if not _ONLY_IN_A_FUNCTION.match(directive[1] + directive[2]):
            pieces += [b"\n" * file.text.count(b"\n", offset, directive.start()), file.text[slice(*directive.span())]]
            offset = directive.end()
    return b"".join([*pieces, (b"\\\n" if is_in_macro else b"\n") * file.text.count(b"\n", offset, end), b" "])


def _is_pasted(name: bytes, words: set[bytes]) -> bool:
    """Whether some of the words, joined, spell the name."""
    ends = [0]
    for end in range(1, len(name) + 1):
        if any(name[start:end] in words for start in ends):
            ends.append(end)
    return ends[-1] == len(name)


def _prefixes_of(header: str) -> Iterator[bytes]:
    for start, prefixes in MACRO_PREFIXES.items():
        if header.startswith(start):
            yield from prefixes.encode().split()

"""The declarations of a source and of the user's headers, and what can be told of each by itself."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from infinirt_core.backends.rtc.device_code.directives import Macros, conditionals_in
from infinirt_core.backends.rtc.device_code.outline import Declaration, FileOutline, hollowed
from infinirt_core.backends.rtc.device_code.syntax import OPERATOR, Kind
from infinirt_core.backends.rtc.headers import Includes
from infinirt_core.backends.rtc.lexing import DIRECTIVE, logical_lines, words_in
from infinirt_core.backends.rtc.substitutes import defined_by_substitutes

# The language and libraries call these, though the source need not name them.
CALLED_UNNAMED = words_in(b"begin end get swap") | {OPERATOR}

_DEVICE_MARKS = words_in(b"__global__ __device__ __constant__ __shared__ __managed__")
_VIRTUAL = words_in(b"virtual override final")
_HOST_LIBRARY = re.compile(
    rb"\b(?:at|c10|torch|py|pybind11|cv|boost|tensorflow|chrono)\s*::"
    rb"(?!\s*(?:acc_type|opmath_type|Half|BFloat16|\w*Accessor|\w*PtrTraits))"
    rb"|\b(?:Tensor|FILE|[io]?f?stream(?=\s*&)|std::string|(?:host_|device_)?vector(?=\s*<))\b"
    rb"|\b(?:PYBIND11_MODULE|TORCH_LIBRARY)"
)
_HOST_TYPE = re.compile(
    _HOST_LIBRARY.pattern + rb"|\bstd\s*::\s*(?!\s|\w+_t\b)|\bstring\b|\b(?:cu[a-z]+[A-Z]|nccl[A-Z]|CU[a-z])"
)
_RUNTIME_CALL = re.compile(
    rb"<<\s*<|\bcuda(?:Malloc|Mem|Free|Launch|[GS]etDev|DeviceSync|Stream[A-Z]|Event[A-Z])\w*\s*\("
)
_DECLARATOR = re.compile(rb"(\w+)\s*[(<]")


class Catalog:
    """The declarations and macros of a source and of the user's headers that it includes.

    `definitions` has the flags' macros as directives, and messages call the source by its `names`.
    """

    def __init__(self, text: bytes, names: Sequence[str], includes: Includes, definitions: bytes) -> None:
        self.includes, self.definitions = includes, definitions
        texts = {"": text, **includes.texts}
        lines = {path: logical_lines(each) for path, each in texts.items()}
        self.macros = Macros([*lines.values(), definitions, defined_by_substitutes()])
        # By path, which is empty for the source.
        self.files = {path: FileOutline(each, lines[path], self.macros) for path, each in texts.items()}
        self._names = names
        self.fragment_words = self._set_fragments_aside()
        outermost = (each for file in self.files.values() for each in file.declarations)
        self.declarations = [member for each in outermost for member in each.with_members()]
        self.head_words = {each: self.macros.expanded(words_in(each.head)) for each in self.declarations}
        self.by_name: dict[bytes, list[Declaration]] = {}
        self.by_owner: dict[bytes, list[Declaration]] = {}
        for each in self.declarations:
            self.by_owner.setdefault(each.syntax.owner, []).append(each)
            for name in each.syntax.names:
                self.by_name.setdefault(name, []).append(each)

    def file_named(self, name: str) -> FileOutline | None:
        return self.files.get("" if name in self._names else name)

    def place(self, file: FileOutline, offset: int) -> str:
        path = next(path for path, each in self.files.items() if each is file)
        return f"{path or self._names[0]}({file.line_of(offset)})"

    def named(self, names: set[bytes] | frozenset[bytes]) -> Iterator[Declaration]:
        return (each for name in names for each in self.by_name.get(name, ()))

    def included_by(self, path: str) -> Iterator[tuple[int, str]]:
        """The offset of each directive that includes one of the user's headers, and that header."""
        for directive in DIRECTIVE.finditer(self.files[path].lines):
            if header := self.includes.header_of(path, directive):
                yield directive.start(), header

    def surely_launches(self) -> bool:
        """Whether the source has a launch that the compiler must meet: outside any template and any `#if`."""
        source = self.files[""]
        branches = [each for group in conditionals_in(source.lines) for each in group]
        functions = (each for each in source.declarations if b"template" not in self.head_words[each])
        launches = (source.code.index(b"<<<", each.start) for each in functions if b"<<<" in each.body)
        return any(not any(each.start < launch < each.end for each in branches) for launch in launches)

    def is_marked(self, declaration: Declaration) -> bool:
        return bool(self.head_words[declaration] & _DEVICE_MARKS)

    def is_virtual(self, declaration: Declaration) -> bool:
        return bool(self.head_words[declaration] & _VIRTUAL)

    def is_protected(self, declaration: Declaration) -> bool:
        """Whether its errors are the user's to see, even if nothing uses it."""
        words = self.head_words[declaration]
        is_own = declaration.file is self.files[""] or declaration.syntax.kind is Kind.VARIABLE
        return b"__global__" in words or (self.is_marked(declaration) and is_own and b"__host__" not in words)

    def is_used_unnamed(self, declaration: Declaration) -> bool:
        """Whether it may matter to code that does not name it."""
        syntax = declaration.syntax
        if syntax.kind is Kind.OPAQUE or self.is_marked(declaration) or syntax.names & CALLED_UNNAMED:
            return True
        if declaration.parent is not None:
            return syntax.kind is not Kind.FUNCTION or self.is_virtual(declaration)
        return syntax.is_specialization and not self.has_own_template(declaration)

    def has_own_template(self, declaration: Declaration) -> bool:
        return any(not each.syntax.is_specialization for each in self.named(declaration.syntax.names))

    def calls_runtime(self, declaration: Declaration) -> bool:
        """Whether it launches kernels or the like, which shows that it is for the host."""
        code = declaration.head if declaration.syntax.kind is Kind.OPAQUE else declaration.body
        return not self.is_marked(declaration) and bool(_RUNTIME_CALL.search(self._spelled_out(code)))

    def names_host_type(self, declaration: Declaration) -> bool:
        return bool(_HOST_TYPE.search(self._spelled_out(declaration.head)))

    def is_binding(self, declaration: Declaration) -> bool:
        """Whether it is a macro's invocation, or the like, that serves a library of the host's."""
        if declaration.syntax.kind is not Kind.OPAQUE or self.is_marked(declaration):
            return False
        return self.calls_runtime(declaration) or bool(
            _HOST_LIBRARY.search(self._spelled_out(declaration.head))
        )

    def is_balanced(self, opaque: Declaration) -> bool:
        """A macro that opens or closes a namespace is not."""
        code = self._spelled_out(opaque.head)
        return code.count(b"{") == code.count(b"}")

    def overloaded_by(self, opaque: Declaration) -> set[bytes]:
        """The declared names to which it may add an overload or a specialisation."""
        arguments = words_in(hollowed(opaque.head, b"{", b"}"))
        functions = (each for each in self.named(arguments) if each.syntax.kind is Kind.FUNCTION)
        declarators = _DECLARATOR.findall(hollowed(self._spelled_out(opaque.head), b"{", b"}"))
        return (self.by_name.keys() & declarators).union(*(each.syntax.names for each in functions))

    def _spelled_out(self, code: bytes) -> bytes:
        """The code, then the bodies of the macros that it may use."""
        return code + b"\n" + self.macros.bodies(self.macros.expanded(words_in(code)))

    def _set_fragments_aside(self) -> dict[Declaration, set[bytes]]:
        """A header that is included within a declaration is part of it, and has none of its own."""
        words: defaultdict[Declaration, set[bytes]] = defaultdict(set)
        fragments = set()
        for path, file in self.files.items():
            for offset, first in self.included_by(path):
                outermost = (each for each in file.declarations if each.start < offset < each.end)
                for around in outermost:
                    parts = [first]
                    for part in parts:
                        parts += {other for _, other in self.included_by(part)}.difference(parts)
                        words[around] |= words_in(self.files[part].code)
                    fragments.update(parts)
        for path in fragments:
            self.files[path].set_aside()
        return dict(words)

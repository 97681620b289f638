"""Writes a file less what a selection leaves out. Every line keeps its number."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from infinirt_core.backends.rtc.device_code.outline import Declaration, FileOutline
from infinirt_core.backends.rtc.device_code.selection import Cut, Selection
from infinirt_core.backends.rtc.device_code.syntax import Kind
from infinirt_core.backends.rtc.lexing import DIRECTIVE

# A placeholder calls this, followed by its function's index in the catalog.
UNDEFINED = "infinirt_left_out_"

# Defining these would mislead the toolchain's headers, so the user's files get macros of the same values.
_UNDER_NVCC = dict.fromkeys((b"__NVCC__", b"__linux__", b"__unix__"), b"__CUDACC__") | {
    b"__GNUC__": b"__CUDACC_VER_MAJOR__"
}
_HOST_MACRO = re.compile(rb"\b(?:%b)\b" % b"|".join(_UNDER_NVCC))
_PART_OF_A_DECLARATION = re.compile(rb"include|pragma\s+(?:unroll|nounroll|omp)")


def edited(file: FileOutline, selection: Selection) -> bytes:
    edits = [
        (start, end, placeholder + _only_directives(file, start, end))
        for start, end, placeholder in _replacements(file.declarations, selection)
    ]
    for start, end in file.launchers_in_macros():
        if not any(other[0] <= start < other[1] for other in edits):
            edits.append((start, end, b"\\\n" * file.text.count(b"\n", start, end) + b" "))
    pieces, offset = [], 0
    for start, end, replacement in sorted(edits):
        pieces += [file.text[offset:start], replacement]
        offset = end
    return _HOST_MACRO.sub(lambda found: _UNDER_NVCC[found[0]], b"".join([*pieces, file.text[offset:]]))


def _replacements(
    declarations: Sequence[Declaration], selection: Selection
) -> Iterator[tuple[int, int, bytes]]:
    """The spans to leave out, each with what takes its place."""
    for each in declarations:
        syntax, cut = each.syntax, selection.cut_of(each)
        if each not in selection.kept:
            yield each.start, each.end, b""
        elif cut is None:
            yield from _replacements(each.members, selection)
        elif syntax.body and syntax.kind is Kind.FUNCTION and cut is Cut.PLACEHOLDER:
            call = f"{UNDEFINED}{selection.catalog.declarations.index(each)}()"
            yield *syntax.body, f"{{ extern void {call}; {call}; __builtin_unreachable(); }}".encode()
        elif syntax.body and syntax.kind in (Kind.FUNCTION, Kind.CLASS):
            yield syntax.body[0], each.end, b";"
        else:
            yield each.start, each.end, b"".join(b"struct %b;" % name for name in sorted(syntax.names))


def _only_directives(file: FileOutline, start: int, end: int) -> bytes:
    """What stays of a span: its line ends, and the directives whose effect reaches beyond it."""
    pieces, offset = [], start
    for directive in DIRECTIVE.finditer(file.lines, start, end):
        if not _PART_OF_A_DECLARATION.match(directive[1] + directive[2]):
            pieces += [
                b"\n" * file.text.count(b"\n", offset, directive.start()),
                file.text[slice(*directive.span())],
            ]
            offset = directive.end()
    return b"".join([*pieces, b"\n" * file.text.count(b"\n", offset, end), b" "])

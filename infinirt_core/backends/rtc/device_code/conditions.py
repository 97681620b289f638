"""Refuses device code whose `#if` tests a macro that a header which is left out may define."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from infinirt_core.backends.rtc.device_code.catalog import Catalog
from infinirt_core.backends.rtc.device_code.directives import conditionals_in, is_include_guard, macros_in
from infinirt_core.backends.rtc.device_code.selection import Selection
from infinirt_core.backends.rtc.diagnostics import failure
from infinirt_core.backends.rtc.lexing import words_in
from infinirt_core.backends.rtc.substitutes import MACRO_PREFIXES, defined_by_substitutes

_OPERATORS = b"defined true false and or not"


def check_conditions(selection: Selection, missing: Sequence[str]) -> None:
    """Raise `CompileError` for such a test. The `missing` headers may define anything."""
    # For each prefix of a macro's name, the header that may define such a macro.
    suspects = {"": " or ".join(missing)} if missing else {}
    for header in sorted(selection.catalog.includes.left_out):
        for start in filter(header.startswith, MACRO_PREFIXES):
            suspects |= dict.fromkeys(MACRO_PREFIXES[start].split(), header)
    for place, macro in _undecided(selection) if suspects else ():
        for prefix in filter(macro.startswith, suspects):
            raise failure(
                f"{place}: error: device code depends on the macro {macro}, which {suspects[prefix]} may "
                f"define, and that header is left out; give {macro} in defines, or pass the option -U{macro}"
            )


def _undecided(selection: Selection) -> Iterator[tuple[str, str]]:
    """The place of each condition around device code, with each of its macros that may be undefined."""
    catalog, decided = selection.catalog, _decided(selection.catalog)
    groups = [group for file in catalog.files.values() for group in conditionals_in(file.lines)]
    # A macro that one condition defines may decide another.
    relevant = selection.reached | (
        decided & words_in(b" ".join(each.condition for group in groups for each in group))
    )
    for path, file in catalog.files.items():
        kept = [each for each in selection.kept if each.file is file and selection.cut_of(each) is None]
        for branches in conditionals_in(file.lines):
            start, end = branches[0].start, branches[-1].end
            tested = catalog.macros.expanded(words_in(b" ".join(each.condition for each in branches)))
            # Names that start with an underscore are the compiler's.
            unknown = sorted(each for each in tested - decided if each[:1].isalpha())
            if (
                unknown
                and not is_include_guard(file.lines, branches)
                and (
                    any(each.start < end and start < each.end for each in kept)
                    or any(macro.name in relevant for macro in macros_in(file.lines[start:end]))
                    or any(start < offset < end for offset, _ in catalog.included_by(path))
                )
            ):
                yield from ((catalog.place(file, start), each.decode()) for each in unknown)


def _decided(catalog: Catalog) -> set[bytes]:
    """The macros that have a definition which does not hang on their own absence, as a default's does."""
    decided = words_in(_OPERATORS)
    decided.update(macro.name for macro in macros_in(catalog.definitions + defined_by_substitutes()))
    for file in catalog.files.values():
        branches = [each for group in conditionals_in(file.lines) for each in group]
        tests = [(each.start, each.end, words_in(each.condition)) for each in branches]
        for macro in macros_in(file.lines):
            if not any(start < macro.start <= end and macro.name in words for start, end, words in tests):
                decided.add(macro.name)
    return decided

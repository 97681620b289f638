"""Reads a compiler's log, and puts what the user must know first."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from infinirt_core.backends.rtc.names import demangle
from infinirt_core.plugin.errors import CompileError

_HEADING = re.compile(
    r"^(?:(?P<file>\S.*?)(?:\((?P<line>\d+)\)|:\d+:\d+): |(?:ptxas|nvrtc)\b[^\n]*?)"
    r"(?:catastrophic |fatal )?(?P<severity>error|fatal|warning|remark|info)\b",
    re.MULTILINE,
)
_INSTANTIATED_AT = re.compile(r"\bat line (\d+)(?: of (.+))?$", re.MULTILINE)
_CHATTER = re.compile(
    r"^(?:Remark: The warnings can be|\d+ (?:\w+ )?errors? .*detected in).*\n?", re.MULTILINE
)
# An unknown type among a kernel's parameters leads to these, on an earlier line.
_AFTERMATH = re.compile('attribute "__global__" does not apply|incomplete type "void"')
_UNRESOLVED = re.compile(r"ptxas fatal\s*: Unresolved extern function '(\w+)'")
_EXTERN = re.compile(rb"^\.extern \.func\s+(?:\([^()]*\)\s*)?(\w+)", re.MULTILINE)
_FROM_THE_DRIVER = re.compile(r"vprintf|malloc|free|(?:__|cuda[A-Z]|cnp[A-Z])\w+")


class Diagnostic(NamedTuple):
    """One error or warning. `places` has its file and line, then those of the instantiations behind it."""

    text: str
    is_error: bool
    places: tuple[tuple[str, int], ...] = ()


def read_log(log: str) -> list[Diagnostic]:
    log = _CHATTER.sub("", log)
    headings = list(_HEADING.finditer(log))
    starts = [*(each.start() for each in headings), len(log)]
    diagnostics = [Diagnostic(log[: starts[0]].strip(), False)] if log[: starts[0]].strip() else []
    for heading, end in zip(headings, starts[1:], strict=True):
        text, file = log[heading.start() : end].rstrip(), heading["file"]
        places = [(file, int(heading["line"] or 0))] if file else []
        places += [(other.strip('"') or file, int(line)) for line, other in _INSTANTIATED_AT.findall(text)]
        text = _UNRESOLVED.sub(lambda found: _not_defined(found[1]), text)
        diagnostics.append(Diagnostic(text, heading["severity"] in ("error", "fatal"), tuple(places)))
    return diagnostics


def tidied(log: str, is_ours: Callable[[str], bool]) -> str:
    """The errors, then the warnings that are not about a header of ours."""
    shown = [
        each for each in read_log(log) if each.is_error or not (each.places and is_ours(each.places[0][0]))
    ]
    return joined(
        each.text
        for each in sorted(shown, key=lambda each: (not each.is_error, bool(_AFTERMATH.search(each.text))))
    )


def joined(texts: Iterable[str]) -> str:
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def failure(log: str, code: int | None = None) -> CompileError:
    return CompileError(log, code=code, text=log)


def check_defined(ptx: bytes) -> None:
    """Raise `CompileError` if the code calls a function that neither it nor the driver defines."""
    symbols = [each.decode() for each in _EXTERN.findall(ptx)]
    if undefined := [each for each in symbols if not _FROM_THE_DRIVER.fullmatch(each)]:
        raise failure(joined(map(_not_defined, undefined)))


def _not_defined(symbol: str) -> str:
    return (
        f'error: device code calls "{demangle(symbol)}", which is not defined in this source or its headers'
    )

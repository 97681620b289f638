"""Tells code from comments, literals and directives. Whatever is blanked keeps its offsets."""

from __future__ import annotations

import re
from codecs import BOM_UTF8

_SPLICES = rb"(?:\\\n)*"
# An unclosed token runs to its line's or the text's end, so that no part of the text is read twice.
_TOKEN = re.compile(
    rb"(?P<comment>/%b(?:/(?:\\\n|[^\n])*|\*.*?(?:\*%b/|\Z)))" % (_SPLICES, _SPLICES)
    + rb'|\b(?:__has_)?include(?:_next)?[ \t(]*(?:<[^<>\n]*>|"[^"\n]*")'
    + rb'|\b(?:u8|[uUL])?R(?P<raw>"(?P<fence>[^\s()\\"]{0,16})\(.*?(?:\)(?P=fence)"|\Z))'
    + rb"|\b\d(?:'?\w|\.)*"
    + rb'|(?P<string>"(?:\\.|[^"\\\n])*"?)'
    + rb"|(?P<character>'(?:\\.|[^'\\\n])*'?)",
    re.DOTALL,
)
DIRECTIVE = re.compile(rb"^[^\S\n]*(?:#|%:)[^\S\n]*(\w*)([^\n]*)", re.MULTILINE)
WORD = re.compile(rb"\w+")


def normalized(text: bytes) -> bytes:
    """Text with no byte order mark, whose lines end in LF."""
    return re.sub(rb"\r\n?", b"\n", text.removeprefix(BOM_UTF8))


def without_comments(text: bytes) -> bytes:
    """Normalized text with its comments and the insides of its literals blanked, line ends included."""

    def blanked(token: re.Match[bytes]) -> bytes:
        if token["comment"]:
            return b" " * len(token[0])
        if token["raw"] or token["string"]:
            return b'""'.ljust(len(token[0]))[: len(token[0])]
        return b"0".ljust(len(token[0])) if token["character"] else token[0]

    return _TOKEN.sub(blanked, text)


def logical_lines(text: bytes) -> bytes:
    """Blank out comments, and join each continued line to the next by blanks."""
    return without_comments(text).replace(b"\\\n", b"  ")


def blank(found: re.Match[bytes]) -> bytes:
    return b" " * len(found[0])


def words_in(code: bytes) -> set[bytes]:
    return set(WORD.findall(code))

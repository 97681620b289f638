"""Finds the headers that a source may read, and substitutes for the host's, which such a compiler lacks."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from infinirt_core.backends.rtc.lexing import DIRECTIVE, logical_lines, normalized, without_comments
from infinirt_core.backends.rtc.substitutes import (
    FROM_LIBCUDACXX,
    PYTORCH,
    SUBSTITUTES,
    for_host_header,
    for_missing_header,
    implied_by,
    needed_by_device_code,
)

_INCLUDE = re.compile(
    rb'(?:^[^\S\n]*(?:#|%:)[^\S\n]*include(?:_next)?\b|__has_include\s*\()[^\S\n]*(?:([<"])([^>"\n]+)|\w)',
    re.M,
)
# Under nvcc, whatever includes the first also includes the 16-bit floats.
_LIBCUDACXX, _HALVES = "cuda/std/cstdint", b"#include <infinirt_halves.h>\n"
# It is slow to read, but host code may pass its types to kernels.
_DRIVER = "cuda.h"
_HEADER_NAME = re.compile(rb'\s*(?:"([^"]+)"|<([^>]+)>)')
_PROBED = re.compile(rb'__has_include\s*\(\s*[<"]([^>"\n]+)')
_LONG_LONG_INT64 = re.compile(rb"typedef unsigned long long +uint64_t;")


class HeaderRecord(NamedTuple):
    """The headers that a compilation saw, in JSON: each path tried in the user's folders, and the rest."""

    users: bytes = b""
    installed: bytes = b""

    def is_current(self) -> bool:
        states = json.loads(self.users) if self.users else {}
        return all(_state(path) == state for path, state in states.items()) and _is_installed(self.installed)


class Includes:
    """Every header that some includes lead to, whatever the conditions around them.

    It is not complete if a macro names one of the user's headers. With `has_host_code`, the headers of the
    host's libraries get substitutes, and so do those that are missing. `substitute_for` gives the text that
    replaces any other header, unless the user has one of that name.
    """

    def __init__(
        self,
        text: bytes,
        folder: str,
        user_folders: Sequence[str],
        toolchain: Sequence[str],
        has_host_code: bool = False,
        substitute_for: Callable[[str], str | None] = SUBSTITUTES.get,
    ) -> None:
        self._substitute_for = substitute_for
        self._states: dict[str, str] = {}
        self._installed: dict[str, str] = {}
        self.names: set[str] = set()
        self.substitutes: dict[str, str] = {}
        self.left_out: set[str] = set()
        # The user's headers, by path.
        self.texts: dict[str, bytes] = {}
        # The compiler takes no byte order mark, and no CR for a line's end.
        self._has_unreadable_header = False
        self.is_complete = True
        self.has_long_long_int64 = False
        self._user_folders, self._toolchain = user_folders, toolchain
        self._folder, self._has_host_code = folder, has_host_code
        # The user's header that a name leads to from a folder, or from the include path.
        self._paths: dict[tuple[str | None, str], str] = {}
        self._searched: set[tuple[str, bool]] = set()
        self._probed: set[str] = set()
        self._missing: set[str] = set()
        self._pending: list[tuple[bytes, str, bool]] = []
        self.add(text, folder)

    def record(self) -> HeaderRecord:
        return HeaderRecord(
            *(json.dumps(each).encode() if each else b"" for each in (self._states, self._installed))
        )

    def add(self, text: bytes, folder: str = "") -> None:
        self._pending.append((text, folder, True))
        while self._pending:
            self._follow(*self._pending.pop())
        for name in self._probed & self._missing:  # The source copes with its absence.
            self.substitutes.pop(name, None)

    def header_of(self, path: str, directive: re.Match[bytes]) -> str | None:
        """The user's header that a directive includes. `path` is its file's, or empty for the source."""
        if directive[1] != b"include" or not (found := _HEADER_NAME.match(directive[2])):
            return None
        name, folder = os.fsdecode(found[1] or found[2]), os.path.dirname(path) or self._folder
        return (found[1] and self._paths.get((folder, name))) or self._paths.get((None, name))

    def add_implied(self, texts: Iterable[bytes]) -> str:
        """Follow the headers that nvcc would have given these files unasked, and return their directives."""
        code = b"\n".join(map(without_comments, texts))
        names = implied_by(code)
        if self._has_host_code:
            names |= needed_by_device_code(code, self.left_out)
        for name in names.intersection(FROM_LIBCUDACXX.split()):
            self.names.add(name)
            self._search(name, False)
        self.add(directives := "".join(f"#include <{name}>\n" for name in sorted(names)).encode())
        if _LIBCUDACXX in self.names:
            self.add(_HALVES)
            directives += _HALVES
        return directives.decode()

    def in_memory(self, text: bytes, headers: Mapping[str, bytes]) -> tuple[str, dict[str, str]]:
        """The source, and the headers that go with it: the substitutes, and the user's if they differ."""
        if not (self._has_host_code or self._has_unreadable_header):
            return text.decode(errors="replace"), self.substitutes
        copies = {path: self._anchored(path, each) for path, each in headers.items()}
        return self._anchored("", text), self.substitutes | copies

    def _anchored(self, path: str, text: bytes) -> str:
        """A file that names the user's headers by path, so that it finds their copies in memory."""
        pieces, offset = [], 0
        for directive in DIRECTIVE.finditer(logical_lines(text)):
            if header := self.header_of(path, directive):
                continued = b"\n" * text.count(b"\n", *directive.span())
                pieces += [
                    text[offset : directive.start()],
                    continued,
                    b'#include "%b"' % os.fsencode(header),
                ]
                offset = directive.end()
        return b"".join([*pieces, text[offset:]]).decode(errors="replace")

    def _follow(self, text: bytes, folder: str, is_users: bool) -> None:
        if is_users:
            text = without_comments(normalized(text).replace(b"\\\n", b""))
            self._probed.update(map(os.fsdecode, _PROBED.findall(text)))
        else:
            self.has_long_long_int64 |= _LONG_LONG_INT64.search(text) is not None
        for bracket, spelled in set(_INCLUDE.findall(text)):
            name = os.fsdecode(spelled)
            if not is_users and folder and name in FROM_LIBCUDACXX.split():
                continue  # The toolchain includes these only when it compiles for the host.
            self.is_complete &= bool(name) or not is_users
            if not name or (bracket == b'"' and self._try(folder, name, is_users)):
                continue
            may_be_left_out = is_users and self._has_host_code
            if not {(name, True), (name, may_be_left_out)} & self._searched:
                self._searched.add((name, may_be_left_out))
                self.names.add(name)
                self.has_long_long_int64 |= name == _LIBCUDACXX
                self._search(name, may_be_left_out)

    def _search(self, name: str, may_be_left_out: bool) -> None:
        self.substitutes.pop(name, None)
        for folder in self._user_folders:
            is_pytorch = (
                may_be_left_out and name.startswith(PYTORCH) and os.path.isdir(f"{folder}/torch/csrc")
            )
            if not is_pytorch and self._try(folder, name, True):
                if (folder, name) in self._paths:
                    self._paths[None, name] = self._paths[folder, name]
                return
        text = for_host_header(name) if may_be_left_out else None
        if text is not None:
            self.left_out.add(name)
        elif name.startswith("cub/device/"):  # The host calls these.
            text = ""
        elif (known := self._substitute_for(name)) is not None and not (may_be_left_out and name == _DRIVER):
            text = known
        elif not any(self._try(folder, name, False) for folder in self._toolchain) and may_be_left_out:
            self._missing.add(name)
            text = for_missing_header(name)
        if text is not None:
            self.substitutes[name] = text
            self._pending.append((text.encode(), "", False))

    def _try(self, folder: str, name: str, is_users: bool) -> bool:
        path = os.path.join(folder, name)
        is_users = is_users and not path.startswith(tuple(f"{each}/" for each in self._toolchain))
        if not os.path.isfile(path):
            if is_users:  # A folder that is absent stands for all below it.
                first = os.path.join(folder, name.partition("/")[0])
                absent = path if os.path.exists(first) else first
                self._states[absent] = _state(absent)
            return False
        # A path may climb out of a folder and back in without end.
        plain = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if plain not in (states := self._states if is_users else self._installed):
            states[plain] = _state(plain) if is_users else _stamp(plain)
            with open(path, "rb") as file:
                text = file.read()
            self._pending.append((text, os.path.dirname(plain), is_users))
            if is_users:
                self.texts[plain] = normalized(text)
                self._has_unreadable_header |= self.texts[plain] != text.replace(b"\r\n", b"\n")
        if is_users:
            states[path] = states[plain]
            self._paths[folder, name] = plain
        return True


def _state(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError as error:
        return str(error.errno)


@cache
def _is_installed(stamps: bytes) -> bool:
    """There may be hundreds of these, so they are looked at once in a process."""
    return all(_stamp(path) == stamp for path, stamp in json.loads(stamps or b"{}").items())


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError as error:
        return str(error.errno)
    return f"{status.st_size} {status.st_mtime_ns}"

"""Checks the arguments of `Device.compile`, and puts them in the form that plugins take."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from infinirt_core._engine.checks import wrong_type
from infinirt_core.plugin.errors import ArgumentError, ResourceLimitError

MAX_SOURCE_LENGTH = 16 << 20

Folder: TypeAlias = str | os.PathLike[str]


class Compilation(partial[Any]):
    """A call of `Device.compile`, with the text and the flags, that can be made again."""

    def may_read_files(self) -> bool:
        """Say whether the compiled code may depend on headers other than the toolchain's."""
        from infinirt_core.plugin.cache import includes_own_files

        flags = self.keywords["options"]
        return includes_own_files(self.args[0]) or any("include" in each or "-I" in each for each in flags)


def read_source(source: object, filename: str | None) -> tuple[str, str]:
    """Return the source's text, and the file name that the compiler's messages use."""
    name = "kernel.cu"
    if isinstance(source, os.PathLike):
        name = os.path.abspath(source)
        try:
            with open(name, encoding="utf-8", errors="replace") as file:
                source = file.read(MAX_SOURCE_LENGTH + 1)
        except OSError as error:
            raise ArgumentError(f"the source cannot be read: {error}") from error
    if not isinstance(source, str):
        wrong_type(source, "source", "a str or a Path")
    text, name = str(source).removeprefix("\ufeff"), os.fspath(filename or name)
    if len(text) > MAX_SOURCE_LENGTH:
        raise ResourceLimitError(f"the source has over {MAX_SOURCE_LENGTH} characters")
    if "\0" in text or min(name) < " ":
        raise ArgumentError("the source holds a NUL character, or its file name a control character")
    if text.endswith((".cu", ".cuh")) and "\n" not in text:
        raise ArgumentError(f"the source is the text {text!r}; to compile that file, pass a pathlib.Path")
    return text, name


def compiler_flags(options: Any, include_dirs: Any, defines: Any) -> tuple[str, ...]:
    if not (options or include_dirs or defines):
        return ()
    if isinstance(options, str):
        import shlex

        options = shlex.split(options)
    if isinstance(include_dirs, (str, os.PathLike)):
        include_dirs = [include_dirs]
    if not isinstance(defines, Mapping):
        wrong_type(defines, "defines", "a mapping")
    flags = [option.strip() for option in _each(options, "options", str)]
    for folder in _each(include_dirs, "include_dirs", str, os.PathLike):
        if not os.path.isdir(path := os.path.abspath(os.path.expanduser(folder))):
            raise ArgumentError(f"the include folder {path} does not exist")
        flags.append(f"-I{path}")
    for name in _each(defines, "the keys of defines", str):
        if not name.partition("(")[0].strip().isidentifier():
            raise ArgumentError(f"{name!r} is not the name of a macro")
        value = int(defines[name]) if isinstance(defines[name], bool) else defines[name]
        flags.append(f"-D{name.strip()}" if value is None else f"-D{name.strip()}={value}")
    if broken := [flag for flag in flags if "\0" in flag or "\n" in flag]:
        raise ArgumentError(f"{broken[0]!r} holds a line break or a NUL character")
    return tuple(filter(None, flags))


def _each(values: Any, what: str, *kinds: type) -> list[Any]:
    if not isinstance(values, Iterable):
        wrong_type(values, what, "a sequence")
    values = list(values)
    for value in values:
        if not isinstance(value, kinds):
            wrong_type(value, f"each of {what}", "a str")
    return values  # type: ignore[no-any-return]

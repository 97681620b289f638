"""C++ names: demangled, compared as users write them, and made into expressions for the compiler."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import cache

_OPENING, _CLOSING = "<([{", ">)]}"
_HIDDEN_SCOPE = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::")


def demangle(symbol: str) -> str:
    """A symbol as the source would write it, without a kernel's `void` and anonymous namespaces."""
    if not symbol.startswith("_Z"):
        return symbol
    demangler, free = _demangler()
    text = demangler(symbol.encode(), None, None, None)
    name = ctypes.string_at(text).decode() if text else symbol
    free(text)
    return _HIDDEN_SCOPE.sub("", name).removeprefix("void ")


@cache
def _demangler() -> tuple[Callable[..., int], Callable[..., None]]:
    library = ctypes.CDLL("libstdc++.so.6")
    demangler = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 5)(("__cxa_demangle", library))
    # The process's `free`, since a preloaded allocator such as jemalloc replaces the C library's.
    return demangler, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


def split_list(text: str) -> list[str]:
    """Split at the commas that are in no bracket."""
    parts, depth, start = [], 0, 0
    for place, character in enumerate(text):
        depth += (character in _OPENING) - (character in _CLOSING)
        if character == "," and not depth:
            parts.append(text[start:place].strip())
            start = place + 1
    return [*parts, text[start:].strip()] if text.strip() else parts


def split_params(name: str) -> tuple[str, str]:
    """A function's name, and its parameters in their brackets if it has any."""
    depth = 0
    for place in range(len(name) - 1, -1, -1) if name.endswith(")") else ():
        depth += (name[place] == ")") - (name[place] == "(")
        if not depth:
            return name[:place].strip(), name[place:]
    return name, ""


def matching(wanted: str, names: Mapping[str, str]) -> list[str]:
    """The symbols that a name stands for. Its parameters, and its namespaces, may be left out."""
    stem, params = split_params("".join(wanted.split()).removeprefix("::"))
    parts = {symbol: split_params(name.replace(" ", "")) for symbol, name in names.items()}
    stems = {symbol: each[0] for symbol, each in parts.items() if params in ("", each[1])}
    exact = [symbol for symbol, each in stems.items() if each == stem]
    return exact or [symbol for symbol, each in stems.items() if each.endswith(f"::{stem}")]


def may_be_instantiated(name: str) -> bool:
    return bool(re.fullmatch(r"[\w:\s]+([<(][^\0\n;#]*)?", name))


def address_of(name: str) -> str:
    """An expression for a kernel. Its parameters, if given, choose among overloads."""
    stem, params = split_params(name)
    return f"static_cast<void (*){params}>(&{stem})" if params else f"&{stem}"

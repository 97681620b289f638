"""Opens a vendor's shared library at run time."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import Any

from infinirt_core.plugin.errors import LibraryNotFoundError, UnsupportedError


class Library:
    """A loaded library. Symbols are looked up on its own handle only."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._handle = ctypes.CDLL(path, ctypes.RTLD_LOCAL)
        self._functions: dict[str, Callable[..., int]] = {}

    def address(self, name: str) -> int:
        """The address of a symbol, or zero if the library lacks it."""
        symbol = getattr(self._handle, name, None)
        return 0 if symbol is None else ctypes.cast(symbol, ctypes.c_void_p).value or 0

    def function(self, name: str, *argtypes: Any, restype: Any = ctypes.c_int) -> Callable[..., Any]:
        """Bind a function. Calls release the GIL."""
        address = self.address(name)
        if not address:
            raise UnsupportedError(f"{self.path} has no {name}")
        return ctypes.CFUNCTYPE(restype, *argtypes)(address)

    def call(self, name: str, *arguments: object) -> int:
        """Call a function of integers and pointers, and return its status.

        Each argument goes as a whole register: an int, None, bytes, or a ctypes array or reference.
        """
        if name not in self._functions:
            self._functions[name] = self.function(name, *[ctypes.c_void_p] * len(arguments))
        return self._functions[name](*arguments)


def is_whole_elf(image: bytes) -> bool:
    """Loaders take no size, and crash on a file that was cut short. Its tables come last."""
    if not image.startswith(b"\x7fELF\x02") or len(image) < 64:
        return False
    programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", image, 32)
    return bool(max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) <= len(image))


def open_library(candidates: Iterable[str], check: Callable[[Library], None]) -> Library:
    """Return the first candidate that loads and passes `check`, which raises `LibraryNotFoundError`.

    If none does, the error lists each candidate's fate.
    """
    fates = []
    for path in dict.fromkeys(candidates):
        try:
            library = Library(path)
            check(library)
        except OSError as error:
            fates.append(str(error))
        except (LibraryNotFoundError, UnsupportedError) as error:
            fates.append(f"{path}: {error}")
        else:
            return library
    raise LibraryNotFoundError("; ".join(fates))

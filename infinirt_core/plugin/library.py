# cython: annotation_typing=False, binding=True
"""Opens a vendor's shared library at run time."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from infinirt_core.plugin.capabilities import Capability, unsupported
from infinirt_core.plugin.errors import Error, LibraryNotFoundError, UnsupportedError

_RTLD_DI_LINKMAP = 2


class Library:
    """A loaded library. Symbols are looked up on its own handle only."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._handle = ctypes.CDLL(path, ctypes.RTLD_LOCAL)
        self._addresses: dict[str, int] = {}
        self._functions: dict[str, Callable[..., int]] = {}

    @property
    def file(self) -> str:
        """The file that the loader chose, with links followed."""
        entry = ctypes.POINTER(ctypes.c_char_p)()
        ctypes.CDLL(None).dlinfo(ctypes.c_void_p(self._handle._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
        return os.path.realpath(os.fsdecode(entry[1]))

    def identity(self) -> str:
        return file_identity(self.file)

    def ships_with(self, pattern: str) -> bool:
        return bool(self.companions(pattern))

    def companions(self, pattern: str) -> list[str]:
        """Find the files like `pattern` beside this library, and in `lib` of the four folders above it."""
        above = ["../" * depth + folder for depth in range(1, 5) for folder in ("lib", "targets/*-linux/lib")]
        home = os.path.dirname(self.file)
        return [path for place in ("", *above) for path in _matches(home, os.path.join(place, pattern))]

    def refuse_look_alikes(self, makers: Mapping[str, str]) -> None:
        """Raise if this library ships with a file like a key of `makers`, which marks it as that maker's."""
        for mark, maker in makers.items():
            if self.ships_with(mark):
                raise LibraryNotFoundError(f"{self.file} is {maker}'s look-alike")

    def need(self, names: Iterable[str]) -> None:
        """Raise `LibraryNotFoundError` unless the library has all these symbols."""
        if missing := [name for name in names if not self.address(name)]:
            raise LibraryNotFoundError(
                f"it lacks {', '.join(missing[:4])}{', and more' * (len(missing) > 4)}"
            )

    def address(self, name: str) -> int:
        """The address of a symbol, or zero if the library lacks it."""
        if name not in self._addresses:
            symbol = getattr(self._handle, name, None)
            self._addresses[name] = 0 if symbol is None else ctypes.cast(symbol, ctypes.c_void_p).value or 0
        return self._addresses[name]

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


class Api:
    """A library whose calls raise on failure. A subclass says what its statuses mean."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def error(self, status: int, call: str) -> Error:
        raise NotImplementedError

    def symbol(self, name: str) -> str:
        """Return the symbol under which the library exports a call."""
        return name

    def address(self, name: str) -> int:
        return self.library.address(self.symbol(name))

    def has(self, *names: str) -> bool:
        return all(map(self.address, names))

    def lacking(self, needs: Mapping[str, Sequence[str]]) -> dict[str, Capability]:
        """Return claims that withdraw each capability in `needs` for which the library lacks a call."""
        gaps = {
            name: [self.symbol(call) for call in calls if not self.has(call)] for name, calls in needs.items()
        }
        return {name: unsupported(f"the library has no {gap[0]}") for name, gap in gaps.items() if gap}

    def status(self, name: str, *arguments: object) -> int:
        return self.library.call(self.symbol(name), *arguments)

    def call(self, name: str, *arguments: object) -> None:
        if status := self.library.call(self.symbol(name), *arguments):
            raise self.error(status, self.symbol(name))

    def get(self, name: str, *arguments: object) -> int:
        """Call a function that passes out a handle or a number through its first argument."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def get_float(self, name: str, *arguments: object) -> float:
        result = ctypes.c_float()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def get_last(self, name: str, *arguments: object) -> int:
        """As `get`, through its last argument."""
        result = ctypes.c_uint64()
        self.call(name, *arguments, ctypes.byref(result))
        return result.value

    def get_pair(self, name: str, *arguments: object) -> tuple[int, int]:
        """As `get`, through its last two arguments."""
        first = ctypes.c_uint64()
        second = self.get_last(name, *arguments, ctypes.byref(first))
        return first.value, second

    def text(self, name: str, *arguments: int) -> str:
        """Call a function that returns a string. It is empty if there is no such function."""
        if not self.has(name):
            return ""
        function = self.library.function(
            self.symbol(name), *[ctypes.c_int] * len(arguments), restype=ctypes.c_char_p
        )
        return (function(*arguments) or b"").decode(errors="replace")


def file_identity(path: str | os.PathLike[str]) -> str:
    """Return text that changes when the file is replaced."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def loaded_file(soname: str) -> str | None:
    """Return the file that the process has already loaded under this name, or None."""
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return None
    return Library(soname).file


def is_whole_elf(image: bytes) -> bool:
    """Say whether an image is a complete ELF file. Loaders take no size, and crash on a truncated one."""
    if not image.startswith(b"\x7fELF\x02") or len(image) < 64:
        return False
    programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", image, 32)
    return bool(max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) <= len(image))


class Search(NamedTuple):
    """Where a backend's library may be: each of `names` in each of `folders` under each root.

    The roots are those that `variables` name, then `roots`. With `on_loader_path`, the loader's own search
    comes between the two. `INFINIRT_<BACKEND>_LIBRARY` names the one file to try in place of all these.

    A folder may have a `*`. `bundled_in` names the folders of Python packages that bring a copy, such as
    `torch/lib`. With any, a copy that is loaded comes first, then theirs, since two would not share streams.
    """

    names: Sequence[str]
    variables: Sequence[str] = ()
    roots: Sequence[str] = ()
    folders: Sequence[str] = ("lib",)
    on_loader_path: bool = True
    bundled_in: Sequence[str] = ()

    def candidates(self, backend: str) -> list[str]:
        def under(roots: Iterable[str]) -> list[str]:
            return [
                os.path.join(folder, name)
                for root in roots
                for pattern in self.folders
                for folder in (_matches(root, pattern) if "*" in pattern else [os.path.join(root, pattern)])
                for name in self.names
            ]

        if chosen := _path_in(f"INFINIRT_{backend.upper()}_LIBRARY"):
            return [chosen]
        named = [*self._shared_copies(), *under(filter(None, map(_path_in, self.variables)))]
        if not self.on_loader_path:
            return [*named, *under(self.roots)]
        # The loader stops at the first file of a name, which may be a stub or a look-alike.
        folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        behind = filter(
            os.path.exists, (os.path.join(folder, name) for folder in folders for name in self.names)
        )
        return [*named, *self.names, *behind, *under(self.roots)]

    def _shared_copies(self) -> list[str]:
        folders = [os.path.join(site, folder) for folder in self.bundled_in for site in sys.path]
        bundled = [os.path.abspath(os.path.join(folder, name)) for folder in folders for name in self.names]
        loaded = map(loaded_file, self.names if self.bundled_in else ())
        return [*filter(None, loaded), *filter(os.path.isfile, bundled)]


def _matches(root: str, pattern: str) -> list[str]:
    from glob import glob

    return [os.path.join(root, found) for found in sorted(glob(pattern, root_dir=root), reverse=True)]


def _path_in(variable: str) -> str:
    return os.path.expanduser(os.environ.get(variable, "").strip())


def open_library(candidates: Iterable[str], check: Callable[[Library], None]) -> Library:
    """Return the first candidate that loads and passes `check`, which raises `LibraryNotFoundError`.

    If none does, the error lists each candidate's fate.
    """
    fates, absent = [], []
    for path in dict.fromkeys(candidates):
        try:
            library = Library(path)
            check(library)
        except OSError as error:
            if str(error).startswith(f"{path}: cannot open shared object file: No such"):
                absent.append(path)
            else:
                fates.append(f"{path}: {str(error).removeprefix(f'{path}: ')}")
        except (LibraryNotFoundError, UnsupportedError) as error:
            fates.append(f"{path}: {error}")
        else:
            return library
    raise LibraryNotFoundError("; ".join(fates + [f"not found: {', '.join(absent)}"] * bool(absent)))

"""Finds the headers that a source may read, and stands in for the host's, which such a compiler lacks."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from infinirt_core.backends.rtc.lexing import normalized, without_comments

STAND_IN_FOLDER = os.path.join(os.path.dirname(__file__), "include")

_INCLUDE = re.compile(
    rb'(?:^[^\S\n]*(?:#|%:)[^\S\n]*include(?:_next)?\b|__has_include\s*\()[^\S\n]*(?:([<"])([^>"\n]+)|\w)',
    re.M,
)
_LONG_LONG_INT64 = re.compile(rb"typedef unsigned long long +uint64_t;")
_FROM_LIBCUDACXX = (
    "array atomic bit complex concepts functional initializer_list iterator limits numeric optional ratio "
    "span tuple type_traits utility variant"
)
# Files of kernels include these for their host code, and the rest have nothing that is not built in.
_EMPTY = (
    "chrono condition_variable cstdarg ctime cuda_profiler_api.h deque exception filesystem fstream future "
    "iomanip iostream istream list map memory memory.h mutex ostream pthread.h queue random set sstream "
    "stdarg.h stdbool.h stdexcept string string_view sys/time.h sys/types.h thread time.h typeinfo unistd.h "
    "stack unordered_map unordered_set vector assert.h cassert cstdio stdio.h"
)
_HOST_THRUST = "copy count device_ptr device_vector execution_policy host_vector reduce scan sort transform"
_ALIASES = {
    **{
        f"c{name}": f"{name}.h"
        for name in ("float", "limits", "math", "stddef", "stdint", "stdlib", "string")
    },
    **dict.fromkeys(("inttypes.h", "cinttypes"), "stdint.h"),
    "algorithm": "infinirt_algorithm.h",
    "cub/cub.cuh": "infinirt_cub.h",
    **dict.fromkeys(("cublas_v2.h", "cublasLt.h"), "infinirt_halves.h"),
}
STAND_INS = {
    **dict.fromkeys(_EMPTY.split(), ""),
    **{f"thrust/{name}.h": "" for name in _HOST_THRUST.split()},
    "cuda.h": "#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)\n",
    **{name: f"#include <{other}>\n" for name, other in _ALIASES.items()},
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in _FROM_LIBCUDACXX.split()
    },
}
# Headers that nvcc's own bring along. They are slow to read, so only a source that needs one gets it.
_IMPLIED = {
    "type_traits": re.compile(
        rb"\bstd::(is_|aligned_storage|enable_if|conditional|remove_|decay|common_type|make_|\w+_type\b)"
    ),
    "limits": re.compile(rb"\bstd::numeric_limits"),
    "infinirt_host.h": re.compile(rb"\bstd::(function|(unordered_)?map|\w+_ptr|vector|ostream|string)\b"),
    "algorithm": re.compile(rb"\bstd::(min|max)\b"),
    "cuda_device_runtime_api.h": re.compile(rb"\bcuda(GridDependency|TriggerProgrammatic)"),
}


class Record(NamedTuple):
    """In JSON, the state of each place tried in the user's folders, and of the toolchain's headers."""

    users: bytes = b""
    installed: bytes = b""

    def is_current(self) -> bool:
        states = json.loads(self.users) if self.users else {}
        return all(_state(path) == state for path, state in states.items()) and _is_installed(self.installed)


class Includes:
    """Every header that some includes lead to, whatever the conditions around them.

    It is not complete if a macro names one of the user's headers.
    """

    def __init__(
        self, text: bytes, folder: str, user_folders: Sequence[str], toolchain: Sequence[str]
    ) -> None:
        self._states: dict[str, str] = {}
        self._installed: dict[str, str] = {}
        self.names: set[str] = set()
        self.stand_ins: dict[str, str] = {}
        self.implied: set[str] = set()
        self.is_complete = True
        self.has_long_long_int64 = False
        self._user_folders, self._toolchain = user_folders, toolchain
        # The files that each spelling has led to.
        self._files: defaultdict[str, set[str]] = defaultdict(set)
        self._pending: list[tuple[bytes, str, bool]] = []
        self.add(text, folder)

    def record(self) -> Record:
        return Record(*(json.dumps(each).encode() * bool(each) for each in (self._states, self._installed)))

    def add(self, text: bytes, folder: str = "") -> None:
        self._pending.append((text, folder, True))
        while self._pending:
            self._follow(*self._pending.pop())
        for name, paths in self._files.items():
            if len(paths) == 1:
                self._hide_byte_order_mark(name, *paths)

    def _hide_byte_order_mark(self, name: str, path: str) -> None:
        """The compiler takes no header that starts with one, so it gets a copy in memory."""
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read()

        def anchored(found: re.Match[str]) -> str:
            beside = os.path.join(os.path.dirname(path), found[2])
            return f'{found[1]}"{beside}"' if os.path.isfile(beside) else found[0]

        if text.startswith("\ufeff"):
            self.stand_ins[name] = f'#include "{path}"\n'
            self.stand_ins[path] = re.sub(r'(#\s*include\s*)"([^"]+)"', anchored, text[1:])

    def _follow(self, text: bytes, folder: str, is_users: bool) -> None:
        if is_users:
            text = without_comments(normalized(text).replace(b"\\\n", b""))
            self.implied.update(name for name, sign in _IMPLIED.items() if sign.search(text))
        else:
            self.has_long_long_int64 |= _LONG_LONG_INT64.search(text) is not None
        for bracket, spelled in set(_INCLUDE.findall(text)):
            name = os.fsdecode(spelled)
            if not is_users and folder and name in _FROM_LIBCUDACXX.split():
                continue  # The toolchain includes these only when it compiles for the host.
            self.is_complete &= bool(name) or not is_users
            if (
                name
                and not (bracket == b'"' and self._try(folder, name, is_users))
                and name not in self.names
            ):
                self.names.add(name)
                self._search(name)

    def _search(self, name: str) -> None:
        if any(self._try(folder, name, True) for folder in self._user_folders):
            return
        if name.startswith("cub/device/"):  # The host calls these.
            self.stand_ins[name] = ""
        elif name not in STAND_INS:
            any(self._try(folder, name, False) for folder in self._toolchain)
        else:
            self.stand_ins[name] = STAND_INS[name]
            self._pending.append((STAND_INS[name].encode(), "", False))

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
                self._pending.append((file.read(), os.path.dirname(plain), is_users))
        if is_users:
            states[path] = states[plain]
            self._files[name].add(plain)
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

"""Finds the system's C++ compiler."""

from __future__ import annotations

import os
import shlex
import shutil

from infinirt_core.plugin.errors import UnsupportedError


def find_compiler() -> list[str]:
    """The command in `CXX`, or the first usual name on the path."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name in chosen[:1] or ("c++", "g++", "clang++"):
        if (path := shutil.which(name)) and shutil.which("nm"):
            return [path, *chosen[1:]]
    raise UnsupportedError("no C++ compiler with nm was found; install g++, or name a compiler in CXX")

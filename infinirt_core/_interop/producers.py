"""What DLPack does not tell of an array: what really holds its memory, and its owner's current stream."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from infinirt_core._engine.queue import LEGACY_STREAM
from infinirt_core._interop.libraries import library_named, loaded_libraries

_packages: dict[type, str] = {}


def package_of(kind: type) -> str:
    """The library that a type of array belongs to."""
    if kind not in _packages:
        packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
        known = [*(library.NAME for library in loaded_libraries()), "cupy"]
        _packages[kind] = next((each for each in known if each in packages), packages[0])
    return _packages[kind]


def lender_of(kind: type) -> Callable[[Any], tuple[Any, object, int]] | None:
    """For a type of array, its library's `Library.lend`, if it needs one."""
    package = package_of(kind)
    if (library := library_named(package)) is not None:
        return library.lend
    return _lend_cupy if package == "cupy" else None


def _lend_cupy(array: Any) -> tuple[Any, object, int]:
    stream = sys.modules["cupy"].cuda.get_current_stream(array.device.id)
    return array, stream, stream.ptr or LEGACY_STREAM

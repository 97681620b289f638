"""How the state of a class's instances can be followed."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections import deque
from enum import Enum
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from infinirt_core._api.buffer import Buffer
from infinirt_core._api.tensor import TensorView

_POINTER_BYTES = 8
_SYNCHRONISING = {"threading", "queue", "_queue", "logging", "asyncio", "_asyncio", "concurrent"}
_SERVICES = {"_thread", "_io", "io", "_pytest"}
# Array libraries' constants and streams, which are equal only to themselves.
_HANDLE_NAMES = {"dtype", "layout", "memory_format", "Stream", "ExternalStream", "Device", "CDLL"}
_OWN_MODULES = ("infinirt_core._", "infinirt_core.plugin", "infinirt_core.runtime")


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))


def is_library_module(name: object) -> bool:
    """Whether a module is Python's own or an installed one, whose globals count as constants."""
    if not isinstance(name, str) or name == "__main__" or name not in sys.modules:
        return False
    if is_own_module(name) or name in sys.builtin_module_names:
        return True
    file = str(vars(sys.modules[name]).get("__file__"))
    return file.startswith(_library_folders()) or "site-packages" in file or "dist-packages" in file


def is_own_module(name: str) -> bool:
    return name == "infinirt_core" or name.startswith(_OWN_MODULES)


def classify(cls: type) -> str:
    """The name of the `Kind` of its instances."""
    is_library, package = is_library_module(cls.__module__), str(cls.__module__).partition(".")[0]
    if cls in (TensorView, Buffer):
        return "TENSOR" if cls is TensorView else "BUFFER"
    if issubclass(cls, (int, float, complex, str, bytes, Enum, slice, type(None), type(...))):
        return "ANNOTATED_VALUE" if cls.__dictoffset__ and not issubclass(cls, Enum) else "VALUE"
    for bases, kind in (((list, tuple, deque), "SEQUENCE"), (dict, "MAPPING"), ((set, frozenset), "SET")):
        if issubclass(cls, bases):
            return kind
    if issubclass(cls, (bytearray, memoryview)) or package == "array" or _is_numpy(cls, "ndarray", "void"):
        return "HOST_ARRAY"
    if _is_numpy(cls, "generic", "dtype"):
        return "VALUE"
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return "FOREIGN"
    if issubclass(
        cls, (FunctionType, MethodType, type, ModuleType, partial, property, staticmethod, classmethod)
    ):
        return "CODE"
    if is_library and (kind := _classify_librarys(cls, package)):
        return kind
    return "OBJECT" if _is_plain(cls) else "UNKNOWN"


def _classify_librarys(cls: type, package: str) -> str:
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    if is_callable and (is_own_module(cls.__module__) or not _is_plain(cls)):
        return "CODE"
    if (
        all(any(vars(base).get(name) for base in cls.__mro__[:-1]) for name in ("__hash__", "__eq__"))
        and cls.__hash__ is not None
    ):
        return "VALUE"
    if is_own_module(cls.__module__) or package in _SYNCHRONISING or cls.__name__ in _HANDLE_NAMES:
        return "HANDLE"
    if cls in (object, CodeType) or (hasattr(cls, "__get__") and not _is_plain(cls)):
        return "HANDLE"
    return "SERVICE" if package in _SERVICES and cls is not threading.local else ""


def is_synchronising(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _SYNCHRONISING


def _is_numpy(cls: type, *names: str) -> bool:
    return any(base.__module__ == "numpy" and base.__name__ in names for base in cls.__mro__)


def _is_plain(cls: type) -> bool:
    """Whether an instance has no room for anything but its attributes."""
    pointers = len(slots_of(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return not cls.__itemsize__ and cls.__basicsize__ <= object.__basicsize__ + _POINTER_BYTES * pointers


def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def attributes(value: Any) -> dict[str, Any]:
    """An instance's own attributes, in its `__dict__` and its slots. The result must not be changed."""
    found: dict[str, Any] = vars(value) if type(value).__dictoffset__ else {}
    if hasattr(type(value), "__slots__"):
        found = found | {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return found

"""Sorts values into kinds by where they keep their state, which the layout of their class tells."""

from __future__ import annotations

import sys
import types
from collections import OrderedDict, defaultdict, deque
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType

import numpy as np
from cython.cimports.infinirt_core.plugin._calloc import zeroed

from infinirt_core._interop.libraries import library_of, loaded_libraries
from infinirt_core._kernels.launch import Strided
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.kinds import (
        SLOTS,
        has_attributes,
        has_buffer_protocol,
        id_of,
        is_mutable_class,
        slot_for,
        traversal_of,
    )
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind as Kind

    from infinirt_core import cython_types as cython
else:
    import cython

# The attributes that hold each wrapper's parts.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    Strided: ("view",),
}
_CONSTANTS = (
    int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented), np.generic, np.dtype,
    types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType,
    types.GetSetDescriptorType, types.ClassMethodDescriptorType,
)  # fmt: skip
_BY_BASE: dict[type, int] = {
    **dict.fromkeys((object, types.SimpleNamespace), Kind.OBJECT),
    **dict.fromkeys((dict, OrderedDict, defaultdict), Kind.DICT),
    **dict.fromkeys((set, frozenset), Kind.SET),
    **dict.fromkeys(PARTS, Kind.WRAPPER),
    list: Kind.LIST,
    deque: Kind.DEQUE,
    types.FunctionType: Kind.FUNCTION,
    types.CellType: Kind.CELL,
}
_OWN_PACKAGES = (
    "infinirt_core._",
    "infinirt_core.plugin",
    "infinirt_core.runtime",
    "infinirt_core.libraries",
)
_DEEPEST_CONSTANT = 8
# By a class's id: its kind, and the weak reference that removes this entry when the class goes.
_kinds = cython.declare(dict, {})
_recent_classes = cython.declare(cython.pp_void, cython.cast(cython.pp_void, zeroed(SLOTS, 8)))
_recent_kinds = cython.declare(cython.p_char, cython.cast(cython.p_char, zeroed(SLOTS, 1)))


class _WrittenInPython:
    pass


def kind_of(value: object) -> Kind:
    cls: object = type(value)
    slot: cython.size_t = slot_for(cls)
    if _recent_classes[slot] != cython.cast(cython.p_void, cls):
        if (key := id_of(cls)) not in _kinds:
            _kinds[key] = int(_classify(value)), ReferenceType(cls, partial(_forget, key, slot))
        _recent_classes[slot], _recent_kinds[slot] = cython.cast(cython.p_void, cls), _kinds[key][0]
    kind: Kind = cython.cast(Kind, _recent_kinds[slot])
    return kind


def _forget(key: int, slot: cython.size_t, reference: object) -> None:
    _recent_classes[slot] = cython.NULL
    del _kinds[key]


@cython.cfunc
def _classify(value: Any) -> Kind:
    cls: Any = type(value)
    base = native_base(cls)
    if issubclass(cls, (type, types.ModuleType)):
        return Kind.CLASS if issubclass(cls, type) else Kind.MODULE
    if issubclass(cls, Region):
        return Kind.REGION
    if (library := library_of(cls)) is not None:
        return Kind.WEIGHT if issubclass(cls, library.rules.weights) else Kind.ARRAY
    if is_own_module(cls.__module__) and not issubclass(cls, tuple) and cls is not Strided:
        return Kind.HANDLE
    is_value = issubclass(cls, _CONSTANTS) and not issubclass(cls, np.void)
    for library in loaded_libraries():
        is_value = is_value or issubclass(cls, library.rules.values)
    if is_value:
        return Kind.NATIVE if has_attributes(cls) else Kind.CONSTANT
    if issubclass(cls, tuple):
        return Kind.TUPLE
    is_array = hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__")
    if is_array and not issubclass(cls, np.ndarray):
        return Kind.UNKNOWN_ARRAY
    if base in _BY_BASE and cls is not object:
        return cython.cast(Kind, _BY_BASE[base])
    return Kind.HOST_ARRAY if has_buffer_protocol(value) else Kind.NATIVE


def native_base(cls: Any) -> Any:
    """Return the nearest base that was not written in Python, and so gives the instances their layout."""
    while traversal_of(cls) == traversal_of(_WrittenInPython):
        cls = cls.__base__
    return cls


def is_own_module(name: Any) -> cython.bint:
    if type(name) is not str or not cython.cast(str, name).startswith("infinirt_core"):
        return False
    return name == "infinirt_core" or name.startswith(_OWN_PACKAGES)


def is_pythons(module: Any) -> cython.bint:
    """Whether the module of that name is the standard library's or NumPy's."""
    package = module.partition(".")[0] if type(module) is str else ""
    return package in sys.stdlib_module_names or package == "numpy"


def is_constant(value: Any, depth: cython.int) -> cython.bint:
    """Whether nothing that a value leads to can change. `depth` counts the tuples around it."""
    kind: Kind = kind_of(value)
    if kind == Kind.CLASS:
        return not is_mutable_class(value)
    if (kind == Kind.TUPLE and not has_attributes(type(value))) or type(value) is frozenset:
        for item in tuple.__iter__(value) if kind == Kind.TUPLE else value:
            if depth == _DEEPEST_CONSTANT or not is_constant(item, depth + 1):
                return False
        return True
    return bool(kind == Kind.CONSTANT)


def identity(value: Any) -> Any:
    return value


def frozen(value: Any) -> object:
    """Return a key for a constant that differs wherever a function could tell, as for 0.0 and -0.0."""
    if type(value) is int or type(value) is str or type(value) is bool or value is None:
        return value
    if type(value) is float and value != 0 and value == value:
        return value
    return repr(value) if isinstance(value, (float, complex, range, np.generic)) else value


def is_same(first: Any, second: Any) -> cython.bint:
    """Whether two values are one object, or constants or tuples that no program tells apart."""
    place: cython.Py_ssize_t
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    kind: Kind = kind_of(first)
    if type(first) is frozenset:
        return is_same(tuple(first), tuple(second))
    if kind == Kind.TUPLE and not has_attributes(type(first)):
        ones, others = cython.cast(tuple, first), cython.cast(tuple, second)
        if len(ones) != len(others):
            return False
        for place in range(len(ones)):  # noqa: SIM110
            if not is_same(ones[place], others[place]):
                return False
        return True
    return bool(kind == Kind.CONSTANT and frozen(first) == frozen(second))

"""Finds the state that a function can read: `self`, closure variables, globals, and what those lead to.

Of the user's objects, classes and modules, only the attributes that the user's code names are followed. A
library's code is not read, so all attributes of its objects are.
"""

from __future__ import annotations

import builtins
import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ReferenceType

from infinirt_core._graphed.classes import is_library_module, is_own_module, is_synchronising, slots_of
from infinirt_core._graphed.guards import (
    ABSENT,
    Alike,
    Check,
    Equal,
    Fingerprint,
    Guard,
    Reach,
    SameView,
    reached,
)
from infinirt_core._graphed.libraries import check_array
from infinirt_core._graphed.method import GraphedMethod
from infinirt_core._graphed.names import ADDERS, Names, names_in
from infinirt_core._graphed.pytree import Kind, Unfollowable, kind_of, leaves_of
from infinirt_core._graphed.snapshot import SameArray, Snapshot
from infinirt_core._interop.libraries import Library, loaded_libraries
from infinirt_core._kernels.launch import Strided
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentTypeError

MAX_VALUES = 100_000
MAX_HOST_BYTES = 16 << 20
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
# These name every attribute, and a step hardly depends on them.
_UNFOLLOWED_METHODS = {"__repr__", "__str__", "__eq__", "__hash__", "__del__", "__getstate__", "__setstate__"}
# The methods by which a thread's primitive tells its state.
_POLLS = {"is_set", "qsize", "get", "get_nowait", "locked", "done", "result"}
_TOLD_BY_IDENTITY = (Kind.OBJECT, Kind.FOREIGN)
# These are made anew at each use.
_METHODS = (MethodType, GraphedMethod)
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    GraphedMethod: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def refusal(path: str, reason: str, remedy: str = "frozen") -> ArgumentTypeError:
    return ArgumentTypeError(
        f"a graphed function cannot follow {path}: {reason}. Pass the values that it needs as arguments, "
        f"or name it in `{remedy}` to promise that it does not change"
    )


class State:
    """All that was found. `roots` are the arguments that are used in place, each with its path.

    `classes` are those of the other arguments. The user has frozen the paths in `promised`, and has promised
    that what cannot be followed under the roots in `statics` does not change. Unless
    `host_is_device`, the values in other libraries' host arrays are state too.
    """

    def __init__(
        self,
        function: Any,
        roots: Sequence[tuple[str, Any]],
        classes: Iterable[type],
        promised: Collection[str],
        statics: Collection[str],
        host_is_device: bool,
    ) -> None:
        self._libraries, self._host_is_device = loaded_libraries(), host_is_device
        self.root_ids = tuple([id(value) for _, value in roots if kind_of(value) in _TOLD_BY_IDENTITY])
        self.names = Names()
        # The names in code that surely runs. An operator's method, such as `__getitem__`, only may.
        self._sure: set[str] = set()
        self._called = {"__call__", *(each.CALLED_METHOD for each in self._libraries)}
        self._promised, self._statics = promised, statics
        innermost = inspect.unwrap(function.func if isinstance(function, partial) else function)
        # An engine that is installed is still the user's code.
        self._package = str(innermost.__module__).partition(".")[0] if inspect.isroutine(innermost) else ""
        owner = getattr(function, "__self__", None) or getattr(innermost, "__self__", None)
        if any(self._package == each.NAME or each.is_model(owner) for each in self._libraries):
            self._package = ""
        known = None
        while known != (
            known := (
                len(self.names.read),
                len(self.names.added_to),
                len(self._sure),
                self.names.is_reflective,
            )
        ):
            self.regions: list[Region] = []
            self.foreign_arrays: list[Any] = []
            self.addresses: set[int] = set()
            # The path of each part of a model, by its id.
            self.paths: dict[int, str] = {}
            # Whether it can reach infinirt itself, and functions that a library has wrapped.
            self.reaches_runtime = False
            self.wrappers: list[Any] = []
            self.models: list[Any] = []
            self._snapshots: list[Snapshot] = []
            self.host_arrays: list[Any] = []
            self.objects: list[Any] = []
            self.seen: dict[int, tuple[Any, Alike]] = {}
            # The lists that it only appends to, and so does not depend on, with their lengths.
            self._logs: list[tuple[Any, int]] = []
            self._count = 0
            # The function goes in a tuple, whose check also takes the arguments' classes.
            whole = Alike(())
            whole.items = [self._check(function, "" if inspect.isroutine(function) else "self", False)]
            checks = [whole, *(self._check(value, path, False) for path, value in roots)]
            for cls in classes:
                self._add_class(whole, cls)
        self.guard = Guard(checks)

    def shared(self) -> dict[int, Any]:
        """The containers and objects that were found, by their ids. A part of a model has None."""
        return dict.fromkeys(self.paths) | {key: value for key, (value, _) in self.seen.items()}

    def containers(self) -> list[Any]:
        """All that was found and could be changed: containers, objects, functions, classes and modules."""
        inner = [each for snapshot in self._snapshots for each in snapshot.containers()]
        return [value for value, _ in self.seen.values()] + inner

    def logged_tensors(self) -> list[tuple[Any, Any]]:
        """What was appended to logs since, and holds tensors, each with its log."""
        return [
            (log, item) for log, length in self._logs for item in list(log)[length:] if _has_tensors(item)
        ]

    def take_back_tensors(self) -> bool:
        """Remove the tensors that a capture has appended to logs, and say whether there were any."""
        found = self.logged_tensors()
        for log, item in found:
            del log[next(place for place, each in enumerate(log) if each is item)]
        return bool(found)

    def require_identity(self) -> None:
        """For a graph that holds Python objects: one that is merely alike will not do."""
        for value, check in self.seen.values():
            if type(value) not in _METHODS:
                check.identity = id(value)

    def _is_users(self, module: object) -> bool:
        is_in_package = str(module).partition(".")[0] == self._package and not is_own_module(str(module))
        return is_in_package or not is_library_module(module)

    def _check(self, value: Any, path: str, is_lenient: bool, name: str = "") -> Check:
        """With `is_lenient`, the function may never read it, and what cannot be followed goes by identity."""
        self._count += 1
        if self._count > MAX_VALUES:
            raise refusal(path, f"the function can reach more than {MAX_VALUES:,} values")
        kind = kind_of(value)
        if kind == Kind.VALUE:
            return Equal(value)
        if type(value) is Strided:
            marked = Alike(value)
            self._add(marked, value, Reach.ATTRIBUTE, "view", f"{path}.view", is_lenient)
            return marked
        if kind == Kind.FOREIGN and path not in self._promised:
            return self._check_array(value)
        self.reaches_runtime = self.reaches_runtime or _is_ours(value)
        if kind in (Kind.TENSOR, Kind.BUFFER):
            self.regions.append(value)
            return SameView(value)
        is_only_added_to = name in self.names.added_to and name not in self.names.read
        if path in self._promised or any(each.is_handle(value) for each in self._libraries):
            return _identical(value)
        if is_only_added_to and kind in (Kind.SEQUENCE, Kind.SET):
            return self._check_log(value)
        if (
            kind == Kind.HANDLE
            and any(map(partial(hasattr, value), self._sure & _POLLS))
            and is_synchronising(value)
        ):
            raise refusal(path, f"this {type(value).__name__} may change unseen")
        is_promised = kind == Kind.UNKNOWN and re.split(r"[.[]", path)[0] in self._statics
        if kind in (Kind.HANDLE, Kind.SERVICE) or is_promised or (kind == Kind.UNKNOWN and is_lenient):
            return Check(value)
        if kind == Kind.HOST_ARRAY:
            return self._check_host_array(value, path)
        if kind == Kind.UNKNOWN:
            raise refusal(path, f"this {type(value).__name__} may change unseen")
        if id(value) in self.seen and type(value) not in _METHODS:
            self.seen[id(value)][1].identity = id(value)
            return _identical(value)
        check = Alike(value)
        if kind == Kind.OBJECT and (library := self._library_of(value)) is not None:
            return self._check_model(value, check, library, path)
        if not isinstance(value, (tuple, frozenset)):
            self.seen[id(value)] = value, check
        if kind == Kind.CODE or isinstance(value, cached_property):
            return self._check_code(value, check, path, is_lenient)
        if kind == Kind.MAPPING:
            items = [(each, f"{path}[{key!r}]") for key, item in list(value.items()) for each in (key, item)]
        else:
            items = (
                [] if kind == Kind.OBJECT else [(item, f"{path}[{n}]") for n, item in enumerate(list(value))]
            )
        if kind == Kind.OBJECT:
            check.identity = id(value)
            self.objects.append(value)
        else:
            check.items = [self._check(item, place, is_lenient) for item, place in items]
        if type(value) not in (tuple, list, dict):
            self._add_attributes(check, value, path, is_lenient)
        return check

    def _check_array(self, array: Any) -> Check:
        self.foreign_arrays.append(array)
        check = check_array(array, self._host_is_device)
        if isinstance(check, SameArray):
            self.addresses.add(check.address)
        return check

    def _library_of(self, value: object) -> Library | None:
        return next((each for each in self._libraries if each.is_model(value)), None)

    def _check_model(self, model: Any, check: Alike, library: Library, path: str) -> Check:
        def is_object(value: object) -> bool:
            if library.is_model(value):
                self.models.append(value)
                return True
            is_plain = not slots_of(type(value)) and not library.is_handle(value)
            return is_plain and not self._is_users(type(value).__module__) and hasattr(value, "__dict__")

        if id(model) in self.paths:  # It is a part of another that was found.
            return _identical(model)
        unread = self.names.added_to - self.names.read
        snapshot = Snapshot(model, path, library, is_object, unread, self._promised)
        self.seen[id(model)] = model, check
        self.objects.append(model)
        self.models.append(model)
        self._snapshots.append(snapshot)
        self.paths.update(snapshot.paths)
        for value, place in snapshot.others:
            self.paths.pop(id(value), None)
            name = place.rpartition(".")[2]
            is_lenient = name not in self._sure and not _is_used_by_any_model(value)
            snapshot.parts.append(_via(Reach.CONSTANT, value, self._check(value, place, is_lenient, name)))
        snapshot.others.clear()
        classes = Alike(())
        for cls in snapshot.classes:
            self._add_class(classes, cls)
        snapshot.parts.append(_via(Reach.CONSTANT, (), classes))
        return snapshot

    def _check_log(self, value: Any) -> Check:
        if kind_of(value) == Kind.SEQUENCE:
            self._logs.append((value, len(value)))
        return _identical(value)

    def _check_host_array(self, value: Any, path: str) -> Check:
        if getattr(getattr(value, "dtype", None), "hasobject", False):
            raise refusal(path, "it is an array of Python objects")
        if getattr(value, "nbytes", 0) > MAX_HOST_BYTES:
            raise refusal(path, f"it is a host array of more than {MAX_HOST_BYTES:,} bytes")
        self.host_arrays.append(value)
        return Fingerprint(value, _contents)

    def _add(self, check: Alike, value: Any, reach: int, step: Any, path: str, is_lenient: bool) -> None:
        name = path.rpartition(".")[2]
        check.parts.append(
            _via(reach, step, self._check(reached(value, reach, step), path, is_lenient, name))
        )

    def _is_named(self, name: object) -> bool:
        return name in self.names.read or name in self.names.added_to or self.names.is_reflective

    def _add_attributes(self, check: Alike, value: Any, path: str, is_lenient: bool) -> None:
        own = dict.fromkeys(slots_of(type(value)), Reach.ATTRIBUTE)
        if type(value).__dictoffset__:
            own |= dict.fromkeys(list(vars(value)), Reach.OWN_ATTRIBUTE)
            check.attribute_count = len(vars(value))
        for name, reach in own.items():
            if self._is_named(name) or self._has_library_code(type(value)):
                self._add(check, value, reach, name, f"{path}.{name}", is_lenient or name not in self._sure)
        self._add_class(check, type(value))

    def _has_library_code(self, cls: type) -> bool:
        return not all(self._is_users(base.__module__) or _is_inert(base) for base in cls.__mro__)

    def _add_class(self, check: Alike, cls: type) -> None:
        """Follow what instances get from a class. Each class is checked once, where it is first met."""
        for base in cls.__mro__:
            if self._is_users(base.__module__) and -id(base) not in self.seen:
                inherited = Alike(base)
                self.seen[-id(base)] = base, inherited
                inherited.attribute_count = len(vars(base))
                for name, member in list(vars(base).items()):
                    if self._is_used(cls, name, member):
                        is_lenient = name not in self._sure and name not in self._called
                        path = f"{base.__name__}.{name}"
                        self._add(inherited, base, Reach.CLASS_ATTRIBUTE, name, path, is_lenient)
                check.parts.append(_via(Reach.CONSTANT, base, inherited))

    def _is_used(self, cls: type, name: str, member: object) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return isinstance(member, FunctionType) and name not in _CONSTRUCTORS | _UNFOLLOWED_METHODS
        is_called_back = isinstance(member, FunctionType) and self._has_library_code(cls)
        return is_called_back or self._is_named(name)

    def _check_code(self, value: Any, check: Alike, path: str, is_lenient: bool) -> Check:
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            self._add_function(check, value, is_lenient)
        elif isinstance(value, type):
            check.identity = id(value)
            self._add_class(check, value)
            for name in _CONSTRUCTORS if self._is_users(value.__module__) else ():
                if isinstance(getattr(value, name, None), FunctionType):
                    self._add(check, value, Reach.ATTRIBUTE, name, f"{path}.{name}", True)
        elif isinstance(value, ModuleType):
            check.identity = id(value)
            for name in list(vars(value)) if self._is_users(value.__name__) else ():
                if self._is_named(name) and not name.startswith("__"):
                    self._add(check, value, Reach.ATTRIBUTE, name, f"{path}.{name}", name not in self._sure)
        elif type(value) in _WRAPPED:
            for name in _WRAPPED[type(value)]:
                inner = path or "self" if name == "__self__" else path
                self._add(check, value, Reach.ATTRIBUTE, name, inner, is_lenient)
        elif isinstance(value, ReferenceType):
            self._add(check, value, Reach.REFERENT, None, f"{path}()", is_lenient)
        elif hasattr(value, "__wrapped__"):
            check.identity = id(value)
            self.wrappers.append(value)
            self._add(check, value, Reach.ATTRIBUTE, "__wrapped__", path, is_lenient)
        elif _is_bound(value):  # Such as `table.get`, which is made anew at each use.
            check.parts.append(_via(Reach.ATTRIBUTE, "__name__", Equal(value.__name__)))
            is_adder = value.__name__ in ADDERS
            owner = (
                self._check_log(value.__self__) if is_adder else self._check(value.__self__, path, is_lenient)
            )
            check.parts.append(_via(Reach.ATTRIBUTE, "__self__", owner))
        else:
            return Check(value)
        return check

    def _add_function(self, check: Alike, function: FunctionType, is_lenient: bool) -> None:
        code = function.__code__
        self.names.include(names := names_in(code), not is_lenient)
        if not is_lenient:
            self._sure |= names.read
        check.parts.append(_via(Reach.ATTRIBUTE, "__code__", Check(code)))
        for place, name in enumerate(code.co_freevars):
            if name != "__class__":
                self._add(check, function, Reach.CELL, place, name, is_lenient)
        for name in sorted(function.__globals__ if "globals" in names.read else names.globals):
            if not name.startswith("__") and (name in function.__globals__ or not hasattr(builtins, name)):
                self._add(check, function, Reach.GLOBAL, name, name, is_lenient or name not in names.read)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add(check, function, Reach.ATTRIBUTE, name, f"{code.co_name}.{name}", is_lenient)
        if vars(function).keys() - {"__wrapped__", "__signature__"}:
            self._add_attributes(check, function, code.co_name, is_lenient)
        for name in names.imports & sys.modules.keys():
            self._add(check, function, Reach.CONSTANT, sys.modules[name], name, is_lenient)
        for chain in () if is_lenient else names.chains:
            place = code.co_freevars.index(chain[0]) if chain[0] in code.co_freevars else -1
            value = reached(function, *((Reach.GLOBAL, chain[0]) if place < 0 else (Reach.CELL, place)))
            self._add_library_state(check, value, chain)

    def _add_library_state(self, check: Alike, value: Any, chain: tuple[str, ...]) -> None:
        """Follow an object that a library's module holds, such as the one behind `random.random`."""
        if not isinstance(value, ModuleType) or self._is_users(value.__name__):
            return
        for name in chain[1:]:
            value = vars(value).get(name, ABSENT) if isinstance(value, ModuleType) else value
        if _is_bound(value) or (kind_of(value) == Kind.OBJECT and not callable(value)):
            self._add(check, None, Reach.CONSTANT, value, ".".join(chain), False)


def _via(reach: int, step: object, check: Check) -> Check:
    check.reach, check.step = reach, step
    return check


def _identical(value: object) -> Check:
    check = Alike(value)
    check.identity = id(value)
    return check


def _is_used_by_any_model(value: object) -> bool:
    """A library's code is not read. It calls the hooks that it holds, and draws from its generators."""
    is_generator = "random" in str(type(value).__module__) or isinstance(value, Iterator)
    return is_generator or isinstance(value, (FunctionType, partial, *_METHODS))


def _is_ours(value: object) -> bool:
    if isinstance(value, ModuleType):
        return is_own_module(value.__name__)
    is_graphed = hasattr(value, "__wrapped__")
    module = getattr(value, "__module__", "") if inspect.isroutine(value) else type(value).__module__
    return is_own_module(str(module)) and not is_graphed


def _has_tensors(value: object) -> bool:
    try:
        return bool(leaves_of(value).tensors)
    except Unfollowable:
        return False


def _is_bound(value: Any) -> bool:
    return inspect.isroutine(value) and not isinstance(
        getattr(value, "__self__", None), (ModuleType, type, type(None))
    )


def _is_inert(cls: type) -> bool:
    """Whether a library's base class reads no attribute by itself."""
    return cls.__module__ in ("builtins", "abc", "typing", "types", "argparse")


def _contents(array: Any) -> object:
    with suppress(AttributeError):
        return array.shape, array.dtype, array.tobytes()
    return bytes(array)

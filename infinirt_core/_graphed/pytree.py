"""Takes nested arguments and results apart, and puts them together again with other tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterator
from copy import copy
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.classes import attributes, classify, is_library_module
from infinirt_core._kernels.launch import Strided
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.pytree import Kind as Kind

    from infinirt_core import cython_types as cython
else:
    import cython

_Strided = cython.declare(object, Strided)
_library_kinds = cython.declare(dict, {})
# The user's classes are held weakly, since their methods' closures may hold tensors.
_user_kinds: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class Unfollowable(Exception):
    """`path` grows as it passes up through the containers."""

    def __init__(self, value: object) -> None:
        self.path, self.reason = "", f"this {type(value).__name__} may change unseen"


def kind_of(value: object) -> Kind:
    kind = _library_kinds.get(type(value))
    if kind is None and (kind := _user_kinds.get(type(value))) is None:
        kind = int(getattr(Kind, classify(type(value))))
        (_library_kinds if is_library_module(type(value).__module__) else _user_kinds)[type(value)] = kind
    found: Kind = cython.cast(Kind, cython.cast(cython.int, kind))
    return found if found != Kind.ANNOTATED_VALUE else Kind.UNKNOWN if vars(value) else Kind.VALUE


def frozen(value: Any) -> object:
    """What tells a value from every other of its type that could make a function act differently."""
    if type(value) is int or type(value) is str or type(value) is bool or value is None:
        return value
    if type(value) is float and value != 0 and value == value:
        return value
    return repr(value) if hasattr(value, "imag") or type(value) is slice else value


class Leaves:
    if not cython.compiled:
        key: list[Any]
        tensors: list[Any]
        roots: list[Any]
        stream: Stream | None
        containers: dict[int, tuple[int, Any]] | None
        has_foreign_tensors: bool
        has_host_arrays: bool
        constants: Container[int] | None
        stays_in_place: Callable[[Any], bool] | None
        parts: dict[tuple[str, ...], tuple[Any, range]] | None
        path: tuple[str, ...] | None

    def add(self, value: Any) -> cython.int:
        self.key.append(type(value))
        if type(value) is TensorView:
            self.tensors.append(value)
            return 0
        if type(value) is Stream and (self.stream is None or self.stream is value):
            self.stream = value
            return 0
        if type(value) is _Strided:
            return self.add(value.view)
        kind: Kind = kind_of(value)
        if kind == Kind.VALUE:
            self.key.append(frozen(value))
        elif kind == Kind.HANDLE or (self.constants is not None and id(value) in self.constants):
            self.key.append(value if kind == Kind.HANDLE else id(value))
        elif self.stays_in_place is not None and self.stays_in_place(value):
            self.add_in_place(value)
        elif kind == Kind.FOREIGN:
            self.tensors.append(value)
            self.has_foreign_tensors = True
        elif kind == Kind.HOST_ARRAY:
            self.has_host_arrays = True
        elif (
            kind == Kind.BUFFER
            or kind == Kind.CODE
            or (hasattr(type(value), "__del__") and kind == Kind.OBJECT)
        ):
            self.add_in_place(value)
        elif kind == Kind.UNKNOWN or kind == Kind.SERVICE:
            raise Unfollowable(value)
        else:
            self.add_container(value, kind)
        return 0

    def add_in_place(self, value: Any) -> cython.int:
        """The key gets only enough to find the right guard quickly."""
        self.roots.append(value)
        if isinstance(value, Region):
            self.key.append(value._address)
        elif type(value) is FunctionType:
            self.key.append(value.__code__)
        else:
            kind: Kind = kind_of(value)
            self.key.append(id(value) if kind == Kind.OBJECT or kind == Kind.FOREIGN else type(value))
        return 0

    def add_part(self, step: object, value: Any) -> cython.int:
        if self.parts is None:
            return self.add(value)
        outer, first = self.path or (), len(self.tensors)
        self.path = path = (*outer, str(step))
        self.add(value)
        self.parts[path], self.path = (value, range(first, len(self.tensors))), outer
        return 0

    def add_container(self, value: Any, kind: Kind) -> cython.int:
        if not isinstance(value, (tuple, frozenset)):
            if self.containers is None:
                self.containers = {}
            if id(value) in self.containers:
                self.key.append(-1 - self.containers[id(value)][0])
                return 0
            self.containers[id(value)] = len(self.containers), value
        step: Any = 0
        form = "[{!r}]"
        try:
            if kind == Kind.MAPPING:
                self.key.append(len(value))
                for step, item in value.items():
                    self._add_label(step)
                    self.add_part(step, item)
            elif kind != Kind.OBJECT:
                self.key.append(len(value))
                fields = None if self.parts is None else getattr(value, "_fields", None)
                for step, item in enumerate(value):
                    if kind == Kind.SET:
                        self._add_label(item)
                    else:
                        self.add_part(step if fields is None else fields[step], item)
            if type(value) is not tuple and type(value) is not list and type(value) is not dict:
                form, found = ".{}", attributes(value)
                self.key.append(len(found))
                for step, item in found.items():
                    self.key.append(step)
                    self.add_part(step, item)
        except Unfollowable as error:
            error.path = form.format(step) + error.path
            raise
        return 0

    def _add_label(self, label: object) -> None:
        """Add a dict's key or a set's member, which `rebuilt` leaves as it is."""
        count: cython.Py_ssize_t = len(self.tensors)
        self.add(label)
        if len(self.tensors) != count:
            raise Unfollowable(label)


def new_leaves() -> Leaves:
    leaves: Leaves = Leaves.__new__(Leaves)
    leaves.key, leaves.tensors, leaves.roots = [], [], []
    return leaves


def leaves_of(value: object, constants: Container[int] | None = None) -> Leaves:
    leaves: Leaves = new_leaves()
    leaves.constants = constants
    leaves.add(value)
    return leaves


def rebuilt(value: Any, tensors: Iterator[Any], is_kept: Container[int], made: dict[int, Any]) -> Any:
    """A copy of `value` with the next of `tensors` for each of its own. What `is_kept` has by id is shared.

    `made` has the copies so far, by their originals' ids.
    """
    kind: Kind = kind_of(value)
    if id(value) in made:
        return made[id(value)]
    if type(value) is _Strided:
        return Strided(rebuilt(value.view, tensors, is_kept, made))
    if id(value) in is_kept and kind != Kind.TENSOR and kind != Kind.FOREIGN:
        return value
    if kind == Kind.TENSOR or kind == Kind.FOREIGN:
        return next(tensors)
    if isinstance(value, tuple):
        items = [rebuilt(item, tensors, is_kept, made) for item in value]
        if all([new is old for new, old in zip(items, value, strict=True)]):
            return value
        twin = tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    elif kind == Kind.SEQUENCE or kind == Kind.MAPPING or kind == Kind.SET:
        twin = made[id(value)] = copy(value)
        for place in () if kind == Kind.SET else list(value) if kind == Kind.MAPPING else range(len(value)):
            base: Any = dict if kind == Kind.MAPPING else deque if isinstance(value, deque) else list
            base.__setitem__(twin, place, rebuilt(base.__getitem__(value, place), tensors, is_kept, made))
    elif kind == Kind.OBJECT and not hasattr(type(value), "__del__"):
        maker: Any = SimpleNamespace if isinstance(value, SimpleNamespace) else object
        twin = made[id(value)] = maker.__new__(type(value))
    else:
        return value
    for name, item in attributes(value).items():
        object.__setattr__(twin, name, rebuilt(item, tensors, is_kept, made))
    return twin

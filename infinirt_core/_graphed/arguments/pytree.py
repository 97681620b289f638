"""Takes nested arguments and results apart, and puts them together again with other tensors."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.state.reads import slots_of
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core._kernels.launch import Strided
from infinirt_core.plugin.errors import Uncapturable

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.arguments.pytree import Use as Use
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind, has_attributes, id_of

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.kinds import frozen, is_constant, kind_of, native_base

_Strided = cython.declare(object, Strided)
_DEEPEST = 200


class Leaves:
    if not cython.compiled:
        key: list[Any]
        tensors: list[Any]
        roots: list[Any]
        on_trial: list[Any] | None
        stream: Stream | None
        containers: dict[int, tuple[int, Any]] | None
        has_own_tensors: bool
        has_foreign_tensors: bool
        has_other_arrays: bool
        is_state: Callable[[Any], object] | None
        uses: dict[type, int] | None
        copies_objects: bool
        parts: dict[tuple[str, ...], tuple[Any, range]] | None
        path: tuple[str, ...] | None
        depth: int

    def add(self, value: Any) -> cython.int:
        self.key.append(type(value))
        if type(value) is TensorView:
            self.tensors.append(value)
            self.has_own_tensors = True
            return 0
        if type(value) is Stream and self.uses is not None and (self.stream is None or self.stream is value):
            self.stream = value
            return 0
        kind: Kind = kind_of(value)
        if kind == Kind.CONSTANT:
            self.key.append(frozen(value))
        elif kind == Kind.ARRAY or (kind == Kind.WEIGHT and self.is_state is not None):
            self.tensors.append(value)
            self.has_foreign_tensors = True
        elif self.is_state is not None and self.is_state(value):
            self.add_in_place(value)
        elif type(value) is _Strided:
            self.add(value.view)
        elif kind < Kind.OBJECT or (kind == Kind.OBJECT and self.is_copied(value)):
            self.add_container(value, kind)
        else:
            self.has_other_arrays |= kind == Kind.HOST_ARRAY or kind == Kind.UNKNOWN_ARRAY
            self.add_in_place(value)
        return 0

    def is_copied(self, value: Any) -> cython.bint:
        """Whether an object is an input: a record, or an object whose tensors the function only reads."""
        cls: Any = type(value)
        use = None if self.uses is None else self.uses.get(cls)
        if use is None:
            is_stateful = any([issubclass(cls, each.rules.stateful) for each in loaded_libraries()])
            if is_stateful or callable(value) or hasattr(cls, "__del__"):
                use = Use.IN_PLACE
            elif self.uses is None or isinstance(value, (Mapping, SimpleNamespace)) or is_dataclass(value):
                use = Use.COPIED
            else:
                use = Use.ON_TRIAL if tensors_in(value) else Use.IN_PLACE
            if self.uses is not None:
                self.uses[cls] = use
        if use == Use.ON_TRIAL and not self.copies_objects:
            self.on_trial = [*(self.on_trial or ()), value]
        return bool(use == Use.COPIED or (use == Use.ON_TRIAL and self.copies_objects))

    def add_in_place(self, value: Any) -> cython.int:
        """Add a value that is used in place. The key gets only enough to find the right guard quickly."""
        kind: Kind = kind_of(value)
        if type(value) is tuple:
            self.key.append(len(value))
            for item in value:
                self.add_in_place(item)
        elif kind == Kind.CONSTANT or (kind == Kind.CLASS and is_constant(value, 0)):
            self.key += (type(value), frozen(value))
        else:
            self.roots.append(value)
            if kind >= Kind.CLASS and self.is_state is None:
                self.key.append(id_of(value))
            elif kind == Kind.FUNCTION:
                self.key.append(value.__code__)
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
            if id_of(value) in self.containers:
                self.key.append(-1 - self.containers[id_of(value)][0])
                return 0
            self.containers[id_of(value)] = len(self.containers), value
        if self.depth == _DEEPEST:
            raise Uncapturable("an argument or a result is nested too deeply")
        self.depth += 1
        if kind != Kind.OBJECT:
            base: Any = tuple if kind == Kind.TUPLE else native_base(type(value))
            self.key.append(base.__len__(value))
            if base is defaultdict or base is deque:
                self.add(value.maxlen if base is deque else value.default_factory)
            fields = None if self.parts is None else getattr(value, "_fields", None)
            for step, item in base.items(value) if kind == Kind.DICT else enumerate(base.__iter__(value)):
                if kind == Kind.DICT or kind == Kind.SET:
                    count: cython.Py_ssize_t = len(self.tensors)
                    self.add(step if kind == Kind.DICT else item)
                    if len(self.tensors) != count:
                        raise Uncapturable("a tensor is a key of a dict, or a member of a set")
                if kind != Kind.SET:
                    self.add_part(step if fields is None else fields[step], item)
        if type(value) is not tuple and type(value) is not list and type(value) is not dict:
            found = _attributes(value)
            self.key.append(len(found))
            for step, item in found.items():
                self.key.append(step)
                if self.uses is not None and type(item) is list and _has_only_natives(item):
                    self.add_in_place(item)
                else:
                    self.add_part(step, item)
        self.depth -= 1
        return 0


def new_leaves(uses: dict[Any, Any] | None) -> Leaves:
    leaves: Leaves = Leaves.__new__(Leaves)
    leaves.key, leaves.tensors, leaves.roots, leaves.uses = [], [], [], uses
    return leaves


def leaves_of(value: object, is_state: Callable[[Any], object] | None = None) -> Leaves:
    leaves: Leaves = new_leaves(None)
    leaves.is_state = is_state
    leaves.add(value)
    return leaves


def tensors_in(value: object, is_state: Callable[[Any], object] | None = None) -> list[Any]:
    """Return the tensors in a value's containers and objects, or none if it cannot be taken apart."""
    try:
        return leaves_of(value, is_state).tensors
    except Uncapturable:
        return []


def end_trial(uses: dict[Any, Any], value: object, stays_in_place: bool) -> None:
    """Settle the `Use` of an object's class. If it is copied, so are the objects that hold its tensors."""
    uses[type(value)] = Use.IN_PLACE if stays_in_place else Use.COPIED
    if stays_in_place:
        return
    for _, inner in (leaves_of(value).containers or {}).values():
        if kind_of(inner) == Kind.OBJECT and tensors_in(inner):
            uses[type(inner)] = Use.COPIED


def rebuilt(value: Any, made: dict[Any, Any]) -> Any:
    """Copy `value` without running its classes' code. `made` maps the ids of parts to their replacements."""
    if id_of(value) in made:
        return made[id_of(value)]
    kind: Kind = kind_of(value)
    if kind == Kind.CONSTANT or kind > Kind.OBJECT or isinstance(value, frozenset):
        return Strided(rebuilt(value.view, made)) if type(value) is _Strided else value
    base: Any = native_base(type(value))
    if kind == Kind.TUPLE:
        items = [rebuilt(item, made) for item in tuple.__iter__(value)]
        if type(value) is tuple:
            return tuple(items)
        twin = base.__new__(type(value), items)
    else:
        twin = made[id_of(value)] = base.__new__(type(value))
        if kind == Kind.DICT:
            if base is defaultdict:
                defaultdict.__init__(twin, value.default_factory)
            for key, item in base.items(value):
                base.__setitem__(twin, key, rebuilt(item, made))
        elif kind != Kind.OBJECT:
            items = [item if kind == Kind.SET else rebuilt(item, made) for item in base.__iter__(value)]
            base.__init__(twin, items, *([value.maxlen] if base is deque else []))
    if type(value) is not list and type(value) is not dict:
        slots = slots_of(type(value)) if hasattr(type(value), "__slots__") else {}
        for name, item in _attributes(value).items():
            if name in slots:
                slots[name].__set__(twin, rebuilt(item, made))
            else:
                object.__getattribute__(twin, "__dict__")[name] = rebuilt(item, made)
    return twin


@cython.cfunc
def _has_only_natives(items: list[Any]) -> cython.bint:
    """Whether a list holds only native objects, as a tokenizer's does. Their ids must stay out of the key."""
    return bool(items) and all([kind_of(each) == Kind.NATIVE for each in items])


@cython.cfunc
def _attributes(value: Any) -> dict[Any, Any]:
    """An instance's own attributes, in its `__dict__` and its slots. The result must not be changed."""
    found: Any = object.__getattribute__(value, "__dict__") if has_attributes(type(value)) else {}
    if hasattr(type(value), "__slots__"):
        found = found | {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return dict(found) if type(found) is not dict else found

"""Checks that are fast enough for a model of thousands of attributes and hundreds of arrays."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from infinirt_core._graphed.guards import Check

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.pytree import Kind
    from cython.cimports.infinirt_core._graphed.snapshot import (
        DICT_DEALLOCATED,
        MOST_AXES,
        DLTensor,
        PyDict_Next,
        PyObject,
        add_dict_watcher,
        dict_size,
        is_dict,
        items_of,
        type_of,
        watch_dict,
    )

    from infinirt_core import cython_types as cython
    from infinirt_core._interop.libraries import Library
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.pytree import frozen, kind_of
    from infinirt_core._interop.exchange import exchange_of

_END = cython.declare(object, object())
# In place of a value that the user has promised for.
_ANY = cython.declare(object, object())
_OrderedDict = cython.declare(object, OrderedDict)
# From Python 3.12 the interpreter tells of each change to a watched dict, so that most calls need read none.
_dict_changes = cython.declare(cython.ulonglong, 1)


@cython.cfunc
@cython.exceptval(check=False)
def _count_change(
    event: cython.int, owner: cython.p_void, key: cython.p_void, new: cython.p_void
) -> cython.int:
    global _dict_changes
    _dict_changes += event != DICT_DEALLOCATED
    return 0


_watcher = cython.declare(cython.int, -1)
with suppress(RuntimeError):  # There are only a few watchers, and other libraries may have them all.
    _watcher = add_dict_watcher(cython.cast(cython.p_void, _count_change))


class SameArray(Check):
    """Another library's array has the same memory and layout. It keeps nothing alive."""

    if not cython.compiled:
        exchange: Any
        address: int
        head: Any
        shape: Any
        strides: Any

    def holds(self, value: Any) -> cython.bint:
        now = cython.declare(DLTensor)
        axis: cython.int
        if type(value) is not self.expected:
            return False
        try:
            self.exchange.dltensor_from_py_object_no_sync(
                cython.cast(cython.p_void, value), cython.address(now)
            )
        except (BufferError, RuntimeError):  # It is now of a kind that DLPack cannot describe.
            return False
        if cython.cast(cython.size_t, now.data) + now.byte_offset != self.address:
            return False
        if now.dtype.code != self.head.dtype.code or now.dtype.bits != self.head.dtype.bits:
            return False
        if now.ndim != self.head.ndim or now.device.device_type != self.head.device.device_type:
            return False
        for axis in range(now.ndim):
            if now.shape[axis] != self.shape[axis] or now.strides[axis] != self.strides[axis]:
                return False
        return True


def same_array(array: object) -> SameArray | None:
    """None if its library has no quick way to describe it."""
    check: SameArray = SameArray(type(array))
    axis: cython.int
    check.exchange = exchange_of(type(array))
    if check.exchange == cython.NULL:
        return None
    try:
        check.exchange.dltensor_from_py_object_no_sync(
            cython.cast(cython.p_void, array), cython.address(check.head)
        )
    except (BufferError, RuntimeError):
        return None
    if check.head.ndim > MOST_AXES or (check.head.ndim and check.head.strides == cython.NULL):
        return None
    check.address = cython.cast(cython.size_t, check.head.data) + check.head.byte_offset
    for axis in range(check.head.ndim):
        check.shape[axis], check.strides[axis] = check.head.shape[axis], check.head.strides[axis]
    return check


class Snapshot(Check):
    """A tree of objects, all of whose dicts and lists still hold the very same things.

    Unlike other checks it keeps what the root holds alive, so that addresses can stand for it. It enters the
    objects that `is_object` picks, and not the attributes named in `unread` or the paths in `promised`.
    """

    def __init__(
        self,
        root: object,
        path: str,
        library: Library,
        is_object: Callable[[object], bool],
        unread: Collection[str],
        promised: Collection[str],
    ) -> None:
        self.expected, self.identity = type(root), id(root)
        self.library, self.is_object, self.unread, self.promised = library, is_object, unread, promised
        self.dicts: list[Any] = []
        self.lists: list[Any] = []
        self.checked_at = 0
        self.objects: list[Any] = []
        self.others: list[tuple[Any, str]] = []
        self.parts: list[Check] = []
        self.paths = {id(root): path}
        self.classes = {type(root)}
        self.add_container(vars(root), path, True)
        self.is_object = None  # type: ignore[assignment]

    def containers(self) -> list[Any]:
        """The dicts and lists that it checks, its objects' attributes among them."""
        return [
            each
            for contents in (self.dicts, self.lists)
            for place, each in enumerate(contents)
            if not place or contents[place - 1] is _END
        ]

    def add_object(self, value: Any, path: str) -> cython.int:
        self.objects += value, type(value)
        self.classes.add(type(value))
        return self.add_container(vars(value), path, True)

    def add_container(self, container: Any, path: str, has_names: cython.bint) -> cython.int:
        """With `has_names`, its keys are attributes."""
        inner: list[Any] = []
        contents: list[Any] = self.lists if type(container) is list else self.dicts
        contents.append(container)
        if _watcher >= 0 and contents is self.dicts:
            watch_dict(_watcher, container)
        if type(container) is list:
            contents += container
            inner = [(item, f"{path}[{place}]") for place, item in enumerate(container)]
        elif container:
            tables, inert = self.library.PART_TABLES, self.library.INERT_ATTRIBUTES
            for key, item in list(dict.items(container)):
                is_promised = self.promised and has_names and f"{path}.{key}" in self.promised
                contents.append(key)
                contents.append(_ANY if is_promised else item)
                if is_promised or kind_of(item) == Kind.VALUE or (has_names and key in inert):
                    continue
                if not has_names:
                    inner.append((item, f"{path}[{key!r}]"))
                elif key in self.unread:
                    self.others.append((item, f"{path}.{key}"))
                else:
                    inner.append(
                        (item, None if key in tables and isinstance(item, dict) else f"{path}.{key}")
                    )
        contents.append(_END)
        for item, place in inner:
            self.add_container(item, path, True) if place is None else self.add(item, place)
        return 0

    def add(self, value: Any, path: str) -> cython.int:
        kind: Kind = kind_of(value)
        if kind == Kind.VALUE or id(value) in self.paths:
            return 0
        if type(value) is tuple:
            for place, item in enumerate(value):
                self.add(item, f"{path}[{place}]")
            return 0
        self.paths[id(value)] = path
        if type(value) is dict or type(value) is _OrderedDict or type(value) is list:
            return self.add_container(value, path, False)
        if kind == Kind.OBJECT and self.is_object(value):
            return self.add_object(value, path)
        self.others.append((value, path))
        return 0

    def holds(self, value: Any) -> cython.bint:
        part: Check
        place: cython.Py_ssize_t
        if type(value) is not self.expected:
            return False
        if cython.cast(cython.size_t, cython.cast(cython.p_void, value)) != self.identity:
            return False
        if value.__dict__ is not self.dicts[0] or not _are_unchanged(self.lists):
            return False
        changes: cython.ulonglong = _dict_changes
        if (_watcher < 0 or changes != self.checked_at) and not _are_unchanged(self.dicts):
            return False
        self.checked_at = changes
        objects: cython.pointer[cython.pointer[PyObject]] = items_of(
            cython.cast(cython.pointer[PyObject], self.objects)
        )
        for place in range(0, len(self.objects), 2):
            if type_of(objects[place]) != objects[place + 1]:
                return False
        for part in self.parts:  # noqa: SIM110
            if not part.holds(part.step):
                return False
        return True


@cython.cfunc
def _are_unchanged(contents: list[Any]) -> cython.bint:
    key: cython.pointer[PyObject] = cython.NULL
    item: cython.pointer[PyObject] = cython.NULL
    end: cython.pointer[PyObject] = cython.cast(cython.pointer[PyObject], _END)
    known: cython.pointer[cython.pointer[PyObject]] = items_of(
        cython.cast(cython.pointer[PyObject], contents)
    )
    at: cython.Py_ssize_t = 0
    position: cython.Py_ssize_t
    while at < len(contents):
        container: cython.pointer[PyObject] = known[at]
        at, position = at + 1, 0
        if not is_dict(container):
            while position < len(cython.cast(list, container)):
                item = items_of(container)[position]
                if item != known[at] and (known[at] == end or not _is_equal(item, known[at])):
                    return False
                at, position = at + 1, position + 1
        elif dict_size(container):
            while PyDict_Next(
                cython.cast(object, container),
                cython.address(position),
                cython.address(key),
                cython.address(item),
            ):
                if key != known[at] and (known[at] == end or not _is_equal(key, known[at])):
                    return False
                if item != known[at + 1] and not _is_equal(item, known[at + 1]):
                    return False
                at += 2
        if known[at] != end:
            return False
        at += 1
    return True


@cython.cfunc
def _is_equal(found: cython.pointer[PyObject], known: cython.pointer[PyObject]) -> cython.bint:
    """Whether a value that was stored anew acts as the old one did."""
    new: Any = cython.cast(object, found)
    old: Any = cython.cast(object, known)
    if old is _ANY or new is old:
        return True
    if type(new) is not type(old):
        return False
    if not isinstance(new, tuple):
        return bool(kind_of(new) == Kind.VALUE and frozen(new) == frozen(old))
    if len(new) != len(old):
        return False
    for first, second in zip(new, old, strict=True):
        if not _is_equal(
            cython.cast(cython.pointer[PyObject], first), cython.cast(cython.pointer[PyObject], second)
        ):
            return False
    return True

"""Notes what a call writes to the objects that existed before it, and can take that back.

Each write counts as a read of the old value. So a write that the call itself undoes changes nothing.
"""

from __future__ import annotations

import threading
import types
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType

from cython.cimports.libc.string import memset

from infinirt_core._graphed.state.guards import ABSENT, Guard, Node, Owned, Read
from infinirt_core._graphed.state.kinds import identity
from infinirt_core._graphed.state.reads import LocalAttribute, Reads, contents_of, host_view, slots_of
from infinirt_core._interop.libraries import library_of

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.guards import Via
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind, has_attributes, id_of
    from cython.cimports.infinirt_core._graphed.state.reads import Depth

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.guards import fetch, path_to
    from infinirt_core._graphed.state.kinds import is_constant, is_same, kind_of, native_base

_DEEPEST_SEARCH = 3


class Effects(Reads):
    """Adds the writes to the reads. After `find_change`, `change` names what the call has left changed."""

    def __init__(
        self, roots: list[Any], inputs: set[int], frozen: dict[str, Any], host_is_device: bool
    ) -> None:
        self.undoing: list[Any] = []
        self.has_written = self.has_set_up = self.is_change_lasting = False
        Reads.__init__(self, roots, inputs, frozen, host_is_device)

    def before_write(self, node: Node, step: object) -> cython.int:
        raise NotImplementedError

    def write_place(
        self, node: Node, via: Via, key: Any, label: object, step: object, store: Any
    ) -> cython.int:
        """Note a write to one place. `store` puts a value back there, or given `ABSENT`, empties it."""
        if node.is_frozen:
            return 0
        read: Read = self.read(node, via, key, label, step)
        self.before_write(node, step)
        self.has_written |= node.kind <= Kind.OBJECT
        if not read.is_written:
            read.is_written = True
            self.undoing.append(partial(store, read.found))
        if via == Via.KEY and node.original is None:
            node.original = _copy_of(node)
        return 0

    def write_attribute(self, value: Any, name: Any) -> cython.int:
        """Note that an attribute is about to be stored or deleted."""
        kind: Kind = kind_of(value)
        if self.frozen_places and (id_of(value), name) in self.frozen_places:
            return 0
        descriptor = self.read_class_attribute(type(value), name)
        node: Node | None = self.know_class(value) if kind == Kind.CLASS else self.node_of(value)
        is_native: cython.bint = type(descriptor) is types.GetSetDescriptorType or (
            type(descriptor) is property and kind_of(descriptor.fset) == Kind.NATIVE
        )
        is_array: cython.bint = kind == Kind.ARRAY or kind == Kind.WEIGHT
        if is_array and self.is_reported(value, name, True):
            return 0
        if node is None:
            self.has_written |= id_of(value) in self.inputs
            if is_array:
                rules = library_of(type(value)).rules  # type: ignore[union-attr]
                is_hidden = is_native and name not in rules.layout and name not in rules.guarded
                if is_hidden or id_of(value) in self.inputs:
                    self.refuse(
                        f"it sets `{name}` of a tensor that the graph replaces; name that in `static`"
                    )
            return 0
        store = partial(_set_through, descriptor, value)
        if type(descriptor) is types.MemberDescriptorType:
            self.write_place(node, Via.MEMBER, descriptor, descriptor, name, store)
        elif is_native and is_array and name in library_of(type(value)).rules.layout:  # type: ignore[union-attr]
            # The array's layout shows any change. `module.to` sets `data` even where it has nothing to do.
            self.before_write(node, name)
            self.undoing.append(partial(store, fetch(value, Via.GETTER, descriptor)))
        elif is_native:
            self.write_place(node, Via.GETTER, descriptor, descriptor, name, store)
        elif hasattr(type(descriptor), "__set__"):
            return 0  # The descriptor's own code makes the write.
        elif isinstance(value, threading.local):
            store = partial(_set_item, LocalAttribute("__dict__")(value), name)
            self.write_place(node, Via.CALL, LocalAttribute(name), name, name, store)
        elif kind == Kind.CLASS:
            store = partial(_set_in_class, value, name)
            self.write_place(self.attributes_node(node), Via.KEY, name, None, name, store)
            for node in self.anchors:
                if node.resolved:
                    node.resolved.discard(name)
        elif has_attributes(node.cls):
            own: Node = self.attributes_node(node)
            self.write_place(own, Via.KEY, name, None, name, partial(_set_item, own.value, name))
        elif not node.is_frozen:
            self.refuse(f"it sets {self.path_of(value)}.{name}")
        return 0

    def write_variable(self, holder: Node, via: Via, key: object, name: Any) -> cython.int:
        if self.frozen_paths and () in self.frozen_paths.get(name, ()):
            return 0
        if via == Via.KEY:
            return self.write_place(holder, via, key, None, name, partial(_set_item, holder.value, key))
        content = vars(types.CellType)["cell_contents"]
        return self.write_place(holder, via, None, None, None, partial(_set_through, content, holder.value))

    def write_item(self, value: Any, key: Any) -> cython.int:
        node: Node | None = self.node_of(value)
        self.read_item(value, key)
        if node is not None and node.kind == Kind.DICT and self.is_key(key, 0):
            return self.write_place(node, Via.KEY, key, None, (key,), partial(_set_item, value, key))
        return self.write_whole(value)

    def write_whole(self, value: Any) -> cython.int:
        """Note that native code is about to change a value in any way."""
        node: Node | None = self.node_of(value)
        self.consume(value, Depth.SHALLOW)
        self.has_written |= id_of(value) in self.inputs
        if node is None or node.is_frozen or not (Kind.LIST <= node.kind < Kind.OBJECT):
            return 0
        self.before_write(node, "")
        self.has_written = True
        if node.original is None:
            node.original = _copy_of(node)
        if node.holder is None:
            node.holder = partial(_refill, value, node.original)
            self.undoing.append(node.holder)
        return 0

    def find_change(self) -> cython.int:
        """Compare all that was read with what is there now.

        A new entry is set-up, unless it may be an array or a count. So is what a compiler has changed unseen.
        """
        node: Node
        read: Read
        was_set_up: cython.bint = self.has_set_up
        self.change = "" if was_set_up else self.change
        self.has_changed_values = bool(self.change)
        for node in list(self.nodes.values()):
            if not node.fits(node.value):
                self.change = self.change or self.path_of(node.value) or "a tensor"
                self.is_change_lasting = self.has_changed_values = True
            for read in node.reads[:]:
                now = fetch(node.value, read.via, read.key)
                if _is_as_found(read, now):
                    continue
                node.reads.remove(read)  # A warm-up's guard is for the state that it has left.
                if read.key is contents_of:
                    self.undoing.append(partial(_restore_bytes, node.value, read.found))
                is_new = read.found is ABSENT and (read.via == Via.KEY or type(read.key) is LocalAttribute)
                is_unseen = not read.is_written and node.original is None and read.via < Via.ITEMS
                is_set_up = is_new and not _holds_arrays(now, 0) and type(now) not in (int, float)
                if is_set_up or (was_set_up and is_unseen):
                    self.has_set_up = True
                else:
                    self.has_changed_values |= type(now) is not bool and read.via != Via.CALLABLES
                    self.is_change_lasting |= read.via >= Via.ITEMS or read.via in (Via.LENGTH, Via.KEYS)
                    self.is_change_lasting |= now is not ABSENT and _may_hold_arrays(now)
                    self.change = self.change or path_to(node, read) or "a variable"
        return 0

    def unsettled_write(self) -> str:
        """Name what the call has written so far and not put back, if anything."""
        node: Node
        read: Read
        for node in self.nodes.values() if self.undoing else ():
            for read in node.reads:
                if read.is_written and not is_same(fetch(node.value, read.via, read.key), read.found):
                    return path_to(node, read)
            if node.original is not None and not is_same(
                tuple(fetch(node.value, Via.ITEMS, None)), tuple(fetch(node.original, Via.ITEMS, None))
            ):
                return path_to(node, None)
        return ""

    def undo(self) -> None:
        """Take back the call's writes."""
        while self.undoing:
            self.undoing.pop()()

    def reference(self, value: object) -> Any:
        """Pin an object in the guard, and return a function that gives it. None if it is not known."""
        node: Node | None = self.node_of(value)
        if node is None:
            return None
        node.is_pinned = True
        self.anchors.append(node)
        return self.refer_to(value) if node.cls.__weakrefoffset__ else partial(identity, value)

    def refer_to(self, value: object) -> Any:
        """Return a weak reference to a known object, or an `Owned` for an array that has an owner."""
        node: Node = cython.cast(Node, self.node_of(value))
        is_array: cython.bint = node.kind == Kind.ARRAY or node.kind == Kind.WEIGHT
        owners = library_of(node.cls).rules.owners if is_array else ()  # type: ignore[union-attr]
        steps: list[Any] = []
        while owners and node.parent is not None and node.source is not None and node.source.via < Via.GETTER:
            steps.append((node.parent.cls, node.source.via, node.source.key))
            node = node.parent
            if issubclass(node.cls, owners):
                return Owned(node.value, steps[::-1])
        return ReferenceType(value)

    def pin_all(self) -> None:
        """Require the very objects that were read, as a graph that holds Python objects must."""
        node: Node
        for node in self.nodes.values():
            node.is_pinned = node.is_pinned or (node.kind != Kind.REGION and node.cls is not types.MethodType)

    def host_arrays(self) -> list[Any]:
        node: Node
        return [host_view(node.value) for node in self.nodes.values() if node.kind == Kind.HOST_ARRAY]

    def seal(self, roots: list[Any]) -> Guard | None:
        """Release all that the call has reached, and return its guard, or None if that already fails.

        A root that the observation did not begin with is guarded only by its class.
        """
        node: Node
        self.roots = [self.node_of(each) or self.add_node(each, None, "") for each in roots]
        for node in self.nodes.values():
            if node.is_pinned or node.kind == Kind.ARRAY or node.kind == Kind.WEIGHT:
                node.holder = node.value if node.is_pinned else None
                if node.cls.__weakrefoffset__:
                    node.holder, node.is_weak = self.refer_to(node.value), True
            elif node.kind != Kind.REGION:
                node.holder = None
        self.let_go()
        guard = Guard(self.roots, self.anchors)
        return guard if guard.match(roots) else None

    def let_go(self) -> None:
        node: Node
        read: Read
        for node in self.nodes.values():
            for read in node.reads:
                read.found = read.label = None
            node.value = node.original = node.table = node.own = node.resolved = None
            node.source = None
        memset(self.present, 0, cython.sizeof(self.present))
        self.nodes, self.frozen, self.undoing, self.arrays = {}, {}, [], []

    def __del__(self) -> None:
        """Break the nodes' cycles, which would keep the program's objects until the collector ran."""
        node: Node
        for node in self.nodes.values():
            node.holder = None
        self.let_go()


@cython.cfunc
def _is_as_found(read: Read, now: Any) -> cython.bint:
    if read.via == Via.ITEMS:
        return is_same(tuple(now), tuple(read.found))
    return bool(now == read.found) if read.via == Via.FINGERPRINT else is_same(now, read.found)


@cython.cfunc
def _copy_of(node: Node) -> Any:
    if node.kind == Kind.DICT:
        items = fetch(node.value, Via.ITEMS, None)
        base = OrderedDict if isinstance(node.value, OrderedDict) else dict
        return base(zip(items[::2], items[1::2], strict=True))
    return fetch(node.value, Via.ITEMS, None)


@cython.cfunc
def _may_hold_arrays(value: object) -> cython.bint:
    kind: Kind = kind_of(value)
    return not (is_constant(value, 0) or callable(value) or kind == Kind.MODULE or kind == Kind.NATIVE)


@cython.cfunc
def _holds_arrays(value: Any, depth: cython.int) -> cython.bint:
    """Whether a value holds an array now, or may hold one where the search cannot see."""
    kind: Kind = kind_of(value)
    if not _may_hold_arrays(value) or depth == _DEEPEST_SEARCH or kind > Kind.OBJECT or slots_of(type(value)):
        return _may_hold_arrays(value)
    parts = fetch(value, Via.ITEMS, None) if kind < Kind.OBJECT else []
    parts += fetch(value, Via.ATTRIBUTES, None).values() if has_attributes(type(value)) else []
    return any([_holds_arrays(each, depth + 1) for each in parts])


def _restore_bytes(value: object, before: tuple[Any, ...]) -> None:
    now, array = contents_of(value), host_view(value)
    if now != before and now[:3] == before[:3] and array.flags.writeable:
        array.flat = type(array)(array.shape, array.dtype, before[3]).flat


def _set_item(table: Any, key: object, value: object) -> None:
    base = native_base(type(table))
    if value is ABSENT:
        base.pop(table, key, None)
    else:
        base.__setitem__(table, key, value)


def _set_in_class(cls: type, name: str, value: object) -> None:
    if value is not ABSENT:
        type.__setattr__(cls, name, value)
    elif name in vars(cls):
        type.__delattr__(cls, name)


def _set_through(descriptor: Any, owner: object, value: object) -> None:
    with suppress(AttributeError, TypeError):  # The call's own write failed too.
        descriptor.__delete__(owner) if value is ABSENT else descriptor.__set__(owner, value)


def _refill(container: Any, original: Any) -> None:
    base = native_base(type(container))
    base.clear(container)
    if isinstance(original, dict):
        for key, item in original.items():
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, original)

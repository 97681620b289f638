"""Notes what a call reads of the objects that existed before it.

An object is *known* once the call has reached it from its function, its arguments, a class or a module. Every
other object was made by the call. For that to hold, whatever hands a known container to code that cannot be
watched, or puts it in a new container, first reads all of it.
"""

from __future__ import annotations

import threading
import types
from collections import OrderedDict
from typing import TYPE_CHECKING, Any
from weakref import ProxyTypes, ReferenceType

import numpy as np

from infinirt_core._graphed.state.guards import ABSENT, Node, Read
from infinirt_core._graphed.state.kinds import PARTS
from infinirt_core._interop.libraries import library_of, loaded_libraries

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.guards import Via
    from cython.cimports.infinirt_core._graphed.state.kinds import (
        Kind,
        has_attributes,
        id_of,
        is_iterator,
        is_mutable_class,
        slot_for,
    )
    from cython.cimports.infinirt_core._graphed.state.reads import Depth, find_in_class, may_be_equal

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.guards import fetch, path_to
    from infinirt_core._graphed.state.kinds import (
        is_constant,
        is_own_module,
        is_pythons,
        is_same,
        kind_of,
        native_base,
    )

MAX_ITEMS = 100_000
MAX_HOST_BYTES = 16 << 20
_ABSENT = cython.declare(object, ABSENT)
_Member = cython.declare(object, types.MemberDescriptorType)
_Getter = cython.declare(object, types.GetSetDescriptorType)
_Function = cython.declare(object, types.FunctionType)
_Method = cython.declare(object, types.MethodType)
_Local = cython.declare(object, threading.local)
_CLASS_OF = cython.declare(object, vars(object)["__class__"])
_CODE_OF = cython.declare(object, vars(types.FunctionType)["__code__"])
_DEEPEST_KEY = 8
_FEW_READS = cython.declare(cython.Py_ssize_t, 8)
_NOT_A_KEY = cython.declare(object, object())


class Reads:
    """`roots` has the function and the arguments that are used in place, each with its name."""

    if not cython.compiled:
        recent: Any
        present: Any
        on_attribute: Any

    def __init__(
        self, roots: list[Any], inputs: set[int], frozen: dict[str, Any], host_is_device: bool
    ) -> None:
        self.nodes: dict[int, Node] = {}
        self.anchors: list[Node] = []
        self.arrays: list[Any] = []
        self.inputs, self.host_is_device, self.frozen_paths = inputs, host_is_device, frozen
        self.frozen: dict[int, Any] = {}
        self.frozen_places: set[tuple[int, str]] = set()
        self.change = ""
        for name, value in roots if frozen else ():
            self.freeze(name, value)
            self.freeze("self", getattr(value, "__self__", None) if value is roots[0][1] else None)
        self.roots = [self.node_of(value) or self.add_node(value, None, name) for name, value in roots]

    def refuse(self, reason: str) -> cython.int:
        raise NotImplementedError

    def meet(self, node: Node) -> cython.int:
        """A function or another library's array has become known."""
        return 0

    def node_of(self, value: object) -> Node | None:
        """Most instructions ask, and most often of an object that the call has made."""
        slot: cython.size_t = slot_for(value)
        if not self.present[slot] & _bit_for(value):
            return None
        if cython.cast(Node, self.recent[slot]).value is not value:
            if (found := self.nodes.get(id_of(value))) is None:
                return None
            self.recent[slot] = cython.cast(cython.p_void, found)
        return cython.cast(Node, self.recent[slot])

    def knows(self, value: object) -> bool:
        """Whether an object existed before the call."""
        return id_of(value) in self.nodes

    def add_node(self, value: Any, parent: Node | None, step: object) -> Node:
        node: Node = Node.__new__(Node)
        self.nodes[id_of(value)] = node
        self.recent[slot_for(value)] = cython.cast(cython.p_void, node)
        self.present[slot_for(value)] |= _bit_for(value)
        node.value, node.cls, node.kind, node.reads = value, type(value), kind_of(value), []
        node.parent, node.step, node.is_pinned = parent, step, node.kind >= Kind.CLASS
        if self.frozen and id_of(value) in self.frozen:
            node.is_frozen = node.is_pinned = node.kind not in (Kind.REGION, Kind.ARRAY, Kind.WEIGHT)
        elif parent is not None and parent.is_frozen:
            node.is_frozen = node.kind < Kind.REGION or node.kind > Kind.MODULE
        if node.kind == Kind.REGION:
            node.describe()
            self.arrays.append(value)
        elif node.kind == Kind.ARRAY or node.kind == Kind.WEIGHT:
            library: Any = library_of(node.cls)
            self.arrays.append(value)
            if (fingerprint := library.fingerprint(value, self.host_is_device)) is not None:
                self.read(node, Via.FINGERPRINT, fingerprint, None, "")
            elif not node.describe():
                node.is_pinned = True
            self.meet(node)
        elif node.kind == Kind.WRAPPER:
            for name in PARTS[native_base(node.cls)]:
                member = getattr(native_base(node.cls), name)
                self.read(node, Via.MEMBER, member, member, "self" if name == "__self__" and not step else "")
        elif node.kind == Kind.TUPLE:
            self.read_items(node)
        elif node.kind == Kind.FUNCTION:
            self.meet(node)
        elif node.kind == Kind.NATIVE:
            if isinstance(value, ReferenceType):
                self.read(node, Via.CALL, ReferenceType.__call__, None, "")
            elif isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType)):
                self.know(value.__self__, node, "")
            for library in loaded_libraries():
                if (fingerprint := library.fingerprint(value, self.host_is_device)) is not None:
                    self.read(node, Via.FINGERPRINT, fingerprint, library, "")
        return node

    def anchor(self, value: object, step: object) -> Node:
        """Know an object that the call has come upon with no read, as a function does its globals."""
        node: Node | None = self.node_of(value)
        if node is None:
            node = self.add_node(value, None, step)
            node.is_pinned = True
            self.anchors.append(node)
        return node

    def know(self, value: object, parent: Node, step: object) -> object:
        """Return a constant as it is, and the node of any other value."""
        node: Node | None = self.node_of(value)
        if node is not None:
            return node
        if value is _ABSENT or is_constant(value, 0):
            return value
        node = self.add_node(value, parent, step)
        return node

    def read(self, node: Node, via: Via, key: Any, label: object, step: object) -> Read:
        """Note one read. Keys and indices are told apart by themselves, and other reads by their `label`."""
        label = key if via <= Via.INDEX else label
        read: Read | None = _earlier_read(node, via, label)
        if read is not None:
            is_steady: cython.bint = via < Via.GETTER and not read.is_written and node.original is None
            if (
                is_steady
                and read.found is not _ABSENT
                and not is_same(fetch(node.value, via, key), read.found)
            ):
                self.change = self.change or self.path_of(node.value)
            return read
        read = Read.__new__(Read)
        read.via, read.key = via, key
        is_copied: cython.bint = node.original is not None and (via <= Via.KEYS or via == Via.ITEMS)
        read.found = found = fetch(node.original if is_copied else node.value, via, key)
        if not node.is_frozen:
            read.label = label
            if node.table is not None:
                node.table[label if via == Via.KEY else (_NOT_A_KEY, via, label)] = read
            node.reads.append(read)
        if via == Via.ITEMS:
            read.expected = [self.know(each, node, "") for each in found]
        elif via == Via.FINGERPRINT or via == Via.KEYS or via == Via.CALLABLES or via == Via.MRO:
            read.expected = found
        else:
            read.expected = self.know(found, node, step)
            if type(read.expected) is Node and cython.cast(Node, read.expected).parent is node:
                cython.cast(Node, read.expected).source = read
        if via >= Via.GETTER and via != Via.FINGERPRINT:
            for each in found if via == Via.ITEMS else (found,):
                self.pin(each)
        return read

    def attributes_node(self, node: Node) -> Node:
        """That of an object's `__dict__`."""
        if node.own is None or node.own.value is not fetch(node.value, Via.ATTRIBUTES, None):
            node.own = self.read(node, Via.ATTRIBUTES, None, None, None).expected
        return cython.cast(Node, node.own)

    def know_class(self, cls: Any) -> Node | None:
        """Guard the methods that native code may call, as an operator does. None for a fixed class."""
        if not is_mutable_class(cls):
            return None
        node: Node = self.anchor(cls, "")
        if node.resolved is None:
            node.resolved, node.parent, node.step = set(), None, cls.__name__
            self.anchors.append(node)
            for base in self.read(node, Via.MRO, None, None, "").found[1:]:
                self.know_class(base)
            own: Node = self.attributes_node(node)
            members: tuple[Any, ...] = self.read(own, Via.CALLABLES, None, None, "").found
            for name, member in zip(members[::2], members[1::2], strict=True):
                # Functions become known when they run. Other descriptors could hide what they hold.
                if kind_of(member) == Kind.OBJECT and name.startswith("__"):
                    self.read(own, Via.KEY, name, None, name)
            self.know_class(type(cls))
        return node

    def read_class_attribute(self, cls: Any, name: object) -> Any:
        if is_mutable_class(cls):
            names: set[Any] = cython.cast(Node, self.know_class(cls)).resolved
            if name not in names:
                names.add(name)
                for base in fetch(cls, Via.MRO, None):
                    if is_mutable_class(base):
                        self.read(self.attributes_node(self.know_class(base)), Via.KEY, name, None, name)  # type: ignore[arg-type]
                        if name in fetch(base, Via.ATTRIBUTES, None):
                            break
        found = find_in_class(cls, name)
        return _ABSENT if found == cython.NULL else cython.cast(object, found)

    def read_attribute(self, value: Any, name: Any) -> cython.int:
        """All that `getattr` reads, short of the Python code that it runs."""
        cls: Any = type(value)
        kind: Kind = kind_of(value)
        if kind == Kind.HANDLE or kind == Kind.REGION or (kind == Kind.MODULE and _is_ours(value)):
            return 0
        if self.frozen_places and (id_of(value), name) in self.frozen_places:
            return 0
        if cls is super:
            return _read_super_attribute(self, value.__self__, value.__self_class__, name)
        descriptor = self.read_class_attribute(cls, name)
        node: Node | None = self.know_class(value) if kind == Kind.CLASS else self.node_of(value)
        if descriptor is not _ABSENT and type(descriptor) is not _Function:
            self.read_descriptor(value, node, descriptor, name)
            if kind == Kind.OBJECT and (type(descriptor) is _Getter or type(descriptor) is _Member):
                return 0  # An instance's own attribute cannot hide these.
        if kind == Kind.CLASS:
            self.read_class_attribute(value, name)
        elif cls is _Method and descriptor is _ABSENT:
            self.read_attribute(value.__func__, name)
        elif node is None:
            return 0
        elif kind == Kind.NATIVE and cls in ProxyTypes:
            self.refuse("it goes through a weak proxy")
        elif kind == Kind.NATIVE and isinstance(value, _Local):  # type: ignore[arg-type]
            self.read(node, Via.CALL, LocalAttribute(name), name, name)
            if name == "__dict__":
                self.read_items(cython.cast(Node, self.node_of(value.__dict__)))
        elif has_attributes(cls) and (cls is not OrderedDict or descriptor is _ABSENT):
            own: Node = self.attributes_node(node)
            if self.read(own, Via.KEY, name, None, name).found is _ABSENT and kind == Kind.MODULE:
                self.read(own, Via.KEY, "__getattr__", None, "__getattr__")
        return 0

    def guard(self, value: object, name: str) -> None:
        """Read an attribute that a library's native code does."""
        self.read_attribute(value, name)
        self.consume(getattr(value, name), Depth.CONTAINERS)

    def keys_read(self, table: Any) -> list[Any]:
        read: Read
        node: Node | None = self.node_of(table)
        if node is None or node.is_read_whole:
            return [] if node is None else list(table)
        return [read.key for read in node.reads if read.via == Via.KEY]

    def is_reported(self, value: Any, name: Any, is_write: cython.bint) -> cython.bint:
        """Whether an array's library follows this use of an attribute itself."""
        if self.on_attribute is None or name not in library_of(type(value)).rules.reported:  # type: ignore[union-attr]
            return False
        return bool(self.on_attribute(value, name, is_write))

    def read_descriptor(self, value: Any, node: Node | None, descriptor: Any, name: Any) -> cython.int:
        """What one of a class's native descriptors reads of an instance."""
        if type(descriptor) is property and kind_of(descriptor.fget) == Kind.NATIVE:
            if is_pythons(type(descriptor.fget).__module__) and node is None:
                return self.consume(value, Depth.OBJECTS)
        elif type(descriptor) is _Member:
            if node is not None:
                self.read(node, Via.MEMBER, descriptor, descriptor, name)
            return 0
        elif type(descriptor) is not _Getter or descriptor is _CLASS_OF:
            return 0
        kind: Kind = kind_of(value)
        if descriptor is _CODE_OF and node is not None:  # Dynamo asks for many, and this read is quicker.
            self.read(node, Via.CODE, None, None, "")
            return 0
        if cython.cast(str, name) == "__dict__" and node is not None and kind != Kind.NATIVE:
            own: Node = self.attributes_node(node)
            return self.consume(own.value, Depth.CONTAINERS) if kind == Kind.CLASS else 0
        if kind == Kind.ARRAY or kind == Kind.WEIGHT:
            library: Any = library_of(type(value))
            if self.is_reported(value, name, False):
                return 0
            if name in library.rules.guarded and node is not None:
                self.read(node, Via.MEMBER, descriptor, descriptor, name)
            if name in library.rules.layout or name in library.rules.guarded or name == "__dict__":
                return 0
            if node is None:
                self.refuse(f"it reads `{name}` of a tensor that the graph replaces; name that in `static`")
        if node is None or _has_read_through(node, descriptor):
            return 0
        if is_same(fetch(value, Via.GETTER, descriptor), fetch(value, Via.GETTER, descriptor)):
            self.read(node, Via.GETTER, descriptor, descriptor, name)
        else:  # It makes a new object of what the instance holds.
            self.consume(value, Depth.CONTAINERS)
            self.read(node, Via.FINGERPRINT, Rendering(descriptor), descriptor, name)
        return 0

    def read_variable(self, holder: Node, via: Via, key: object, name: Any) -> cython.int:
        """Read a global or a closure's variable."""
        if self.frozen_paths and name in self.frozen_paths:
            self.freeze(name, value := fetch(holder.value, via, key))
            if () in self.frozen_paths[name] and is_constant(value, 0):
                return 0
        self.read(holder, via, key, None, name if via == Via.KEY else None)
        return 0

    def is_key(self, key: Any, depth: cython.int) -> cython.bint:
        """Whether a guard may keep it, and look it up with no Python code."""
        if type(key) is str or type(key) is int:
            return True
        if type(key) is tuple and depth < _DEEPEST_KEY:
            return all([self.is_key(each, depth + 1) for each in key])
        if type(key) is types.FunctionType or (isinstance(key, type) and type(key).__hash__ is type.__hash__):
            self.pin(key)
            return True
        return type(key) is object or (is_constant(key, 0) and type(key).__hash__ is not None)

    def read_item(self, value: Any, key: Any) -> cython.int:
        """Read `value[key]`, or whether it is there."""
        node: Node | None = self.node_of(value)
        if node is None:
            self.know_class(type(value))
        elif node.kind == Kind.DICT and self.is_key(key, 0):
            self.know_class(node.cls)
            self.read(node, Via.KEY, key, None, (key,))
        elif node.kind == Kind.LIST and type(key) is int and 0 <= key < MAX_ITEMS << 10:
            self.know_class(node.cls)
            self.read(node, Via.INDEX, key, None, (key,))
        else:
            if id_of(key) in self.inputs and node.kind < Kind.OBJECT:
                self.refuse("it looks an argument up by its identity")
            self.consume(value, Depth.SHALLOW)
        return self.consume(key, Depth.CONTAINERS)

    def read_length(self, value: Any) -> cython.int:
        """Read its length, or its truth."""
        node: Node | None = self.node_of(value)
        if node is None or not (node.kind == Kind.DICT or node.kind == Kind.LIST):
            return self.consume(value, Depth.SHALLOW)
        self.know_class(node.cls)
        self.read(node, Via.LENGTH, None, None, "")
        return 0

    def read_items(self, node: Node) -> list[Any]:
        """Read a container's items, and return them with a mapping's keys."""
        source = node.value if node.original is None else node.original
        if native_base(type(source)).__len__(source) > MAX_ITEMS:
            if not node.is_frozen:
                self.refuse(f"it reads all of {self.path_of(node.value)}, which has over {MAX_ITEMS:,} items")
            return []
        node.is_read_whole = True
        if node.kind <= Kind.DICT:
            count: cython.Py_ssize_t = self.read(node, Via.LENGTH, None, None, "").found
            if node.kind != Kind.DICT or not count:
                return [self.read(node, Via.INDEX, place, None, (place,)).found for place in range(count)]
            is_ordered = isinstance(source, OrderedDict)
            if not is_ordered and all([self.is_key(each, 0) for each in dict.keys(source)]):
                keys = self.read(node, Via.KEYS, None, None, "").found
                is_named = node.step is None
                return [
                    self.read(node, Via.KEY, key, None, key if is_named else (key,)).found for key in keys
                ]
        return cython.cast(list, self.read(node, Via.ITEMS, None, None, "").found)

    def consume(self, value: object, depth: Depth) -> cython.int:
        """Read what native code could read of an operand."""
        kind: Kind = kind_of(value)
        if kind == Kind.CONSTANT or kind == Kind.HANDLE or kind == Kind.REGION:
            return 0
        node: Node | None = self.node_of(value)
        is_array: cython.bint = kind == Kind.ARRAY or kind == Kind.WEIGHT
        if is_array or (
            node is None and kind != Kind.CLASS and (depth < Depth.OBJECTS or kind > Kind.OBJECT)
        ):
            self.know_class(type(value))
            return 0
        pending: list[Any] = [value]
        seen: set[Any] = set()
        while pending:
            if id_of(value := pending.pop()) not in seen:
                seen.add(id_of(value))
                self.consume_one(value, depth, pending)
        return 0

    def consume_one(self, value: Any, depth: Depth, pending: list[Any]) -> cython.int:
        kind: Kind = kind_of(value)
        if kind == Kind.CONSTANT or kind == Kind.HANDLE:
            return 0
        self.know_class(type(value))
        node: Node | None = self.node_of(value)
        takes_attributes: cython.bint = depth >= Depth.OBJECTS and kind <= Kind.OBJECT and not callable(value)
        if kind == Kind.CLASS:
            self.know_class(value)
        elif node is None:  # Its known containers were read when it got them, but not its objects.
            if takes_attributes and kind != Kind.OBJECT:
                pending += fetch(value, Via.ITEMS, None)
            elif takes_attributes and has_attributes(type(value)):
                pending += fetch(value, Via.ATTRIBUTES, None).values()
        elif node.is_frozen:
            if kind < Kind.OBJECT:
                self.read_items(node)
        elif kind < Kind.OBJECT:
            if not (
                (node.is_consumed and depth == Depth.CONTAINERS)
                or (node.is_read_whole and depth == Depth.SHALLOW)
            ):
                items = self.read_items(node)
                if depth != Depth.SHALLOW:
                    node.is_consumed = True
                    pending += items
        elif kind == Kind.UNKNOWN_ARRAY and depth != Depth.OWN:
            self.refuse(f"it computes with {self.path_of(value)}, an array of a library that has no plugin")
        elif kind == Kind.HOST_ARRAY:
            _read_bytes(self, node, pending)
        elif kind == Kind.NATIVE and is_pythons(native_base(node.cls).__module__):
            if isinstance(value, (str, bytes, int, float, ReferenceType)):
                return 0
            if is_iterator(value) or hasattr(native_base(node.cls), "__len__"):
                self.refuse(f"it uses {self.path_of(value)}, a {node.cls.__name__} that may change unseen")
        if node is not None and (takes_attributes or isinstance(value, types.SimpleNamespace)):
            if has_attributes(node.cls) and not node.is_frozen:
                pending.append(self.attributes_node(node).value)
            for name, member in slots_of(node.cls).items():
                pending.append(self.read(node, Via.MEMBER, member, member, name).found)
        return 0

    def pin(self, value: object) -> cython.int:
        """Make the guard need that very object."""
        node: Node | None = self.node_of(value)
        if node is not None:
            node.is_pinned = True
        return 0

    def freeze(self, name: Any, start: Any) -> cython.int:
        """Stop following what the frozen paths that begin with a variable lead to."""
        node: Node | None
        for path in self.frozen_paths.get(name, ()):
            owner, value = None, start
            for step in path:
                owner, value = value, _step_into(value, step)
            if not is_constant(value, 0):
                self.frozen[id_of(value)] = value
                if (node := self.node_of(value)) is not None and node.kind not in (
                    Kind.REGION,
                    Kind.ARRAY,
                    Kind.WEIGHT,
                ):
                    node.is_frozen = node.is_pinned = True
            elif path:
                self.frozen_places.add((id_of(owner), path[-1]))
        return 0

    def path_of(self, value: object) -> str:
        """How the call reached an object, or nothing if it has not."""
        return path_to(self.node_of(value), None)


@cython.cfunc
@cython.exceptval(check=False)
def _bit_for(value: object) -> cython.ulonglong:
    return cython.cast(cython.ulonglong, 1) << (
        cython.cast(cython.size_t, cython.cast(cython.p_void, value)) >> 16 & 63
    )


@cython.cfunc
def _earlier_read(node: Node, via: Via, label: object) -> Read | None:
    """Most nodes have a few reads, and need no table."""
    read: Read
    if node.table is None and len(node.reads) > _FEW_READS:
        node.table = {
            read.label if read.via == Via.KEY else (_NOT_A_KEY, read.via, read.label): read
            for read in node.reads
        }
    if node.table is not None:
        return cython.cast(Read, node.table.get(label if via == Via.KEY else (_NOT_A_KEY, via, label)))
    for read in node.reads:
        if read.via == via and (
            read.label is label or (may_be_equal(read.label, label) and read.label == label)
        ):
            return read
    return None


@cython.cfunc
def _has_read_through(node: Node, descriptor: object) -> cython.bint:
    is_read = _earlier_read(node, Via.GETTER, descriptor) is not None
    return is_read or _earlier_read(node, Via.FINGERPRINT, descriptor) is not None


@cython.cfunc
def _read_super_attribute(reads: Reads, value: Any, cls: Any, name: Any) -> cython.int:
    for base in fetch(cls, Via.MRO, None) if cls is not None else ():
        descriptor = reads.read_class_attribute(base, name)
        if value is not cls:
            reads.read_descriptor(value, reads.node_of(value), descriptor, name)
    return 0


@cython.cfunc
def _read_bytes(reads: Reads, node: Node, pending: list[Any]) -> cython.int:
    if node.is_read_whole:
        return 0
    array = host_view(node.value)
    if array.dtype.hasobject or array.nbytes > MAX_HOST_BYTES:
        what = "Python objects" if array.dtype.hasobject else f"over {MAX_HOST_BYTES:,} bytes"
        return reads.refuse(f"it reads {reads.path_of(node.value)}, a host array of {what}")
    node.is_read_whole = True
    reads.read(node, Via.FINGERPRINT, contents_of, None, "")
    return 0


@cython.cfunc
def _is_ours(module: Any) -> cython.bint:
    return is_own_module(fetch(module, Via.ATTRIBUTES, None).get("__name__"))


@cython.cfunc
def _step_into(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return next(iter([item for key, item in value.items() if str(key) == step]), None)
    if isinstance(value, (list, tuple)) and step.isdigit():
        return value[int(step)] if int(step) < len(value) else None
    return getattr(value, step, None)


def host_view(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)


def contents_of(value: Any) -> tuple[Any, ...]:
    array = host_view(value)
    return array.shape, array.strides, array.dtype, array.tobytes()


def slots_of(cls: Any) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is _Member
    }


class LocalAttribute:
    """Reads the calling thread's own value of an attribute of a `threading.local`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, local: Any) -> object:
        own = threading.local.__getattribute__(local, "__dict__")
        return own if self.name == "__dict__" else own.get(self.name, _ABSENT)


class Rendering:
    """Gives what can be compared of an attribute that is a new object at each read."""

    def __init__(self, descriptor: Any) -> None:
        self.descriptor = descriptor

    def __call__(self, owner: object) -> object:
        found = fetch(owner, Via.GETTER, self.descriptor)
        return found if type(found) in (list, dict, set) else type(found)

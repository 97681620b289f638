"""Checks, at each call, that what a captured call read is still the same.

The reads form a graph with a node for each object. An object may be replaced by another that gives the same
reads. A guard keeps none of them alive unless it needs that very object, and cannot refer to it weakly.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcmp

from infinirt_core._graphed.state.kinds import native_base
from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region
from infinirt_core.plugin.callbacks import originals

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.collector import pause_collector, resume_collector
    from cython.cimports.infinirt_core._graphed.state.guards import (
        COUNTERS,
        LAYOUT_WORDS,
        Check,
        DLPackExchangeAPI,
        DLTensor,
        PyObject,
        Step,
        add_dict_watcher,
        attributes_of,
        cell_contents,
        class_dict,
        code_of,
        defaults_of,
        describe_or_clear,
        dict_size,
        dict_version,
        get_through,
        gives,
        is_dead,
        is_descriptor,
        items_of,
        keyword_defaults_of,
        look_up,
        mro_of,
        size_of,
        type_of,
        watch_dict,
    )
    from cython.cimports.infinirt_core._graphed.state.guards import Verdict as Verdict
    from cython.cimports.infinirt_core._graphed.state.guards import Via as Via
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind, id_of

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.kinds import is_same
    from infinirt_core._interop.exchange import exchange_of

ABSENT = object()
_ABSENT = cython.declare(object, ABSENT)
_Reference = cython.declare(object, ReferenceType)
# From Python 3.12 the interpreter tells of each change to a watched dict. Dicts that collide share a counter.
_changes = cython.declare(cython.p_ulonglong, cython.cast(cython.p_ulonglong, zeroed(COUNTERS, 8)))
_all_changes = cython.declare(cython.ulonglong, 1)


@cython.cfunc
@cython.exceptval(check=False)
def _count_change(
    event: cython.int, owner: cython.p_void, key: cython.p_void, new: cython.p_void
) -> cython.int:
    global _all_changes
    _all_changes += 1
    _changes[cython.cast(cython.size_t, owner) >> 4 & COUNTERS - 1] += 1
    return 0


_watcher = cython.declare(cython.int, -1)
with suppress(RuntimeError):  # There are only a few watchers, and other libraries may have them all.
    _watcher = add_dict_watcher(cython.cast(cython.p_void, _count_change))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _stamp_of(table: cython.p_void) -> cython.ulonglong:
    """A number that changes whenever a dict does, or zero if there is none."""
    if _watcher < 0:
        return dict_version(table)  # type: ignore[no-any-return]
    return _changes[cython.cast(cython.size_t, table) >> 4 & COUNTERS - 1] + 1  # type: ignore[no-any-return]


def _watchers_see_attributes() -> bool:
    """In Python 3.13.0 they miss every change to an object's attributes."""
    probe = type("Probe", (), {})()
    table = vars(probe)
    watch_dict(_watcher, table)
    for change, *args in ((setattr, "name", 0), (setattr, "name", 1), (delattr, "name")):
        before: cython.ulonglong = _stamp_of(cython.cast(cython.p_void, table))
        change(probe, *args)
        if _stamp_of(cython.cast(cython.p_void, table)) == before:
            return False
    return True


if _watcher >= 0 and not _watchers_see_attributes():
    _watcher = -1


@cython.cfunc
def _fetch_or_absent(owner: Any, via: Via, key: Any) -> Any:
    try:
        return get_through(key, owner) if via <= Via.GETTER else key(owner)
    except Exception:
        return _ABSENT


def fetch(owner: Any, via: Via, key: Any) -> Any:
    """Make a read. What is not there gives `ABSENT`."""
    found: cython.pointer[PyObject] = cython.NULL
    if via == Via.KEY:
        found = look_up(owner, key)
    elif via == Via.INDEX:
        if cython.cast(cython.Py_ssize_t, key) < size_of(owner):
            found = items_of(owner)[cython.cast(cython.Py_ssize_t, key)]
    elif via == Via.LENGTH:
        return dict_size(owner) if isinstance(owner, dict) else size_of(owner)
    elif via == Via.ATTRIBUTES:
        if not isinstance(owner, type):
            return attributes_of(owner, cython.NULL)
        found = class_dict(owner)
    elif via == Via.CODE or via == Via.CONTENT or via == Via.MRO:
        found = (
            code_of(owner) if via == Via.CODE else mro_of(owner) if via == Via.MRO else cell_contents(owner)
        )
    elif via == Via.DEFAULTS or via == Via.KEYWORD_DEFAULTS:
        found = defaults_of(owner) if via == Via.DEFAULTS else keyword_defaults_of(owner)
    elif via == Via.KEYS:
        return tuple(dict.keys(owner))
    elif via == Via.CALLABLES:
        members = [pair for pair in dict.items(owner) if callable(pair[1]) or is_descriptor(pair[1])]
        if originals:
            members = [(name, originals.get(id_of(member), member)) for name, member in members]
        return tuple(members)
    elif via == Via.ITEMS:
        if not isinstance(owner, dict):
            return list(native_base(type(owner)).__iter__(owner))
        base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
        return [each for pair in base.items(owner) for each in pair]
    else:
        return _fetch_or_absent(owner, via, key)
    return _ABSENT if found == cython.NULL else cython.cast(object, found)


class Read:
    if not cython.compiled:
        via: Any
        key: Any
        expected: Any
        last: Any
        found: Any
        is_written: bool


class Node:
    if not cython.compiled:
        value: Any
        original: Any
        cls: Any
        kind: Any
        reads: list[Read]
        keyed: Any
        labelled: Any
        own: Node | None
        resolved: Any
        is_pinned: bool
        is_weak: bool
        holder: Any
        layout: bytes | None
        exchange: Any
        parent: Node | None
        step: Any
        is_frozen: bool
        is_read_whole: bool
        is_consumed: bool
        visit: int
        bound: Any

    def held(self) -> Any:
        if not self.is_weak:
            return self.holder
        found = self.holder()
        return _ABSENT if found is None else found

    def describe(self) -> cython.bint:
        """Note its array's memory and layout, and say whether those can be told."""
        words = cython.declare(cython.longlong[LAYOUT_WORDS])  # type: ignore[misc]
        if self.kind == Kind.REGION:
            self.holder = self.value._allocation  # Its address stands for it.
        else:
            self.exchange = exchange_of(self.cls)
        count: cython.Py_ssize_t = _describe(self.value, self.exchange, words)
        self.layout = cython.cast(cython.p_char, words)[: 8 * count] if count else None
        return count > 0

    def has_layout(self, value: Any) -> cython.bint:
        words = cython.declare(cython.longlong[LAYOUT_WORDS])  # type: ignore[misc]
        size: cython.Py_ssize_t = 8 * _describe(value, self.exchange, words)
        known: bytes = cython.cast(bytes, self.layout)
        return size == len(known) and memcmp(words, cython.cast(cython.p_char, known), size) == 0

    def recheck(self, value: Any, late: list[Any]) -> Verdict:
        """Whether its reads still give what they last did. Those that may run Python are added to `late`."""
        read: Read
        if type(value) is not self.cls or (self.layout is not None and not self.has_layout(value)):
            return Verdict.FAILS
        for read in self.reads:
            if read.via >= Via.GETTER:
                late.append(read)
                late.append(value)
            elif cython.cast(cython.p_void, found := fetch(value, read.via, read.key)) != read.last:
                if type(read.expected) is Node:
                    return Verdict.FAILS if cython.cast(Node, read.expected).is_pinned else Verdict.MOVED
                if not is_same(found, read.expected):
                    return Verdict.FAILS
        return Verdict.HOLDS


@cython.cfunc
def _describe(
    array: Any, exchange: cython.pointer[DLPackExchangeAPI], words: cython.p_longlong
) -> cython.int:
    """Write an array's memory, type and layout, and return how many words those take, or zero."""
    tensor = cython.declare(DLTensor)
    axis: cython.int
    if exchange != cython.NULL:
        if describe_or_clear(exchange, array, cython.address(tensor)):
            return 0
        if 4 + 2 * tensor.ndim > LAYOUT_WORDS or (tensor.ndim and tensor.strides == cython.NULL):
            return 0
        words[0], words[1] = cython.cast(cython.size_t, tensor.data) + tensor.byte_offset, tensor.dtype.bits
        words[2], words[3] = tensor.dtype.code, tensor.device.device_type
        for axis in range(tensor.ndim):
            words[4 + 2 * axis], words[5 + 2 * axis] = tensor.shape[axis], tensor.strides[axis]
        return 4 + 2 * tensor.ndim  # type: ignore[no-any-return]
    if not isinstance(array, Region):
        return 0
    region: Region = cython.cast(Region, array)
    words[0], words[1] = (
        cython.cast(cython.size_t, cython.cast(cython.p_void, region._allocation)),
        region._offset,
    )
    words[2], words[3] = cython.cast(cython.size_t, cython.cast(cython.p_void, region._dtype)), region.nbytes
    if region._dtype is None:
        return 4
    view: TensorRegion = cython.cast(TensorRegion, region)
    for axis in range(view._at.rank):
        words[4 + 2 * axis], words[5 + 2 * axis] = view._at.shape[axis], view._at.strides[axis]
    return 4 + 2 * view._at.rank  # type: ignore[no-any-return]


@cython.cfunc
def _gives_the_same(read: Read, owner: object) -> cython.bint:
    found = fetch(owner, read.via, read.key)
    if read.via == Via.FINGERPRINT:
        return bool(found == read.expected)
    if read.via != Via.ITEMS:
        return _is_expected(found, read.expected)
    return len(found) == len(read.expected) and all(
        [_is_expected(item, expected) for item, expected in zip(found, read.expected, strict=True)]
    )


@cython.cfunc
def _is_expected(found: object, expected: object) -> cython.bint:
    if type(expected) is not Node:
        return is_same(found, expected)
    return found is cython.cast(Node, expected).held() and found is not _ABSENT


class Guard:
    """Only one thread at a time may use it."""

    def __init__(self, roots: list[Any], anchors: list[Any]) -> None:
        self.roots, self.anchors, self.count = roots, anchors, -1
        self.nodes: list[Any] = []
        self.checks: Any = cython.NULL
        self.steps: Any = cython.NULL
        self.visit = self.checked_at = self.first_other = 0

    def __del__(self) -> None:
        """Nodes form cycles, which would keep what they hold until the collector ran."""
        node: Node
        for node in self.nodes:
            node.reads, node.holder = [], None

    def __dealloc__(self) -> None:
        free(self.checks)
        free(self.steps)

    def recheck(self, roots: list[Any]) -> Verdict:
        """The quick check, for the objects of the last match.

        It has only their addresses. Each is safe to use once its parent has passed, as long as no Python
        runs.
        """
        place: cython.Py_ssize_t
        verdict: Verdict = Verdict.HOLDS
        if len(roots) != len(self.roots):
            return Verdict.FAILS
        if self.count < 0:
            return Verdict.MOVED
        for place in range(len(roots)):
            if cython.cast(Node, self.roots[place]).bound != cython.cast(cython.p_void, roots[place]):
                return Verdict.MOVED
        late: list[Any] = []
        was_collecting: cython.bint = pause_collector()
        try:
            skips_dicts: cython.bint = _watcher >= 0 and self.checked_at == _all_changes
            place = self.first_other if skips_dicts else 0
            while place < self.count:
                check: cython.pointer[Check] = self.checks + place
                if not check.stamp or check.stamp != _stamp_of(check.value):
                    verdict = _recheck(check, late)
                    if verdict != Verdict.HOLDS:
                        return verdict
                place = check.next_other if skips_dicts else place + 1
            self.checked_at = _all_changes
        finally:
            if was_collecting:
                resume_collector()
        for place in range(0, len(late), 2):
            if not _gives_the_same(late[place], late[place + 1]):
                return Verdict.FAILS
        return Verdict.HOLDS

    def match(self, roots: list[Any]) -> cython.bint:
        """The full check, which takes other objects in the place of those that were read."""
        node: Node
        read: Read
        place: cython.Py_ssize_t = 0
        pending: list[Any] = []
        taken: set[Any] = set()
        self.count, self.visit = -1, self.visit + 1
        if len(roots) != len(self.roots):
            return False
        for node, value in zip(self.roots + self.anchors, roots + [None] * len(self.anchors), strict=True):
            if not self.bind(node, node.held() if value is None else value, pending, taken):
                return False
        while place < len(pending):
            node, value = pending[place], pending[place + 1]
            place += 2
            for read in node.reads:
                if read.via >= Via.GETTER:
                    if not _gives_the_same(read, value):
                        return False
                    for each in read.expected if read.via == Via.ITEMS else (read.expected,):
                        if type(each) is Node and not self.bind(
                            each, cython.cast(Node, each).held(), pending, taken
                        ):
                            return False
                    continue
                found = fetch(value, read.via, read.key)
                if not self.bind(read.expected, found, pending, taken):
                    return False
                read.last = cython.cast(
                    cython.p_void, found if type(read.expected) is Node else read.expected
                )
        self.nodes, self.taken = pending[::2], taken
        self.lay_out()
        return True

    def lay_out(self) -> cython.int:
        node: Node
        read: Read
        place: cython.Py_ssize_t
        free(self.checks)
        free(self.steps)
        self.checks, self.steps = cython.NULL, cython.NULL
        total: cython.Py_ssize_t = sum([len(node.reads) for node in self.nodes])
        self.checks = cython.cast(cython.pointer[Check], zeroed(len(self.nodes), cython.sizeof(Check)))
        self.steps = cython.cast(cython.pointer[Step], zeroed(total + 1, cython.sizeof(Step)))
        step: cython.pointer[Step] = self.steps
        for place, node in enumerate(self.nodes):
            check: cython.pointer[Check] = self.checks + place
            check.value, check.node = node.bound, cython.cast(cython.p_void, node)
            check.cls, check.exchange = cython.cast(cython.p_void, node.cls), node.exchange
            if node.layout is not None:
                check.layout = cython.cast(cython.p_longlong, cython.cast(cython.p_char, node.layout))
                check.layout_words = len(node.layout) // 8
            if node.is_pinned and node.is_weak:
                check.reference = cython.cast(cython.p_void, node.holder)
            check.is_dict = node.cls is dict or node.cls is OrderedDict
            check.steps = step
            for read in node.reads:
                step.via, step.key, step.last = read.via, cython.cast(cython.p_void, read.key), read.last
                step, check.count = step + 1, check.count + 1
                check.is_dict &= read.via <= Via.CALLABLES
                if read.via >= Via.GETTER:
                    check.steps = cython.NULL
            check.is_dict &= check.steps != cython.NULL and check.reference == cython.NULL
        self.count = self.first_other = len(self.nodes)
        for place in range(self.count - 1, -1, -1):
            self.checks[place].next_other = self.first_other
            self.first_other = self.first_other if self.checks[place].is_dict else place
        self.checked_at = 0
        return 0

    def bind(self, expected: Any, value: Any, pending: list[Any], taken: set[Any]) -> cython.bint:
        """Let a node stand for an object. Two nodes never stand for one."""
        if type(expected) is not Node:
            return is_same(value, expected)
        node: Node = expected
        if node.visit == self.visit:
            return node.bound == cython.cast(cython.p_void, value)  # type: ignore[no-any-return]
        if type(value) is not node.cls or value is _ABSENT or id_of(value) in taken:
            return False
        if (node.is_pinned and value is not node.held()) or (
            node.layout is not None and not node.has_layout(value)
        ):
            return False
        node.visit, node.bound = self.visit, cython.cast(cython.p_void, value)
        taken.add(id_of(value))
        pending.append(node)
        pending.append(value)
        return True

    def watched(self) -> list[Any]:
        """The objects without which it can never hold again, and our own tensors or their allocations."""
        node: Node
        return [node.held() for node in self.nodes if node.is_weak or node.kind == Kind.REGION]

    def has_lost_an_array(self) -> bool:
        """Whether one of other libraries' arrays that it followed has been given other memory since."""
        node: Node
        words = cython.declare(cython.longlong[LAYOUT_WORDS])  # type: ignore[misc]
        for node in self.nodes:
            if node.layout is None or not node.is_weak or (array := node.held()) is _ABSENT:
                continue
            is_described: cython.bint = bool(_describe(array, node.exchange, words))
            if is_described and memcmp(words, cython.cast(cython.p_char, node.layout), 8):
                return True
        return False


def _recheck(check: cython.pointer[Check], late: list[Any]) -> Verdict:
    """Check one node. Only what is not the very same as before needs the node itself."""
    place: cython.int
    words = cython.declare(cython.longlong[LAYOUT_WORDS])  # type: ignore[misc]
    if check.reference != cython.NULL and is_dead(check.reference):
        return Verdict.FAILS
    is_as_before: cython.bint = check.steps != cython.NULL and type_of(check.value) == check.cls
    if is_as_before and check.layout != cython.NULL:
        is_as_before = (
            _describe(cython.cast(object, check.value), check.exchange, words) == check.layout_words
        )
        for place in range(check.layout_words if is_as_before else 0):
            is_as_before &= words[place] == check.layout[place]
    for place in range(check.count if is_as_before else 0):
        step: cython.pointer[Step] = check.steps + place
        if step.via == Via.MEMBER:
            is_as_before = gives(step.key, check.value, step.last)
        else:
            found = fetch(cython.cast(object, check.value), step.via, cython.cast(object, step.key))
            is_as_before = cython.cast(cython.p_void, found) == step.last
        if not is_as_before:
            break
    if not is_as_before:
        node: Node = cython.cast(Node, check.node)
        verdict: Verdict = node.recheck(cython.cast(object, check.value), late)
        if verdict != Verdict.HOLDS:
            return verdict
    if check.is_dict:
        if _watcher >= 0:
            watch_dict(_watcher, cython.cast(object, check.value))
        check.stamp = _stamp_of(check.value)
    return Verdict.HOLDS

"""Checks, at each call, that what a captured call read is still the same.

The reads form a graph with a node for each object. An object may be replaced by another that gives the same
reads. A guard keeps none of them alive unless it needs that very object, and cannot refer to it weakly.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ReferenceType

from cython.cimports.infinirt_core._graphed.state.places import (
    attributes_place,
    class_place,
    code_place,
    content_place,
    defaults_place,
    items_place,
    keyword_defaults_place,
    mro_place,
    referent_place,
    size_place,
    slot_place,
    version_place,
)
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free

from infinirt_core._graphed.state.kinds import native_base
from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region
from infinirt_core.plugin.patching import originals

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.collector import pause_collector, resume_collector
    from cython.cimports.infinirt_core._graphed.state.guards import (
        COUNTERS,
        LAYOUT_WORDS,
        ArrayCheck,
        DLPackExchangeAPI,
        DLTensor,
        PyObject,
        Word,
        add_dict_watcher,
        attributes_of,
        cell_contents,
        class_dict,
        code_of,
        defaults_of,
        describe_or_clear,
        dict_size,
        get_through,
        is_descriptor,
        items_of,
        keyword_defaults_of,
        look_up,
        mro_of,
        size_of,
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
_OrderedDict = cython.declare(object, OrderedDict)
_originals = cython.declare(dict, originals)
# From Python 3.12 the interpreter tells of each change to a watched dict. Dicts that collide share a counter.
_changes = cython.declare(cython.p_size_t, cython.cast(cython.p_size_t, zeroed(COUNTERS, 8)))
_change_count = cython.declare(cython.size_t, 1)
# A read with no word of its own points at this zero, so that its word never holds. The word's content is then
# 1, `_ASK_OWNER`, or the address of a `Read` to make again.
_zero = cython.declare(cython.size_t, 0)
_ASK_OWNER = cython.declare(cython.size_t, 2)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _counter_of(table: cython.p_void) -> cython.p_size_t:
    return _changes + ((cython.cast(cython.size_t, table) >> 4) & (COUNTERS - 1))


@cython.cfunc
@cython.exceptval(check=False)
def _count_change(
    event: cython.int, owner: cython.p_void, key: cython.p_void, new: cython.p_void
) -> cython.int:
    global _change_count
    _counter_of(owner)[0] += 1
    _change_count += 1
    return 0


_watcher = cython.declare(cython.int, -1)
with suppress(RuntimeError):  # There are only a few watchers, and other libraries may have them all.
    _watcher = add_dict_watcher(cython.cast(cython.p_void, _count_change))


def _watchers_see_attributes() -> bool:
    """Whether dict watchers report changes to an object's attributes. In Python 3.13.0 they do not."""
    probe = type("Probe", (), {})()
    table = vars(probe)
    watch_dict(_watcher, table)
    for change, *args in ((setattr, "name", 0), (setattr, "name", 1), (delattr, "name")):
        before: cython.size_t = _counter_of(cython.cast(cython.p_void, table))[0]
        change(probe, *args)
        if _counter_of(cython.cast(cython.p_void, table))[0] == before:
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


@cython.cfunc
def _callables_in(table: dict[Any, Any]) -> tuple[Any, ...]:
    """Return the name and the value of each callable or descriptor in a class's dict, in turn."""
    found: list[Any] = []
    for name, member in table.items():
        if callable(member) or is_descriptor(member):
            found.append(name)
            found.append(_originals.get(id_of(member), member) if _originals else member)
    return tuple(found)


def fetch(owner: Any, via: Via, key: Any) -> Any:
    """Make a read, and return its value, or `ABSENT` if there is none."""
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
    elif via == Via.CODE or via == Via.CONTENT:
        found = code_of(owner) if via == Via.CODE else cell_contents(owner)
    elif via == Via.MRO:
        found = mro_of(owner)
    elif via == Via.DEFAULTS or via == Via.KEYWORD_DEFAULTS:
        found = defaults_of(owner) if via == Via.DEFAULTS else keyword_defaults_of(owner)
    elif via == Via.KEYS:
        return tuple(dict.keys(owner))
    elif via == Via.CALLABLES:
        return _callables_in(cython.cast(dict, owner))  # The dict of a ctypes class is a subclass.
    elif via == Via.ITEMS:
        if not isinstance(owner, dict):
            return list(native_base(type(owner)).__iter__(owner))
        base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
        return [each for pair in base.items(owner) for each in pair]
    else:
        return _fetch_or_absent(owner, via, key)
    if _originals and found != cython.NULL:
        return _originals.get(id_of(cython.cast(object, found)), cython.cast(object, found))
    return _ABSENT if found == cython.NULL else cython.cast(object, found)


class Read:
    if not cython.compiled:
        via: Any
        key: Any
        expected: Any
        last: Any
        found: Any
        label: Any
        is_written: bool


class Owned:
    """Acts as a weak reference to an array, since a real one would keep PyTorch from swapping the array.

    A call repeats the reads in `steps` from the array's owner, and returns what they lead to, or None.
    """

    def __init__(self, owner: object, steps: list[Any]) -> None:
        self.owner, self.steps = ReferenceType(owner), steps

    def __call__(self) -> Any:
        value = self.owner()
        for cls, via, key in self.steps:
            if type(value) is not cls:
                return None
            value = fetch(value, via, key)
        return None if value is _ABSENT else value


class Node:
    if not cython.compiled:
        value: Any
        original: Any
        cls: Any
        kind: Any
        reads: list[Read]
        table: Any
        own: Node | None
        resolved: Any
        is_pinned: bool
        is_weak: bool
        holder: Any
        layout: bytes | None
        exchange: Any
        parent: Node | None
        source: Read | None
        step: Any
        is_frozen: bool
        is_read_whole: bool
        is_consumed: bool
        visit: int
        bound: Any
        first_word: int

    def held(self) -> Any:
        if not self.is_weak:
            return self.holder
        found = self.holder()
        return _ABSENT if found is None else found

    def describe(self) -> cython.bint:
        """Note the array's memory and layout in `layout`, and return whether they could be read."""
        words = cython.declare(cython.longlong[LAYOUT_WORDS])  # type: ignore[misc]
        if self.kind == Kind.REGION:
            self.holder = self.value._allocation  # The layout has its address, which must stay taken.
        else:
            self.exchange = exchange_of(self.cls)
        count: cython.Py_ssize_t = _describe(self.value, self.exchange, words)
        self.layout = cython.cast(cython.p_char, words)[: 8 * count] if count else None
        return count > 0

    def fits(self, value: Any) -> cython.bint:
        """Whether a value has the node's class, and if that is an array's, its memory and layout."""
        if type(value) is not self.cls or self.layout is None:
            return type(value) is self.cls
        check: ArrayCheck = _check_for(self, cython.cast(cython.p_void, value))
        return _has_layout(cython.address(check))

    def recheck(self, value: Any, late: list[Any]) -> Verdict:
        """Repeat the node's reads on `value`. Those that may run Python are only added to `late`."""
        read: Read
        if not self.fits(value):
            return Verdict.FAILS
        for read in self.reads:
            if _are_plain_items(value, read):
                if not _gives_the_same(read, value):
                    return Verdict.FAILS
            elif read.via >= Via.GETTER:
                late.append(read)
                late.append(value)
            elif cython.cast(cython.p_void, found := fetch(value, read.via, read.key)) != read.last:
                if type(read.expected) is Node:
                    return Verdict.FAILS if cython.cast(Node, read.expected).is_pinned else Verdict.MOVED
                if not is_same(found, read.expected):
                    return Verdict.FAILS
                # A word may hold this constant's address, which no other may then get.
                read.expected, read.last = found, cython.cast(cython.p_void, found)
        return Verdict.HOLDS

    def note_words(self, words: cython.pointer[Word]) -> cython.Py_ssize_t:
        """Write the words of memory that stay the same while the node's reads hold, and count them.

        Each word lies in memory that is valid if the words before it have held.
        """
        read: Read
        value = cython.cast(object, self.bound)
        count: cython.Py_ssize_t = 0
        is_dict: cython.bint = isinstance(value, dict)
        if self.is_pinned and self.is_weak:
            is_owned: cython.bint = type(self.holder) is Owned
            count = _note(words, count, cython.NULL if is_owned else referent_place(self.holder))
            if is_owned:
                words[count - 1].content = _ASK_OWNER
        if _watcher < 0 or not (self.cls is dict or self.cls is _OrderedDict):  # A watcher sees these go.
            count = _note(words, count, class_place(value))
        if is_dict and _watcher >= 0:
            watch_dict(_watcher, value)
            count = _note(words, count, _counter_of(self.bound))
        elif is_dict:
            count = _note(words, count, version_place(value))
        elif isinstance(value, (list, tuple)):
            count = _note(words, count, size_place(value))
            if isinstance(value, list):
                count = _note(words, count, items_place(value))
        for read in self.reads:
            if not (is_dict and (read.via <= Via.CALLABLES or _are_plain_items(value, read))):
                count = _note(words, count, _place_of(value, read))
                if read.via == Via.MEMBER and words[count - 1].place == cython.address(_zero):
                    words[count - 1].content = cython.cast(cython.size_t, cython.cast(cython.p_void, read))
        return count


def path_to(node: Node | None, read: Read | None) -> str:
    """Spell out how the call reached a node's object, and with a `read`, the value that it gave."""
    path = ""
    if read is not None and read.via == Via.KEY:
        is_named = cython.cast(Node, node).step is None or not path_to(node, None)
        path = f".{read.key}" if is_named else f"[{read.key!r}]"
    elif read is not None and read.via == Via.MEMBER:
        is_array = cython.cast(Node, node).kind in (Kind.ARRAY, Kind.WEIGHT)
        path = f".{read.key.__name__}" if is_array else ""
    while node is not None:
        if type(node.step) is tuple:
            is_attribute = node.parent is not None and node.parent.step is None
            path = f".{node.step[0]}{path}" if is_attribute else f"[{node.step[0]!r}]{path}"
        elif node.step:
            path = f".{node.step}{path}"
            if node.parent is not None and node.parent.kind == Kind.CELL:
                break
        node = None if node.kind == Kind.CELL else node.parent
    return path.removeprefix(".")


@cython.cfunc
@cython.exceptval(check=False)
def _note(words: cython.pointer[Word], count: cython.Py_ssize_t, place: cython.p_size_t) -> cython.Py_ssize_t:
    words[count].place = cython.address(_zero) if place == cython.NULL else place
    words[count].content = 1 if place == cython.NULL else place[0]
    return count + 1


@cython.cfunc
@cython.exceptval(check=True)
def _place_of(owner: Any, read: Read) -> cython.p_size_t:
    via: Via = read.via
    if via == Via.INDEX and cython.cast(cython.Py_ssize_t, read.key) < size_of(owner):
        return cython.cast(cython.p_size_t, items_of(owner) + cython.cast(cython.Py_ssize_t, read.key))
    if via == Via.INDEX or via == Via.LENGTH:
        return size_place(owner)
    if via == Via.ATTRIBUTES or via == Via.MRO:
        return mro_place(owner) if via == Via.MRO else attributes_place(owner)
    if via == Via.CODE or via == Via.CONTENT:
        return code_place(owner) if via == Via.CODE else content_place(owner)
    if via == Via.DEFAULTS or via == Via.KEYWORD_DEFAULTS:
        return defaults_place(owner) if via == Via.DEFAULTS else keyword_defaults_place(owner)
    return slot_place(owner, read.key) if via == Via.MEMBER else cython.NULL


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
    words[0] = cython.cast(cython.size_t, cython.cast(cython.p_void, region._allocation))
    words[1] = region._offset
    words[2], words[3] = cython.cast(cython.size_t, cython.cast(cython.p_void, region._dtype)), region.nbytes
    if region._dtype is None:
        return 4
    view: TensorRegion = cython.cast(TensorRegion, region)
    for axis in range(view._at.rank):
        words[4 + 2 * axis], words[5 + 2 * axis] = view._at.shape[axis], view._at.strides[axis]
    return 4 + 2 * view._at.rank  # type: ignore[no-any-return]


@cython.cfunc
def _check_for(node: Node, array: cython.p_void) -> ArrayCheck:
    known: bytes = cython.cast(bytes, node.layout)
    check = cython.declare(ArrayCheck)
    check.array, check.exchange, check.length = array, node.exchange, len(known) // 8
    check.layout = cython.cast(cython.p_longlong, cython.cast(cython.p_char, known))
    return check


@cython.cfunc
def _has_layout(check: cython.pointer[ArrayCheck]) -> cython.bint:
    words = cython.declare(cython.longlong[LAYOUT_WORDS])  # type: ignore[misc]
    place: cython.int
    if _describe(cython.cast(object, check.array), check.exchange, words) != check.length:
        return False
    for place in range(check.length):  # noqa: SIM110
        if words[place] != check.layout[place]:
            return False
    return True


@cython.cfunc
@cython.inline
def _are_plain_items(owner: object, read: Read) -> cython.bint:
    """Whether a read is of all a dict's items, which its word covers. An `OrderedDict` may reorder unseen."""
    return read.via == Via.ITEMS and isinstance(owner, dict) and not isinstance(owner, _OrderedDict)  # type: ignore[arg-type]


@cython.cfunc
def _holds_alone(node: Node, content: cython.size_t) -> cython.bint:
    """Check a word that no memory holds. Each weight has a few, and this spares a check of its whole node."""
    if content <= _ASK_OWNER:
        return content == _ASK_OWNER and cython.cast(cython.p_void, found := node.held()) == node.bound
    read: Read = cython.cast(Read, cython.cast(cython.p_void, content))
    found = _fetch_or_absent(cython.cast(object, node.bound), Via.MEMBER, read.key)
    return cython.cast(cython.p_void, found) == read.last  # type: ignore[no-any-return]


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


class GuardFailure(NamedTuple):
    """What lies at a `path` now and at the capture. Unless it `has_values`, those are only their classes."""

    path: str
    now: Any
    before: Any
    has_values: bool


class Guard:
    """The reads that must still give the same values for a graph to serve a call. It is not thread-safe."""

    def __init__(self, roots: list[Any], anchors: list[Any]) -> None:
        self.roots, self.anchors = roots, anchors
        self.nodes: list[Any] = []
        self.words: Any = cython.NULL
        self.owners: Any = cython.NULL
        self.arrays: Any = cython.NULL
        self.others: Any = cython.NULL
        self.visit = self.array_count = self.change_count = 0
        self.word_count = -1
        self.failed_node: Node | None = None
        self.failed_read: Read | None = None

    def __del__(self) -> None:
        """Break the nodes' cycles, which would keep what they hold until the collector ran."""
        node: Node
        for node in self.nodes:
            node.reads, node.holder = [], None

    def __dealloc__(self) -> None:
        free(self.words)

    def recheck(self, roots: list[Any]) -> Verdict:
        """The quick check, which compares words of memory in the objects of the last match.

        The guard has only those objects' addresses. Each is safe to use once its parent has passed, as long
        as no Python code runs.
        """
        place: cython.Py_ssize_t
        node: Node
        words: cython.pointer[Word] = self.words
        if len(roots) != len(self.roots):
            return Verdict.FAILS
        if self.word_count < 0:
            return Verdict.MOVED
        for place in range(len(roots)):
            if cython.cast(Node, self.roots[place]).bound != cython.cast(cython.p_void, roots[place]):
                return Verdict.MOVED
        late: list[Any] = []
        was_collecting: cython.bint = pause_collector()
        change_count: cython.size_t = _change_count
        # Most words are counters, and these hold if no watched dict has changed.
        skips_counters: cython.bint = change_count == self.change_count
        turn: cython.Py_ssize_t = 0
        checked: cython.Py_ssize_t = 0
        try:
            while (place := self.others[turn] if skips_counters else turn) < self.word_count:
                turn += 1
                if words[place].place[0] == words[place].content or place < checked:
                    continue
                node = cython.cast(Node, self.owners[place])
                if words[place].place == cython.address(_zero) and _holds_alone(node, words[place].content):
                    continue
                if node.is_pinned and id_of(node.held()) != cython.cast(cython.size_t, node.bound):
                    return Verdict.FAILS
                verdict: Verdict = node.recheck(cython.cast(object, node.bound), late)
                if verdict != Verdict.HOLDS:
                    return verdict
                checked = node.first_word + node.note_words(words + node.first_word)
            self.change_count = change_count
            for place in range(self.array_count):
                if not _has_layout(self.arrays + place):
                    return Verdict.FAILS
        finally:
            if was_collecting:
                resume_collector()
        for place in range(0, len(late), 2):
            if not _gives_the_same(late[place], late[place + 1]):
                return Verdict.FAILS
        return Verdict.HOLDS

    def match(self, roots: list[Any]) -> cython.bint:
        """The full check, which repeats every read, and accepts equivalent objects for those it saw."""
        node: Node
        read: Read
        place: cython.Py_ssize_t = 0
        pending: list[Any] = []
        taken: set[Any] = set()
        self.word_count, self.visit = -1, self.visit + 1
        if len(roots) != len(self.roots):
            return False
        for node, value in zip(self.roots + self.anchors, roots + [None] * len(self.anchors), strict=True):
            self.failed_node, self.failed_read = node, None
            if not self.bind(node, node.held() if value is None else value, pending, taken):
                return False
        while place < len(pending):
            node, value = pending[place], pending[place + 1]
            place += 2
            for read in node.reads:
                self.failed_node, self.failed_read = node, read
                if read.via >= Via.GETTER:
                    if not _gives_the_same(read, value):
                        return False
                    for each in read.expected if read.via == Via.ITEMS else (read.expected,):
                        held = cython.cast(Node, each).held() if type(each) is Node else each
                        if not self.bind(each, held, pending, taken):
                            return False
                    continue
                found = fetch(value, read.via, read.key)
                if not self.bind(read.expected, found, pending, taken):
                    return False
                kept = found if type(read.expected) is Node else read.expected
                read.last = cython.cast(cython.p_void, kept)
        self.nodes, self.taken = pending[::2], taken
        self.lay_out()
        return True

    def difference(self, roots: list[Any]) -> GuardFailure | None:
        """Return the first read that now gives another value, or None if the guard holds."""
        if self.recheck(roots) == Verdict.HOLDS or self.match(roots):
            return None
        node: Node = cython.cast(Node, self.failed_node)
        read: Read | None = self.failed_read
        if read is None:
            return GuardFailure(path_to(node, None) or "an argument", node.cls, node.cls, False)
        owner = cython.cast(object, node.bound)
        path = path_to(node, read) or "a variable"
        if read.via >= Via.GETTER or read.via in (Via.KEYS, Via.CALLABLES, Via.MRO):
            return GuardFailure(path, node.cls, node.cls, False)
        found = fetch(owner, read.via, read.key)
        if type(read.expected) is Node:
            return GuardFailure(path, type(found), cython.cast(Node, read.expected).cls, False)
        return GuardFailure(f"len({path})" if read.via == Via.LENGTH else path, found, read.expected, True)

    def lay_out(self) -> cython.int:
        """Make room for the nodes' words, none of which holds until its node has been checked again."""
        node: Node
        place: cython.Py_ssize_t
        others: cython.Py_ssize_t = 0
        total: cython.Py_ssize_t = 1
        for node in self.nodes:
            total += 4 + len(node.reads)
        each: cython.size_t = cython.sizeof(Word) + cython.sizeof(cython.p_void) + cython.sizeof(cython.int)
        free(self.words)
        self.words = cython.NULL
        self.words = cython.cast(cython.pointer[Word], zeroed(total, each + cython.sizeof(ArrayCheck) // 4))
        self.owners = cython.cast(cython.pp_void, self.words + total)
        self.arrays = cython.cast(cython.pointer[ArrayCheck], self.owners + total)
        self.others = cython.cast(cython.p_int, self.arrays + len(self.nodes))
        total = self.array_count = self.change_count = 0
        for node in self.nodes:
            node.first_word = total
            total += node.note_words(self.words + total)
            for place in range(node.first_word, total):
                if not _changes <= self.words[place].place < _changes + COUNTERS:
                    self.others[others] = place
                    others += 1
                _note(self.words, place, cython.NULL)
                self.owners[place] = cython.cast(cython.p_void, node)
            if node.layout is not None:
                self.arrays[self.array_count] = _check_for(node, node.bound)
                self.array_count += 1
        self.word_count = self.others[others] = total
        return 0

    def bind(self, expected: Any, value: Any, pending: list[Any], taken: set[Any]) -> cython.bint:
        """Match a value with a constant, or bind a node to it. Two nodes never stand for one object."""
        if type(expected) is not Node:
            return is_same(value, expected)
        node: Node = expected
        if node.visit == self.visit:
            return node.bound == cython.cast(cython.p_void, value)  # type: ignore[no-any-return]
        if value is _ABSENT or id_of(value) in taken or not node.fits(value):
            return False
        if node.is_pinned and value is not node.held():
            return False
        node.visit, node.bound = self.visit, cython.cast(cython.p_void, value)
        taken.add(id_of(value))
        pending.append(node)
        pending.append(value)
        return True

    def watched(self) -> list[Any]:
        """Return the objects whose loss fails the guard for good, and our own tensors' allocations."""
        node: Node
        return [
            cython.cast(Owned, node.holder).owner() if type(node.holder) is Owned else node.held()
            for node in self.nodes
            if node.is_weak or node.kind == Kind.REGION
        ]

    def follows_library_arrays(self) -> bool:
        node: Node
        return any([node.kind == Kind.ARRAY or node.kind == Kind.WEIGHT for node in self.nodes])

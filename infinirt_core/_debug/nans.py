"""Steps through a replay, and finds the first node that writes a NaN.

Memory often holds NaNs already: from the launch that went wrong, or because nothing has written it yet. So
before each call, those in its outputs are swapped for a signalling NaN that no arithmetic gives. Any other
NaN there afterwards is the call's, and the ones that it left alone get their own bits back.

A call may also keep integers among its floats, and -1 looks like a NaN. So if it can read its outputs, only
the NaNs that it could make again are swapped: those that arithmetic gives, unless another input has some too.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import numpy as np

from infinirt_core._debug.hooks import observing
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import NO_PARAM, READ, ByteAccess, Work
from infinirt_core._graph.nodes import Node, Source, calling_line, source_of
from infinirt_core._graph.replay.executable import Executable, launch
from infinirt_core._graph.replay.segments import Replay, segment_of, submit_node
from infinirt_core._memory.region import borrowed_span
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.hookspecs import hookimpl

_UNSEEN_SHOWN = 3


class _Format(NamedTuple):
    """A float as an unsigned integer. Without its sign, one that is above `largest` is a NaN."""

    bits: str
    largest: int
    marker: int
    has_infinity: bool = True
    parts: int = 1


_SINGLE = _Format("uint32", 0x7F80_0000, 0x7F95_A5A5)
_DOUBLE = _Format("uint64", 0x7FF0 << 48, 0x7FF2_A5A5_A5A5_A5A5)
_FORMATS = {
    "float8_e4m3fn": _Format("uint8", 0x7E, 0xFF, has_infinity=False),
    "float8_e5m2": _Format("uint8", 0x7C, 0xFD),
    "float16": _Format("uint16", 0x7C00, 0x7D55),
    "bfloat16": _Format("uint16", 0x7F80, 0x7F95),
    "float32": _SINGLE,
    "float64": _DOUBLE,
    "complex64": _SINGLE._replace(parts=2),
    "complex128": _DOUBLE._replace(parts=2),
}


@dataclass(frozen=True, repr=False)
class NanReport:
    """What `Graph.find_nan` found. It is true if a node wrote a NaN, and prints as `text`.

    `node` is the first that did, or None. `unseen` has the nodes that ran before it, or in all, and whose
    writes could not all be looked at.
    """

    node: Node | None
    unseen: tuple[Node, ...]
    text: str

    def __bool__(self) -> bool:
        return self.node is not None

    def __repr__(self) -> str:
        return self.text


def find_nan(replay: Replay) -> NanReport:
    recording, node, unseen = replay.recording, None, []
    with observing(search := _NanSearch(recording.transfers, replay.queue)):
        for index in search.steps(replay):
            if search.finding:
                node = Node(recording, index)
                break
            if search.has_unseen_writes:
                unseen.append(Node(recording, index))
            search.has_unseen_writes = False
    replay.queue.wait(inf)
    if node is None:
        text = f"no node of {recording.name} was seen to write a NaN"
    else:
        is_outer = node.kind in ("eager", "conditional") and search.label != node.label
        text = f"{node}{f', in {search.label} at {search.source},' if is_outer else ''} {search.finding}"
    if unseen:
        more = f" and {len(unseen) - _UNSEEN_SHOWN} more" if len(unseen) > _UNSEEN_SHOWN else ""
        text += f"; not all writes could be seen of {', '.join(map(repr, unseen[:_UNSEEN_SHOWN]))}{more}"
    return NanReport(node, tuple(unseen), text)


class _NanSearch:
    """An observer that looks at each call of this thread, so also at those of bodies and eager segments."""

    def __init__(self, transfers: Transfers, queue: Queue) -> None:
        self._transfers, self._driver = transfers, queue.driver
        self._thread = threading.get_ident()
        self._is_looking = False
        # What the first call to write a NaN did, its name, and its line.
        self.finding = self.label = ""
        self.source: Source | None = None
        self.has_unseen_writes = False

    def steps(self, replay: Replay) -> Iterator[int]:
        """Run the nodes one by one, and give the index of each afterwards."""
        recording, queue = replay.recording, replay.queue
        for prologue in recording.prologues:
            prologue(queue.handle)
        for index, work in enumerate(recording.works):
            queue.hold(recording)
            if work.kind == "foreign":
                (alone := segment_of(recording, index, index + 1)).is_instrumented = True
                with self._looking_at(work):
                    launch(Executable(alone, False), replay.stream, queue, {})
            else:
                submit_node(recording, replay.stream, queue, replay.values, work)
            yield index

    @hookimpl(wrapper=True)
    def submit(self, queue: Queue, work: Work) -> Generator[None, bool, bool]:
        if not self._is_ours(queue):
            return (yield)
        with self._looking_at(work):
            return (yield)

    @hookimpl(tryfirst=True)
    def replay(self, replay: Replay) -> bool | None:
        """Step through a graph that an eager segment launches."""
        if not self._is_ours(replay.queue):
            return None
        if replay.recording.unreadable_reason:
            self.has_unseen_writes = True
            return None
        for _ in self.steps(replay):
            pass
        return True

    def _is_ours(self, queue: Queue) -> bool:
        is_searching = not (self._is_looking or self.finding) and threading.get_ident() == self._thread
        return is_searching and queue.driver is self._driver

    @contextmanager
    def _looking_at(self, work: Work) -> Iterator[None]:
        if self.finding:
            yield
            return
        self._is_looking = True
        try:
            views = list(_float_views(self._transfers, work))
            outputs = [view for view in views if view.access.may_write()]
            # Another library's results count as read too, and what it truly reads has accesses of its own.
            inputs = [view for view in views if view.access.mode & READ]
            inputs = [view for view in inputs if work.kind != "foreign" or view not in outputs]
            updated = [view for view in inputs if any(map(view.overlaps, outputs))]
            for view in (*outputs, *updated):
                view.keep_contents()
            spares_payloads = (
                bool(updated)
                and any(view.has_payloads() for view in outputs)
                and not any(view.has_nans() for view in inputs if view not in updated)
            )
            for view in outputs:
                view.mark_nans(spares_payloads)
            try:
                yield
                written = [text for view in outputs if (text := view.new_nans())]
            finally:
                for view in outputs:
                    view.unmark_nans()
            self.has_unseen_writes |= _may_write_unseen(work)
            if written:
                causes = [text for view in inputs if (text := view.odd_inputs())]
                self.finding = f"wrote {written[0]}; {', and '.join(causes) or _no_cause(work, inputs)}"
                self.label, self.source = work.label, source_of(work) or calling_line()
        finally:
            self._is_looking = False


def _no_cause(work: Work, inputs: list[_FloatView]) -> str:
    if work.opaque:
        return "not all that it reads can be seen"
    if work.kind == "copy":
        return "its source held them"
    return "its input tensors were finite" if inputs else "it has no input tensor of floats"


def _may_write_unseen(work: Work) -> bool:
    """Whether the work may write floats that cannot be looked at, since their place or type is unknown."""
    if work.opaque or work.kind not in ("kernel", "foreign"):
        return bool(work.opaque)
    written = [each for each in work.accesses if each.is_in_memory and each.may_write() and not each.is_reach]
    types = [_dtype_of(work, access) for access in written]
    # Another library's operation has temporaries of no type beside its results.
    return not (any(types) if work.kind == "foreign" else all(types))


def _dtype_of(work: Any, access: ByteAccess) -> str:
    """The name of the tensor's type, or for a buffer, that of the kernel's pointee. Empty if unknown."""
    dtype = access.dtype
    if dtype is None and access.param != NO_PARAM and work.kernel is not None:
        dtype = work.kernel._parameters[access.param].pointee
    return "" if dtype is None else str(dtype).removeprefix("torch.")


def _float_views(transfers: Transfers, work: Work) -> Iterator[_FloatView]:
    for place, access in enumerate(work.accesses):
        if access.symbol is None and access.above and (dtype := _dtype_of(work, access)) in _FORMATS:
            name = f"the {dtype} tensor at {access.address:#x}"
            if getattr(work, "kernel", None) is not None:
                name = f"argument {access.param} ({dtype})"
            elif work.kind in ("copy", "fill"):
                name = f"{('dst', 'src')[place]} ({dtype})"
            yield _FloatView(transfers, access, _FORMATS[dtype], name)


class _FloatView:
    """The floats that an access touches."""

    def __init__(self, transfers: Transfers, access: ByteAccess, format: _Format, name: str) -> None:
        self.access = access
        self._transfers, self._format, self._name = transfers, format, name
        # A graph's dead temporaries have only an address.
        is_host = getattr(access.owner, "is_host", False)
        self._span = borrowed_span(transfers.context, None, access.low, access.high, is_host)

    def overlaps(self, other: _FloatView) -> bool:
        return self.access.low < other.access.high and other.access.low < self.access.high

    def keep_contents(self) -> None:
        self._before = self._read()[1]

    def has_nans(self) -> bool:
        return bool(self._is_nan(self._before).any())

    def has_payloads(self) -> bool:
        """Whether the view held a NaN that no arithmetic gives."""
        return bool((self._is_nan(self._before) & ~self._is_default_nan(self._before)).any())

    def mark_nans(self, spares_payloads: bool) -> None:
        self._marked = (self._is_default_nan if spares_payloads else self._is_nan)(self._before)
        self._replace(lambda bits: self._marked, self._format.marker)

    def unmark_nans(self) -> None:
        self._replace(lambda bits: self._marked & (bits == self._format.marker), self._before)

    def new_nans(self) -> str:
        bits = self._read()[1]
        is_left_alone = np.where(self._marked, bits == self._format.marker, bits == self._before)
        return self._count(self._is_nan(bits) & ~is_left_alone, "NaN", "to")

    def odd_inputs(self) -> str:
        """Describe the NaNs or infinities that the view held before the call, if any."""
        is_infinite = (self._magnitude(self._before) == self._format.largest) & self._format.has_infinity
        found = self._count(self._is_nan(self._before), "NaN", "in")
        found = found or self._count(is_infinite, "infinity", "in")
        return found and f"there was already {found}"

    @cached_property
    def _before(self) -> Any:
        return self._read()[1]

    def _replace(self, where: Any, values: Any) -> None:
        if self._marked.any():
            span, bits = self._read()
            np.copyto(bits, np.asarray(values, bits.dtype), where=where(bits))
            self._transfers.write_now(self._span, span)

    def _read(self) -> tuple[Any, Any]:
        """A copy of its bytes, and the floats in that as integers. The last axis has an element's parts."""
        span, access, format = self._transfers.read(self._span), self.access, self._format
        width = np.dtype(format.bits).itemsize
        itemsize = width * format.parts
        _, shape, strides = access.layout or (itemsize, (span.nbytes // itemsize,), (1,))
        steps = [stride * itemsize for stride in strides]
        return span, np.ndarray((*shape, format.parts), format.bits, span, access.below, (*steps, width))

    def _magnitude(self, bits: Any) -> Any:
        return bits & (np.iinfo(bits.dtype).max >> 1)

    def _is_nan(self, bits: Any) -> Any:
        return self._magnitude(bits) > self._format.largest

    def _is_default_nan(self, bits: Any) -> Any:
        """Processors set the fraction's top bit alone, and NVIDIA's GPUs every bit but the sign."""
        largest = self._format.largest
        is_quiet = self._magnitude(bits) == largest + (largest & -largest) // 2
        if self._transfers.context.has_host_access:
            return is_quiet
        return is_quiet | (bits == np.iinfo(bits.dtype).max >> 1)

    def _count(self, found: Any, what: str, preposition: str) -> str:
        if not found.any():
            return ""
        found = found.any(axis=-1).ravel()
        return (
            f"{what} {preposition} {np.count_nonzero(found)} of the {found.size} elements of {self._name}, "
            f"first at {found.argmax()}"
        )

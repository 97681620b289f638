# cython: annotation_typing=False, binding=True
"""Gives each node that a library's operation has added to a native capture the bytes that it touches."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from infinirt_core._engine.work import READ, WRITE, ByteAccess, Work, foreign_access
from infinirt_core._graph.control import ForeignWork
from infinirt_core._graph.lock import ReplayLock
from infinirt_core._graph.nodes import Source
from infinirt_core._graph.record.declared import in_order
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.ops import ForeignOp

if TYPE_CHECKING:
    from infinirt_core.plugin.arrays import LibraryWork, OperationSpan

# A device's graphs share one place for each generator's seed and offset.
_generator_locks: WeakValueDictionary[int, ReplayLock] = WeakValueDictionary()
_shared_locks: WeakKeyDictionary[object, ReplayLock] = WeakKeyDictionary()


def adopt(recording: Recording, work: LibraryWork) -> None:
    """Give a recording what its replays need of a library's work."""
    recording.foreign_blocks = (recording.foreign_blocks or {}) | work.blocks
    if work.kept is not None:
        recording.keep_alive = recording.keep_alive, recording.context.handles.own_until_idle("", work.kept)
    if work.before_replay is not None:
        recording.prologues += (work.before_replay,)
    locks = [_shared_locks.setdefault(each, ReplayLock()) for each in work.shared]
    if work.draws:
        locks.append(_generator_locks.setdefault(recording.context.index, ReplayLock()))
    recording.locks = tuple(sorted({*recording.locks, *locks}, key=id))


class OperationNodes:
    """One operation's `ForeignSpan`. `arguments_of` gives a kernel node's argument bytes, or None."""

    def __init__(
        self, span: OperationSpan, work: LibraryWork, arguments_of: Callable[[int], bytes | None]
    ) -> None:
        self.before, self.last, self.count = span.before, span.last, 0
        self._span, self._work, self._arguments_of = span, work, arguments_of

    def describe(self, nodes: Mapping[int, Work]) -> Sequence[Work]:
        self.count, opaque = len(nodes), self._span.opaque
        accesses = [foreign_access(*each) for each in self._span.ranges]
        kernels = [node for node, work in nodes.items() if work.kind == "foreign"]
        moves = [access for work in nodes.values() for access in work.accesses]
        if self._span.may_use_workspace and self._work.workspaces:
            vendors = [each for each in kernels if not self._work.is_own_kernel(nodes[each].label)]
            accesses += self._workspaces_of(vendors, moves)
        if not all(any(_holds(each, move) for each in accesses) for move in moves):
            opaque = opaque or "it copies or fills memory that is not its tensors'"
        if opaque:
            return [self._node(node, opaque, accesses) for node in nodes]
        if len(kernels) < 2:
            return [
                self._node(node, "", accesses) if node in kernels else work for node, work in nodes.items()
            ]
        whole = [*accesses, in_order(self)]
        return [
            self._node(node, "", self._narrowed(node, work, accesses) or whole) if node in kernels else work
            for node, work in nodes.items()
        ]

    def _node(self, node: int, opaque: str, accesses: list[ByteAccess]) -> Work:
        label = self._span.label
        work = ForeignWork(ForeignOp(node, label), label, opaque, tuple(accesses), Source(*self._span.source))
        if self._span.early_reads is not None and self.count == 1:
            work.early_reads = tuple([foreign_access(*each, READ) for each in self._span.early_reads])
        return work

    def _workspaces_of(self, kernels: list[int], moves: list[ByteAccess]) -> list[ByteAccess]:
        """The workspaces used. Each call sets its own, so a kernel can use only those passed to it."""
        workspaces = [foreign_access(*each, READ | WRITE) for each in self._work.workspaces]
        used = [each for each in workspaces if any(_holds(each, move) for move in moves)]
        for node in kernels:
            used += self._passed_to(node, workspaces)
        return list(dict.fromkeys(used))

    def _narrowed(self, node: int, work: Work, accesses: list[ByteAccess]) -> list[ByteAccess]:
        return self._passed_to(node, accesses) if self._work.is_elementwise(work.label) else []

    def _passed_to(self, node: int, accesses: list[ByteAccess]) -> list[ByteAccess]:
        arguments = self._arguments_of(node)
        if arguments is None:
            return accesses
        words = sorted(memoryview(arguments).cast("Q"))
        return [each for each in accesses if bisect_left(words, each.low) < bisect_left(words, each.high)]


def _holds(outer: ByteAccess, inner: ByteAccess) -> bool:
    is_allowed = bool(outer.mode & WRITE) or not inner.mode & WRITE
    return outer.low <= inner.low and inner.high <= outer.high and is_allowed

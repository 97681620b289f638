"""Gives each node that an operation has added to a native capture the bytes that it touches."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from infinirt_core._engine.work import READ, WRITE, ByteAccess, Work, foreign_access
from infinirt_core._graph.control import ForeignWork
from infinirt_core._graph.nodes import Source
from infinirt_core._graph.record.declared import in_order
from infinirt_core.plugin.ops import ForeignOp

_UNLOGGED = "the allocator's log, which tells its temporaries, is not available"


@dataclass
class Surroundings:
    """What is known of a capture's memory once it has ended.

    `workspaces` are the blocks that libraries keep for the capturing streams, such as cuBLAS's.
    """

    arguments_of: Callable[[int], bytes | None]
    allocations: Mapping[str, list[tuple[int, int]]] | None = None
    workspaces: list[ByteAccess] = field(default_factory=list)
    described_nodes: int = 0


@dataclass(slots=True)
class OperationSpan:
    """A `Span`. `ranges` has the address, size, mode and dtype of each of its tensors."""

    before: int
    last: int
    index: int
    label: str
    source: Source
    ranges: list[tuple[int, int, int, object]]
    opaque: str
    may_use_workspace: bool
    surroundings: Surroundings

    def describe(self, nodes: Mapping[int, Work]) -> Sequence[Work]:
        self.surroundings.described_nodes += len(nodes)
        allocations, opaque = self.surroundings.allocations, self.opaque
        allocated = [] if allocations is None else allocations.get(str(self.index), [])
        ranges = {each[:3]: each for each in self.ranges}
        for address, size in allocated:
            ranges.setdefault((address, size, READ | WRITE), (address, size, READ | WRITE, None))
        accesses = [foreign_access(*each) for each in ranges.values()]
        kernels = [node for node, work in nodes.items() if work.kind == "foreign"]
        moves = [access for work in nodes.values() for access in work.accesses]
        if self.may_use_workspace:
            accesses += self._workspaces_of([each for each in kernels if not _is_atens(nodes[each])], moves)
        if allocations is None:
            opaque = opaque or _UNLOGGED
        elif not all(any(_holds(each, move) for each in accesses) for move in moves):
            opaque = opaque or "it copies or fills memory that is not its tensors'"
        if opaque:
            return [self._work(node, opaque, accesses) for node in nodes]
        if len(kernels) < 2:
            return [
                self._work(node, "", accesses) if node in kernels else work for node, work in nodes.items()
            ]
        whole = [*accesses, in_order(self)]
        return [
            self._work(node, "", self._narrowed(node, work, accesses) or whole) if node in kernels else work
            for node, work in nodes.items()
        ]

    def _work(self, node: int, opaque: str, accesses: list[ByteAccess]) -> Work:
        return ForeignWork(ForeignOp(node, self.label), self.label, opaque, tuple(accesses), self.source)

    def _workspaces_of(self, kernels: list[int], moves: list[ByteAccess]) -> list[ByteAccess]:
        """A workspace is set for each call, so a kernel can use it only if it is passed an address in it."""
        workspaces = self.surroundings.workspaces
        used = [each for each in workspaces if any(_holds(each, move) for move in moves)]
        for node in kernels if workspaces else ():
            used += self._passed_to(node, workspaces)
        return list(dict.fromkeys(used))

    def _narrowed(self, node: int, work: Work, accesses: list[ByteAccess]) -> list[ByteAccess]:
        """ATen's elementwise kernels take their tensors' addresses as arguments, and follow no other."""
        is_elementwise = _is_atens(work) and "elementwise_kernel" in work.label[:80]
        return self._passed_to(node, accesses) if is_elementwise else []

    def _passed_to(self, node: int, accesses: list[ByteAccess]) -> list[ByteAccess]:
        arguments = self.surroundings.arguments_of(node)
        if arguments is None:
            return accesses
        words = sorted(memoryview(arguments).cast("Q"))
        return [each for each in accesses if bisect_left(words, each.low) < bisect_left(words, each.high)]


def _is_atens(work: Work) -> bool:
    """Whether a kernel is ATen's own, and no vendor library's, by its mangled name."""
    return work.label.startswith("_ZN2at6native")


def _holds(outer: ByteAccess, inner: ByteAccess) -> bool:
    return outer.low <= inner.low and inner.high <= outer.high and not inner.mode & WRITE & ~outer.mode

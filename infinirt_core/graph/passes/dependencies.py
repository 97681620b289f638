"""Replaces the captured order with the order that the nodes' reads and writes need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from cython.cimports.libc.string import memchr

from infinirt_core.device.work import READ, WRITE
from infinirt_core.graph.nodes import Node
from infinirt_core.graph.plan import Plan, link

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

NAME = "true dependencies"

# An access that would bring more edges than this becomes a point that later ones meet at. That costs
# one level of depth, and keeps the number of edges in proportion to the number of nodes.
_FAN_LIMIT = cython.declare(cython.Py_ssize_t, 8)
_LINKS_SHOWN = 3


def run(plan: Plan) -> None:
    nodes = plan.nodes
    edges = data_edges(nodes)
    barriers = [(node.index, f"keeps its place: {node.opaque}") for node in nodes if node.opaque]
    if barriers:
        _add_barrier_edges(nodes, edges)
    plan.steps = link(nodes, map(sorted, edges))
    levels = list(plan.depths().values())
    text = f"the longest chain has {max(levels, default=-1) + 1} of the {len(nodes)} nodes"
    plan.note(NAME, text, [*barriers, *_longest_chain(nodes, edges, levels)])


def hazard(earlier: Node, later: Node) -> str:
    """Why one node must follow another, as far as their declared accesses say."""
    for first, second in product(earlier.work.touches, later.work.touches):
        if first.low < second.high and second.low < first.high and (first.mode | second.mode) & WRITE:
            if first.low < 0:
                return "both may use their module's global variables"
            if not first.mode & WRITE:
                return "write after read"
            return "read after write" if second.mode & READ else "write after write"
    return ""


def data_edges(nodes: Sequence[Node]) -> list[set[int]]:
    """For each node, the earlier nodes whose accesses conflict with its own. Addresses alone decide."""
    all_touches: list[Any] = [node.work.touches for node in nodes]
    bounds = {touch[0] for touches in all_touches for touch in touches}
    history: _History = _History(bounds | {touch[1] for touches in all_touches for touch in touches})
    edges = []
    for index, touches in enumerate(all_touches):
        after: set[int] = set()
        for touch in touches:
            history.access(index, touch[0], touch[1], touch[2] & WRITE, after)
        after.discard(index)
        edges.append(after)
    return edges


@cython.final
@cython.cclass
class _History:
    """The address space in segments, each with its last writer and the readers since.

    Addresses are replaced by their ranks, and a segment's record sits at the rank where it starts.
    """

    ranks: dict[int, int]
    starts: bytearray
    writers: list[Any]
    readers: list[Any]

    def __init__(self, bounds: set[int]) -> None:
        self.ranks = {bound: rank for rank, bound in enumerate(sorted(bounds), 1)}
        size = len(bounds) + 2
        self.starts = bytearray(size)
        self.starts[0] = self.starts[-1] = 1
        self.writers, self.readers = [None] * size, [None] * size

    @cython.cfunc
    def access(self, node: Any, low: Any, high: Any, writes: cython.bint, after: set[int]) -> None:
        """Record an access, and add the nodes that it must follow to `after`."""
        first: cython.Py_ssize_t = self.ranks[low]
        end: cython.Py_ssize_t = self.ranks[high]
        if not self.starts[first]:
            first = self.split(first, self.starts.rfind(1, 0, first))
        if not self.starts[end]:
            end = self.split(end, self.next_start(end))
        count: cython.Py_ssize_t = 0
        segment: cython.Py_ssize_t = first
        while segment < end and not writes:
            segment, count = self.next_start(segment), count + 1
            writes = count > _FAN_LIMIT
        segment = first
        while segment < end:
            if self.writers[segment] is not None:
                after.add(self.writers[segment])
            if not writes and self.readers[segment] is None:
                self.readers[segment] = [node]
            elif not writes:
                self.readers[segment].append(node)
            else:
                if self.readers[segment] is not None:
                    after.update(self.readers[segment])
                self.readers[segment], self.starts[segment] = None, 0
            segment = self.next_start(segment)
        if writes:
            self.starts[first], self.writers[first] = 1, node

    @cython.cfunc
    def next_start(self, rank: cython.Py_ssize_t) -> cython.Py_ssize_t:
        flags: cython.p_char = self.starts
        following: cython.Py_ssize_t = (
            cython.cast(cython.p_char, memchr(flags + rank + 1, 1, len(self.starts) - rank - 1)) - flags
        )
        return following

    @cython.cfunc
    def split(self, rank: cython.Py_ssize_t, wider: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Start a segment at `rank`, or return `wider` if the segment there has too many readers to copy."""
        start = self.starts.rfind(1, 0, rank)
        readers = self.readers[start]
        if readers is not None and len(readers) > _FAN_LIMIT:
            return wider
        self.starts[rank], self.writers[rank], self.readers[rank] = (
            1,
            self.writers[start],
            readers and readers.copy(),
        )
        return rank


def _add_barrier_edges(nodes: Sequence[Node], edges: list[set[int]]) -> None:
    """Keep each opaque node after all that came before it in the capture, and before all that came after.

    Nodes that were on unordered streams stay unordered.
    """
    # For each node, the nearest opaque nodes before it.
    guards: list[frozenset[int]] = []
    # For a node, an opaque node that is already known to follow it.
    covered_by: dict[int, int] = {}
    for node in nodes:
        inherited = [frozenset([index]) if nodes[index].opaque else guards[index] for index in node.after]
        mine = inherited[0] if len(inherited) == 1 else frozenset().union(*inherited)
        if len(inherited) > 1:
            mine = mine.difference(*(guards[guard] for guard in mine))
        guards.append(mine)
        after = edges[node.index]
        if not any(guards[index] is mine for index in after):
            after.update(mine)
        pending = list(node.after) if node.opaque else []
        while pending:
            index = pending.pop()
            cover = covered_by.get(index)
            if not nodes[index].opaque and cover != node.index and cover not in mine:
                covered_by[index] = node.index
                after.add(index)
                pending += nodes[index].after


def _longest_chain(
    nodes: Sequence[Node], edges: list[set[int]], levels: list[int]
) -> Iterator[tuple[int, str]]:
    """The last links of the longest chain, with their reasons."""
    index = max(range(len(nodes)), key=levels.__getitem__, default=None)
    for _ in range(_LINKS_SHOWN):
        if index is None or not edges[index]:
            return
        earlier = max(edges[index], key=levels.__getitem__)
        if reason := hazard(nodes[earlier], nodes[index]):
            yield index, f"waits for {nodes[earlier]}: {reason}"
        index = earlier

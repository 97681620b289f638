"""Replaces the captured order with the order that the nodes' reads and writes need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from infinirt_core.device.work import READ, WRITE
from infinirt_core.graph.nodes import Node
from infinirt_core.graph.plan import Plan, depths, link

NAME = "true dependencies"

# An access that would bring more edges than this becomes a point that later ones meet at. That costs
# one level of depth, and keeps the number of edges in proportion to the number of nodes.
_FAN_LIMIT = 8
_LINKS_SHOWN = 3


def run(plan: Plan) -> None:
    nodes = plan.nodes
    edges = data_edges(nodes)
    barriers = [(node.index, f"keeps its place: {node.opaque}") for node in nodes if node.opaque]
    if barriers:
        _add_barrier_edges(nodes, edges)
    plan.steps = link(nodes, map(sorted, edges))
    levels = list(depths(plan.steps).values())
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
    history = _History({bound for node in nodes for touch in node.work.touches for bound in touch[:2]})
    edges = []
    for node in nodes:
        after: set[int] = set()
        for low, high, mode, _, _ in node.work.touches:
            history.access(node.index, low, high, bool(mode & WRITE), after)
        after.discard(node.index)
        edges.append(after)
    return edges


class _History:
    """The address space in segments, each with its last writer and the readers since.

    Addresses are replaced by their ranks, and a segment's record sits at the rank where it starts.
    """

    def __init__(self, bounds: set[int]) -> None:
        self._ranks = {bound: rank for rank, bound in enumerate(sorted(bounds), 1)}
        size = len(bounds) + 2
        self._starts = bytearray(size)
        self._starts[0] = self._starts[-1] = 1
        self._writers = [-1] * size
        self._readers: dict[int, list[int]] = {}

    def access(self, node: int, low: int, high: int, writes: bool, after: set[int]) -> None:
        """Record an access, and add the nodes that it must follow to `after`."""
        starts, writers, readers = self._starts, self._writers, self._readers
        first, end = self._ranks[low], self._ranks[high]
        if not starts[first]:
            first = self._split(first, starts.rfind(1, 0, first))
        if not starts[end]:
            end = self._split(end, starts.find(1, end))
        segments = [first]
        while (following := starts.find(1, segments[-1] + 1, end)) > 0:
            segments.append(following)
        writes = writes or len(segments) > _FAN_LIMIT
        for segment in segments:
            if writers[segment] >= 0:
                after.add(writers[segment])
            if writes:
                after.update(readers.pop(segment, ()))
                starts[segment] = 0
            else:
                readers.setdefault(segment, []).append(node)
        if writes:
            starts[first] = 1
            writers[first] = node

    def _split(self, rank: int, wider: int) -> int:
        """Start a segment at `rank`, or return `wider` if the segment there has too many readers to copy."""
        start = self._starts.rfind(1, 0, rank)
        readers = self._readers.get(start, [])
        if len(readers) > _FAN_LIMIT:
            return wider
        self._starts[rank] = 1
        self._writers[rank] = self._writers[start]
        if readers:
            self._readers[rank] = readers.copy()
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

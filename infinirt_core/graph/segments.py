"""Cuts a recording where the launching thread has work to do."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from infinirt_core.device.work import EagerOp, Work
from infinirt_core.graph.nodes import Node, Recording

# Fewer nodes than this are launched sooner one by one than as a graph.
_SHORTEST_GRAPH = 3


def split(recording: Recording) -> list[Recording | Work] | None:
    """The graphs and the single calls that make up a replay, or None if one graph does."""
    if recording.native_is_whole:
        return None
    can_patch = recording.driver.device.capabilities["graph_params"].is_native

    def is_cut(node: Node) -> bool:
        return isinstance(node.work.op, EagerOp) or (bool(node.work.params) and not can_patch)

    if not any(map(is_cut, recording.nodes)):
        return None
    parts: list[Recording | Work] = []
    for are_cuts, run in groupby(recording.nodes, is_cut):
        nodes = list(run)
        is_short = len(nodes) < _SHORTEST_GRAPH and all(
            node.kind not in ("foreign", "conditional") for node in nodes
        )
        parts += [node.work for node in nodes] if are_cuts or is_short else [_segment(recording, nodes)]
    return parts


def _segment(whole: Recording, nodes: list[Node]) -> Recording:
    first = nodes[0].index
    renumbered = [
        Node(
            node.index - first,
            node.work,
            tuple(index - first for index in node.after if index >= first),
            node.source,
        )
        for node in nodes
    ]
    name = f"nodes {first} to {nodes[-1].index} of {whole.name}"
    return replace(whole, name=name, nodes=renumbered, turnstiles=())

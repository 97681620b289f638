"""Stretches of other libraries' work in a native capture, of which something is known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from infinirt_core._engine.work import NO_PARAM, WRITE, ByteAccess, Work, symbolic_access
from infinirt_core._graph.control import ForeignWork
from infinirt_core._graph.nodes import Source, source_of
from infinirt_core.plugin.ops import ForeignOp, Step


class ForeignSpan(Protocol):
    """The native nodes of one stream that came after the node `before`, up to the node `last`.

    `before` is zero if the stream had no one last node then.
    """

    before: int
    last: int

    def describe(self, nodes: Mapping[int, Work]) -> Sequence[Work]:
        """Give a work for each of its nodes, in order, from what is known of them so far."""


@dataclass
class DeclaredSpan:
    """What `Stream.declare` was told."""

    accesses: tuple[ByteAccess, ...]
    source: Source
    before: int
    last: int = 0

    def describe(self, nodes: Mapping[int, Work]) -> Sequence[Work]:
        accesses = *self.accesses, in_order(self)
        works = []
        for node, work in nodes.items():
            op, source = ForeignOp(node, work.label), source_of(work) or self.source
            works.append(ForeignWork(op, work.label, "", work.accesses + accesses, source))
        return works


def in_order(span: ForeignSpan) -> ByteAccess:
    """An access that keeps a span's nodes in their order among themselves."""
    return symbolic_access(None, ("span", span.last, id(span)), WRITE, NO_PARAM)


def describe_spans(steps: Mapping[int, Step], works: dict[int, Work], spans: Sequence[ForeignSpan]) -> None:
    """Improve `works`, which has the nodes that are not ours. A span ends early where streams join in it."""
    node_of = {step: node for node, step in steps.items()} if spans else {}
    for span in spans:
        nodes, node = [], span.last
        while node != span.before and node in steps:
            nodes.append(node)
            after = steps[node].after
            node = node_of[after[0]] if len(after) == 1 else 0
        if known := {node: works[node] for node in reversed(nodes) if node in works}:
            works.update(zip(known, span.describe(known), strict=True))

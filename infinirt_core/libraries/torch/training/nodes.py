"""Reads autograd's graph."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.storages import Tensor

Node: TypeAlias = Any


class Edge(NamedTuple):
    """The gradient that a `node` gives at a `place` goes to a `leaf`."""

    node: Node
    place: int
    leaf: Tensor


class Subgraph:
    """Autograd's graph behind some tensors, with `nodes` and `edges` in the order that the engine takes.

    The graph ends at leaves, and at the `borders`, which are tensors that have a history. `reached_from` has
    a bit for each root that leads to a node, or to a leaf by its id.
    """

    def __init__(self, roots: Iterable[Any], borders: Collection[Tensor] = ()) -> None:
        ends = {(each.grad_fn, each.output_nr): each for each in borders}
        self.reached_from: dict[object, int] = {}
        self.leaves: dict[int, Tensor] = {}
        starts: list[Node] = []
        for bit, root in enumerate(roots):
            node, number = (root.grad_fn, root.output_nr) if torch.is_tensor(root) else root[:2]
            if (leaf := root if node is None else _leaf_at(node, number, ends)) is not None:
                self.leaves[id(leaf)] = leaf
            else:
                starts.append(node)
                self.reached_from[node] = self.reached_from.get(node, 0) | 1 << bit
        inputs: dict[Node, list[Node]] = {}
        edges: dict[Node, list[Edge]] = {}
        waiting: Counter[Node] = Counter()
        while starts:
            if (node := starts.pop()) not in inputs:
                inputs[node], edges[node] = [], []
                for place, (earlier, number) in enumerate(node.next_functions):
                    if earlier is not None and (leaf := _leaf_at(earlier, number, ends)) is not None:
                        edges[node].append(Edge(node, place, leaf))
                    elif earlier is not None:
                        inputs[node].append(earlier)
                waiting.update(inputs[node])
                starts += inputs[node]
        self.nodes = self._in_order(inputs, waiting)
        self.edges = [edge for node in self.nodes for edge in edges[node]]
        for node, _, leaf in self.edges:
            self.leaves[id(leaf)] = leaf
            self.reached_from[id(leaf)] = self.reached_from.get(id(leaf), 0) | self.reached_from[node]

    def _in_order(self, inputs: dict[Node, list[Node]], waiting: Counter[Node]) -> list[Node]:
        """Sort the nodes as the engine does, which takes the latest node that has all its gradients."""
        ready = [(-compat.number_of(each), id(each), each) for each in inputs if not waiting[each]]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(node := heapq.heappop(ready)[2])
            for earlier in inputs[node]:
                self.reached_from[earlier] = self.reached_from.get(earlier, 0) | self.reached_from[node]
                waiting[earlier] -= 1
                if not waiting[earlier]:
                    heapq.heappush(ready, (-compat.number_of(earlier), id(earlier), earlier))
        return order

    def groups(self) -> list[int]:
        """Return the roots' bits, joined where they share a node. Each group gets its own derivative."""
        groups: list[int] = []
        for bits in {self.reached_from[each] for each in self.nodes}:
            for other in [each for each in groups if each & bits]:
                groups.remove(other)
                bits |= other
            groups.append(bits)
        return sorted(groups)


def _leaf_at(node: Node, number: int, ends: dict[Any, Tensor]) -> Tensor | None:
    return node.variable if type(node) is compat.AccumulateGrad else ends.get((node, number))


def is_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def has_node_hooks(leaf: Tensor) -> bool:
    """Whether the node that accumulates a leaf's gradient has hooks. A new hook's handle lists them."""
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref()) > 1 or len(before.hooks_dict_ref()) > 1

"""Adds a graph's nodes and edges through a CUDA-like driver. It is compiled, since it runs for each."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.infinirt_core.plugin._launch_config import (
    CLUSTER_DIMENSION,
    COOPERATIVE,
    LaunchAttribute,
)
from cython.cimports.libc.stdlib import free

from infinirt_core.plugin.library import Api
from infinirt_core.plugin.ops import KernelOp, Op, Step

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.backends.cudalike.build import (
        MOST_SLOTS,
        AddKernelNode,
        KernelNodeParams,
        Pointers,
        WordFn,
    )

    from infinirt_core import cython_types as cython
else:
    import cython


class GraphCalls:
    """The calls whose names start with `prefix`. `early_edge` is the eight bytes of a programmatic edge."""

    def __init__(self, api: Api, prefix: str, early_edge: bytes) -> None:
        self.api, self.prefix = api, prefix
        self.early_edge = int.from_bytes(early_edge, "little")
        self.create_fn = self.address("GraphCreate")
        self.add_kernel_fn = self.address("GraphAddKernelNode")
        self.add_edges_fn = self.address("GraphAddDependencies")
        self.add_early_edges_fn = self.address("GraphAddDependencies_v2")

    def address(self, name: str) -> int:
        return self.api.address(self.prefix + name)

    def check(self, status: cython.int, name: str) -> cython.int:
        if status:
            raise self.api.error(status, self.prefix + name)
        return 0

    def create(self) -> int:
        graph: cython.size_t = 0
        answer: cython.size_t = cython.cast(cython.size_t, cython.address(graph))
        self.check(cython.cast(WordFn, self.create_fn)(answer, 0, 0, 0, 0), "GraphCreate")
        return graph

    def add_nodes(
        self, graph: cython.size_t, steps: Sequence[Step], add_other: Callable[[Op], int]
    ) -> dict[Step, int]:
        """Add a node with no edges for each step. `add_other` adds one that is no kernel."""
        add: AddKernelNode = cython.cast(AddKernelNode, self.add_kernel_fn)
        params = cython.declare(KernelNodeParams)
        pointers = cython.declare(Pointers)
        node: cython.size_t = 0
        slot: cython.Py_ssize_t
        nodes: dict[Step, int] = {}
        params.arguments = pointers
        params.extra = cython.NULL
        for step in steps:
            op: Any = step.op
            if type(op) is not KernelOp:
                nodes[step] = add_other(op)
                continue
            arguments: bytes = op.arguments
            params.kernel, params.shared = op.kernel, op.shared
            params.grid[0], params.grid[1], params.grid[2] = op.grid
            params.block[0], params.block[1], params.block[2] = op.block
            for slot in range(min(len(arguments) // 8, MOST_SLOTS)):
                pointers[slot] = cython.cast(cython.p_char, arguments) + 8 * slot
            for slot in cython.cast(bytes, op.wide):
                pointers[slot] = pointers[cython.cast(cython.p_ulonglong, pointers[slot])[0]]
            self.check(
                add(cython.address(node), graph, cython.NULL, 0, cython.address(params)), "GraphAddKernelNode"
            )
            if op.cluster is not None or op.cooperative:
                self.set_attributes(node, op)
            nodes[step] = node
        return nodes

    def set_attributes(self, node: int, op: KernelOp) -> None:
        attributes = {COOPERATIVE: (1,) if op.cooperative else None, CLUSTER_DIMENSION: op.cluster}
        for attribute, value in attributes.items():
            if value is not None:
                padded = array("I", value).tobytes().ljust(cython.sizeof(LaunchAttribute), b"\0")
                self.api.call(f"{self.prefix}GraphKernelNodeSetAttribute", node, attribute, padded)

    def add_edges(self, graph: cython.size_t, nodes: dict[Step, int], entrances: Mapping[int, int]) -> None:
        """Add the steps' edges. One that leads to a key of `entrances` goes to its value."""
        count: cython.size_t = 0
        for step in nodes:
            count += len(step.after)
        # Columns of starts, ends and data. Plain edges fill them from the front, early ones from the back.
        columns: cython.pointer[cython.size_t] = cython.cast(
            cython.pointer[cython.size_t], zeroed(3 * count, 8)
        )
        plain: cython.size_t = 0
        early: cython.size_t = count
        try:
            for step, node in nodes.items():
                end: cython.size_t = entrances.get(node, node) if entrances else node
                is_early: cython.bint = step.early
                for earlier in step.after:
                    place: cython.size_t = early - 1 if is_early else plain
                    early, plain = early - is_early, plain + (not is_early)
                    columns[place], columns[count + place] = nodes[earlier], end
                    columns[2 * count + place] = self.early_edge
            starts: cython.size_t = cython.cast(cython.size_t, columns)
            status: cython.int = 0
            if plain:
                status = cython.cast(WordFn, self.add_edges_fn)(graph, starts, starts + 8 * count, plain, 0)
            if early < count and not status:
                starts += 8 * early
                add: WordFn = cython.cast(WordFn, self.add_early_edges_fn)
                status = add(graph, starts, starts + 8 * count, starts + 16 * count, count - early)
            self.check(status, "GraphAddDependencies")
        finally:
            free(columns)

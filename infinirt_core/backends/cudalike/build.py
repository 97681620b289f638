"""Adds a graph's nodes and edges through a CUDA-like library. It is compiled, since it runs for each."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, byref
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.infinirt_core.plugin._launch_config import (
    CLUSTER_DIMENSION,
    COOPERATIVE,
    LaunchAttribute,
)
from cython.cimports.libc.stdlib import free

from infinirt_core.backends.cudalike.library import NodeLayouts
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.library import Api
from infinirt_core.plugin.ops import CopyOp, FillOp, HostOp, KernelOp, Op, Step

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.backends.cudalike.build import MOST_SLOTS, Pointers, WordFn

    from infinirt_core import cython_types as cython
else:
    import cython


class GraphCalls:
    """A library's calls that build graphs, whose names are `prefix` and CUDA's.

    Kernel nodes and edges go through `kernel_api`, the library that loads modules, which may be `api` itself.
    `early_edge` is the eight bytes of a programmatic edge, which only a plugin with `early_launch` needs.
    A call that the library refuses raises its error. The caller owns each graph, and destroys it then.
    """

    def __init__(
        self, api: Api, kernel_api: Api, layouts: NodeLayouts, prefix: str = "", early_edge: bytes = b""
    ) -> None:
        self.api, self.kernel_api, self.layouts, self.prefix = api, kernel_api, layouts, prefix
        self.early_edge = int.from_bytes(early_edge, "little")
        self.create_fn = api.address(prefix + "GraphCreate")
        self.add_kernel_fn = kernel_api.address(prefix + "GraphAddKernelNode")
        self.add_edges_fn = kernel_api.address(prefix + "GraphAddDependencies")
        self.add_early_edges_fn = kernel_api.address(prefix + "GraphAddDependencies_v2")
        fields: Any = layouts.kernel
        self.func_offset, self.arguments_offset = fields.func.offset, fields.kernelParams.offset
        self.grid_offset, self.block_offset = fields.gridDim.offset, fields.blockDim.offset
        self.shared_offset = fields.sharedMemBytes.offset

    def check(self, api: Any, status: cython.int, name: str) -> cython.int:
        if status:
            raise api.error(status, api.symbol(self.prefix + name))
        return 0

    def create(self) -> int:
        """Return a new, empty graph."""
        graph: cython.size_t = 0
        answer: cython.size_t = cython.cast(cython.size_t, cython.address(graph))
        self.check(self.api, cython.cast(WordFn, self.create_fn)(answer, 0, 0, 0, 0), "GraphCreate")
        return graph

    def add_nodes(
        self, graph: cython.size_t, steps: Sequence[Step], add_other: Callable[[Op], int]
    ) -> dict[Step, int]:
        """Add a node with no edges for each step, and return them. `add_other` adds one that is no kernel."""
        add: WordFn = cython.cast(WordFn, self.add_kernel_fn)
        record = self.layouts.kernel()
        params: cython.size_t = addressof(record)
        grid: cython.p_uint = cython.cast(cython.p_uint, params + self.grid_offset)
        block: cython.p_uint = cython.cast(cython.p_uint, params + self.block_offset)
        pointers = cython.declare(Pointers)
        cython.cast(cython.pp_void, params + self.arguments_offset)[0] = pointers
        node: cython.size_t = 0
        answer: cython.size_t = cython.cast(cython.size_t, cython.address(node))
        slot: cython.Py_ssize_t
        nodes: dict[Step, int] = {}
        for step in steps:
            op: Any = step.op
            if type(op) is not KernelOp:
                nodes[step] = add_other(op)
                continue
            arguments: bytes = op.arguments
            cython.cast(cython.p_ulonglong, params + self.func_offset)[0] = op.kernel
            cython.cast(cython.p_uint, params + self.shared_offset)[0] = op.shared
            grid[0], grid[1], grid[2] = op.grid
            block[0], block[1], block[2] = op.block
            for slot in range(min(len(arguments) // 8, MOST_SLOTS)):
                pointers[slot] = cython.cast(cython.p_char, arguments) + 8 * slot
            for slot in cython.cast(bytes, op.wide):
                pointers[slot] = pointers[cython.cast(cython.p_ulonglong, pointers[slot])[0]]
            self.check(self.kernel_api, add(answer, graph, 0, 0, params), "GraphAddKernelNode")
            if op.cluster is not None or op.cooperative:
                self._set_attributes(node, op)
            nodes[step] = node
        return nodes

    def add_other(self, graph: int, op: Op, context: int = 0) -> int:
        """Add a fill, a host call or a copy with no edges, and return its node.

        A driver's fill takes `context`, which a runtime ignores. Only a runtime has the call for a copy.
        """
        params: tuple[object, ...]
        if isinstance(op, FillOp):
            fill = self.layouts.fill(dst=op.dst, value=op.byte, elementSize=1, width=op.nbytes, height=1)
            call, params = "GraphAddMemsetNode", (byref(fill), context)
        elif isinstance(op, HostOp):
            host = self.layouts.host(fn=op.function, userData=op.argument)
            call, params = "GraphAddHostNode", (byref(host),)
        elif isinstance(op, CopyOp):
            call, params = "GraphAddMemcpyNode1D", (op.dst, op.src, op.nbytes, op.direction)
        else:
            raise UnsupportedError(f"its graphs cannot be built with a {op.kind} node")
        return self.api.get(self.prefix + call, graph, None, 0, *params)

    def _set_attributes(self, node: int, op: KernelOp) -> None:
        attributes = {COOPERATIVE: (1,) if op.cooperative else None, CLUSTER_DIMENSION: op.cluster}
        for attribute, value in attributes.items():
            if value is not None:
                padded = array("I", value).tobytes().ljust(cython.sizeof(LaunchAttribute), b"\0")
                self.kernel_api.call(f"{self.prefix}GraphKernelNodeSetAttribute", node, attribute, padded)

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
            self.check(self.kernel_api, status, "GraphAddDependencies")
        finally:
            free(columns)

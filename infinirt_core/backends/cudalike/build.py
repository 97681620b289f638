"""The loop that adds a graph's nodes through a CUDA-like driver, compiled because it runs for each node."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free

from infinirt_core.plugin.library import Api
from infinirt_core.plugin.ops import KernelOp, Op, Step

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.backends.cudalike.build import AddKernelNode, KernelNodeParams

    from infinirt_core import cython_types as cython
else:
    import cython

# The most bytes of arguments that any CUDA kernel takes, in slots.
MOST_SLOTS = cython.declare(cython.Py_ssize_t, 4096)


def add_nodes(
    api: Api,
    add_kernel_node: str,
    graph: cython.size_t,
    steps: Sequence[Step],
    add_other: Callable[[Op], int],
) -> dict[Step, int]:
    """Add a node with no edges for each step. `add_kernel_node` names the driver's call for a kernel."""
    add: AddKernelNode = cython.cast(AddKernelNode, cython.cast(cython.size_t, api.address(add_kernel_node)))
    params = cython.declare(KernelNodeParams)
    node: cython.size_t = 0
    slot: cython.Py_ssize_t
    nodes: dict[Step, int] = {}
    params.extra = cython.NULL
    params.arguments = cython.cast(cython.pp_void, zeroed(MOST_SLOTS, cython.sizeof(cython.p_void)))
    try:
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
                params.arguments[slot] = cython.cast(cython.p_char, arguments) + 8 * slot
            if status := add(cython.address(node), graph, cython.NULL, 0, cython.address(params)):
                raise api.error(status, add_kernel_node)
            nodes[step] = node
    finally:
        free(params.arguments)
    return nodes


def edge_columns(
    steps: Sequence[Step], nodes: dict[Step, int], entrances: Mapping[int, int], early: cython.bint
) -> tuple[bytes, bytes]:
    """The starts and the ends of the edges to early steps, or to the others, as two C arrays of nodes.

    An edge to a key of `entrances` goes to its value.
    """
    starts, ends = [], []
    for step in steps:
        if cython.cast(cython.bint, step.early) == early:
            end = entrances.get(nodes[step], nodes[step]) if entrances else nodes[step]
            for earlier in step.after:
                starts.append(nodes[earlier])
                ends.append(end)
    return array("Q", starts).tobytes(), array("Q", ends).tobytes()

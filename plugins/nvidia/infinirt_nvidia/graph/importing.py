"""Copies another library's graph."""

from __future__ import annotations

from typing import Any

from infinirt_core.plugin import NativeGraph
from infinirt_core.plugin.errors import ArgumentTypeError, UnsupportedError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.graph.read import node_type, nodes_of

_CAN_BE_DISABLED = {
    abi.CU_GRAPH_NODE_TYPE_KERNEL,
    abi.CU_GRAPH_NODE_TYPE_MEMCPY,
    abi.CU_GRAPH_NODE_TYPE_MEMSET,
}
_DO_NO_WORK = {
    abi.CU_GRAPH_NODE_TYPE_EMPTY,
    abi.CU_GRAPH_NODE_TYPE_WAIT_EVENT,
    abi.CU_GRAPH_NODE_TYPE_EVENT_RECORD,
}


def clone(device: Gpu, foreign: Any) -> int:
    graph = foreign.handle if isinstance(foreign, NativeGraph) else _raw_graph(foreign)
    try:
        return device.cuda.get("cuGraphClone", graph)
    except UnsupportedError as error:
        raise UnsupportedError(
            "CUDA cannot copy a graph that allocates memory or has conditional nodes", code=error.code
        ) from error


def mute(gpu: Gpu, graph: int, executable: int) -> None:
    kinds = {node: node_type(gpu.cuda, node) for node in nodes_of(gpu.cuda, graph)}
    if not set(kinds.values()) <= _CAN_BE_DISABLED | _DO_NO_WORK:
        raise UnsupportedError(
            "the graph has host, nested or conditional nodes, or allocates memory, so only running it would "
            "show if it draws random numbers"
        )
    for node, kind in kinds.items():
        if kind in _CAN_BE_DISABLED:
            gpu.cuda.call("cuGraphNodeSetEnabled", executable, node, 0)


def _raw_graph(foreign: Any) -> int:
    """Go by type, since the driver would crash on a handle of another kind."""
    library, name = type(foreign).__module__.partition(".")[0], type(foreign).__name__
    if (library, name) == ("cupy", "Graph"):
        return int(foreign.graph)
    if (library, name) == ("cuda", "CUgraph"):
        return int(foreign)
    if library == "cuda" and name in ("GraphBuilder", "GraphDefinition"):
        return int(getattr(foreign, "graph_definition", foreign).handle)
    raise ArgumentTypeError(
        "expected a torch.cuda.CUDAGraph, a cupy.cuda.Graph, cuda.core's GraphBuilder or GraphDefinition, "
        f"or a CUgraph, not {name}"
    )

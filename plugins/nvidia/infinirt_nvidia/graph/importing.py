"""Copies another library's graph."""

from __future__ import annotations

from typing import Any

from infinirt_core.plugin.errors import ArgumentTypeError, UnsupportedError
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.graph.pytorch import checked_graph


def clone(device: Gpu, foreign: Any) -> int:
    graph = checked_graph(device, foreign) if hasattr(foreign, "raw_cuda_graph") else _raw_graph(foreign)
    try:
        return device.cuda.get("cuGraphClone", graph)
    except UnsupportedError as error:
        raise UnsupportedError(
            "CUDA cannot copy a graph that allocates memory or has conditional nodes", code=error.code
        ) from error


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

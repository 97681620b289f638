"""Hooks for graphs that hold other libraries' work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from infinirt_core.plugin import Step, hookimpl
from infinirt_core.plugin.errors import ArgumentTypeError, UnsupportedError
from infinirt_nvidia.driver import Gpu


@hookimpl
def graph_read(device: Gpu, graph: int) -> Mapping[int, Step]:
    from infinirt_nvidia.reading import read

    return read(device, graph)


@hookimpl
def graph_import(device: Gpu, foreign: Any) -> int:
    if hasattr(foreign, "raw_cuda_graph"):
        from infinirt_nvidia.pytorch import checked_graph

        graph = checked_graph(device, foreign)
    else:
        graph = _raw_graph(foreign)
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

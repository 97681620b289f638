"""Checks that a PyTorch graph replays rightly without PyTorch."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from infinirt_core.plugin.errors import ArgumentError, UnsupportedError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.graph.read import node_type, nodes_of

_MOVES = {abi.CU_GRAPH_NODE_TYPE_MEMCPY, abi.CU_GRAPH_NODE_TYPE_MEMSET}
_CAN_BE_DISABLED = {abi.CU_GRAPH_NODE_TYPE_KERNEL, *_MOVES}
_DO_NO_WORK = {
    abi.CU_GRAPH_NODE_TYPE_EMPTY,
    abi.CU_GRAPH_NODE_TYPE_WAIT_EVENT,
    abi.CU_GRAPH_NODE_TYPE_EVENT_RECORD,
}


def checked_graph(gpu: Gpu, foreign: Any) -> int:
    """Return the raw graph, unless PyTorch does work of its own before each replay."""
    try:
        graph = int(foreign.raw_cuda_graph())
    except RuntimeError as error:
        raise ArgumentError(f"capture it into torch.cuda.CUDAGraph(keep_graph=True): {error}") from error
    kinds = {node: node_type(gpu.cuda, node) for node in nodes_of(gpu.cuda, graph)}
    if set(kinds.values()) <= {*_MOVES, abi.CU_GRAPH_NODE_TYPE_EMPTY}:
        return graph
    if not set(kinds.values()) <= _CAN_BE_DISABLED | _DO_NO_WORK:
        raise UnsupportedError(
            "the graph has host or nested nodes, so only running it would show if it draws random numbers"
        )
    try:
        executable = foreign.raw_cuda_graph_exec()
    except RuntimeError:
        foreign.instantiate()
        executable = foreign.raw_cuda_graph_exec()
    # PyTorch does not say whether a graph draws random numbers. So replay it with every node turned
    # off, and watch for the tensor operations that hand the generator's state to the device.
    working = [node for node, kind in kinds.items() if kind in _CAN_BE_DISABLED]
    try:
        for node in working:
            gpu.cuda.call("cuGraphNodeSetEnabled", executable, node, 0)
        with _refusing_tensor_operations():
            foreign.replay()
    finally:
        for node in working:
            gpu.cuda.call("cuGraphNodeSetEnabled", executable, node, 1)
    return graph


def _refusing_tensor_operations() -> Any:
    def refuse(*arguments: object, **options: object) -> None:
        raise UnsupportedError(
            "the graph draws random numbers, and only PyTorch's own replay advances its generator"
        )

    base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    return type("Refusal", (base,), {"__torch_dispatch__": refuse})()

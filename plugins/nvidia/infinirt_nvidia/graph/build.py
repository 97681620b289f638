"""Builds a CUDA graph from steps."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import c_uint, c_void_p
from functools import cache

from infinirt_core.backends.cudalike import GraphCalls, NodeLayouts, layout
from infinirt_core.plugin import (
    ConditionalOp,
    CopyOp,
    EventOp,
    ForeignOp,
    KernelOp,
    MemcpyKind,
    NodePatch,
    Op,
    Step,
)
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Cuda, Gpu
from infinirt_nvidia.graph.read import EARLY_EDGE, KERNEL, edges_of, node_type, nodes_of
from infinirt_nvidia.services import service_kernel

# The plain `cuGraphAddKernelNode` takes the first version of its parameters, on every driver.
NODE_LAYOUTS = NodeLayouts(
    layout(
        func=c_void_p,
        gridDim=c_uint * 3,
        blockDim=c_uint * 3,
        sharedMemBytes=c_uint,
        kernelParams=c_void_p,
        extra=c_void_p,
    ),
    abi.CUDA_MEMSET_NODE_PARAMS,
    abi.CUDA_HOST_NODE_PARAMS,
)
# The patchable nodes of each graph, and their launches, from `build` until `patches`.
_patchable: dict[int, list[tuple[int, KernelOp]]] = {}


@cache
def graph_calls(cuda: Cuda) -> GraphCalls:
    return GraphCalls(cuda, cuda, NODE_LAYOUTS, "cu", EARLY_EDGE.to_bytes(8, "little"))


def build(gpu: Gpu, steps: Sequence[Step], origin: int) -> int:
    cuda = gpu.cuda
    foreign = [step.op.node for step in steps if isinstance(step.op, ForeignOp)] if origin else []
    if len(steps) == 1 and foreign and _can_copy_alone(cuda, foreign[0]):
        return _graph_of_kernel(cuda, foreign[0])
    # Cloning is the one way to carry over all that another library set on its nodes.
    graph = cuda.get("cuGraphClone", origin) if foreign else graph_calls(cuda).create()
    try:
        nodes = _Builder(gpu, graph, foreign).add_steps(steps)
    except BaseException:
        cuda.call("cuGraphDestroy", graph)
        raise
    if found := [
        (nodes[step], step.op) for step in steps if step.patchable and isinstance(step.op, KernelOp)
    ]:
        _patchable[graph] = found
    else:
        _patchable.pop(graph, None)  # An earlier graph at this address may have failed to instantiate.
    return graph


def _can_copy_alone(cuda: Cuda, node: int) -> bool:
    return cuda.has("cuGraphAddKernelNode_v2") and node_type(cuda, node) == KERNEL


def _graph_of_kernel(cuda: Cuda, node: int) -> int:
    """A stepped replay runs each node alone, and to clone the whole graph for each would be quadratic."""
    graph, params = graph_calls(cuda).create(), abi.CUDA_KERNEL_NODE_PARAMS()
    try:
        cuda.call("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(params))
        copy = cuda.get("cuGraphAddKernelNode_v2", graph, None, 0, ctypes.byref(params))
        cuda.call("cuGraphKernelNodeCopyAttributes", copy, node)
    except BaseException:
        cuda.call("cuGraphDestroy", graph)
        raise
    return graph


def patches(gpu: Gpu, graph: int, executable: int) -> list[NodePatch]:
    setter, made = gpu.cuda.address("cuGraphExecKernelNodeSetParams"), []
    enable = gpu.cuda.address("cuGraphNodeSetEnabled")
    for node, op in _patchable.pop(graph, ()):
        slots = ctypes.create_string_buffer(op.arguments)
        start = ctypes.addressof(slots)
        pointers = array("Q", [start + offset for offset in op.offsets()])
        params = abi.CUDA_KERNEL_NODE_PARAMS(
            op.kernel, *op.grid, *op.block, op.shared, pointers.buffer_info()[0]
        )
        address = ctypes.addressof(params)
        grid = address + abi.CUDA_KERNEL_NODE_PARAMS.gridDimX.offset
        made.append(
            NodePatch(start, setter, (executable, node, address), (slots, pointers, params), grid, enable)
        )
    return made


class _Builder:
    def __init__(self, gpu: Gpu, graph: int, foreign: Sequence[int] = ()) -> None:
        self._gpu = gpu
        self._graph = graph
        # The pairs of foreign nodes that had a programmatic edge.
        self._early: set[tuple[int, int]] = set()
        if foreign:
            self._kept = {node: gpu.cuda.get("cuGraphNodeFindInClone", node, graph) for node in foreign}
            self._strip()
        # A conditional is two nodes. This gives the first, which tests the flag, for the second.
        self._entrances: dict[int, int] = {}

    def add_steps(self, steps: Sequence[Step]) -> dict[Step, int]:
        calls = graph_calls(self._gpu.cuda)
        nodes = calls.add_nodes(self._graph, steps, self._add_other)
        for step in steps if self._early else ():
            # Elsewhere such a kernel gets a plain edge, which is always safe.
            step.early |= len(step.after) == 1 and (nodes[step.after[0]], nodes[step]) in self._early
        for step in steps:
            if step.early and isinstance(step.after[0].op, ForeignOp):
                step.early = node_type(self._gpu.cuda, nodes[step.after[0]]) == KERNEL
        calls.add_edges(self._graph, nodes, self._entrances)
        return nodes

    def _add_other(self, op: Op) -> int:
        if isinstance(op, CopyOp):
            return self._node("cuGraphAddMemcpyNode", ctypes.byref(_copy_params(op)), self._gpu.context)
        if isinstance(op, EventOp):
            return self._node("cuGraphAddEventRecordNode", op.event)
        if isinstance(op, ConditionalOp):
            return self._conditional(op)
        if isinstance(op, ForeignOp):
            return self._kept[op.node]
        return graph_calls(self._gpu.cuda).add_other(self._graph, op, self._gpu.context)

    def _conditional(self, op: ConditionalOp) -> int:
        gpu = self._gpu
        handle = gpu.cuda.get("cuGraphConditionalHandleCreate", self._graph, gpu.context, 0, 0)
        arguments = array("Q", [handle, op.flag, op.nbytes]).tobytes()
        test = KernelOp(service_kernel(gpu, "test_flag", "condition.ptx"), (1, 1, 1), (1, 1, 1), 0, arguments)
        # A CUgraphNodeParams is 256 bytes. It starts with the node's type, whose parameters are at 16.
        record = (ctypes.c_int * 64)(abi.CU_GRAPH_NODE_TYPE_CONDITIONAL)
        params = abi.CUDA_CONDITIONAL_NODE_PARAMS.from_buffer(record, 16)
        params.type = abi.CU_GRAPH_COND_TYPE_WHILE if op.loops else abi.CU_GRAPH_COND_TYPE_IF
        params.handle, params.size, params.ctx = handle, 1, gpu.context
        node = self._node("cuGraphAddNode", record)
        (self._entrances[node],) = self.add_steps([Step(test)]).values()
        gpu.cuda.call("cuGraphAddDependencies", self._graph, *_columns([self._entrances[node]], [node]), 1)
        followed = {earlier for step in op.body for earlier in step.after}
        again = [Step(test, [step for step in op.body if step not in followed])] if op.loops else []
        _Builder(gpu, params.phGraph_out[0]).add_steps([*op.body, *again])
        return node

    def _node(self, adder: str, *params: object) -> int:
        return self._gpu.cuda.get(adder, self._graph, None, 0, *params)

    def _strip(self) -> None:
        """Leave in the clone only the foreign nodes, with no edges."""
        cuda = self._gpu.cuda
        edges, kept = edges_of(cuda, self._graph), set(self._kept.values())
        self._early = {pair for pair, data in edges.items() if data and kept.issuperset(pair)}
        ends = _columns(*zip(*edges, strict=True)) if edges else ()
        if any(edges.values()):
            data = array("Q", edges.values()).tobytes()
            cuda.call("cuGraphRemoveDependencies_v2", self._graph, *ends, data, len(edges))
        elif edges:
            cuda.call("cuGraphRemoveDependencies", self._graph, *ends, len(edges))
        for node in nodes_of(cuda, self._graph):
            if node not in kept:
                cuda.call("cuGraphDestroyNode", node)


def _columns(starts: Sequence[int], ends: Sequence[int]) -> tuple[bytes, bytes]:
    return array("Q", starts).tobytes(), array("Q", ends).tobytes()


def _copy_params(op: CopyOp) -> abi.CUDA_MEMCPY3D:
    params = abi.CUDA_MEMCPY3D()
    params.WidthInBytes, params.Height, params.Depth = op.nbytes, 1, 1
    if op.direction is MemcpyKind.HOST_TO_DEVICE:
        params.srcMemoryType, params.srcHost = abi.CU_MEMORYTYPE_HOST, op.src
    else:
        params.srcMemoryType, params.srcDevice = abi.CU_MEMORYTYPE_DEVICE, op.src
    if op.direction is MemcpyKind.DEVICE_TO_HOST:
        params.dstMemoryType, params.dstHost = abi.CU_MEMORYTYPE_HOST, op.dst
    else:
        params.dstMemoryType, params.dstDevice = abi.CU_MEMORYTYPE_DEVICE, op.dst
    return params

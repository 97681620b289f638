"""Builds a CUDA graph from steps."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from cuda.bindings import driver as types

from infinirt_core.plugin import SLOT_BYTES, CopyOp, FillOp, ForeignOp, HostOp, KernelOp, MemcpyKind, Op, Step
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.reading import EDGE_BYTES, edges_of, nodes_of

_MAX_SLOTS = 256
_HOST, _DEVICE = types.CUmemorytype.CU_MEMORYTYPE_HOST, types.CUmemorytype.CU_MEMORYTYPE_DEVICE


def build(gpu: Gpu, steps: Sequence[Step], origin: int) -> int:
    cuda = gpu.cuda
    foreign = [step.op.node for step in steps if isinstance(step.op, ForeignOp)]
    # Cloning is the one way to carry over all that another library set on its nodes.
    graph = cuda.get("cuGraphClone", origin) if foreign else cuda.get("cuGraphCreate", 0)
    try:
        builder = _Builder(gpu, graph, foreign)
        nodes = {step: builder.add(step.op) for step in steps}
        for early in (False, True):
            pairs = [
                (nodes[first], nodes[step]) for step in steps if step.early == early for first in step.after
            ]
            if pairs:
                builder.connect(pairs, early)
    except BaseException:
        cuda.call("cuGraphDestroy", graph)
        raise
    return graph


def _columns(pairs: Sequence[tuple[int, int]]) -> list[ctypes.Array[ctypes.c_uint64]]:
    return [(ctypes.c_uint64 * len(pairs))(*column) for column in zip(*pairs, strict=True)]


class _Builder:
    def __init__(self, gpu: Gpu, graph: int, foreign: list[int]) -> None:
        self._gpu = gpu
        self._graph = graph
        self._kept = {node: gpu.cuda.get("cuGraphNodeFindInClone", node, graph) for node in foreign}
        if foreign:
            self._strip()
        self._slots = ctypes.create_string_buffer(_MAX_SLOTS * SLOT_BYTES + 1)
        start = ctypes.addressof(self._slots)
        self._pointers = (ctypes.c_uint64 * _MAX_SLOTS)(
            *range(start, start + _MAX_SLOTS * SLOT_BYTES, SLOT_BYTES)
        )
        self._kernel = types.CUDA_KERNEL_NODE_PARAMS()
        self._kernel.kernelParams = ctypes.addressof(self._pointers)

    def add(self, op: Op) -> int:
        if isinstance(op, KernelOp):
            params = self._kernel
            params.func = op.kernel
            params.gridDimX, params.gridDimY, params.gridDimZ = op.grid
            params.blockDimX, params.blockDimY, params.blockDimZ = op.block
            params.sharedMemBytes = op.shared
            self._slots.raw = op.arguments
            return self._node("cuGraphAddKernelNode", params.getPtr())
        if isinstance(op, CopyOp):
            params = _copy_params(op)
            return self._node("cuGraphAddMemcpyNode", params.getPtr(), self._gpu.context)
        if isinstance(op, FillOp):
            params = types.CUDA_MEMSET_NODE_PARAMS()
            params.dst, params.value, params.width = op.dst, op.byte, op.nbytes
            params.elementSize = params.height = 1
            return self._node("cuGraphAddMemsetNode", params.getPtr(), self._gpu.context)
        if isinstance(op, HostOp):
            params = types.CUDA_HOST_NODE_PARAMS()
            params.fn, params.userData = op.function, op.argument
            return self._node("cuGraphAddHostNode", params.getPtr())
        return self._kept[op.node]

    def connect(self, pairs: Sequence[tuple[int, int]], early: bool) -> None:
        if not early:
            self._gpu.cuda.call("cuGraphAddDependencies", self._graph, *_columns(pairs), len(pairs))
            return
        edge = types.CUgraphEdgeData()
        edge.from_port = types.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = types.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        data = ctypes.string_at(edge.getPtr(), EDGE_BYTES) * len(pairs)
        self._gpu.cuda.call("cuGraphAddDependencies_v2", self._graph, *_columns(pairs), data, len(pairs))

    def _node(self, adder: str, *params: int) -> int:
        return self._gpu.cuda.get(adder, self._graph, None, 0, *params)

    def _strip(self) -> None:
        """Leave in the clone only the foreign nodes, with no edges."""
        cuda = self._gpu.cuda
        if pairs := edges_of(cuda, self._graph):
            cuda.call("cuGraphRemoveDependencies", self._graph, *_columns(pairs), len(pairs))
        kept = set(self._kept.values())
        for node in nodes_of(cuda, self._graph):
            if node not in kept:
                cuda.call("cuGraphDestroyNode", node)


def _copy_params(op: CopyOp) -> types.CUDA_MEMCPY3D:
    params = types.CUDA_MEMCPY3D()
    params.WidthInBytes, params.Height, params.Depth = op.nbytes, 1, 1
    if op.direction is MemcpyKind.HOST_TO_DEVICE:
        params.srcMemoryType, params.srcHost = _HOST, op.src
    else:
        params.srcMemoryType, params.srcDevice = _DEVICE, op.src
    if op.direction is MemcpyKind.DEVICE_TO_HOST:
        params.dstMemoryType, params.dstHost = _HOST, op.dst
    else:
        params.dstMemoryType, params.dstDevice = _DEVICE, op.dst
    return params

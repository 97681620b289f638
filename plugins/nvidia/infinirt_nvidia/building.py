"""Builds a CUDA graph from steps."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence

from cuda.bindings import driver as types

from infinirt_core.plugin import (
    SLOT_BYTES,
    ConditionalOp,
    CopyOp,
    FillOp,
    ForeignOp,
    HostOp,
    KernelOp,
    MemcpyKind,
    Op,
    Step,
)
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.modules import service_kernel
from infinirt_nvidia.reading import EDGE_BYTES, edges_of, nodes_of

_HOST, _DEVICE = types.CUmemorytype.CU_MEMORYTYPE_HOST, types.CUmemorytype.CU_MEMORYTYPE_DEVICE


def build(gpu: Gpu, steps: Sequence[Step], origin: int) -> int:
    cuda = gpu.cuda
    foreign = [step.op.node for step in steps if isinstance(step.op, ForeignOp)]
    # Cloning is the one way to carry over all that another library set on its nodes.
    graph = cuda.get("cuGraphClone", origin) if foreign else cuda.get("cuGraphCreate", 0)
    try:
        nodes = _Builder(gpu, graph, foreign).add_steps(steps)
    except BaseException:
        cuda.call("cuGraphDestroy", graph)
        raise
    gpu.patchable[graph] = [
        (nodes[step], step.op) for step in steps if step.patchable and isinstance(step.op, KernelOp)
    ]
    return graph


class KernelParams:
    """A kernel node's parameters, and the argument slots that they point to."""

    def __init__(self, op: KernelOp) -> None:
        self.slots = ctypes.create_string_buffer(op.arguments)
        self.slots_address = start = ctypes.addressof(self.slots)
        self._pointers = array("Q", range(start, start + len(op.arguments) + 1, SLOT_BYTES))
        self._params = params = types.CUDA_KERNEL_NODE_PARAMS()
        params.kernelParams = self._pointers.buffer_info()[0]
        params.func = op.kernel
        params.gridDimX, params.gridDimY, params.gridDimZ = op.grid
        params.blockDimX, params.blockDimY, params.blockDimZ = op.block
        params.sharedMemBytes = op.shared
        self.address: int = params.getPtr()
        self.pointer = ctypes.c_void_p(self.address)


class _Builder:
    def __init__(self, gpu: Gpu, graph: int, foreign: Sequence[int] = ()) -> None:
        self._gpu = gpu
        self._graph = graph
        self._kept = {node: gpu.cuda.get("cuGraphNodeFindInClone", node, graph) for node in foreign}
        if foreign:
            self._strip()
        self._kernels: dict[object, KernelParams] = {}
        # Arguments that are ctypes objects already make the call twice as fast.
        self._add_kernel_node = ctypes.PYFUNCTYPE(ctypes.c_int)(gpu.cuda.address("cuGraphAddKernelNode"))
        self._new_node = ctypes.c_uint64()
        self._where = ctypes.byref(self._new_node), ctypes.c_void_p(graph), None, None
        # A conditional is two nodes. This gives the first, which tests the flag, for the second.
        self._entrances: dict[int, int] = {}

    def add_steps(self, steps: Sequence[Step]) -> dict[Step, int]:
        nodes = dict(zip(steps, map(self._add, [step.op for step in steps]), strict=True))
        for early in (False, True):
            chosen = [step for step in steps if step.early == early]
            earlier = [nodes[first] for step in chosen for first in step.after]
            later = [nodes[step] for step in chosen for _ in step.after]
            self._connect(
                earlier,
                [self._entrances.get(node, node) for node in later] if self._entrances else later,
                early,
            )
        return nodes

    def _add(self, op: Op) -> int:
        if isinstance(op, KernelOp):
            key = op.kernel, op.grid, op.block, op.shared
            kernel = self._kernels.get(key) or self._kernels.setdefault(key, KernelParams(op))
            kernel.slots.raw = op.arguments
            if status := self._add_kernel_node(*self._where, kernel.pointer):
                raise self._gpu.cuda.error(status, "cuGraphAddKernelNode")
            return self._new_node.value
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
        return self._conditional(op) if isinstance(op, ConditionalOp) else self._kept[op.node]

    def _conditional(self, op: ConditionalOp) -> int:
        gpu, kinds = self._gpu, types.CUgraphConditionalNodeType
        handle = gpu.cuda.get("cuGraphConditionalHandleCreate", self._graph, gpu.context, 0, 0)
        arguments = array("Q", [handle, op.flag, op.nbytes]).tobytes()
        test = KernelOp(service_kernel(gpu, "test_flag", "condition.ptx"), (1, 1, 1), (1, 1, 1), 0, arguments)
        params = types.CUgraphNodeParams()
        params.type = types.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if op.loops else kinds.CU_GRAPH_COND_TYPE_IF
        params.conditional.handle, params.conditional.size, params.conditional.ctx = handle, 1, gpu.context
        node = self._node("cuGraphAddNode", params.getPtr())
        self._entrances[node] = self._add(test)
        self._connect([self._entrances[node]], [node], early=False)
        followed = {earlier for step in op.body for earlier in step.after}
        again = [Step(test, [step for step in op.body if step not in followed])] * op.loops
        _Builder(gpu, int(params.conditional.phGraph_out[0])).add_steps([*op.body, *again])
        return node

    def _connect(self, earlier: list[int], later: list[int], early: bool) -> None:
        if not earlier:
            return
        if not early:
            self._gpu.cuda.call("cuGraphAddDependencies", self._graph, *_columns(earlier, later), len(later))
            return
        edge = types.CUgraphEdgeData()
        edge.from_port = types.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = types.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        data = ctypes.string_at(edge.getPtr(), EDGE_BYTES) * len(later)
        self._gpu.cuda.call(
            "cuGraphAddDependencies_v2", self._graph, *_columns(earlier, later), data, len(later)
        )

    def _node(self, adder: str, *params: int) -> int:
        return self._gpu.cuda.get(adder, self._graph, None, 0, *params)

    def _strip(self) -> None:
        """Leave in the clone only the foreign nodes, with no edges."""
        cuda = self._gpu.cuda
        if pairs := edges_of(cuda, self._graph):
            cuda.call(
                "cuGraphRemoveDependencies", self._graph, *_columns(*zip(*pairs, strict=True)), len(pairs)
            )
        kept = set(self._kept.values())
        for node in nodes_of(cuda, self._graph):
            if node not in kept:
                cuda.call("cuGraphDestroyNode", node)


def _columns(*columns: Sequence[int]) -> list[bytes]:
    return [array("Q", column).tobytes() for column in columns]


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

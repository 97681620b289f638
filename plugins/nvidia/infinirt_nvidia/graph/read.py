"""Describes the nodes of a CUDA graph as steps."""

from __future__ import annotations

import ctypes
import heapq
import sys
from itertools import takewhile
from typing import Any

from infinirt_core.plugin import SLOT_BYTES, CopyOp, FillOp, ForeignOp, MemcpyKind, Op, Step
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Cuda, Gpu

KERNEL, MEMCPY, MEMSET = (
    abi.CU_GRAPH_NODE_TYPE_KERNEL,
    abi.CU_GRAPH_NODE_TYPE_MEMCPY,
    abi.CU_GRAPH_NODE_TYPE_MEMSET,
)
# With this edge the later kernel starts early, and waits by itself for the earlier one to end.
EARLY_EDGE = int.from_bytes(
    abi.CUgraphEdgeData(
        abi.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, abi.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    ),
    "little",
)
_UNCLONABLE = {
    abi.CU_GRAPH_NODE_TYPE_MEM_ALLOC: "allocates memory",
    abi.CU_GRAPH_NODE_TYPE_MEM_FREE: "frees memory",
    abi.CU_GRAPH_NODE_TYPE_CONDITIONAL: "has a conditional node",
}
# All of the host's memory. A slice of it costs a quarter of `string_at`.
_HOST: Any = (ctypes.c_char * sys.maxsize).from_address(0)
_LINEAR = (abi.CU_MEMORYTYPE_DEVICE, abi.CU_MEMORYTYPE_UNIFIED)
_ATTRIBUTES = (
    abi.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    abi.CU_POINTER_ATTRIBUTE_IS_MANAGED,
    abi.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
)


def nodes_of(cuda: Cuda, graph: int) -> list[int]:
    count = ctypes.c_size_t(cuda.get_last("cuGraphGetNodes", graph, None))
    nodes = (ctypes.c_uint64 * count.value)()
    if count.value:
        cuda.call("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
    return list(nodes)


def edges_of(cuda: Cuda, graph: int) -> dict[tuple[int, int], int]:
    """The data of each edge, which is zero for a plain one."""
    has_data = cuda.has("cuGraphGetEdges_v2")
    symbol = "cuGraphGetEdges_v2" if has_data else "cuGraphGetEdges"
    count = ctypes.c_size_t(cuda.get_last(symbol, graph, *[None] * (2 + has_data)))
    earlier, later, data = ((ctypes.c_uint64 * count.value)() for _ in range(3))
    if count.value:
        cuda.call(symbol, graph, earlier, later, *[data] * has_data, ctypes.byref(count))
    return dict(zip(zip(earlier, later, strict=True), data, strict=True))


def kernel_arguments(gpu: Gpu, node: int) -> bytes | None:
    cuda, params = gpu.cuda, abi.CUDA_KERNEL_NODE_PARAMS()
    if not cuda.address("cuFuncGetParamInfo") or node_type(cuda, node) != KERNEL:
        return None
    cuda.call("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(params))
    if params.extra:
        words = ctypes.cast(params.extra, ctypes.POINTER(ctypes.c_size_t))
        options = {words[place]: words[place + 1] for place in takewhile(words.__getitem__, range(0, 64, 2))}
        size = ctypes.c_size_t.from_address(options[abi.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT]).value
        pieces = [(options[abi.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT], size)]
    elif params.kernelParams and (sizes := _parameter_sizes(gpu, params.func)):
        addresses = (ctypes.c_size_t * len(sizes)).from_address(params.kernelParams)
        pieces = list(zip(addresses, sizes, strict=True))
    else:
        return None
    return b"".join([_HOST[address : address + size] + bytes(-size % SLOT_BYTES) for address, size in pieces])


def _parameter_sizes(gpu: Gpu, function: int) -> list[int]:
    if (known := gpu.parameter_sizes.get(function)) is not None:
        return known
    offset, size, sizes = ctypes.c_size_t(), ctypes.c_size_t(), list[int]()
    while not gpu.cuda.status(
        "cuFuncGetParamInfo", function, len(sizes), ctypes.byref(offset), ctypes.byref(size)
    ):
        sizes.append(size.value)
    return gpu.parameter_sizes.setdefault(function, sizes)


def node_type(cuda: Cuda, node: int) -> int:
    return cuda.get_last("cuGraphNodeGetType", node)


def read(gpu: Gpu, graph: int) -> dict[int, Step]:
    """Of the nodes that may come next, the one that was made first does."""
    gpu.parameter_sizes = {}
    nodes = nodes_of(gpu.cuda, graph)
    places = {node: place for place, node in enumerate(nodes)}
    reader = _Reader(gpu)
    steps = [Step(reader.describe(node)) for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for (earlier, later), data in edges_of(gpu.cuda, graph).items():
        if data not in (0, EARLY_EDGE):
            raise UnsupportedError("another library gave it edges that do not wait for a kernel's end")
        steps[places[later]].after.append(steps[places[earlier]])
        followers[places[earlier]].append(places[later])
    waiting = [len(step.after) for step in steps]
    ready = [place for place, left in enumerate(waiting) if not left]
    ordered = {}
    while ready:
        place = heapq.heappop(ready)
        ordered[nodes[place]] = steps[place]
        for follower in followers[place]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return ordered


class _Reader:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._cuda = gpu.cuda
        self._names: dict[int, str] = {}
        self._copy = abi.CUDA_MEMCPY3D()
        self._attributes = (ctypes.c_int * 3)(*_ATTRIBUTES)
        self._answers = (ctypes.c_int * 3)()
        start = ctypes.addressof(self._answers)
        self._answer_pointers = (ctypes.c_uint64 * 3)(*range(start, start + ctypes.sizeof(self._answers), 4))

    def describe(self, node: int) -> Op:
        kind = node_type(self._cuda, node)
        if kind in _UNCLONABLE:
            raise UnsupportedError(f"it {_UNCLONABLE[kind]}, and CUDA cannot copy such a graph")
        if kind == KERNEL:
            return ForeignOp(node, self._kernel_name(node))
        known = self._as_copy(node) if kind == MEMCPY else self._as_fill(node) if kind == MEMSET else None
        return known or ForeignOp(
            node, {MEMCPY: "copy", MEMSET: "fill"}.get(kind, f"node of CUDA type {kind}")
        )

    def _kernel_name(self, node: int) -> str:
        params, library = abi.CUDA_KERNEL_NODE_PARAMS(), self._cuda.library
        if not library.address("cuFuncGetName"):
            return "kernel"
        library.call("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(params))
        if params.func not in self._names:
            library.call("cuFuncGetName", ctypes.byref(name := ctypes.c_char_p()), params.func)
            self._names[params.func] = (name.value or b"kernel").decode(errors="replace")
        return self._names[params.func]

    def _as_copy(self, node: int) -> CopyOp | None:
        copy = self._copy
        self._cuda.call("cuGraphMemcpyNodeGetParams", node, ctypes.byref(copy))
        if copy.srcMemoryType not in _LINEAR or copy.dstMemoryType not in _LINEAR:
            return None
        if copy.Height != 1 or copy.Depth != 1 or copy.srcY or copy.srcZ or copy.dstY or copy.dstZ:
            return None
        dst, src, nbytes = (
            copy.dstDevice + copy.dstXInBytes,
            copy.srcDevice + copy.srcXInBytes,
            copy.WidthInBytes,
        )
        if nbytes and abs(dst - src) >= nbytes and self._is_local(dst) and self._is_local(src):
            return CopyOp(dst, src, nbytes, MemcpyKind.DEVICE_TO_DEVICE)
        return None

    def _as_fill(self, node: int) -> FillOp | None:
        fill = abi.CUDA_MEMSET_NODE_PARAMS()
        self._cuda.call("cuGraphMemsetNodeGetParams", node, ctypes.byref(fill))
        pattern = fill.value.to_bytes(4, "little")[: fill.elementSize]
        if fill.height == 1 and fill.width and len(set(pattern)) == 1 and self._is_local(fill.dst):
            return FillOp(fill.dst, pattern[0], fill.width * fill.elementSize)
        return None

    def _is_local(self, address: int) -> bool:
        """Whether it is plain memory of this GPU."""
        self._answers[:] = [0, 0, -1]
        self._cuda.call("cuPointerGetAttributes", 3, self._attributes, self._answer_pointers, address)
        return self._answers[:] == [abi.CU_MEMORYTYPE_DEVICE, 0, self._gpu.index]

"""Hooks for capturing, building and instantiating graphs."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from infinirt_core.plugin import NodePatch, Step, hookimpl
from infinirt_nvidia.driver import Gpu

_RELAXED = 2


@hookimpl
def capture_begin(device: Gpu, stream: int) -> None:
    device.cuda.call("cuStreamBeginCapture_v2", stream, _RELAXED)


@hookimpl
def capture_tail(device: Gpu, stream: int) -> int:
    answers = (ctypes.c_uint64 * 3)()
    status = ctypes.addressof(answers)
    device.cuda.call("cuStreamGetCaptureInfo_v2", stream, status, None, None, status + 8, status + 16)
    _, nodes, count = answers
    return ctypes.c_uint64.from_address(nodes).value if count == 1 else 0


@hookimpl
def capture_end(device: Gpu, stream: int) -> int:
    return device.cuda.get_last("cuStreamEndCapture", stream)


@hookimpl
def graph_build(device: Gpu, steps: Sequence[Step], origin: int) -> int:
    from infinirt_nvidia.building import build

    return build(device, steps, origin)


@hookimpl
def graph_instantiate(device: Gpu, graph: int) -> int:
    cuda = device.cuda
    if cuda.has("cuGraphInstantiateWithFlags"):
        return cuda.get("cuGraphInstantiateWithFlags", graph, 0)
    return cuda.get("cuGraphInstantiate_v2", graph, None, None, 0)


@hookimpl
def graph_patches(device: Gpu, graph: int, executable: int) -> Sequence[NodePatch]:
    from infinirt_nvidia.building import KernelParams

    setter, patches = device.cuda.address("cuGraphExecKernelNodeSetParams"), []
    for node, op in device.patchable[graph]:
        params = KernelParams(op)
        patches.append(NodePatch(params.slots_address, setter, (executable, node, params.address), params))
    return patches


@hookimpl
def graph_destroy(device: Gpu, graph: int) -> None:
    device.patchable.pop(graph, None)
    device.cuda.call("cuGraphDestroy", graph)


@hookimpl
def graph_exec_destroy(device: Gpu, executable: int) -> None:
    device.cuda.call("cuGraphExecDestroy", executable)

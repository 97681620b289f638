"""Builds a graph from steps, for a library whose header gives the layouts of its nodes."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence

from infinirt_core.backends.cudalike.library import NodeLayouts, OpenRuntime
from infinirt_core.plugin import CopyOp, FillOp, HostOp, KernelOp, Op, Step
from infinirt_core.plugin.errors import DeviceError, DeviceLostError, UnsupportedError

_CALLS = ("GraphCreate", "GraphAddMemcpyNode1D", "GraphAddMemsetNode", "GraphAddHostNode")


def can_build(api: OpenRuntime) -> bool:
    has_kernels = api.modules is not None and api.modules.has("GraphAddKernelNode")
    return api.described.nodes is not None and has_kernels and api.has(*_CALLS)


def build(api: OpenRuntime, steps: Sequence[Step]) -> int:
    """Return a new graph, or raise `UnsupportedError` if the library refuses a node."""
    assert api.described.nodes is not None
    graph = api.get("GraphCreate", 0)
    nodes: dict[Step, int] = {}
    try:
        for step in steps:
            after = array("Q", [nodes[earlier] for earlier in step.after])
            place = graph, after.tobytes() or None, len(after)
            nodes[step] = _add(api, api.described.nodes, place, step.op)
    except BaseException as error:
        api.status("GraphDestroy", graph)
        if isinstance(error, DeviceError) and not isinstance(error, DeviceLostError):
            raise UnsupportedError(str(error), code=error.code) from error
        raise
    return graph


def _add(api: OpenRuntime, layouts: NodeLayouts, place: tuple[object, ...], op: Op) -> int:
    if isinstance(op, KernelOp):
        slots = ctypes.create_string_buffer(op.arguments)
        pointers = array("Q", [ctypes.addressof(slots) + offset for offset in op.offsets()])
        kernel = layouts.kernel(
            func=op.kernel,
            gridDim=op.grid,
            blockDim=op.block,
            sharedMemBytes=op.shared,
            kernelParams=pointers.buffer_info()[0],
        )
        return (api.modules or api).get("GraphAddKernelNode", *place, ctypes.byref(kernel))
    if isinstance(op, CopyOp):
        return api.get("GraphAddMemcpyNode1D", *place, op.dst, op.src, op.nbytes, op.direction)
    if isinstance(op, FillOp):
        fill = layouts.fill(dst=op.dst, value=op.byte, elementSize=1, width=op.nbytes, height=1)
        return api.get("GraphAddMemsetNode", *place, ctypes.byref(fill))
    if isinstance(op, HostOp):
        return api.get(
            "GraphAddHostNode", *place, ctypes.byref(layouts.host(fn=op.function, userData=op.argument))
        )
    raise UnsupportedError(f"its graphs cannot be built with a {op.kind} node")

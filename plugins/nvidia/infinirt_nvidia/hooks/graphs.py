"""Hooks for building and reading graphs. Capturing, instantiating and launching them are native calls."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from infinirt_core.plugin import NodePatch, Step, hookimpl
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.graph.build import build, patches
from infinirt_nvidia.graph.importing import clone, mute
from infinirt_nvidia.graph.read import kernel_arguments, read


@hookimpl
def capture_tail(device: Gpu, stream: int) -> int:
    nodes, count = _dependencies(device, stream)
    return ctypes.c_uint64.from_address(nodes).value if count == 1 else 0


@hookimpl
def capture_tails(device: Gpu, stream: int) -> Sequence[int]:
    nodes, count = _dependencies(device, stream)
    return list((ctypes.c_uint64 * count).from_address(nodes)) if count else []


def _dependencies(device: Gpu, stream: int) -> list[int]:
    """The address and the length of the driver's array of a capturing stream's last nodes."""
    answers = (ctypes.c_uint64 * 3)()
    status = ctypes.addressof(answers)
    device.cuda.call("cuStreamGetCaptureInfo_v2", stream, status, None, None, status + 8, status + 16)
    return answers[1:]


@hookimpl
def graph_build(device: Gpu, steps: Sequence[Step], origin: int) -> int:
    return build(device, steps, origin)


@hookimpl
def graph_patches(device: Gpu, graph: int, executable: int) -> Sequence[NodePatch]:
    return patches(device, graph, executable)


@hookimpl
def graph_read(device: Gpu, graph: int) -> Mapping[int, Step]:
    return read(device, graph)


@hookimpl
def graph_import(device: Gpu, foreign: object) -> int:
    return clone(device, foreign)


@hookimpl
def graph_mute(device: Gpu, graph: int, executable: int) -> None:
    mute(device, graph, executable)


@hookimpl
def node_arguments(device: Gpu, node: int) -> bytes | None:
    return kernel_arguments(device, node)

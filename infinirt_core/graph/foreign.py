"""Turns a native graph that holds other libraries' work into nodes."""

from __future__ import annotations

from collections.abc import Mapping

from infinirt_core.device.work import READ, WRITE, Touch, Work
from infinirt_core.graph.nodes import Node, Recording
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.ops import CopyOp, FillOp, ForeignOp, Op, Step


def read_native_graph(recording: Recording, ours: Mapping[int, Node] | None) -> None:
    """Make the recording's nodes cover its native graph, or say in `hidden` why they cannot.

    `ours` maps native nodes to those that the capture recorded itself, where the backend can tell.
    """
    if ours is None or recording.native is None:
        recording.hidden = "its stream is shared with other libraries, whose work the backend cannot list"
        return
    try:
        steps: Mapping[int, Step] = recording.driver.call("graph_read", recording.native.value)
    except UnsupportedError as error:
        recording.hidden = str(error)
        return
    indices = {step: index for index, step in enumerate(steps.values())}
    recording.nodes = []
    for native, step in steps.items():
        after = tuple(indices[earlier] for earlier in step.after)
        known = ours.get(native)
        work, source = (known.work, known.source) if known else (_describe(step.op), None)
        recording.nodes.append(Node(indices[step], work, after, source))


def _describe(op: Op) -> Work:
    if isinstance(op, CopyOp):
        touches = [Touch(op.dst, op.dst + op.nbytes, WRITE), Touch(op.src, op.src + op.nbytes, READ)]
        return Work(op, op.kind, touches=touches)
    if isinstance(op, FillOp):
        return Work(op, op.kind, touches=[Touch(op.dst, op.dst + op.nbytes, WRITE)])
    return Work(op, op.label if isinstance(op, ForeignOp) else op.kind, "it is another library's work")

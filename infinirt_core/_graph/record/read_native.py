"""Turns a native graph that holds other libraries' work into nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from infinirt_core._engine.work import READ, WRITE, Work, copy_work, fill_work, foreign_access
from infinirt_core._graph.control import ForeignWork
from infinirt_core._graph.record.declared import ForeignSpan, describe_spans
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.ops import CopyOp, FillOp, ForeignOp, Op, Step


def read_native_graph(
    recording: Recording, ours: Mapping[int, tuple[int, Work]] | None, spans: Sequence[ForeignSpan] = ()
) -> dict[int, int]:
    """Make the recording's nodes cover its native graph, or set its `unreadable_reason`.

    `ours` gives the index and the work of each native node that the capture made itself. `spans` tell
    what is known of the others. It returns the index of each native node.
    """
    if ours is None or recording.native is None:
        reason = "its stream is shared with other libraries, whose work the backend cannot list"
        recording.unreadable_reason = reason
        return {}
    try:
        steps: Mapping[int, Step] = recording.context.driver.call("graph_read", recording.native.value)
    except UnsupportedError as error:
        recording.unreadable_reason = str(error)
        return {}
    indices = {step: index for index, step in enumerate(steps.values())}
    if fixed := recording.fixed:
        recording.fixed = {indices[steps[node]] for node, (index, _) in ours.items() if index in fixed}
    others = {node: _describe(step.op) for node, step in steps.items() if node not in ours}
    describe_spans(steps, others, spans)
    recording.set_nodes(
        [ours[node][1] if node in ours else others[node] for node in steps],
        [tuple(indices[earlier] for earlier in step.after) for step in steps.values()],
    )
    return dict(zip(steps, indices.values(), strict=True))


def _describe(op: Op) -> Work:
    if isinstance(op, CopyOp):
        dst, src = foreign_access(op.dst, op.nbytes, WRITE), foreign_access(op.src, op.nbytes, READ)
        return copy_work(dst, src, op.direction)
    if isinstance(op, FillOp):
        return fill_work(foreign_access(op.dst, op.nbytes, WRITE), op.byte)
    return ForeignWork(op, op.label if isinstance(op, ForeignOp) else op.kind)

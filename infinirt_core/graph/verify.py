"""Compares a graph with what its step would do now."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from infinirt_core.device.buffer import Buffer, byte_view
from infinirt_core.device.dtype import DataType
from infinirt_core.device.graph_param import FIRST_PLACEHOLDER
from infinirt_core.device.host_call import HostCall
from infinirt_core.device.memory import Memory, Region
from infinirt_core.device.work import WRITE, Touch, Work
from infinirt_core.graph.executable import submit_nodes
from infinirt_core.plugin.errors import CheckError, UnsupportedError
from infinirt_core.plugin.ops import SLOT_BYTES, CopyOp, FillOp, KernelOp

if TYPE_CHECKING:
    from infinirt_core.device.stream import Stream
    from infinirt_core.graph.graph import Graph
    from infinirt_core.graph.nodes import Node, Recording


def verify(graph: Graph, step: Callable[..., object], values: dict[str, Any]) -> None:
    recording = graph._use()
    stream = recording.stream
    if stream is None or recording.has_foreign_work:
        raise UnsupportedError(
            f"{recording.name} holds other libraries' work, whose arguments cannot be seen"
        )
    takes_stream = any(each.default is each.empty for each in inspect.signature(step).parameters.values())
    with stream.capture(foreign_work=False) as fresh:
        step(*[stream] * takes_stream)
    _compare_calls(recording, fresh._use())
    # Only work of known reach can be run and undone.
    if not any(node.opaque or any(touch.low < 0 for touch in node.work.touches) for node in recording.nodes):
        _compare_bytes(graph, stream, values)


def _compare_calls(graph: Recording, fresh: Recording) -> None:
    places = _Places(fresh)
    for old, new in zip_longest(graph.nodes, fresh.nodes):
        if old is None or new is None:
            raise CheckError(f"{old} is in the graph only" if old else f"the step now goes on to {new}")
        if (old.kind, old.label) != (new.kind, new.label):
            raise CheckError(f"{old} is now {new}")
        for (what, was), (_, now) in zip(_describe(old.work), _describe(new.work), strict=False):
            if isinstance(was, Touch) and isinstance(now, Touch):
                if change := places.difference(old.work, was, new.work, now):
                    raise CheckError(f"{old} differs from the step in {what}: {change}")
            elif repr(was) != repr(now):
                raise CheckError(
                    f"{old} differs from the step in {what}: the graph has {was!r}, and the step {now!r}"
                )


def _describe(work: Work) -> Iterator[tuple[str, object]]:
    op, touches = work.op, {touch.param: touch for touch in work.touches}
    yield "its graph parameters", dict(work.params or {})
    if isinstance(op, KernelOp) and work.kernel is not None:
        yield from {"its grid": op.grid, "its block": op.block, "its shared memory": op.shared}.items()
        for index, declared in enumerate(work.kernel.params):
            slot = op.arguments[index * SLOT_BYTES :][:SLOT_BYTES]
            if isinstance(declared, DataType):
                yield f"argument {index}", np.frombuffer(slot, declared.dtype, 1).item()
            else:
                yield f"argument {index}", touches.get(index) or hex(int.from_bytes(slot, "little"))
        yield "its module", id(work.kernel._module)
        return
    if isinstance(op, (CopyOp, FillOp, KernelOp)):
        yield from zip(("dst", "src"), work.touches, strict=False)
    if isinstance(op, FillOp):
        yield "its byte", op.byte
    for call in work.resources:
        if isinstance(call, HostCall):
            yield "its arguments", [each for each in call.args if isinstance(each, (int, float, str))]


class _Places:
    """Memory that the step allocates is new at each run. It matches the graph's if it is used alike."""

    def __init__(self, fresh: Recording) -> None:
        self._new_ones = fresh.allocated
        self._shifts: dict[Memory, int] = {}

    def difference(self, old: Work, was: Touch, new: Work, now: Touch) -> str:
        memory = _memory_of(new, now)
        shift = 0
        if memory is not None and memory in self._new_ones:
            is_upload = memory not in self._shifts and memory.is_pinned_down and not now.mode & WRITE
            shift = self._shifts.setdefault(memory, was.low - now.low)
            before = _memory_of(old, was) if is_upload else None
            if before and not np.array_equal(_span(before, was).numpy(), _span(memory, now).numpy()):
                return "the data that the step uploads has changed"
        if (was.low, was.high) != (now.low + shift, now.high + shift) or (was.layout or ())[1:] != (
            now.layout or ()
        )[1:]:
            return (
                f"the graph has {was.high - was.low} bytes at {was.low:#x}, "
                f"and the step {now.high - now.low} at {now.low + shift:#x}"
            )
        return ""


def _memory_of(work: Work, touch: Touch) -> Memory | None:
    memories = [owner for owner in work.owners if isinstance(owner, Memory)]
    inside = [each for each in memories if each.address <= touch.low < each.address + each.nbytes]
    # A borrowed view may reach below its first element.
    return next(iter(inside or [each for each in memories if touch.low <= each.address < touch.high]), None)


def _span(memory: Memory, touch: Touch) -> Buffer:
    return byte_view(memory, touch.low, touch.high - touch.low)


def _compare_bytes(graph: Graph, stream: Stream, values: dict[str, Any]) -> None:
    """Run the optimised replay, and the calls one by one, each from the present state."""
    recording = graph._use()
    written: dict[tuple[int, int], tuple[Node, Touch, Region]] = {}
    for node in recording.nodes:
        for touch in node.work.touches:
            if touch.mode & WRITE and touch.low >= FIRST_PLACEHOLDER:
                given = values.get((node.work.params or {})[touch.param])
                if isinstance(given, Region):
                    written.setdefault(touch[:2], (node, touch, given))
            elif (
                touch.mode & WRITE
                and (memory := _memory_of(node.work, touch))
                and memory.resource is not None
            ):
                written.setdefault(touch[:2], (node, touch, _span(memory, touch)))
    regions = [region for _, _, region in written.values()]
    for region in regions:
        region._memory.is_pinned_down = True  # Reading what was never written is no fault here.
    before, outcomes = [region.numpy() for region in regions], []
    for run in (
        partial(graph.instantiate().launch, stream, **values),
        partial(submit_nodes, recording, stream, values),
    ):
        try:
            run()
            outcomes.append([region.numpy().tobytes() for region in regions])
        finally:
            for region, contents in zip(regions, before, strict=True):
                stream.copy(region, contents)
            stream.synchronize()
    for (node, touch, _), replayed, eager in zip(written.values(), *outcomes, strict=True):
        if replayed != eager:
            what = f"argument {touch.param}" if node.work.kernel else "dst"
            raise CheckError(
                f"{what} of {node} holds other bytes after a replay than after the calls in order: "
                "a kernel may touch more than it declares"
            )

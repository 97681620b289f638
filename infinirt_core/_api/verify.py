"""Compares a graph with what its step would do now."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from infinirt_core._engine.checks import wrong_type
from infinirt_core._engine.work import WRITE, ByteAccess
from infinirt_core._graph.nodes import describe
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.executable import Executable, launch
from infinirt_core._graph.replay.segments import submit_nodes
from infinirt_core._kernels.declarations import Access
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.region import Region, byte_view
from infinirt_core.plugin.errors import CheckError, UnsupportedError
from infinirt_core.plugin.ops import SLOT_BYTES


def verify(recording: Recording, step: Callable[..., object], values: dict[str, Any]) -> None:
    if not callable(step):
        wrong_type(step, "step", "callable")
    stream = recording.stream
    if stream is None or recording.has_foreign_work:
        raise UnsupportedError(
            f"{recording.name} holds other libraries' work, whose arguments cannot be seen"
        )
    takes_stream = any(each.default is each.empty for each in inspect.signature(step).parameters.values())
    with stream.capture(foreign_work=False) as fresh:
        if takes_stream:
            step(stream)
        else:
            step()
    _compare_calls(recording, fresh._use())
    # Only work of known reach can be run and undone.
    accesses = (access for work in recording.works for access in work.accesses)
    uses_variables = any(access.symbol is not None and access.owner is not None for access in accesses)
    if not (uses_variables or any(work.opaque for _, work in _calls(recording))):
        _compare_bytes(recording, values)


def _calls(recording: Recording) -> list[tuple[int, Any]]:
    """A recording's nodes but for events, which are nodes only if the program happens to keep them."""
    return [(index, work) for index, work in enumerate(recording.works) if work.kind != "event"]


def _compare_calls(graph: Recording, fresh: Recording) -> None:
    places = _Places(fresh)
    for (index, old), (fresh_index, new) in zip_longest(_calls(graph), _calls(fresh), fillvalue=(0, None)):
        if old is None:
            raise CheckError(f"the step now goes on to {describe(fresh, fresh_index)}")
        node = describe(graph, index)
        if new is None:
            raise CheckError(f"{node} is in the graph only")
        if (old.kind, old.label) != (new.kind, new.label):
            raise CheckError(f"{node} is now {describe(fresh, fresh_index)}")
        for (what, was), (_, now) in zip(_facts(old), _facts(new), strict=False):
            if isinstance(was, ByteAccess) and isinstance(now, ByteAccess):
                if change := places.difference(was, now):
                    raise CheckError(f"{node} differs from the step in {what}: {change}")
            elif repr(was) != repr(now):
                raise CheckError(
                    f"{node} differs from the step in {what}: the graph has {was!r}, and the step {now!r}"
                )


def _facts(work: Any) -> Iterator[tuple[str, object]]:
    yield "its graph parameters", dict(work.params)
    if work.kind == "kernel" and work.kernel is not None:
        op, accesses = work.op(), {access.param: access for access in work.accesses if access.is_in_memory}
        yield from {"its grid": op.grid, "its block": op.block, "its shared memory": op.shared}.items()
        yield from {"its cluster": op.cluster, "being cooperative": op.cooperative}.items()
        for index, (declared, offset) in enumerate(zip(work.kernel.params, op.offsets(), strict=False)):
            if isinstance(declared, Access):
                address = int.from_bytes(op.arguments[offset:][:SLOT_BYTES], "little")
                yield f"argument {index}", accesses.get(index) or hex(address)
            else:
                dtype = getattr(declared, "dtype", declared)
                yield f"argument {index}", np.frombuffer(op.arguments, dtype, 1, offset).tolist()[0]
        yield "its module", id(work.kernel._module)
    elif work.kind in ("copy", "fill", "kernel"):
        yield from zip(("dst", "src"), work.accesses, strict=False)
    if work.kind == "fill":
        yield "its byte", work.byte
    if work.kind == "host" and work.is_users:
        yield "its arguments", [each for each in work.args if isinstance(each, (int, float, str))]


class _Places:
    """Compares addresses. What the step allocates is new at each run, and matches if it is used alike."""

    def __init__(self, fresh: Recording) -> None:
        self._fresh = fresh
        self._shifts: dict[Allocation, int] = {}

    def difference(self, was: ByteAccess, now: ByteAccess) -> str:
        allocation, shift = now.owner, 0
        if isinstance(allocation, Allocation) and allocation.scope and allocation.scope is self._fresh.scope:
            is_upload = allocation not in self._shifts and allocation.is_host_written and not now.mode & WRITE
            shift = self._shifts.setdefault(allocation, was.low - now.low)
            read = self._fresh.transfers.read
            if is_upload and _is_open(was) and not np.array_equal(read(_span(was)), read(_span(now))):
                return "the data that the step uploads has changed"
        if (was.low, was.high, was.layout) != (now.low + shift, now.high + shift, now.layout):
            return (
                f"the graph has {was.high - was.low} bytes at {was.low:#x}, "
                f"and the step {now.high - now.low} at {now.low + shift:#x}"
            )
        return ""


def _is_open(access: ByteAccess) -> bool:
    return access.is_in_memory and access.owner is not None and access.owner.resource is not None


def _span(access: ByteAccess) -> Region:
    assert isinstance(access.owner, Allocation)
    # An imported view may reach below its first element, and the offset then wraps round.
    return byte_view(access.owner, (access.offset - access.below) % (1 << 64), access.below + access.above)


def _compare_bytes(recording: Recording, values: dict[str, Any]) -> None:
    """Run the optimised replay, and the calls one by one, each from the present state."""
    stream, transfers = recording.stream, recording.transfers
    written: dict[object, tuple[str, Region]] = {}
    for index, work in enumerate(recording.works):
        for access in work.accesses:
            region = _span(access) if _is_open(access) else values.get(str(access.symbol))
            if access.mode & WRITE and isinstance(region, Region):
                what = f"argument {access.param}" if getattr(work, "kernel", None) else "dst"
                what = "the memory around an argument" if access.is_reach else what
                written.setdefault(
                    (region._low, region._high), (f"{what} of {describe(recording, index)}", region)
                )
    regions = [region for _, region in written.values()]
    for region in regions:
        region._allocation.is_host_written = True  # Reading what was never written is no fault here.
    before, outcomes = list(map(transfers.read, regions)), []
    for run in (partial(launch, Executable(recording, True)), partial(submit_nodes, recording)):
        try:
            run(stream, stream._use(), values)
            outcomes.append([transfers.read(region).tobytes() for region in regions])
        finally:
            for region, contents in zip(regions, before, strict=True):
                stream.copy(region, contents)
            stream.synchronize()
    for (what, _), replayed, eager in zip(written.values(), *outcomes, strict=True):
        if replayed != eager:
            raise CheckError(
                f"{what} holds other bytes after a replay than after the calls in order: "
                "a kernel may touch more than it declares"
            )

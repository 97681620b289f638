"""One graph of a graphed function, replayed between copies in and out."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import READ, WRITE, copy_work, foreign_access
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graph.replay.executable import Executable
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.guards import Guard
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core._graphed.trace import Trace
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graph.lock import enter_locks, leave_locks
    from infinirt_core._memory.allocation import allocate, borrow
    from infinirt_core._memory.region import byte_view
    from infinirt_core._transfer.gather import copy_all


class Entry:
    def __init__(self, trace: Trace, footprint: Footprint, written: list[Any]) -> None:
        self.trace, self.graph = trace, trace.graph
        self.executable: Executable = trace.graph._prepared()
        self.locks = _shared_locks(trace.graph._use())
        self.footprint = footprint
        self.written = written
        self.has_bare_result = type(trace.result) is TensorView and not trace.output_packages[0]
        self.keeps_strides = trace.stand_ins.keeps_strides
        self.views: dict[Any, Any] = {}

    def blocks(self) -> dict[int, int]:
        return self.trace.blocks()

    def is_aliased(self, tensors: list[Any]) -> cython.bint:
        """Whether working on copies of the arguments could give another result than working on them."""
        return self.footprint.conflicts(tensors, self.written)

    def replay(self, call: Call, views: tuple[Any, ...], reuse_outputs: cython.bint) -> object:
        queue: Queue = call.stream._use()
        transfers: Transfers = call.stream._transfers
        tensor: TensorView
        place: cython.Py_ssize_t
        queue.admit("a graphed call")
        targets: list[Any] = views[0]
        underlay: list[Any] = views[1]
        before: list[Any] = cython.cast(list, views[2])[:]
        edges: list[Any] = views[3]
        outputs: list[Any] = views[4]
        after: list[Any] = []
        for place in range(len(call.tensors)):
            tensor = call.tensors[place]
            tensor._admit(queue.driver, self.written[place] is True)
            if tensor.nbytes:
                before.append(targets[place])
                before.append(tensor)
                if self.written[place] and not tensor._allocation.is_readonly:
                    after += (tensor, targets[place])
        results: list[Any] = outputs
        if not reuse_outputs or views[5]:
            results = []
            for tensor in outputs:
                tensor._admit(queue.driver, False)
                results.append(fresh := _empty_like(transfers, tensor))
                if tensor.nbytes:
                    after.append(fresh)
                    after.append(tensor)
        enter_locks(self.locks, queue, 0)
        try:
            if underlay:
                copy_all(transfers, queue, underlay)
            copy_all(transfers, queue, before)
            for place in range(0, len(edges), 2):
                transfers.copy_regions(queue, edges[place], edges[place + 1])
            self.executable._launch(
                call.stream, queue, self.trace.values_for(call.values) if call.values else None
            )
            copy_all(transfers, queue, after)
            if after:
                self.executable._extend_events(queue)
        finally:
            leave_locks(self.locks, len(self.locks), queue)
        return results[0] if self.has_bare_result else self.trace.result_with(results)


class Variant:
    """An entry in the cache, and the guard that says when it may be used."""

    if not cython.compiled:
        guard: Guard | None
        entry: Any
        last_use: int
        key: Any
        blocks: dict[int, int]
        watches: Any
        has_foreign_state: bool
        roots: tuple[int, ...]
        addresses: set[int]


def copy_spans(stream: Any, spans: list[tuple[int, int, int]]) -> None:
    """Queue independent copies within another library's memory: each is dst, src and a size in bytes."""
    transfers: Transfers = stream._transfers
    queue: Queue = stream._use()
    pairs: list[Any] = []
    for dst, src, nbytes in spans:
        if nbytes and queue.is_diverted():  # The checker cannot see how that library orders and reuses it.
            accesses = foreign_access(dst, nbytes, WRITE), foreign_access(src, nbytes, READ)
            queue.run(copy_work(*accesses, MemcpyKind.DEVICE_TO_DEVICE))
        elif nbytes:
            pairs.append(byte_view(borrow(transfers.context, None, dst, nbytes, False, False), 0, nbytes))
            pairs.append(byte_view(borrow(transfers.context, None, src, nbytes, False, False), 0, nbytes))
    if pairs:
        copy_all(transfers, queue, pairs)


def launch_between(
    executable: Executable,
    stream: Any,
    before: Callable[[Any], bool],
    after: Callable[[Any], Any],
    call: object,
) -> Any:
    """Launch it in one turn with another library's copies in and out, and return what `after` does.

    If `before` returns False, nothing is launched, and the result is `NotImplemented`.
    """
    queue: Queue = stream._use()
    locks: tuple[Any, ...] = _shared_locks(executable._check_open())
    enter_locks(locks, queue, 0)
    try:
        if not before(call):
            return NotImplemented
        executable._launch(stream, queue, None)
        result = after(call)
        executable._extend_events(queue)
        return result
    finally:
        leave_locks(locks, len(locks), queue)


@cython.cfunc
def _shared_locks(recording: Any) -> tuple[Any, ...]:
    """A graphed function's graph has a pool, whose lock also stands for the graph's own."""
    return tuple([lock for lock in recording.locks if lock is not recording.own_lock])


@cython.cfunc
def _empty_like(transfers: Transfers, model: TensorView) -> TensorView:
    allocator = transfers.pinned_allocator if model._allocation.is_host else transfers.allocator
    tensor: TensorView = TensorView.__new__(TensorView)
    tensor._dtype, tensor._at = model._dtype, model._at
    tensor._settle(allocate(allocator, tensor._make_dense()), 0)
    return tensor

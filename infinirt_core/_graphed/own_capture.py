"""Captures a function that queues its work on one of our streams."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from infinirt_core._engine.work import READ, WRITE, KernelWork
from infinirt_core._graph.control import ConditionalWork, EagerWork
from infinirt_core._graph.nodes import calling_line
from infinirt_core._graph.record.pool import Arena
from infinirt_core._graph.recording import Recording
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Block
from infinirt_core._memory.region import Region
from infinirt_core.plugin.arrays import Captured, EagerCall, Run, WarmUp
from infinirt_core.plugin.errors import StateError, Uncapturable

_RETURNS = "returns a value; among infinirt's own calls, it must write to a tensor that it is given"


class OwnDevice:
    """A `GraphDevice`. With no stream, it only makes plain calls."""

    def __init__(self, stream: Any) -> None:
        self.device, self._stream = stream and stream.device, stream
        self._findings: WarmUp | None = None

    def holds(self, array: Any) -> bool:
        return True

    def on_current_stream(self, queue_work: Callable[[Any], Any]) -> Any:
        return queue_work(self._stream)

    def warm_up(self, run: Run, is_dry: bool) -> tuple[Any, WarmUp]:
        self._findings = findings = WarmUp()
        try:
            return run.call(), findings
        finally:
            self._findings = None

    def call_eagerly(self, eager: EagerCall) -> Any:
        """In a capture it becomes an eager segment, which has no result."""
        what = f"{calling_line()}: {eager.label} is marked as eager, and"
        if self._findings is not None:
            result = eager.call(eager.arrays)
            obstacle = eager.obstacle or _RETURNS * (result[1] is not None)
            self._findings.obstacle = self._findings.obstacle or (obstacle and f"{what} {obstacle}")
            return result
        if eager.obstacle:
            raise Uncapturable(f"{what} {eager.obstacle}")
        call, state = eager.call, eager.state

        def segment(stream: Any, *arrays: Any) -> None:
            given = [give() if give else each for give, each in zip(state, arrays, strict=True)]
            if call(given)[1] is not None:
                raise StateError(f"{what} {_RETURNS}")

        segment.__name__ = eager.label
        self._stream.eager(segment, *eager.arrays)
        return [[], None]

    def submodules(self, whole: object, reachable: object, graph: object) -> Any:
        raise Uncapturable("only a library has modules")

    def memory(self) -> tuple[int, int]:
        (free, total), stats = self.device._driver.mem_info(), self.device.memory_stats()
        return free + stats.cached + stats.graphs, total

    def capture(self, run: Run, warm_up: WarmUp | None) -> tuple[Any, Captured]:
        block: Any = run.capture(self._stream, None)  # type: ignore[arg-type]
        with block as graph, ExitStack() as stack:
            for library in libraries_to_lead([*run.inputs, *run.state]):
                if (redirection := library.use_stream(self._stream)) is not None:
                    stack.enter_context(redirection)
            result = run.call()
        if block.has_host_views:
            raise Uncapturable("it views pinned memory on the host")
        return result, OwnCaptured(graph, run.state)

    def synchronize(self) -> None:
        """Nothing has run."""


class OwnCaptured(Captured):
    """`accesses` has what its nodes declare, and `kept` the allocations that its opaque ones are given."""

    def __init__(self, graph: Any, state: Iterable[Any]) -> None:
        super().__init__(graph)
        self._recording = recording = graph._use()
        self.works = works = works_of(recording)
        self.accesses = [access for work in works for access in work.accesses]
        self.has_functions = any(map(is_users_function, works))
        self.has_unseen_work = recording.has_foreign_work or self.has_functions
        self.kept = [each.owner for work in works if work.opaque for each in work.accesses if not each.mode]
        if self.has_unseen_work or any(work.opaque for work in works):
            allocations = [each._allocation for each in state if isinstance(each, Region)]
            self.kept += [each for each in allocations if self.has_unseen_work or each.has_escaped]
        self.memory = {
            (each.address, each.nbytes): READ | WRITE for each in self.kept if type(each) is Allocation
        }
        self.overrun = {each.owner.address for each in self.accesses if each.may_overrun and each.owner}

    def may_write(self, allocation: Allocation) -> bool:
        """Whether work that declares nothing could."""
        is_opaque = any(work.opaque for work in self.works)
        return is_opaque and (allocation.has_escaped or allocation in self.kept)

    def kept_among(self, allocations: Counter[Allocation]) -> list[int]:
        """The addresses of those and of the capture's own that have more views than these counts."""
        if self.has_functions:
            return []  # Their closures hold views too.
        flags = Counter(work.flag._allocation for work in self.works if type(work) is ConditionalWork)
        return [
            each.address
            for each in {*self.made(), *allocations}
            if each.views > allocations[each] + flags[each]
        ]

    def made(self) -> list[Allocation]:
        scope = self._recording.scope
        owners = () if scope is None else self._recording.owners
        return [each for each in owners if type(each) is Allocation and each.scope is scope]

    def blocks(self, others: Iterable[Allocation]) -> dict[int, int]:
        """The size of each block that dropping it would free, by its id. A pool's is shared with others."""
        arenas = [each.block for each in self._recording.resources if isinstance(each, Arena)]
        found = [*arenas, *(each.resource for each in (*self.made(), *others))]
        return {id(each): each.size for each in found if isinstance(each, Block)}

    def check_transfers(self, arrays: list[Any]) -> None:
        """Refuse to move these host arrays' bytes, which a graph would do later than the call."""
        launched = [each for work in self.works if isinstance(work, KernelWork) for each in work.accesses]
        if _numpy_arrays_in(each for each in launched if each.mode != READ):
            raise Uncapturable("a kernel writes a NumPy array")
        if not arrays:
            return
        pieces = [each for work in self.works if work.kind == "host" and work.accesses for each in work.args]
        moved = _numpy_arrays_in(self.accesses) + [each for each in pieces if isinstance(each, np.ndarray)]
        if any(np.may_share_memory(each, array) for each in moved for array in arrays):
            raise Uncapturable("it moves the bytes of a host array that it did not make")

    def move_results(self, own: Iterable[Allocation], larger: Iterable[Allocation]) -> None:
        """Put its results in the memory of a larger bucket's. Each call copies its own out at once."""
        recording = self._recording
        if recording.native is not None or not recording.kinds.isdisjoint(("eager", "host", "conditional")):
            return  # Their addresses have been handed out.
        moved = {}
        for mine, other in zip(own, larger, strict=False):
            if mine.nbytes <= other.nbytes and _is_only_in_graph(mine) and _is_only_in_graph(other):
                moved[mine.use()] = other.use()
                mine.move_into(other)
        recording.set_resources(
            [moved.get(each, each) if type(each) is Block else each for each in recording.resources]
        )


def libraries_to_lead(arrays: list[Any]) -> list[Any]:
    """Those that a capture sends to its stream, since their work would otherwise run only once."""
    return [each for each in loaded_libraries() if any(isinstance(array, each.base) for array in arrays)]


def works_of(recording: Recording) -> list[Any]:
    """Its nodes, and those of its conditionals' bodies."""
    bodies = [work.body for work in recording.works if isinstance(work, ConditionalWork)]
    return recording.works + [work for body in bodies for work in works_of(body)]


def is_users_function(work: Any) -> bool:
    return isinstance(work, EagerWork) or (work.kind == "host" and work.is_users)


def _numpy_arrays_in(accesses: Iterable[Any]) -> list[Any]:
    """The NumPy arrays whose memory the accesses are in."""
    owners = {each.owner for each in accesses}
    lenders = [getattr(owner.resource, "payload", None) for owner in owners if owner]
    return [each for each in lenders if isinstance(each, np.ndarray)]


def _is_only_in_graph(allocation: Allocation) -> bool:
    """Whether nothing but one capture's nodes has its address or has written it."""
    return allocation.scope is not None and allocation.is_only_in_one_capture and not allocation.use().epoch

"""What a capture leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Handle, Owner, Resource
from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core._graph.lock import ReplayLock
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Block
from infinirt_core._transfer.route import Transfers

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

_NO_NAMES = cython.declare(frozenset, frozenset())


@cython.no_gc
@cython.cclass
class GraphBlocks:
    """Counts blocks as held by a graph for as long as it lives."""

    def __init__(self, resources: list[Any]) -> None:
        self.blocks: list[Block] = []
        for resource in resources:
            if type(resource) is Block:
                self.blocks.append(resource)
                cython.cast(Block, resource).count_graphs(1)

    def __dealloc__(self) -> None:
        block: Block
        for block in self.blocks or ():
            block.count_graphs(-1)


class Recording(Resource):
    def __init__(self, transfers: Transfers, name: str) -> None:
        self.transfers = transfers
        self.context: Context = transfers.context
        self.name = name
        self.labels: list[tuple[str, ...]] | None = None
        self.fixed: set[int] | None = None
        self.owners: list[Owner] = []
        self.own_lock: ReplayLock | None = None
        self.locks: tuple[ReplayLock, ...] = ()
        self.native: Handle | None = None
        self.can_replay_native = self.is_imported = self.is_instrumented = False
        self.unreadable_reason = ""
        self.keep_alive: object = None
        self.foreign_blocks: dict[int, int] | None = None
        self.prologues: tuple[Callable[[int], object], ...] = ()
        self.stream: Any = None
        self.scope: object = None

    def set_resources(self, resources: list[Any]) -> cython.int:
        self.resources = resources
        self.held = GraphBlocks(resources)
        return 0

    def set_nodes(self, works: list[Any], after: list[Any]) -> cython.int:
        work: Work
        access: ByteAccess
        index: cython.Py_ssize_t
        self.works: list[Work] = works
        self.after: list[tuple[int, ...]] = after
        self.kinds: set[str] = set()
        self.host_works: list[Any] = []
        self.is_one_chain = True
        names, written = [], []
        last_type: object = None
        kind: str = ""
        for index in range(len(works)):
            work = works[index]
            earlier: tuple[Any, ...] = after[index]
            if index and (len(earlier) != 1 or cython.cast(cython.Py_ssize_t, earlier[0]) != index - 1):
                self.is_one_chain = False
            if type(work) is not last_type or kind == "eager" or kind == "conditional":
                last_type, kind = type(work), work.kind
                self.kinds.add(kind)
            if kind == "host":
                self.host_works.append(work)
            elif kind == "conditional":
                written += work.body.written_for_others
            for _, name in work.params:
                names.append(name)
            for access in work.accesses:
                if type(access.owner) is Allocation:
                    allocation: Allocation = cython.cast(Allocation, access.owner)
                    if allocation.is_downloaded_to or (allocation.home_stream and access.may_write()):
                        written.append(allocation)
        self.param_names = frozenset(names) if names else _NO_NAMES
        self.written_for_others: list[Allocation] = list(dict.fromkeys(written)) if written else written
        return 0

    @property
    def has_foreign_work(self) -> bool:
        return bool(self.unreadable_reason) or "foreign" in self.kinds


def join_points(after: list[Any]) -> bytearray:
    """For each node, whether every node before it in the list precedes it, and every later one follows it."""
    count: cython.Py_ssize_t = len(after)
    is_join, is_followed = bytearray(count), bytearray(count)
    ends: cython.Py_ssize_t = 0
    index: cython.Py_ssize_t
    earlier: cython.Py_ssize_t
    for index in range(count):
        for earlier in cython.cast(tuple, after[index]):
            if not is_followed[earlier]:
                ends -= 1
            is_followed[earlier] = 1
        ends += 1
        is_join[index] = 1 if ends == 1 else 0
    # The earliest node that is the latest predecessor of some later one.
    reach: cython.Py_ssize_t = count
    for index in range(count - 1, -1, -1):
        is_join[index] = is_join[index] if reach >= index else 0
        latest: cython.Py_ssize_t = -1
        for earlier in cython.cast(tuple, after[index]):
            latest = max(latest, earlier)
        reach = min(reach, latest)
    return is_join

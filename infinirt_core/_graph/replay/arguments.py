"""Graph parameters: checks a launch's values, and patches them into a native executable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import WordFn
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free

from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import ByteAccess
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.program import Program
from infinirt_core._kernels.declarations import Access
from infinirt_core._kernels.launch import Launcher
from infinirt_core._memory.allocation import Allocation
from infinirt_core.plugin.records import NodePatch

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graph.replay.arguments import Update, Use

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import GRID_X, access_address


class Arguments:
    """The latest launch's values as argument slots: one for each name and way that kernels take it."""

    def __init__(self, recording: Recording) -> None:
        self.is_aliased = False
        self.places: dict[Any, int] = {}
        self.examples: list[Any] = []
        self.writes: dict[str, bool] = {}
        work: Any
        count = 0
        for work in recording.works:
            for index, name in work.params if work.kind == "kernel" else ():
                if self.places.setdefault(_key(work, index, name), count) == count:
                    self.examples.append((name, work, index, count))
                    count += 1 if index <= GRID_X else work.kernel._parameters[index].slot_count
                if index > GRID_X and isinstance(declared := work.kernel.params[index], Access):
                    self.writes[name] = self.writes.get(name, False) or declared is not Access.In
        works = recording.works if self.writes else []
        self.footprint = Footprint([access for work in works for access in work.accesses])
        self.bits = cython.cast(cython.p_ulonglong, zeroed(count, cython.sizeof(cython.ulonglong)))

    def __dealloc__(self) -> None:
        free(self.bits)

    def bind(self, queue: Queue, values: dict[str, Any]) -> list[Any]:
        """Take the values, and make the queue hold them. Return the imported ones that may be written."""
        place: cython.Py_ssize_t
        index: cython.Py_ssize_t
        accesses: dict[str, ByteAccess] = {}
        imported = []
        self.is_aliased = False
        for name, work, index, place in self.examples:
            kernel: Launcher = work.kernel
            if index <= GRID_X:
                self.bits[place] = kernel._grid_length(work, GRID_X - index, values[name])
                continue
            access: ByteAccess | None = kernel._describe(index, values[name], queue, self.bits + place)
            if access is None or not access.above:
                self.is_aliased = self.is_aliased or (name in self.writes and values[name] is not None)
            if access is not None:
                allocation: Allocation = cython.cast(Allocation, access.owner)
                allocation.stay_put()
                queue.hold(allocation.resource)
                self.is_aliased = self.is_aliased or allocation.is_watched
                if access.param >= 0:
                    self.bits[place] = access_address(access)
                    reach: ByteAccess = kernel._reach(access)
                    if name not in accesses or reach.is_reach:
                        accesses[name] = reach
                if allocation.home_stream and access.may_write():
                    imported.append(allocation)
        if accesses and not self.is_aliased:
            writes = [self.writes[name] for name in accesses]
            self.is_aliased = self.footprint.conflicts(list(accesses.values()), writes)
        return imported


class PatchedProgram(Program):
    """Before each launch, it updates the nodes whose values have changed."""

    def __init__(
        self,
        native: Handle,
        keep: object,
        arguments: Arguments,
        works: Sequence[Any],
        patches: Sequence[NodePatch],
    ) -> None:
        super().__init__(native, keep)
        self.arguments = arguments
        self.number = 0  # A launch with an alias runs another program.
        uses = [
            (patch.slots + 8 * (taker.start + slot), arguments.places[name, taker.key] + slot, node)
            for node, (work, patch) in enumerate(zip(works, patches, strict=True))
            for name, taker in _takers(work)
            for slot in range(taker.slot_count)
        ]
        self.uses = cython.cast(cython.pointer[Use], zeroed(len(uses), cython.sizeof(Use)))
        self.updates = cython.cast(cython.pointer[Update], zeroed(len(patches), cython.sizeof(Update)))
        self.use_count, self.node_count = len(uses), len(patches)
        place: cython.Py_ssize_t
        for place, (slot, value, node) in enumerate(uses):
            self.uses[place].slot = cython.cast(cython.p_ulonglong, cython.cast(cython.size_t, slot))
            self.uses[place].value, self.uses[place].node = value, node
        for place, patch in enumerate(patches):
            update: cython.pointer[Update] = self.updates + place
            update.function = cython.cast(WordFn, cython.cast(cython.size_t, patch.function))
            update.a, update.b, update.c = patch.arguments
            update.lengths = [-1, -1, -1]
            for index, name in works[place].params:
                if index <= GRID_X:
                    update.lengths[GRID_X - index] = arguments.places[_key(works[place], index, name)]
                    update.grid = cython.cast(cython.p_uint, cython.cast(cython.size_t, patch.grid))
                    update.enable = cython.cast(WordFn, cython.cast(cython.size_t, patch.enable))

    def __dealloc__(self) -> None:
        free(self.uses)
        free(self.updates)

    def run(self, queue: Queue) -> cython.int:
        place: cython.Py_ssize_t
        for place in range(self.use_count):
            use: cython.pointer[Use] = self.uses + place
            if use.slot[0] != self.arguments.bits[use.value]:
                use.slot[0] = self.arguments.bits[use.value]
                self.updates[use.node].is_due = True
        status: cython.int = 0
        previous: cython.size_t = queue.driver.enter()
        with cython.nogil:
            for place in range(self.node_count):
                update: cython.pointer[Update] = self.updates + place
                if update.grid != cython.NULL and status == 0:
                    status = _set_grid(update, self.arguments.bits)
                if update.is_due and update.function != cython.NULL and status == 0:
                    status = update.function(update.a, update.b, update.c, 0, 0)
                    update.is_due = status != 0
        queue.driver.leave(previous)
        queue.driver.check(status, "setting a graph's parameters")
        return Program.run(self, queue)


def _takers(work: Any) -> list[tuple[str, Any]]:
    return [(name, work.kernel._parameters[index]) for index, name in work.params if index > GRID_X]


def _key(work: Any, index: int, name: str) -> tuple[Any, ...]:
    if index <= GRID_X:
        return name, index, work.op().cluster, work.kernel._cluster
    return name, work.kernel._parameters[index].key


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _set_grid(update: cython.pointer[Update], bits: cython.p_ulonglong) -> cython.int:
    axis: cython.int
    is_empty: cython.bint = False
    for axis in range(3):
        if update.lengths[axis] >= 0:
            length: cython.uint = bits[update.lengths[axis]]
            is_empty = is_empty or length == 0
            if length and length != update.grid[axis]:
                update.grid[axis], update.is_due = length, True
    if is_empty == update.is_disabled:
        return 0
    status: cython.int = update.enable(update.a, update.b, not is_empty, 0, 0)
    if status == 0:
        update.is_disabled = is_empty
    return status

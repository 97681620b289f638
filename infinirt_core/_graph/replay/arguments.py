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
    from infinirt_core._engine.work import access_address


class Arguments:
    """The latest launch's values as argument slots: one for each name and type that kernels declare."""

    def __init__(self, recording: Recording) -> None:
        self.is_aliased = False
        self.places: dict[Any, int] = {}
        self.examples: list[Any] = []
        self.writes: dict[str, bool] = {}
        work: Any
        for work in recording.works:
            for index, name in work.params if work.kind == "kernel" else ():
                declared = work.kernel.params[index]
                if self.places.setdefault((name, declared), len(self.examples)) == len(self.examples):
                    self.examples.append((name, work.kernel, index))
                if isinstance(declared, Access):
                    self.writes[name] = self.writes.get(name, False) or declared is not Access.In
        works = recording.works if self.writes else []
        self.footprint = Footprint([access for work in works for access in work.accesses])
        self.bits = cython.cast(
            cython.p_ulonglong, zeroed(len(self.examples), cython.sizeof(cython.ulonglong))
        )

    def __dealloc__(self) -> None:
        free(self.bits)

    def bind(self, queue: Queue, values: dict[str, Any]) -> list[Any]:
        """Take the values, and make the queue hold them. Return the imported ones that may be written."""
        place: cython.Py_ssize_t
        kernel: Launcher
        accesses: dict[str, ByteAccess] = {}
        imported = []
        self.is_aliased = False
        for place in range(len(self.examples)):
            name, kernel, index = self.examples[place]
            access: ByteAccess | None = kernel._describe(index, values[name], queue, self.bits + place)
            if access is None or not access.above:
                self.is_aliased = self.is_aliased or (name in self.writes and values[name] is not None)
            if access is not None:
                allocation: Allocation = cython.cast(Allocation, access.owner)
                allocation.stay_put()
                queue.hold(allocation.resource)
                self.is_aliased = self.is_aliased or allocation.is_watched
                if access.param >= 0:
                    self.bits[place], accesses[name] = access_address(access), access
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
            (patch.slots + 8 * index, arguments.places[name, work.kernel.params[index]], node)
            for node, (work, patch) in enumerate(zip(works, patches, strict=True))
            for index, name in work.params
        ]
        self.uses = cython.cast(cython.pointer[Use], zeroed(len(uses), cython.sizeof(Use)))
        self.updates = cython.cast(cython.pointer[Update], zeroed(len(patches), cython.sizeof(Update)))
        self.use_count, self.node_count = len(uses), len(patches)
        place: cython.Py_ssize_t
        for place, (slot, value, node) in enumerate(uses):
            self.uses[place].slot = cython.cast(cython.p_ulonglong, cython.cast(cython.size_t, slot))
            self.uses[place].value, self.uses[place].node = value, node
        for place, patch in enumerate(patches):
            self.updates[place].function = cython.cast(WordFn, cython.cast(cython.size_t, patch.function))
            self.updates[place].a, self.updates[place].b, self.updates[place].c = patch.arguments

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
                if update.is_due and update.function != cython.NULL and status == 0:
                    status = update.function(update.a, update.b, update.c, 0, 0)
                    update.is_due = status != 0
        queue.driver.leave(previous)
        queue.driver.check(status, "setting a graph's parameters")
        return Program.run(self, queue)

"""Graph parameters: checks a launch's values, and patches them into a native executable."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.infinirt_core.device.abi import WordFn

from infinirt_core.device.graph_param import Param
from infinirt_core.device.kernel import Kernel
from infinirt_core.device.memory import Region
from infinirt_core.device.params import Access
from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Handle
from infinirt_core.device.work import Work
from infinirt_core.graph.footprint import Footprint
from infinirt_core.graph.nodes import Recording
from infinirt_core.graph.program import Program
from infinirt_core.plugin.errors import ArgumentTypeError
from infinirt_core.plugin.records import NodePatch

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.graph.bindings import Update, Use

    from infinirt_core import cython_types as cython
else:
    import cython


def param_names(recording: Recording) -> frozenset[str]:
    if recording.native_is_whole:
        return frozenset()
    return frozenset([name for node in recording.nodes for name in (node.work.params or {}).values()])


def check_names(graph: str, names: Collection[str], values: dict[str, Any]) -> None:
    if len(values) != len(names) or not all([name in values for name in names]):
        raise ArgumentTypeError(
            f"{graph} takes values for {sorted(names)}, and got them for {sorted(values)}"
        )


class Bindings:
    """The latest launch's values as argument slots: one for each name and type that kernels declare.

    The optimiser took each tensor parameter to be apart from all other memory. `is_aliased` says that one
    is not.
    """

    def __init__(self, recording: Recording) -> None:
        self.names = param_names(recording)
        self.is_aliased = False
        self.places: dict[Any, int] = {}
        self.examples: list[Any] = []
        self.writes: dict[str, bool] = {}
        for node in recording.nodes:
            kernel = node.work.kernel
            for index, name in (node.work.params or {}).items() if kernel is not None else ():
                assert kernel is not None
                declared = kernel.params[index]
                if self.places.setdefault((name, declared), len(self.examples)) == len(self.examples):
                    self.examples.append((name, kernel, index))
                if isinstance(declared, Access):
                    self.writes[name] = self.writes.get(name, False) or declared is not Access.In
        touches = [touch for node in recording.nodes for touch in node.work.touches] if self.writes else []
        self.footprint, self.written = Footprint(touches), list(self.writes.values())
        self.bits = cython.cast(
            cython.p_ulonglong, _zeroed(len(self.examples), cython.sizeof(cython.ulonglong))
        )

    def __dealloc__(self) -> None:
        PyMem_Free(self.bits)

    def bind(self, queue: Queue, values: dict[str, Any]) -> cython.int:
        """Other libraries' arrays in `values` are replaced by views, and the queue takes hold of all."""
        place: cython.Py_ssize_t
        kernel: Kernel
        for place in range(len(self.examples)):
            name, kernel, index = self.examples[place]
            if kernel._pack(index, values[name], self.bits + place):
                if isinstance(values[name], Param):
                    raise values[name].outside_a_capture()
                values[name] = kernel._foreign(index, values[name], queue)
                kernel._pack(index, values[name], self.bits + place)
        self.is_aliased = False
        if self.writes:
            regions = [values[name] for name in self.writes if isinstance(values[name], Region)]
            for region in regions:
                queue.hold(cython.cast(Region, region)._memory.resource)
            self.is_aliased = len(regions) < len(self.writes) or self.footprint.conflicts(
                regions, self.written
            )
        return 0


class PatchedProgram(Program):
    """Before each launch, it updates the nodes whose values have changed."""

    def __init__(
        self,
        native: Handle,
        keep: object,
        bindings: Bindings,
        works: Sequence[Work],
        patches: Sequence[NodePatch],
    ) -> None:
        super().__init__(native, keep)
        self.bindings = bindings
        uses = [
            (patch.slots + 8 * index, bindings.places[name, work.kernel.params[index]], node)
            for node, (work, patch) in enumerate(zip(works, patches, strict=True))
            for index, name in (work.params or {}).items()
            if work.kernel is not None
        ]
        self.uses = cython.cast(cython.pointer[Use], _zeroed(len(uses), cython.sizeof(Use)))
        self.updates = cython.cast(cython.pointer[Update], _zeroed(len(patches), cython.sizeof(Update)))
        self.use_count, self.node_count = len(uses), len(patches)
        place: cython.Py_ssize_t
        for place, (slot, value, node) in enumerate(uses):
            self.uses[place].slot = cython.cast(cython.p_ulonglong, cython.cast(cython.size_t, slot))
            self.uses[place].value, self.uses[place].node = value, node
        for place, patch in enumerate(patches):
            self.updates[place].function = cython.cast(WordFn, cython.cast(cython.size_t, patch.function))
            self.updates[place].a, self.updates[place].b, self.updates[place].c = patch.arguments

    def __dealloc__(self) -> None:
        PyMem_Free(self.uses)
        PyMem_Free(self.updates)

    def run(self, queue: Queue) -> cython.int:
        place: cython.Py_ssize_t
        for place in range(self.use_count):
            use: cython.pointer[Use] = self.uses + place
            if use.slot[0] != self.bindings.bits[use.value]:
                use.slot[0] = self.bindings.bits[use.value]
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


@cython.cfunc
def _zeroed(count: cython.size_t, size: cython.size_t) -> cython.p_void:
    memory: cython.p_void = PyMem_Calloc(count + 1, size)
    if memory == cython.NULL:
        raise MemoryError
    return memory

"""A graph on its way through the passes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.context import Context
from infinirt_core._engine.work import KernelWork, Work
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.ops import GraphPass, Step

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

_TABLE_BLOCK = 64 << 10
_PATIENCE_SECONDS = 1
BLOCKERS_SHOWN = cython.declare(cython.Py_ssize_t, 5)


@cython.no_gc
@cython.cclass
class PlannedStep:
    """A `Step` in the form that the core's passes work on."""

    if not cython.compiled:
        first: int
        nodes: list[int] | None
        after: tuple[PlannedStep, ...]
        op: Any
        kernel: int
        variant: int
        rows: int
        half: int
        early: bool
        is_fixed: bool
        place: int
        depth: int
        scratch: int

    def node_indices(self) -> list[int]:
        return [self.first] if self.nodes is None else self.nodes


def new_step(index: cython.Py_ssize_t, work: Work, after: tuple[Any, ...]) -> PlannedStep:
    step: PlannedStep = PlannedStep.__new__(PlannedStep)
    step.first, step.after = index, after
    if type(work) is KernelWork:
        step.kernel = cython.cast(KernelWork, work).launch.kernel
    return step


class Plan:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.context: Context = recording.context
        self.works: list[Any] = recording.works
        self.steps: list[PlannedStep] = []
        self.height = 0
        self.notes: dict[str, list[Any]] = {}
        self.tables: list[tuple[Any, bytearray]] = []
        self.conditionals: dict[int, tuple[Any, Plan]] = {}
        self.variants: dict[object, Any] = {}
        self.can_load_code: bool | None = None

    def link_as_captured(self) -> None:
        index: cython.Py_ssize_t
        for index in range(len(self.works)):
            after = tuple([self.steps[earlier] for earlier in self.recording.after[index]])
            self.steps.append(new_step(index, self.works[index], after))
        self.renumber()

    def renumber(self) -> cython.int:
        """Call it after a change to the steps or their edges. Steps of one depth are independent."""
        step: PlannedStep
        earlier: PlannedStep
        place: cython.Py_ssize_t = 0
        self.height = 0
        for step in self.steps:
            step.place, step.depth = place, 0
            for earlier in step.after:
                step.depth = max(step.depth, earlier.depth + 1)
            self.height = max(self.height, step.depth + 1)
            place += 1
        return 0

    def kind_of(self, step: PlannedStep) -> str:
        kind: str = (self.works[step.first] if step.op is None else step.op).kind
        return kind

    def note(self, name: str, text: str) -> cython.int:
        """Say what a pass did."""
        self.notes.setdefault(name, ["", [], 0])[0] = text
        return 0

    def blocked(self, name: str, index: cython.Py_ssize_t, reason: object) -> cython.int:
        """Say why a pass left a node: a sentence's end, or the index of a node that it waits for."""
        note: list[Any] = self.notes[name] if name in self.notes else self.notes.setdefault(name, ["", [], 0])
        if len(note[1]) < BLOCKERS_SHOWN:
            note[1].append((index, reason))
        else:
            note[2] += 1
        return 0

    def variant(self, step: PlannedStep, rows: cython.int, wait: Any, signals: cython.bint) -> Any:
        """The backend's variant of a step's kernel, or the reason that there is none."""
        work = self.works[step.first]
        kernel = cython.cast(KernelWork, work).kernel if type(work) is KernelWork else None
        known: dict[object, Any] = self.variants if kernel is None else kernel._variants
        key = step.kernel, rows, id(wait), signals
        if (found := known.get(key)) is not None:
            return found
        if self.can_load_code is None:
            self.can_load_code = self.context.can_load_code(_PATIENCE_SECONDS)
        if not self.can_load_code:
            return "loading its variant would have waited for a pending host function"
        try:
            found = self.context.driver.call(
                "kernel_variant", step.kernel, rows > 0, wait, max(rows, 1), signals
            )
        except UnsupportedError as error:
            found = str(error)
        return known.setdefault(key, found)

    def add_table(self, rows: Any) -> bytes:
        """Reserve device memory for `rows`, and return its address as a kernel's argument slot."""
        if not self.tables or len(self.tables[-1][1]) + len(rows) > self.tables[-1][0].size:
            block = self.recording.transfers.allocator.take(max(len(rows), _TABLE_BLOCK))
            self.tables.append((block, bytearray()))
        block, contents = self.tables[-1]
        address: cython.size_t = block.address + len(contents)
        contents += rows + bytes(-len(rows) % 32)
        slot: bytes = cython.cast(cython.p_char, cython.address(address))[: cython.sizeof(address)]
        return slot

    def upload_tables(self) -> None:
        """Start the uploads. The transfer queue must be waited for before a launch."""
        for block, contents in self.tables:
            self.recording.transfers.start_writing(block, bytes(contents))
            contents.clear()

    def to_steps(self) -> list[Step]:
        """The steps as a plugin takes them."""
        planned: PlannedStep
        earlier: PlannedStep
        steps: list[Step] = []
        for planned in self.steps:
            op, is_patchable = planned.op, False
            if planned.nodes is None:
                work: Work = self.works[planned.first]
                is_patchable = len(work.params) > 0
                if op is None:
                    is_conditional = self.conditionals and planned.first in self.conditionals
                    op = self.conditionals[planned.first][0] if is_conditional else work.op()
            if planned.variant:
                op.kernel = planned.variant
            after = [steps[earlier.place] for earlier in planned.after]
            nodes = [planned.first] if planned.nodes is None else planned.nodes[:]
            steps.append(Step(op, after, nodes, planned.early, is_patchable))
        return steps

    def run_plugin_pass(self, extra: GraphPass) -> None:
        planned: PlannedStep
        given = self.to_steps()
        before: dict[Step, Any] = {
            step: (step.op, planned) for step, planned in zip(given, self.steps, strict=True)
        }
        steps, text = extra.run(given)
        made: dict[Step, PlannedStep] = {}
        for step in steps:
            op, planned = before.get(step, (None, None))
            if op is not step.op:  # Nothing is known of what the pass has put there.
                planned = PlannedStep.__new__(PlannedStep)
                planned.first, planned.is_fixed = step.nodes[0] if step.nodes else 0, True
                planned.nodes = None if len(step.nodes) == 1 else list(step.nodes)
            planned.op = step.op
            planned.after, planned.early = tuple([made[earlier] for earlier in step.after]), step.early
            made[step] = planned
        self.steps = list(made.values())
        self.renumber()
        self.note(extra.name, text)

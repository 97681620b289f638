"""Turns a recording into what can be launched."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod

from infinirt_core.device.resource import Handle
from infinirt_core.device.upkeep import await_any, collect, destroy_unused
from infinirt_core.graph.bindings import Bindings, PatchedProgram
from infinirt_core.graph.nodes import Recording
from infinirt_core.graph.passes import make_plan
from infinirt_core.graph.plan import Plan, as_captured
from infinirt_core.graph.program import EmulatedProgram, Program
from infinirt_core.graph.trial import Trial
from infinirt_core.plugin.errors import Error, ResourceLimitError
from infinirt_core.plugin.ops import KernelOp, Step

# A graph that lost this share of its nodes, all of them small, needs no trial.
_CLEAR_SHRINKAGE = 8
_SMALL_NODE_BYTES = 1 << 20
_FEW_BLOCKS = 16


@dataclass
class Lowered:
    """The program to launch first, and how it came about. Without a `plan`, `verdict` says why."""

    program: Program
    verdict: str
    plan: Plan | None = None
    trial: Trial | None = None


def lower(recording: Recording, optimize: bool, bindings: Bindings | None) -> Lowered:
    driver = recording.driver
    capabilities = driver.device.capabilities
    destroy_unused(driver)
    if lacking := _lacking(recording):
        program = EmulatedProgram(driver, [node.work.op for node in recording.nodes], recording)
        return Lowered(program, f"replayed call by call: {capabilities[lacking].reason}")
    builder = _Builder(recording, bindings)
    obstacle = recording.hidden or ("" if optimize else "optimize=False")
    if not obstacle and not capabilities["graph_branches"]:
        obstacle = capabilities["graph_branches"].reason
    if obstacle:
        return Lowered(builder.as_captured(), f"replayed as captured: {obstacle}")
    with _no_garbage_collection():
        plan = make_plan(recording)
        if _changes_nothing(plan):
            return Lowered(builder.as_captured(), "replayed as captured: no pass changed it", plan)
        optimised = builder.build(plan.steps, plan.tables)
        if _clearly_wins(plan) or not capabilities["timing"]:
            return Lowered(optimised, "replayed as optimised", plan)
        trial = Trial(driver, optimised, builder.as_captured())
    return Lowered(optimised, "its first launches will time it against the captured order", plan, trial)


def _lacking(recording: Recording) -> str | None:
    """A capability that a native graph of the nodes would need. Capture, though, sees an emulated fill."""
    driver = recording.driver
    needs = {"host": "host_functions"} | ({"fill": "fill"} if "graph_build" in driver.hooks else {})
    emulated = {kind: name for kind, name in needs.items() if not driver.device.capabilities[name].is_native}
    if not driver.device.capabilities["graph"].is_native:
        return "graph"
    return (
        next((emulated[node.kind] for node in recording.nodes if node.kind in emulated), None)
        if emulated
        else None
    )


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The passes make many objects and no cycles. Collections would take longer than the passes do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Builder:
    def __init__(self, recording: Recording, bindings: Bindings | None) -> None:
        self._recording = recording
        self._driver = recording.driver
        self._bindings = bindings

    def as_captured(self) -> Program:
        recording = self._recording
        if recording.native is not None and recording.native_is_whole:
            return Program(self._instantiate(recording.native), recording)
        if "graph_build" in self._driver.hooks:
            return self.build(as_captured(recording.nodes), None)
        return Program(self._instantiate(self._with_room(self._capture_again)), recording)

    def build(self, steps: list[Step], tables: object) -> Program:
        recording, driver = self._recording, self._driver
        origin = 0 if recording.native is None else recording.native.value
        graph = driver.own("graph_destroy", driver.call("graph_build", steps, origin))
        executable = self._instantiate(graph)
        if self._bindings is None:
            return Program(executable, (recording, tables))
        patches = driver.call("graph_patches", graph.value, executable.value)
        works = [recording.nodes[step.nodes[0]].work for step in steps if step.patchable]
        return PatchedProgram(executable, (recording, tables, graph, patches), self._bindings, works, patches)

    def _capture_again(self) -> Handle:
        """Make a native graph of nodes that only the core has recorded."""
        driver = self._driver
        with driver.device.stream() as private:
            stream = private._use().handle
            driver.call("capture_begin", stream)
            try:
                for node in self._recording.nodes:
                    driver.issue(node.work.op, stream)
            except BaseException:
                with suppress(Error):
                    driver.call("graph_destroy", driver.call("capture_end", stream))
                raise
            return driver.own("graph_destroy", driver.call("capture_end", stream))

    def _instantiate(self, graph: Handle) -> Handle:
        driver = self._driver
        return self._with_room(
            lambda: driver.own("graph_exec_destroy", driver.call("graph_instantiate", graph.value))
        )

    def _with_room(self, make: Callable[[], Handle]) -> Handle:
        try:
            return make()
        except ResourceLimitError:
            # Executables that were dropped still count while their replays are queued.
            collect(self._driver)
            while await_any(self._driver):
                collect(self._driver)
            return make()


def _changes_nothing(plan: Plan) -> bool:
    return len(plan.steps) == len(plan.nodes) and all(
        step.op is node.work.op and {earlier.nodes[0] for earlier in step.after} == set(node.after)
        for step, node in zip(plan.steps, plan.nodes, strict=True)
    )


def _is_small_and_early(step: Step) -> bool:
    op = step.op
    return step.early and isinstance(op, KernelOp) and prod(op.grid) <= _FEW_BLOCKS and not op.shared


def _clearly_wins(plan: Plan) -> bool:
    if len(plan.steps) * _CLEAR_SHRINKAGE > len(plan.nodes):
        # Kernels that start early can lose only by taking the room of those before them.
        return len(plan.steps) > _CLEAR_SHRINKAGE and all(map(_is_small_and_early, plan.steps[1:]))
    touched = sum(touch.high - touch.low for node in plan.nodes for touch in node.work.touches)
    return touched <= _SMALL_NODE_BYTES * len(plan.nodes)

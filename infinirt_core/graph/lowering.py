"""Turns a recording into what can be launched."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from infinirt_core.device.upkeep import await_any, collect, destroy_unused
from infinirt_core.graph.nodes import Recording
from infinirt_core.graph.passes import make_plan
from infinirt_core.graph.plan import Plan, as_captured
from infinirt_core.graph.program import EmulatedProgram, Program
from infinirt_core.graph.trial import Trial
from infinirt_core.plugin.errors import Error, ResourceLimitError
from infinirt_core.plugin.ops import Step

# A graph that lost this share of its nodes, all of them small, needs no trial.
_CLEAR_SHRINKAGE = 8
_SMALL_NODE_BYTES = 1 << 20


@dataclass
class Lowered:
    """The program to launch first, and how it came about. Without a `plan`, `verdict` says why."""

    program: Program
    verdict: str
    plan: Plan | None = None
    trial: Trial | None = None


def lower(recording: Recording, optimize: bool) -> Lowered:
    driver = recording.driver
    capabilities = driver.device.capabilities
    destroy_unused(driver)
    calls_host = any(node.kind == "host" for node in recording.nodes)
    for needed in ["graph", "host_functions"] if calls_host else ["graph"]:
        if not capabilities[needed].is_native:
            program = EmulatedProgram(driver, [node.work.op for node in recording.nodes], recording)
            return Lowered(program, f"replayed call by call: {capabilities[needed].reason}")
    obstacle = recording.hidden or ("" if optimize else "optimize=False")
    if not obstacle and not capabilities["graph_branches"]:
        obstacle = capabilities["graph_branches"].reason
    if obstacle:
        return Lowered(_as_captured(recording), f"replayed as captured: {obstacle}")
    plan = make_plan(recording)
    if _changes_nothing(plan):
        return Lowered(_as_captured(recording), "replayed as captured: no pass changed it", plan)
    optimised = _build(recording, plan.steps, plan.tables)
    if _clearly_wins(plan) or not capabilities["timing"]:
        return Lowered(optimised, "replayed as optimised", plan)
    trial = Trial(driver, optimised, _as_captured(recording))
    return Lowered(optimised, "its first launches will time it against the captured order", plan, trial)


def _as_captured(recording: Recording) -> Program:
    driver = recording.driver
    if recording.native is not None:
        return _instantiate(recording, recording.native.value, None)
    if "graph_build" in driver.hooks:
        return _build(recording, as_captured(recording.nodes), None)
    return _instantiate_once(recording, _capture_again(recording), None)


def _capture_again(recording: Recording) -> int:
    """Make a native graph of nodes that only the core has recorded."""
    driver = recording.driver
    with driver.device.stream() as private:
        stream = private._use().handle
        driver.call("capture_begin", stream)
        try:
            for node in recording.nodes:
                driver.issue(node.work.op, stream)
        except BaseException:
            with suppress(Error):
                driver.call("graph_destroy", driver.call("capture_end", stream))
            raise
        return int(driver.call("capture_end", stream))


def _build(recording: Recording, steps: list[Step], tables: object) -> Program:
    origin = 0 if recording.native is None else recording.native.value
    return _instantiate_once(recording, recording.driver.call("graph_build", steps, origin), tables)


def _instantiate_once(recording: Recording, graph: int, tables: object) -> Program:
    try:
        return _instantiate(recording, graph, tables)
    finally:
        recording.driver.call("graph_destroy", graph)


def _instantiate(recording: Recording, graph: int, tables: object) -> Program:
    driver = recording.driver
    try:
        executable = driver.call("graph_instantiate", graph)
    except ResourceLimitError:
        # Executables that were dropped still count while their replays are queued.
        collect(driver)
        while await_any(driver):
            collect(driver)
        executable = driver.call("graph_instantiate", graph)
    return Program(driver.own("graph_exec_destroy", executable), (recording, tables))


def _changes_nothing(plan: Plan) -> bool:
    return len(plan.steps) == len(plan.nodes) and all(
        step.op is node.work.op and {earlier.nodes[0] for earlier in step.after} == set(node.after)
        for step, node in zip(plan.steps, plan.nodes, strict=True)
    )


def _clearly_wins(plan: Plan) -> bool:
    if len(plan.steps) * _CLEAR_SHRINKAGE > len(plan.nodes):
        return False
    touched = sum(touch.high - touch.low for node in plan.nodes for touch in node.work.touches)
    return touched <= _SMALL_NODE_BYTES * len(plan.nodes)

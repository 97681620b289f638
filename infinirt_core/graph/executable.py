"""An instantiated graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython

from infinirt_core.device.driver import Driver
from infinirt_core.device.queue import Queue
from infinirt_core.device.work import Recorder
from infinirt_core.graph.lowering import lower
from infinirt_core.graph.nodes import Recording
from infinirt_core.graph.plan import Plan
from infinirt_core.graph.program import Program
from infinirt_core.graph.trial import Trial
from infinirt_core.plugin.errors import ClosedError, DeviceMismatchError, UnsupportedError

if TYPE_CHECKING:
    from infinirt_core.device import resource
    from infinirt_core.device.device import Device
    from infinirt_core.device.stream import Stream, as_stream


class GraphExec:
    """Replays a graph, which it outlives. It keeps alive all that the graph uses."""

    def __init__(self, recording: Recording, optimize: cython.bint) -> None:
        self._driver: Driver = recording.driver
        self._recording: Recording | None = recording
        self._name = recording.name
        self._check_open()
        lowered = lower(recording, optimize)
        self._program: Program | None = lowered.program
        self._plan: Plan | None = lowered.plan
        self._trial: Trial | None = lowered.trial
        self._verdict = lowered.verdict

    @property
    def device(self) -> Device:
        return self._driver.device

    @cython.annotation_typing(False)
    def launch(self, stream: Stream) -> None:
        """Queue a replay. On a capturing stream, the graph's nodes become part of that capture."""
        self._launch(stream)

    def explain(self) -> str:
        """Say what each pass did, and what kept it from doing more."""
        recording = self._check_open()
        self._settle_trial()
        count = len(recording.nodes)
        steps = f", optimised to {len(self._plan.steps)} steps" if self._plan else ""
        lines = [f"{self._name}: {count} nodes on {self._driver.name}{steps}"]
        for name, (summary, *details) in self._plan.notes.items() if self._plan else ():
            lines += [f"{name}: {summary}", *[f"    {detail}" for detail in details]]
        return "\n".join([*lines, self._verdict])

    def close(self) -> None:
        """Let go of what the graph uses. Replays that are already queued still finish."""
        self._program = self._recording = self._plan = self._trial = None

    def __repr__(self) -> str:
        return f"<executable of {self._name}>"

    def _launch(self, stream: object) -> cython.int:
        queue: Queue = as_stream(stream)._use()
        queue.admit("a graph launch")
        program: Program | None = self._program
        if program is None or self._closings_seen != resource.closings:
            self._check_open()
        if queue.driver is not self._driver:
            raise DeviceMismatchError(f"{self._name} is of {self._driver.name}, and {queue.name} is not")
        if queue.recorder is not None:
            self._nest_in(queue, queue.recorder)
        elif self._trial is not None:
            self._launch_on_trial(queue)
        elif program is not None:
            program.run(queue)
        return 0

    def _check_open(self) -> Recording:
        if self._recording is None:
            raise ClosedError(f"this executable of {self._name} was closed")
        closings = resource.closings
        for owner in self._recording.owners:
            if owner.resource is None:
                raise ClosedError(f"{owner} was closed, and {self._name} uses it")
        self._closings_seen = closings
        return self._recording

    def _settle_trial(self) -> None:
        if self._trial is not None and (outcome := self._trial.outcome()) is not None:
            self._program, self._verdict = outcome
            self._trial = None

    def _launch_on_trial(self, queue: Queue) -> None:
        self._settle_trial()
        if (runner := self._trial or self._program) is not None:
            runner.run(queue)

    def _nest_in(self, queue: Queue, recorder: Recorder) -> None:
        recording = self._check_open()
        if recording.hidden or recording.lender or "foreign" in {node.kind for node in recording.nodes}:
            raise UnsupportedError(f"{self._name} holds other libraries' work, so it cannot join a capture")
        for node in recording.nodes:
            queue.submit(node.work)
        for owner in {owner for node in recording.nodes for owner in node.work.owners} - set(
            recording.owners
        ):
            recorder.disown(owner)

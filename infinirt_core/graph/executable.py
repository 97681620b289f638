"""An instantiated graph."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from infinirt_core.device.driver import Driver
from infinirt_core.device.queue import Queue
from infinirt_core.device.work import Work
from infinirt_core.graph.bindings import Bindings, check_names, param_names
from infinirt_core.graph.lowering import lower
from infinirt_core.graph.nodes import Recording
from infinirt_core.graph.plan import Plan
from infinirt_core.graph.program import Program, Turnstile
from infinirt_core.graph.segments import split
from infinirt_core.graph.trial import Trial
from infinirt_core.plugin.errors import ClosedError, DeviceMismatchError, UnsupportedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device import resource
    from infinirt_core.device.device import Device
    from infinirt_core.device.queue import current_observers
    from infinirt_core.device.stream import Stream, as_stream
else:
    import cython


class GraphExec:
    """Replays a graph, which it outlives. It keeps alive all that the graph uses."""

    def __init__(self, recording: Recording, optimize: cython.bint) -> None:
        self._driver: Driver = recording.driver
        self._recording: Recording | None = recording
        self._name = recording.name
        self._check_open()
        self._bindings: Bindings | None = Bindings(recording) if param_names(recording) else None
        self._aliased_launches = 0
        self._program: Program | None = None
        self._cautious: Program | None = None
        self._plan: Plan | None = None
        self._trial: Trial | None = None
        self._parts: list[Any] | None = None
        if (parts := split(recording)) is None:
            lowered = lower(recording, optimize, self._bindings)
            self._program, self._plan, self._trial = lowered.program, lowered.plan, lowered.trial
            self._verdict = lowered.verdict
        else:
            self._parts = [each if isinstance(each, Work) else GraphExec(each, optimize) for each in parts]
            self._verdict = f"replayed in {len(parts)} parts, since the launching thread has work to do in it"
        self._turnstiles: tuple[Any, ...] = recording.turnstiles
        if self._parts is not None or self._bindings is not None:
            self._turnstiles += (Turnstile(self._driver),)

    @property
    def device(self) -> Device:
        return self._driver.device

    @cython.annotation_typing(False)
    def launch(self, stream: Stream, /, **values: Any) -> None:
        """Queue a replay, with a value for each `Param`. On a capturing stream, it becomes part of that."""
        self._launch(stream, values)

    def explain(self) -> str:
        """Say what each pass did, and what kept it from doing more."""
        recording = self._check_open()
        self._settle_trial()
        count = len(recording.nodes)
        steps = f", optimised to {len(self._plan.steps)} steps" if self._plan else ""
        lines = [f"{self._name}: {count} nodes on {self._driver.name}{steps}"]
        for name, (summary, *details) in self._plan.notes.items() if self._plan else ():
            lines += [f"{name}: {summary}", *[f"    {detail}" for detail in details]]
        lines.append(self._verdict)
        if self._aliased_launches:
            lines.append(
                f"{self._aliased_launches} launches ran as captured, since a tensor parameter had an alias"
            )
        return "\n".join(
            lines + [part.explain() for part in self._parts or () if isinstance(part, GraphExec)]
        )

    def close(self) -> None:
        """Let go of what the graph uses. Replays that are already queued still finish."""
        self._program = self._cautious = self._recording = self._plan = self._trial = None
        self._parts = self._bindings = None

    def __repr__(self) -> str:
        return f"<executable of {self._name}>"

    def _launch(self, stream: Any, values: dict[str, Any] | None) -> cython.int:
        queue: Queue = as_stream(stream)._use()
        queue.admit("a graph launch")
        if self._recording is None or self._closings_seen != resource.closings:
            self._check_open()
        if queue.driver is not self._driver:
            raise DeviceMismatchError(f"{self._name} is of {self._driver.name}, and {queue.name} is not")
        if not (values or self._turnstiles or queue.is_diverted()):
            return self._run(stream, queue, values)
        if values is None:
            values = {}
        if values or self._bindings is not None:
            check_names(self._name, () if self._bindings is None else self._bindings.names, values)
        if queue.recorder is None:
            return self._launch_in_turn(stream, queue, values, 0)
        self._nest_in(stream, values)
        return 0

    def _launch_in_turn(
        self, stream: Any, queue: Queue, values: dict[str, Any], passed: cython.Py_ssize_t
    ) -> cython.int:
        if passed < len(self._turnstiles):
            turnstile: Turnstile = self._turnstiles[passed]
            turnstile.enter(queue)
            try:
                return self._launch_in_turn(stream, queue, values, passed + 1)
            finally:
                turnstile.leave(queue)
        queue.submitting(None)
        try:
            if self._bindings is not None:
                self._bindings.bind(queue, values)
            if (observers := current_observers()) is None:
                return self._run(stream, queue, values)
            launch = partial(self._run_observed, stream, queue, values)
            call_by_call = partial(submit_nodes, self._check_open(), stream, values)
            observers.replay(queue=queue, recording=self._recording, launch=launch, call_by_call=call_by_call)
            return 0
        finally:
            queue.submitted()

    def _run(self, stream: Any, queue: Queue, values: dict[str, Any] | None) -> cython.int:
        if self._parts is not None:
            self._run_parts(stream, values or {})
            return 0
        if self._bindings is not None and self._plan is not None and self._bindings.is_aliased:
            self._aliased_launches += 1
            if self._cautious is None:
                self._cautious = lower(self._check_open(), False, self._bindings).program
            return self._cautious.run(queue)
        if self._trial is not None:
            self._settle_trial()
        if (trial := self._trial) is not None:
            trial.run(queue)
        elif (program := self._program) is not None:
            cython.cast(Program, program).run(queue)
        return 0

    def _run_observed(self, stream: Stream, queue: Queue, values: dict[str, Any]) -> None:
        self._run(stream, queue, values)

    def _run_parts(self, stream: Stream, values: dict[str, Any]) -> None:
        for part in self._parts or ():
            if isinstance(part, Work):
                _submit(part, stream, values)
            else:
                bindings = cython.cast(GraphExec, part)._bindings
                part.launch(stream, **{name: values[name] for name in (bindings.names if bindings else ())})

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

    def _nest_in(self, stream: Stream, values: dict[str, Any]) -> None:
        recording, recorder = self._check_open(), stream._use().recorder
        assert recorder is not None
        if recording.has_foreign_work or isinstance(recording.lender, tuple):
            raise UnsupportedError(f"{self._name} holds other libraries' work, so it cannot join a capture")
        recorder.take_turns(recording.turnstiles)
        submit_nodes(recording, stream, values)
        for owner in {owner for node in recording.nodes for owner in node.work.owners} - set(
            recording.owners
        ):
            recorder.disown(owner)


def submit_nodes(recording: Recording, stream: Stream, values: dict[str, Any]) -> None:
    """Make the recorded calls again, one after another."""
    for node in recording.nodes:
        _submit(replace(node.work, source=node.source), stream, values)


def _submit(work: Work, stream: Stream, values: dict[str, Any]) -> None:
    if work.again is None:
        stream._use().submit(replace(work))
    else:
        work.again(stream, values)

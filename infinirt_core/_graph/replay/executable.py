"""An instantiated graph."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._graph.collector import pause_collector, resume_collector

from infinirt_core._engine.context import Context
from infinirt_core._engine.host_call import HostWork
from infinirt_core._engine.lifetimes import Owner
from infinirt_core._engine.queue import Queue
from infinirt_core._graph.control import ConditionalWork, events_in, run_while_set
from infinirt_core._graph.lock import ReplayLock
from infinirt_core._graph.nodes import first_user
from infinirt_core._graph.passes.pipeline import explain
from infinirt_core._graph.recording import Recording
from infinirt_core._graph.replay.arguments import Arguments
from infinirt_core._graph.replay.lowering import Lowering
from infinirt_core._graph.replay.segments import Replay, has_cuts, split, submit_node, submit_nodes
from infinirt_core.plugin.errors import ArgumentTypeError, ClosedError, DeviceMismatchError, UnsupportedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine import lifetimes
    from infinirt_core._engine.queue import _observers
    from infinirt_core._graph.lock import enter_locks, leave_locks


class Executable:
    """The base of the public `GraphExec`, which is why its own names start with `_`.

    `stream` is only passed on to eager segments.
    """

    def __init__(self, recording: Recording, optimize: cython.bint) -> None:
        self._context: Context = recording.context
        self._name = recording.name
        self._recording: Recording | None = recording
        self._optimize = optimize
        self._check_open()
        self._arguments: Arguments | None = Arguments(recording) if recording.param_names else None
        self._aliased_launches = 0
        self._lowering: Lowering | None = None
        self._cautious: Lowering | None = None
        self._parts: list[Any] | None = None
        self._events: list[Any] | None = None
        has_events: cython.bint = "event" in recording.kinds
        was_collecting: cython.bint = pause_collector()
        try:
            if "eager" in recording.kinds or ((recording.param_names or has_events) and has_cuts(recording)):
                self._parts = self._split(recording, recording.context.native)
            else:
                self._lowering = Lowering(recording, self._arguments, optimize)
        finally:
            if was_collecting:
                resume_collector()
        self._all_events: list[Any] | None = None
        if has_events or self._parts is not None:
            self._all_events = list(dict.fromkeys(events_in(recording))) or None
        if has_events and self._lowering is not None:
            records: list[Any] = [work for work in recording.works if work.kind == "event"]
            self._events = [(work.event, work.handle) for work in records if work.event is not None]
        has_more_to_do = recording.param_names or recording.host_works or recording.written_for_others
        is_plain = self._lowering is not None and len(recording.locks) == 1 and not has_more_to_do
        is_plain = is_plain and not recording.prologues and not has_events
        self._only_lock: ReplayLock | None = recording.locks[0] if is_plain else None

    def _split(self, recording: Recording, native: frozenset[str]) -> list[Any]:
        return [self._prepare(recording, part) for part in split(recording, native)]

    def _prepare(self, recording: Recording, part: Any) -> object:
        if isinstance(part, Recording):
            return Executable(part, self._optimize)
        work = recording.works[part]
        if isinstance(work, ConditionalWork):
            return work, Executable(work.body, self._optimize and part not in (recording.fixed or ()))
        return work

    def _launch(self, stream: object, queue: Queue, values: dict[str, Any] | None) -> cython.int:
        queue.admit("a graph launch")
        recording: Recording | None = self._recording
        if recording is None or self._closings_seen != lifetimes.closings:
            recording = self._check_open()
        if queue.driver is not self._context.driver:
            raise DeviceMismatchError(
                f"{self._name} was captured on {self._context.driver.name}, but {queue.name} is on "
                f"{queue.driver.name}"
            )
        if (values or recording.param_names) and recording.param_names != set(values or ()):
            raise ArgumentTypeError(
                f"{self._name} takes values for {sorted(recording.param_names)}, "
                f"and got them for {sorted(values or ())}"
            )
        if queue.recorder is not None:
            self._nest(recording, stream, queue, values or {})
            return 0
        lowering: Lowering | None = self._lowering
        program: cython.ulonglong = 0
        if lowering is not None and lowering.trial is None and _observers is None:
            program = lowering.program.number
            if (lock := self._only_lock) is not None:
                lock.enter(queue, program)
                try:
                    return lowering.program.run(queue)
                finally:
                    lock.leave(queue)
        enter_locks(recording.locks, queue, program)
        try:
            return self._launch_in_turn(recording, stream, queue, values)
        finally:
            leave_locks(recording.locks, len(recording.locks), queue)

    def _launch_in_turn(
        self, recording: Recording, stream: object, queue: Queue, values: dict[str, Any] | None
    ) -> cython.int:
        arguments: Arguments | None = self._arguments
        observers = None if recording.is_instrumented else _observers
        if arguments is None and observers is None:
            return self._run(stream, queue, values)
        queue.begin_call(None)
        try:
            imported = [] if arguments is None else arguments.bind(queue, values or {})
            if observers is None:
                self._run(stream, queue, values)
            else:
                run = partial(self._run, stream, queue, values)
                call_by_call = partial(_call_by_call, recording, stream, queue, values or {})
                observers.replay(replay=Replay(stream, queue, recording, values or {}, run, call_by_call))
        finally:
            queue.end_call()
        return _tell_others(imported, queue)

    def _run(self, stream: object, queue: Queue, values: dict[str, Any] | None) -> cython.int:
        recording: Recording | None = self._recording
        lowering: Lowering | None = self._lowering
        if recording is None:  # Another thread has closed it.
            recording = self._check_open()
        for prologue in recording.prologues:
            prologue(queue.handle)
        if self._events is not None and queue.driver.backlog is not None:
            # The backend may get this launch late, and would take a wait for its events as one for the last.
            self._parts = self._parts or self._split(recording, recording.context.native - {"graph_events"})
            lowering = None
        if lowering is None:
            self._run_parts(recording, stream, queue, values or {})
            return 0
        if self._arguments is not None and self._arguments.is_aliased and lowering.plan is not None:
            self._aliased_launches += 1
            if self._cautious is None:
                self._cautious = Lowering(recording, self._arguments, False)
            lowering = self._cautious
        if recording.host_works:
            self._run_with_host_functions(recording, lowering, queue)
        else:
            self._run_program(lowering, queue)
        if self._events is not None:
            for event, handle in self._events:
                event._replayed(queue, handle)
        return _tell_others(recording.written_for_others, queue)

    def _run_with_host_functions(self, recording: Recording, lowering: Lowering, queue: Queue) -> None:
        work: HostWork
        for work in recording.host_works:
            work.expect(queue)
        try:
            self._run_program(lowering, queue)
        except BaseException:
            for work in recording.host_works:
                work.withdraw()
            raise

    def _run_program(self, lowering: Lowering, queue: Queue) -> cython.int:
        if lowering.trial is not None:
            _settle_trial(lowering)
        if (trial := lowering.trial) is not None:
            trial.run(queue)
            return 0
        return lowering.program.run(queue)

    def _run_parts(self, recording: Recording, stream: object, queue: Queue, values: dict[str, Any]) -> None:
        for part in self._parts or ():
            if isinstance(part, Executable):
                names = cython.cast(Executable, part)._check_open().param_names
                launch(part, stream, queue, {name: values[name] for name in names})
            elif isinstance(part, tuple):
                work, body = part
                launch_body = partial(launch, body, stream, queue, work.body_values(values))
                run_while_set(recording.transfers, queue, work.flag, work.loops, launch_body)
            else:
                queue.hold(recording)
                submit_node(recording, stream, queue, values, part)

    def _extend_events(self, queue: Queue) -> cython.int:
        """Make waits for its events cover the work so far, which delivers what its launch has written."""
        if self._all_events is not None:
            for event in self._all_events:
                event._extend(queue)
        return 0

    def _nest(self, recording: Recording, stream: object, queue: Queue, values: dict[str, Any]) -> None:
        if recording.has_foreign_work or recording.is_imported:
            raise UnsupportedError(f"{self._name} holds other libraries' work, so it cannot join a capture")
        capture: Any = queue.recorder
        capture.include(
            queue, recording, not self._optimize, partial(submit_node, recording, stream, queue, values)
        )

    def _check_open(self) -> Recording:
        owner: Owner
        if self._recording is None:
            raise ClosedError(f"this executable of {self._name} was closed")
        closings = lifetimes.closings
        for owner in self._recording.owners:
            if owner.resource is None:
                user = first_user(self._recording, owner)
                raise ClosedError(f"{owner} was closed, and {user}{self._name} uses it")
        self._closings_seen = closings
        return self._recording

    @property
    def _plan(self) -> Any:
        return None if self._lowering is None else self._lowering.plan

    def _explain(self) -> Iterator[str]:
        heading = f"{self._name}: {len(self._check_open().works)} nodes on {self._context.driver.name}"
        lowering: Lowering | None = self._lowering
        if lowering is None:
            parts = self._parts or []
            yield heading
            yield f"replayed in {len(parts)} parts, since the launching thread has work to do in it"
            for part in parts:
                if isinstance(inner := part[1] if isinstance(part, tuple) else part, Executable):
                    yield from inner._explain()
                else:
                    yield f"the launching thread runs {inner.label}"
            return
        _settle_trial(lowering)
        if lowering.plan is None:
            yield heading
        else:
            yield f"{heading}, optimised to {len(lowering.plan.steps)} steps"
            yield from explain(lowering.plan)
        yield lowering.verdict
        if self._aliased_launches:
            yield f"{self._aliased_launches} launches ran as captured, since a tensor parameter had an alias"

    def _close(self) -> None:
        self._recording = self._lowering = self._cautious = self._parts = self._arguments = None
        self._events = self._all_events = None


def launch(executable: Executable, stream: object, queue: Queue, values: dict[str, Any]) -> None:
    executable._launch(stream, queue, values)


def _call_by_call(recording: Recording, stream: object, queue: Queue, values: dict[str, Any]) -> None:
    submit_nodes(recording, stream, queue, values)
    _tell_others(recording.written_for_others, queue)


@cython.cfunc
def _settle_trial(lowering: Lowering) -> cython.int:
    if (trial := lowering.trial) is not None and (outcome := trial.outcome()) is not None:
        lowering.program, lowering.verdict = outcome
        lowering.trial = None
    return 0


@cython.cfunc
def _tell_others(written: list[Any], queue: Queue) -> cython.int:
    """Order the host's next use of arrays, and other libraries' next work on theirs, after our writes."""
    if written:
        for allocation in written:
            if allocation.is_downloaded_to:
                allocation.context.downloads.add(
                    allocation.address, allocation.address + allocation.nbytes, queue
                )
        for stream in {allocation.home_stream for allocation in written} - {0}:
            queue.lead(stream)
    return 0

"""One observed run of a graphed function: a warm-up, a dry run or a capture."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import isroutine
from typing import Any

from infinirt_core._graph.record.operations import adopt
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import tensors_in
from infinirt_core._graphed.arrays import memory_of
from infinirt_core._graphed.buckets.dims import Path
from infinirt_core._graphed.buckets.shapes import Outline
from infinirt_core._graphed.eager import EagerCalls, routed_to
from infinirt_core._graphed.inputs import StaticInputs
from infinirt_core._graphed.own_capture import OwnCaptured, is_users_function, libraries_to_lead, works_of
from infinirt_core._graphed.queued import obstacle_in
from infinirt_core._graphed.reasons import programs_line
from infinirt_core._graphed.results import Results, take_apart
from infinirt_core._graphed.state.guards import Guard
from infinirt_core._graphed.state.observe import Mode, Observation
from infinirt_core._graphed.tracing import Tracer, can_trace
from infinirt_core.plugin.arrays import COLLECTIVE, Answer, Captured, GraphDevice, Run, WarmUp
from infinirt_core.plugin.errors import Uncapturable

CHANGES_STATE = "it changes Python state"
_EAGER_AMONG_STREAMS = "it uses a second stream, and an eager function is ordered with only one"


class OtherRoute(Exception):
    """A capture or a dry run was stopped at a library or an extension, and the call must start again."""


@dataclass
class Options:
    """`frozen` has the rest of each frozen path by its first name.

    `traces` is set once the function is seen to call an extension. Its streams are then checked. One that
    `is_part` of a plugin's method has keys that the plugin chose, so the program is told only of obstacles.
    """

    whole: frozenset[int]
    frozen: dict[str, list[Path]]
    reuse_outputs: bool
    is_strict: bool
    is_submodule: bool = False
    traces: bool = False
    is_part: bool = False
    # Makes the `Graphed` for a part of the work that comes after a call, from a pool and a function.
    graph_part: Any = None


class Attempt:
    """With `inputs`, static ones or arrays, the function gets those in copies of the `call`'s arguments.

    After a run, `change` says why its effects are not those of a replay, if they are not.
    """

    def __init__(
        self, options: Options, call: Call, device: GraphDevice, mode: int, inputs: Any = None
    ) -> None:
        self._options, self.device, self._call, self.change = options, device, call, ""
        if isinstance(inputs, StaticInputs):
            self.inputs, self._views = (
                inputs,
                Counter({block._allocation: block._allocation.views for _, block in inputs.blocks}),
            )
            inputs = inputs.arrays()
        if inputs is not None:
            self._call = call.with_args(call.args_with(inputs))
            self._call.family, self._call.stream = call.family, call.stream
        leaves, names = self._call.leaves, dict(zip(map(id, call.args), call.names, strict=True))
        names[id(call.function)] = "" if isroutine(call.function) else "self"
        roots = [(names.get(id(each), "an argument"), each) for each in leaves.roots]
        given = {*map(id, leaves.tensors), *(leaves.containers or ())}
        given |= {
            id(vars(each)) for _, each in (leaves.containers or {}).values() if type(each).__dictoffset__
        }
        self.observation = Observation(
            mode,
            roots,
            given,
            options.frozen,
            device.device is None or device.device._context.has_host_access,
        )
        self.is_ahead, self._tracer, self._mode = mode == Mode.AHEAD, None, mode
        self.eager = EagerCalls(call, getattr(self, "inputs", None), self._call.arrays)
        self.earlier_answers: Sequence[Answer] = ()
        self._captures: list[Any] = []
        self._is_padded, self.has_other_callers = bool(call.fit.bucket), False
        if can_trace(device.device):
            library = call.family.library
            led = [library] if library else libraries_to_lead([*call.arrays, *self.observation.arrays])
            self.observation.are_lenders_led = any(not each.is_watched for each in led)
            self.observation.stops_at_extensions = not options.traces and mode > Mode.PLAIN
            if options.traces and mode in (Mode.PLAIN, Mode.AHEAD):
                self._tracer = Tracer(device.device, self.observation)
                if not call.family.library:
                    self._tracer.follow(call.stream._use().handle)

    def warm_up(self, pool: GraphPool, is_dry: bool = False) -> None:
        """Call it, for its `result` and the library's `findings`. Only a dry run raises `Uncapturable`."""
        call, family = self._call, self._call.family
        describe = partial(family.forms_of, call.arrays)
        before = describe()
        with self._undone_on_failure(is_dry):
            self.result, warm_up = self.device.warm_up(self._run(call.arrays, pool), is_dry)
        self.findings = warm_up
        warm_up.obstacle = warm_up.obstacle or self.observation.obstacle
        if (tracer := self._tracer) is not None and not is_dry:
            collective = COLLECTIVE if tracer.has_collectives else ""
            warm_up.obstacle = warm_up.obstacle or tracer.obstacle or collective
        warm_up.can_be_undone &= not (self.observation.uses_extensions or self.eager.captured)
        self._judge(describe() == before)

    def has_unchecked_extensions(self) -> bool:
        """Whether a plain call has met one with no tracer. The next will have one."""
        is_unchecked = self.observation.has_met_extension and not self._options.traces
        if is_unchecked := is_unchecked and can_trace(self.device.device):
            self._options.traces = True
        return is_unchecked

    def work_done(self) -> object:
        """What shows whether a run has queued work to set something up."""
        if hasattr(self, "captured"):
            return len(self.captured.graph.nodes), self.survivors()[0]
        return {memory_of(each)[0] for each in self.observation.arrays}.intersection(self.findings.written)

    def outline(self) -> Outline:
        _, arrays, outline = take_apart(self.result, self._call, self.observation.knows)
        for array in arrays:
            self._call.family.kind_of(array)
        return outline

    def try_capture(self, pool: GraphPool) -> None:
        """Only to see whether that raises."""
        with self._undone_on_failure(True):
            self.device.capture(self._run(self._call.arrays, pool), WarmUp())

    def capture(self, pool: GraphPool, warm_up: Any, room: int) -> None:
        """Nothing runs. Any failure is raised as `Uncapturable`: a plain call raises the user's again."""
        observation, call = self.observation, self._call
        # The library gets views of its own, which it may keep.
        arrays = self.inputs.arrays() if call.family.library else call.arrays
        with self._undone_on_failure(True):
            result, self.captured = self.device.capture(self._run(arrays, pool, room), warm_up)
            if self.captured.work is not None:
                adopt(self.captured.graph._use(), self.captured.work)
            self._judge(True)
            are_reused = self._options.reuse_outputs or bool(self.change)
            self.results = Results(result, call, self.inputs, observation, self.device, are_reused)
            self.captured.keep_results(self.results.arrays)
            self.captured.has_collectives |= self._tracer is not None and self._tracer.has_collectives
            del result, arrays, self.results.arrays[:]
            if isinstance(self.captured, OwnCaptured):
                self.captured.check_transfers(observation.host_arrays())
        if (observation.uses_runtime or not call.family.library) and (obstacle := self._obstacle_in_python()):
            observation.undo()
            raise Uncapturable(obstacle)
        self.state = observation.arrays
        stream = call.leaves.stream
        self.stream_id = id(stream) if stream is not None and observation.knows(stream) else 0
        del self._call, self._captures

    def _obstacle_in_python(self) -> str:
        """Why the Python functions in the graph could make a replay differ, or ""."""
        if self.eager.captured and any(each.has_forks for each in self._captures):
            return _EAGER_AMONG_STREAMS
        functions = list(filter(is_users_function, works_of(self.captured.graph._use())))
        if not functions:
            return ""
        self.observation.pin_all()
        has_host_access = self.device.device._context.has_host_access
        host_inputs = [
            tensor
            for tensor, is_on_host in zip(self.inputs.tensors, self.inputs.are_on_host, strict=True)
            if has_host_access or is_on_host or tensor._allocation.is_host
        ]
        obstacles = (obstacle_in(each, self.observation.knows, host_inputs) for each in functions)
        return next(filter(None, obstacles), "")

    def survivors(self) -> tuple[bool, bool]:
        """Whether the program still has a tensor that the capture made, and whether one of the inputs."""
        captured: Captured = self.captured
        held = {
            each.block for each in self.results.outputs if each.base is not None and each.argument is None
        }
        for _ in range(2):
            if isinstance(captured, OwnCaptured):
                kept = set(
                    captured.kept_among(
                        self._views + Counter(each.view._allocation for each in self.results.outputs)
                    )
                )
            else:
                kept = set(captured.survivors())
            if not (kept := kept - held) or not gc.collect():
                break
        return bool(kept), any(block._low in kept for _, block in self.inputs.blocks)

    def seal(self, call: Call, entry: Any) -> Guard | None:
        """The guard of the entry that was made of it."""
        guard: Guard | None = self.observation.seal(call.leaves.roots)
        self.eager.guard = guard
        entry.exclusive = guard if self.observation.has_written else None
        return guard

    def _run(self, arrays: Sequence[Any], pool: GraphPool, room: int = 0) -> Run:
        observation, call = self.observation, self._call

        def capture(stream: Any, watchers: Any) -> Any:
            self._captures.append(block := stream.capture(pool=pool))
            block.is_graphed, block.watchers = True, watchers
            return block

        route = partial(self.eager.watch, observation, self._mode, self.device)
        make: Callable[[], Any] = partial(observation.run, call.function, *call.split(call.args))
        make = routed_to(route)(make if self._tracer is None else partial(self._tracer.run, make))
        state = observation.arrays, observation.path_of, observation.refer_to
        return Run(
            make,
            arrays,
            *state,
            pool,
            capture,
            self.is_ahead,
            room,
            self._tracer,
            self._is_padded,
            partial(setattr, observation, "on_native"),
            call.arrays,
            partial(tensors_in, is_state=observation.knows),
            partial(setattr, observation, "on_attribute"),
            observation,
            partial(self._options.graph_part, pool),
            self.earlier_answers,
            self.has_other_callers,
        )

    def _judge(self, are_arrays_as_before: bool) -> None:
        call, library = self._call, self._call.family.library
        try:
            self.has_changed_arguments = not (are_arrays_as_before and call.is_unchanged())
        except Uncapturable:
            self.has_changed_arguments = True
        self.has_only_set_flags = bool(self.observation.change) and not (
            self.observation.has_changed_values or self.has_changed_arguments
        )
        if self.observation.change or self.has_changed_arguments:
            self.change = f"{CHANGES_STATE}: {self.observation.change or 'an argument'}"
        elif library is not None and library.settings() != self._settings:
            self.change = f"it changes a setting of {library.name}"

    @contextmanager
    def _undone_on_failure(self, is_trial: bool) -> Iterator[None]:
        library = self._call.family.library
        self._settings = library and library.settings()
        observation = self.observation
        try:
            with nullcontext() if self._tracer is None else self._tracer.open(not is_trial):
                yield
        except BaseException as error:
            if not is_trial:
                raise
            observation.undo()
            is_stopped = observation.stops_at_extensions and observation.has_met_extension
            if is_stopped and not (observation.has_met_library or isinstance(error, KeyboardInterrupt)):
                self._options.traces = True
                raise OtherRoute from None
            if not isinstance(error, Exception):
                raise
            reason = observation.obstacle or (self._tracer and self._tracer.obstacle)
            reason = reason or f"{programs_line(error)}: its capture raised {error!r}".partition("\\n")[0]
            raise Uncapturable(reason) from error


def settled(attempt_of: Callable[[], Attempt], to_undo: list[Attempt] | None) -> Attempt:
    """Return a run that no call has asked for, and that has changed nothing. Its first try may set things up.

    That may also set flags, if it can be added to the attempts `to_undo` later.
    """
    first = attempt = attempt_of()
    is_flag = first.change and not (first.observation.is_change_lasting or first.has_changed_arguments)
    try:
        if (is_flag and to_undo is not None) or (first.observation.has_set_up and not first.change):
            attempt = attempt_of()
            if not is_flag and attempt.work_done() != first.work_done():
                raise Uncapturable(CHANGES_STATE)  # What it has set up rests on work that has not happened.
        if attempt.change:
            raise Uncapturable(attempt.change)
    except BaseException:
        attempt.observation.undo()
        first.observation.undo()
        raise
    if is_flag and to_undo is not None:
        to_undo.append(first)
    return attempt

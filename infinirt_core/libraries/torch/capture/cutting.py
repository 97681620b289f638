# cython: annotation_typing=False, binding=True
"""Cuts a capture at its graph breaks, and decides what becomes of a replay that stops at one.

A capture runs nothing, so it goes on with the result that each break gave in the warm-up.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.breaks import EagerStep, Mismatch, ReplayStep, Stage, Stages
from infinirt_core.libraries.torch.capture.deferred import deferring
from infinirt_core.libraries.torch.capture.host import HostWatch
from infinirt_core.libraries.torch.capture.operation import TorchOp, users_line
from infinirt_core.libraries.torch.capture.outlines import (
    NoOutline,
    made_from,
    outline_of,
    with_other_tensors,
)
from infinirt_core.libraries.torch.capture.resume import Resumption, Skipped
from infinirt_core.libraries.torch.capture.warm_up import OpLog, default_generator
from infinirt_core.libraries.torch.settings import in_modes, modes_and_others
from infinirt_core.libraries.torch.storages import Storage, tensors_in
from infinirt_core.libraries.torch.training.capturing import CapturedTraining
from infinirt_core.libraries.torch.training.interception import Interceptor, intercepting
from infinirt_core.plugin.arrays import Divergence, Run
from infinirt_core.plugin.errors import StateError, Uncapturable


class BreakWatch(HostWatch):
    def expect_breaks(self, run: Run, op_log: OpLog) -> None:
        self.stages, self._findings = Stages(), op_log.breaks[::-1]
        self._op_log, (self._modes, self._other_settings) = op_log, modes_and_others()
        # Up to the last break: the operations that a resumed call would skip, and their effects.
        self._skipped: list[Skipped] = []
        self._written: set[int] = set()
        self._has_effects = False
        self._no_resumption = "is padded to a bucket" if run.is_padded else ""
        # The lines that have needed a deferred number's value.
        self.needed_at: list[object] = []
        self.follow_host(run)

    def make_call(self, run: Run, training: CapturedTraining) -> Any:
        self._eager_steps = training.eager_steps
        try:
            with (
                deferring(self._op_log.deferred, self.needed_at),
                training.capturing(),
                intercepting(self, training),
            ):
                result = run.call()
                training.conclude(result, self.device)
        finally:
            self.undo_draws()
        self.check_arguments()
        if training.has_rewound and self.stages.generators:
            raise Uncapturable("it sets a generator's state, and draws on the host")
        return result

    def defers(self, line: object) -> bool:
        """Whether the `.item()` at a line is read after the replay."""
        if is_deferred := line in self._op_log.deferred:
            self.training.has_numbers = True
            self._no_resumption = "reads a value back" if self._findings else self._no_resumption
        return is_deferred

    def use_generator(self, access: Callable[[], None]) -> None:
        """Get or set a generator's state. In a capture, the device's is relative to each replay's start."""
        self._no_resumption = "saves a generator's state"
        if self._op_log.draws:
            with compat.without_modes():
                access()

    def can_cut(self) -> bool:
        return False

    def cut(self, run_stage: Callable[[Any], None]) -> None:
        """Have each replay call `run_stage`, after all the work so far and before the rest."""
        raise NotImplementedError

    def note_answer(self, answer: bool) -> bool:
        if self._findings:
            self._skipped.append(Skipped(None, outline_of(answer, (), [], False), []))
        return answer

    def perform(self, operation: TorchOp) -> Any:
        if not self._findings:
            return super().perform(operation)
        before = [each.untyped_storage().data_ptr() for each in operation.tensors]
        shapes = [each.shape for each in operation.written]
        result, made = super().perform(operation), []  # type: ignore[var-annotated]
        try:
            outline = outline_of(result, operation.tensors, made, False)
        except NoOutline:
            outline, self._no_resumption = None, f"has {operation.label} make a tensor that is not plain"
        if shapes != [each.shape for each in operation.written][: len(shapes)] and operation.schema:
            self._no_resumption = f"has {operation.label} resize a tensor"
        self._skipped.append(Skipped(operation.kind, outline, before + [each.data_ptr() for each in made]))
        self._written.update([each.untyped_storage().data_ptr() for each in operation.written])
        self._has_effects |= bool(operation.opaque) and not (operation.schema and operation.schema.is_aten)
        return result

    def interrupt(self, operation: TorchOp, what: str) -> Any:
        finding = self._findings[-1] if self._findings else None
        shapes = [each.shape for each in operation.tensors]
        if finding is None or finding.kind is not operation.kind or finding.shapes != shapes:
            if (line := users_line()) in self._op_log.deferred:
                self.needed_at.append(line)  # The number is read in another way than by `item`.
            what += ", which it did not do with these shapes in the warm-up"
            return self.decline(what, operation.run)
        if not self.can_cut():
            return self.decline(f"{what}, after it has used another stream", operation.run)
        results, where = [], users_line()

        def add_stage() -> Any:
            storages: list[Storage] = []
            results.append(made_from(finding.outline, operation.tensors, storages))
            step = self._step_for(operation, what, finding.outline, storages)
            self.stages.all.append(Stage([step]))
            step.what, number = f"{where}: {what}", len(self.stages.all) - 1
            blocks = []
            if isinstance(step, EagerStep):
                step.copies, step.number, blocks = self.stages.copies, number, step.blocks()
            self.stages.copies.note_break(number, blocks)
            run_stage: Any = partial(self.stages.run, number)
            run_stage.__name__ = operation.label
            self.cut(run_stage)
            return [each for each in tensors_in(results) if each.device == self.device]

        self.perform(replace(operation, run=partial(add_stage)))
        self._findings.pop()
        self._note_break(operation, finding.outline, results[0], finding.drawn)
        return results.pop()

    def _step_for(self, operation: TorchOp, what: str, outline: Any, storages: list[Storage]) -> ReplayStep:
        # The call may yet write to a tensor on the host.
        given = [each if each.device == self.device else each.clone() for each in operation.tensors]
        self.stages.kept += [each for each in given if each.device != self.device]
        call = with_other_tensors(operation.run, operation.tensors)
        parts = what, call, given, outline, storages, self.device.type != "cpu"
        try:
            if operation.state is None:
                return ReplayStep(*parts)
            step = EagerStep(*parts)
        except NoOutline:
            return self.decline(f"{what}, and takes a tensor that is not plain", operation.run)  # type: ignore[no-any-return]
        if self.has_read_programs_tensors:  # The function may change what a plain call would read again.
            self._no_resumption = "reads tensors on the host before an eager function"
        if self._op_log.training.sets_gradients:
            effects = self.training.effects
            step.gradients = partial(effects.shown_to, effects.note_stage(), operation.label)
        step.state, (modes, others) = operation.state, modes_and_others()
        if others != self._other_settings:
            what += ", and is called under a setting that the graphed call has changed"
            self.decline(what, operation.run)
        if modes != self._modes:
            step.modes = partial(in_modes, *modes)
        return step

    def _note_break(self, operation: TorchOp, outline: Any, result: Any, drawn: int) -> None:
        outline_of(result, operation.tensors, made := [], False)  # type: ignore[var-annotated]
        storages = [each.untyped_storage() for each in operation.tensors] + made
        self._skipped[-1] = Skipped(operation.kind, outline, [each.data_ptr() for each in storages])
        stage = self.stages.all[-1]
        stage.position, stage.drawn = len(self._skipped), drawn
        stage.written, self._written = frozenset(self._written), set()
        stage.has_effects = self._has_effects

    def finish_breaks(self, is_temporary: Callable[[int], bool], has_unseen_work: bool) -> Breaks | None:
        stages, op_log = self.stages, self._op_log
        if len(stages.all) == 1 and not stages.all[0].steps:
            return None

        def is_scratch(address: int) -> bool:
            return not address or address in self.inputs or is_temporary(address)

        is_drawing = op_log.draws and len(stages.all) > 1
        generators = [*op_log.generators, default_generator(self.device)] if is_drawing else []
        stages.generators += [each for each in generators if each.device.type == "cpu"]
        on_device = [each for each in generators if each.device.type != "cpu"]
        obstacle = self._no_resumption or ("has work that no watch sees" if has_unseen_work else "")
        if not obstacle and len(on_device) > 1:
            obstacle = "draws from a generator of its own"
        has_effects = has_unseen_work
        for number, stage in enumerate(stages.all):
            has_effects = has_effects or stage.has_effects or not all(map(is_scratch, stage.written))
            stage.has_effects = has_effects and number > 0
            for step in stage.steps:
                step.finish(is_scratch)
                if isinstance(step, EagerStep):
                    step.needs_sole_result = not obstacle
                elif stage.has_effects and obstacle:
                    raise Uncapturable(f"{step.what}, after a write, in a call that {obstacle}")
        last = stages.all[-1]
        skipped = self._skipped[: last.position] if last.has_effects else []
        for each in skipped:
            each.addresses[:] = [address if is_temporary(address) else 0 for address in each.addresses]
        return Breaks(self.device, stages, skipped, on_device, obstacle, self._eager_steps)


class Breaks:
    """Replays a graph with breaks. `generators` are the device's. `obstacle` says why no call can resume."""

    def __init__(
        self,
        device: Any,
        stages: Stages,
        skipped: list[Skipped],
        generators: list[Any],
        obstacle: str,
        eager_steps: dict[int, bool],
    ) -> None:
        self._eager_steps = eager_steps
        self._device, self._stages, self._skipped = device, stages, skipped
        self._generators, self._obstacle = generators, obstacle

    def replay(self, launch: Callable[[], object]) -> Divergence | None:
        offsets = [each.get_offset() for each in self._generators]
        try:
            self._stages.run(0)
            launch()
        except Mismatch as mismatch:
            return self._divergence(mismatch.with_traceback(None), offsets)
        finally:
            self._stages.copies.end_replay()
        return None

    def _divergence(self, mismatch: Mismatch, offsets: list[int]) -> Divergence:
        stages, cause = self._stages, mismatch.step.what
        number, reason = len(stages.states) - 1, f"{cause}, and {mismatch.found}"
        stage = stages.all[number]
        if stage.has_effects and self._obstacle:
            if mismatch.error is not None:
                raise mismatch.error
            raise StateError(
                f"{reason}. Only its tensors' values may change, in a call that {self._obstacle}"
            )
        stages.rewind(0)
        for generator, offset in zip(self._generators, offsets, strict=True):
            generator.set_offset(offset + stage.drawn if stage.has_effects else offset)
        if not stage.has_effects:
            return Divergence(cause, reason, None)
        after = {stages.all[each].position: partial(stages.rewind, each) for each in range(1, number + 1)}
        last_result = mismatch.result if mismatch.step is stage.steps[0] else None
        resumption = Resumption(self._device, self._skipped[: stage.position], after, last_result)  # type: ignore[arg-type]
        check_copies = stages.copies.hand_over(number, reason)

        def finish(call: Callable[[], Any]) -> Any:
            result = resumption.finish(Interceptor(self._eager_steps), call)
            check_copies()
            return result

        return Divergence(cause, reason, finish)

# cython: annotation_typing=False, binding=True
"""Watches the plain call that comes before a capture."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.arrays import watches
from infinirt_core.libraries.torch.capture.allocator import AllocationLog
from infinirt_core.libraries.torch.capture.breaks import BreakRecord
from infinirt_core.libraries.torch.capture.data_guards import DataGuards
from infinirt_core.libraries.torch.capture.kernels import showing_launches
from infinirt_core.libraries.torch.capture.operation import TorchOp, users_line
from infinirt_core.libraries.torch.capture.outlines import NoOutline, describe, is_truth, outline_of
from infinirt_core.libraries.torch.capture.reuse import Foreseen, bit_of, is_worth_holding
from infinirt_core.libraries.torch.capture.schemas import schema_of
from infinirt_core.libraries.torch.capture.streams import RecordedEvents, showing_events
from infinirt_core.libraries.torch.capture.watch import Watch
from infinirt_core.libraries.torch.storages import host_tensor_count, is_dense, tensors_in
from infinirt_core.libraries.torch.training.following import AutogradFollower, TrainingNotes
from infinirt_core.libraries.torch.training.gradients import HeldGradients
from infinirt_core.libraries.torch.training.interception import intercepting
from infinirt_core.plugin.arrays import Answer, Run, WarmUp
from infinirt_core.plugin.errors import Uncapturable

# An operation that tunes itself at its first run allocates far more than it will later.
_MOST_TEMPORARIES = 8
# A backward pass has much work that can wait. It may hold back this much memory for that, and this share.
_LEAST_SPARE_BYTES, _SPARE_SHARE = 8 << 20, 1 / 8
ON_HOST = "autograd records work on the CPU"


@dataclass
class OpLog:
    """What the warm-up tells the capture to expect. No proof of independence rests on it."""

    operations: list[Foreseen] = field(default_factory=list)
    draws: bool = False
    # Whether an operation allocated pinned memory, and how many of the call's results were on the host.
    pins: bool = False
    host_results: int = 0
    # The generators that the call draws from, beside the device's default one.
    generators: list[Any] = field(default_factory=list)
    breaks: list[BreakRecord] = field(default_factory=list)
    training: TrainingNotes = field(default_factory=TrainingNotes)
    spare_bytes: int = 0
    # The lines whose `.item()` can wait until the replay is over, with how it has varied.
    deferred: dict[object, str] = field(default_factory=dict)


class WarmUpWatch(Watch):
    """Watches a plain call without changing it. `obstacle` says why it cannot be captured, if it cannot."""

    follows_host = True

    def __init__(self, device: Any, run: Run, can_break: bool) -> None:
        super().__init__(device)
        self._can_break, self._answers = can_break, []  # type: ignore[var-annotated]
        self._first_offset, self._has_drawn_eagerly = self._offset(), False
        self.data_guards, self.allows_collectives = DataGuards(run.inputs), run.is_ahead
        self.inputs = {each.untyped_storage().data_ptr() for each in run.inputs if each.numel()}
        self._tracer, self._earlier = run.tracer, () if run.is_padded else run.earlier_answers
        # For each break that reads a number back, by its place: the line and the operation's index.
        self._reads: dict[int, tuple[object, int]] = {}
        self._following, self._has_backward = AutogradFollower(run, can_break, {}), False
        run.watch_natives(self._following.before_native)
        # The size of each block that the operations were given for their results and temporaries.
        self._blocks: dict[int, int] = {}
        self._has_half_precision, self._sees_all = False, True
        self.op_log, self.obstacle = OpLog(), ""
        # For each storage that was written, by its address: a bit for its writer and for each ancestor.
        self._writers: dict[int, int] = {}
        self._results: list[list[int]] = []
        has_log = device.type == "cuda" and accelerator().has_readable_graphs
        self._log = AllocationLog(device) if has_log else None

    def findings(self) -> WarmUp:
        if self._reads and self._earlier:
            self._defer_reads(self._earlier)
        op_log, nbytes = self.op_log, _covered(self._blocks.items())
        facts = op_log.draws, self._has_half_precision, self._sees_all
        if self._has_drawn_eagerly and op_log.draws and not self.obstacle:
            self.obstacle = "it draws random numbers both inside an eager function and outside"
        found = WarmUp(self.obstacle, set(self._writers), *facts, op_log, nbytes, self._answers)
        if self._has_backward:
            op_log.spare_bytes = _LEAST_SPARE_BYTES + int(nbytes * _SPARE_SHARE)
        if not self.obstacle:
            op_log.training, found.condition = self._following.notes(), self._following.condition(False)
            found.has_set_up, found.keeps_inputs = self._following.has_set_up, op_log.training.has_history
        return found

    def _defer_reads(self, earlier: Sequence[Answer]) -> None:
        """Leave out the breaks at each line whose number differs from that of the `earlier` warm-up."""
        op_log, answers = self.op_log, self._answers
        if [each.what for each in earlier] != [each.what for each in answers]:
            return
        for place, (line, _) in self._reads.items():
            if answers[place].value != earlier[place].value:
                op_log.deferred.setdefault(line, answers[place].compared_with(earlier[place]))
        for place, (line, index) in reversed(self._reads.items()):
            if line in op_log.deferred:
                answers[place], op_log.operations[index].kind = earlier[place], torch.ops.aten.copy_.default
                del op_log.breaks[place]

    def watch(self, call: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            stack.enter_context(showing_launches())
            if self.device.type == accelerator().type:
                self.events = RecordedEvents(accelerator().current_handle(self.device.index))
                stack.enter_context(showing_events())
            if self._log is not None:
                stack.enter_context(self._log.open())
            stack.enter_context(self.watching())
            with intercepting(self, self._following):
                result = call()
            try:
                if self.is_watching:
                    self._following.conclude(result, self.device)
            except Uncapturable as obstacle:
                self.decline(str(obstacle), tuple)
            self.op_log.host_results = host_tensor_count(result)
            if self._log is not None and not self.obstacle:
                self._learn_sizes(self._log.read().by_tag or {})
        return result

    def dispatch(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self._tracer is not None:
            self._tracer.order()
        try:
            return Watch.dispatch(self, op, types, args, kwargs)
        except torch.OutOfMemoryError:
            if not (schema := schema_of(op)).is_aten or schema.written(args, kwargs):
                raise
            return Watch.dispatch(self, op, types, args, kwargs)  # The failure has released the graphs.
        finally:
            if self._tracer is not None:
                self._tracer.order()

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        self.obstacle, self.is_watching = f"{users_line()}: {what}", False
        return run()

    def interrupt(self, operation: TorchOp, what: str) -> Any:
        if not self._can_break:
            return self.decline(what, operation.run)
        draws, before, shapes = self.op_log.draws, self._offset(), [each.shape for each in operation.tensors]
        gradients, count, index = self._following.gradients, watches.backward_passes, len(self._results)
        gradients.note_branch()
        held = HeldGradients(gradients.leaves())
        result = self.perform(operation)
        if operation.state is not None and held.have_changed():
            return self.decline(f"{what}, and replaces or keeps a gradient", lambda: result)
        if watches.backward_passes != count and any(each.requires_grad for each in operation.tensors):
            return self.decline(f"{what}, and differentiates an argument", lambda: result)
        self.op_log.draws, offset = draws, self._offset()
        self._has_drawn_eagerly |= offset != before
        try:
            outline = outline_of(result, operation.tensors, [], self.device.type != "cpu")
        except NoOutline:
            return self.decline(what, lambda: result) if self.is_watching else result
        if type(result) in (int, float) and operation.state is None and len(self._results) > index:
            self._reads[len(self._answers)] = users_line(), index
        self.op_log.breaks.append(BreakRecord(operation.kind, shapes, outline, offset - self._first_offset))
        self._answers.append(Answer(f"{users_line()}: {what}", outline, describe(outline), is_truth(outline)))
        return result

    def answer(self, data_guards: DataGuards, question: Any, run: Callable[[], Any]) -> Any:
        if not question.step.is_constant:
            self._following.gradients.note_branch()
        return run()

    def compute_on_host(self, operation: TorchOp) -> Any:
        self._following.gradients.note_branch()
        if operation.is_differentiated():
            return self.decline(ON_HOST, operation.run)
        return operation.run()

    def _offset(self) -> int:
        """Return how far the device's generator has advanced."""
        if self.device.type != "cuda" or not self._can_break:
            return 0
        return int(default_generator(self.device).get_offset())

    def perform(self, operation: TorchOp) -> Any:
        if obstacle := self._following.obstacle_to(operation):
            return self.decline(obstacle, operation.run)
        self._has_backward |= self._following.depth > 0
        index, log, writers = len(self._results), self._log, self._writers
        if log is not None:
            log.tag("tuning" if operation.schema is None else index)
        result = self._run(operation)
        if log is not None:
            log.tag(f"before {index + 1}")
        outputs = [each for each in tensors_in([result]) if is_dense(each)]
        sizes = [each.element_size() for each in outputs if each.is_floating_point()]
        self._has_half_precision |= min(sizes, default=4) < 4
        self._sees_all &= not operation.opaque or (operation.schema is not None and operation.schema.is_aten)
        given = [each.untyped_storage().data_ptr() for each in operation.tensors]
        written = [each.untyped_storage().data_ptr() for each in operation.written]
        results = [each.untyped_storage().data_ptr() for each in outputs]
        ancestors = 0
        for address in given:
            if not operation.only_writes or given.count(address) > written.count(address):
                ancestors |= writers.get(address, 0)
        for address in written + [each for each in results if each not in given]:
            writers[address] = ancestors | bit_of(index)
        for address, tensor in zip(results, outputs, strict=True):
            if address not in given:
                self._note_block(address, tensor.untyped_storage().nbytes())
        self._results.append(results)
        self.op_log.operations.append(Foreseen(operation.kind, ancestors, [], []))
        return result

    def _run(self, operation: TorchOp) -> Any:
        op_log = self.op_log
        op_log.draws |= operation.draws
        if operation.generator is not None and not is_among(operation.generator, op_log.generators):
            op_log.generators.append(operation.generator)
        may_pin = operation.schema is not None and operation.schema.may_pin and not compat.TRACKS_CAPTURES
        if not (operation.opaque or may_pin) or self._log is None:
            return operation.run()
        generator = default_generator(self.device)
        offset, pinned = generator.get_offset(), may_pin and _pinned_count()
        result = operation.run()
        op_log.draws |= bool(operation.opaque) and generator.get_offset() != offset
        op_log.pins |= may_pin and _pinned_count() != pinned
        return result

    def _note_block(self, address: int, nbytes: int) -> None:
        self._blocks[address] = max(nbytes, self._blocks.get(address, 0))

    def _learn_sizes(self, by_tag: dict[str, list[tuple[int, int]]]) -> None:
        for index, (foreseen, results) in enumerate(zip(self.op_log.operations, self._results, strict=True)):
            inside = by_tag.get(str(index), ())[-_MOST_TEMPORARIES:]
            allocated = *by_tag.get(f"before {index}", ()), *inside
            foreseen.sizes = [size for _, size in allocated]
            latest = dict(inside)  # A temporary's block may have gone to a result.
            for address, size in allocated:
                if address in self._writers or address in latest:
                    self._note_block(address, size)
            foreseen.temporaries = [
                size for address, size in latest.items() if address not in results and is_worth_holding(size)
            ]


def _pinned_count() -> int:
    return int(compat.pinned_stats()["active_requests"]["allocated"])


def _covered(blocks: Iterable[tuple[int, int]]) -> int:
    total = end = 0
    for address, size in sorted(blocks):
        total += max(address + size - max(address, end), 0)
        end = max(end, address + size)
    return total


def default_generator(device: Any) -> Any:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def is_among(generator: Any, generators: Iterable[Any]) -> bool:
    """Compare the native generators, since one may have several Python wrappers."""
    return compat.identity_of(generator) in map(compat.identity_of, generators)

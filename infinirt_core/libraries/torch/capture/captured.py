# cython: annotation_typing=False, binding=True
"""What the capture of a graphed function adds to a watch, and what its replays need."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet, ref

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.capture.cutting import BreakWatch
from infinirt_core.libraries.torch.capture.data_guards import DataGuards, have_same_answers
from infinirt_core.libraries.torch.capture.fft_plans import watch_plans
from infinirt_core.libraries.torch.capture.operation import TorchOp
from infinirt_core.libraries.torch.capture.schemas import Schema
from infinirt_core.libraries.torch.capture.streams import RecordedEvents, measures_time, showing_events
from infinirt_core.libraries.torch.capture.warm_up import OpLog
from infinirt_core.libraries.torch.storages import (
    Storage,
    Storages,
    Tensor,
    has_memory,
    tensor_count,
    tensors_in,
)
from infinirt_core.libraries.torch.training.capturing import CapturedTraining
from infinirt_core.plugin.arrays import Captured, Divergence, Run
from infinirt_core.plugin.errors import Uncapturable


class FunctionWatch(BreakWatch):
    """Watches a function's capture. `existing` has the addresses from before it, and `seen` its storages."""

    _callers_stream: Any
    outliving: Sequence[Any] = ()
    can_train = True

    def prepare(self, run: Run, op_log: OpLog) -> None:
        self.lent: WeakSet[Storage] = WeakSet()
        self.data_guards = self.asked = DataGuards(run.inputs)
        self.counts = {each.untyped_storage(): tensor_count(each.untyped_storage()) for each in run.inputs}
        self.inputs = {each.data_ptr() for each in self.counts if each.nbytes()}
        self.state = Storages(run.state)
        self.existing: Container[int] = _Either(self.inputs, self.state)
        self.seen: WeakSet[Storage] = WeakSet()
        self.overrun: set[int] = set()
        self.uploads: list[Tensor] = []
        self.allows_collectives = run.is_ahead
        # The version of each of the state's tensors before the capture's operations.
        self.versions: list[int] = []
        self.expect_breaks(run, op_log)

    def call(self, run: Run, op_log: OpLog) -> Any:
        is_in_call = partial(_is_in_call, self.seen, self.existing)
        self.autograd = CapturedTraining(run, self.can_train, op_log.training, is_in_call)
        return self.make_call(run, self.autograd)

    def follow_events(self) -> None:
        """Begin to follow events. The capture's stream must be the current one."""
        self.events = RecordedEvents(accelerator().current_handle(self.device.index))

    @contextmanager
    def recording_events_again(self) -> Iterator[None]:
        """A block round the capture, which sets `outliving` to the recorded events that the program keeps."""
        try:
            with showing_events():
                yield
        finally:
            self.outliving = [] if self.events is None else self.events.record_again()
        if any(map(measures_time, self.outliving)):
            raise Uncapturable("it records an event that measures time")

    def shown_addresses(self) -> set[int]:
        return {each.data_ptr() for each in self.seen}

    def reshapes_state(self, schema: Schema, args: Any) -> bool:
        tensor = args[0]
        if not has_memory(tensor) or tensor.untyped_storage().data_ptr() not in self.state:
            return False
        if schema.name.startswith("resize"):  # Even a view's may move the storage.
            return tuple(getattr(args[1], "shape", args[1])) != tuple(tensor.shape)
        return any([each is tensor for each in self.state.arrays])

    def note_lent(self, storage: Storage) -> None:
        self.lent.add(storage)
        super().note_lent(storage)

    def outside(self, run: Callable[[], Any]) -> Any:
        with accelerator().module.stream(self._callers_stream):
            return run()

    def upload_once(self, run: Callable[[], Tensor]) -> Tensor:
        uploaded, module = self.outside(run), accelerator().module
        # The pool keeps blocks by stream, and no graph has temporaries on the default one.
        with module.stream(module.default_stream(self.device)):
            self.uploads.append(kept := torch.empty_like(uploaded))
        return self.outside(lambda: kept.copy_(uploaded))

    def answer(self, data_guards: DataGuards, question: Any, run: Callable[[], Any]) -> Any:
        return self.note_answer(self.outside(lambda: data_guards.ask(question)))

    def transfer(self, operation: TorchOp, what: str) -> Any:
        return self.decline(what, operation.run)

    def allocated(self, tensor: Tensor) -> None:
        self.seen.add(tensor.untyped_storage())
        super().allocated(tensor)

    def perform(self, operation: TorchOp) -> Any:
        if obstacle := self.autograd.obstacle_to(operation):
            return self.decline(obstacle, operation.run)
        if len(self.versions) < len(self.state.arrays):
            self.versions += map(_version_of, self.state.arrays[len(self.versions) :])
        result = super().perform(operation)
        self.autograd.note_result(operation.schema, result)
        for tensor in [result] if type(result) is torch.Tensor else tensors_in([result, operation.written]):
            if tensor.layout is torch.strided:
                self.seen.add(tensor.untyped_storage())
        if operation.may_overrun:
            self.overrun.update(each.untyped_storage().data_ptr() for each in operation.tensors)
        return result


def _version_of(array: Any) -> int:
    return compat.version_of(array) if has_memory(array) and not array.is_inference() else 0


def _is_in_call(seen: Container[Storage], existing: Container[int], storage: Storage) -> bool:
    return storage in seen or storage.data_ptr() in existing


class _Either:
    def __init__(self, first: Container[int], second: Container[int]) -> None:
        self._first, self._second = first, second

    def __contains__(self, address: object) -> bool:
        return address in self._first or address in self._second


class TorchCaptured(Captured):
    """A captured function of PyTorch's. `external` has each storage from before the capture, with its mode.

    This keeps `kept` alive, and the storages that no guard follows. The graph shares `pool` with others, and
    `lock` guards the capture's stream.
    """

    def __init__(
        self,
        graph: Any,
        run: Run,
        watch: FunctionWatch,
        external: Iterable[tuple[Storage, int]],
        is_temporary: Callable[[int], bool],
        has_unseen_work: bool,
        pool: Any = None,
        lock: Any = None,
    ) -> None:
        super().__init__(graph)
        modes = {storage: mode for storage, mode in external if storage.device == watch.device}
        followed = watch.state.by_address()
        followed.update({each.data_ptr(): each for each in watch.autograd.gradients_in_use()})
        self.memory = {(each.data_ptr(), each.nbytes()): mode for each, mode in modes.items()}
        self.has_unseen_work, self.overrun = has_unseen_work, watch.overrun
        self._breaks = watch.finish_breaks(is_temporary, has_unseen_work)
        self.has_breaks = self._breaks is not None
        self._asked, self.has_data_guards = watch.asked.asked, bool(watch.asked.asked) or self.has_breaks
        # Work that no watch saw, such as an extension's, finds its tensors in the state.
        self._held = [*modes, *(followed.values() if has_unseen_work else ())]
        self._followed = [ref(each) for each in self._held if each.data_ptr() in followed]
        self._unfollowed = [each for each in modes if each.data_ptr() not in watch.existing]
        self.has_collectives, self._is_temporary = watch.has_collectives, is_temporary
        self._state, self._is_new = set(followed), True
        self._has_lost_plans = watch_plans(watch.device.index) if watch.uses_fft_plans else None
        self._events = watch.outliving
        self.pool, self.generation = pool, pool and pool.generation
        versions = zip(run.state, watch.versions, strict=False)
        self._written = [run.refer_to(each) for each, version in versions if _version_of(each) != version]
        self._training = watch.autograd.finish(is_temporary, pool, lock or nullcontext())
        self.condition = None if self._training is None else self._training.condition
        self._own = [each for each in (*run.inputs, *watch.uploads) if each.device == watch.device]
        self._counts, self._stream = watch.counts, None
        self._made = WeakSet(each for each in watch.seen if each.nbytes() and is_temporary(each.data_ptr()))
        self.kept: object = None
        self._lent = watch.lent

    def replayed(self, stream: Any, written: Sequence[Tensor]) -> None:
        if stream is not self._stream:
            self._stream = stream
            self.note_use(self._own)
        for event in self._events:  # A record after the whole replay orders no less than the call's did.
            event.record()
        if written or self._written:
            alive = [tensor for each in self._written if (tensor := each()) is not None]
            torch.autograd.graph.increment_version([*alive, *written])

    def note_use(self, tensors: Sequence[Tensor]) -> None:
        """Keep the tensors' memory from reuse, once they are dropped, until the current stream is done."""
        for tensor in tensors:
            tensor.record_stream(accelerator().module.current_stream(tensor.device))

    def data_guards_hold(self) -> bool:
        return have_same_answers(self._asked)

    def replay_with_breaks(self, launch: Callable[[], object]) -> Divergence | None:
        if self._breaks is None:
            return None
        if self._training is None:
            return self._breaks.replay(launch)
        try:
            divergence = self._breaks.replay(launch)
        except BaseException:
            self._training.gradients.abandon(False)
            raise
        if divergence is not None:
            self._training.gradients.abandon(True)
        return divergence

    def before_launch(self, arrays: Sequence[Any]) -> None:
        self._training.gradients.before_launch(arrays)  # type: ignore[union-attr]

    def after_launch(self, arrays: Sequence[Any]) -> None:
        self._training.after_launch(arrays)  # type: ignore[union-attr]

    def finish_results(self, outputs: list[Any], arrays: Sequence[Any]) -> None:
        self._training.finish_results(outputs, arrays)  # type: ignore[union-attr]

    def keep_results(self, arrays: Sequence[Any]) -> None:
        if self._training is not None:
            self._training.keep_results(arrays)
            self._made -= self._training.storages
            if self._training.history is not None:  # Autograd's graph has them.
                self._made, self._counts = WeakSet(), {}
        storages = [each.untyped_storage() for each in arrays if has_memory(each)]
        foreign = [each for each in storages if not self._is_temporary(each.data_ptr())]
        self._followed += [ref(each) for each in foreign if each.data_ptr() in self._state]
        self._held += foreign
        self._is_temporary = self._state = None  # type: ignore[assignment]

    def lend_state(self) -> list[Storage]:
        alive = [reference() for reference in self._followed]
        lent = [each for each in alive if each is not None and self.is_in_use(each)]
        self._followed, lent_ids = list(map(ref, lent)), set(map(id, lent))
        self._held = [each for each in self._held if id(each) not in lent_ids]
        if self._is_new:
            self._unfollowed, self._is_new = list(filter(self.is_in_use, self._unfollowed)), False
        return lent

    def is_in_use(self, storage: Storage) -> bool:
        return tensor_count(storage) > 0

    def is_stale(self) -> bool:
        if self.pool is not None and self.pool.generation != self.generation:
            return True
        if self._has_lost_plans is not None and self._has_lost_plans():
            return True
        return bool(self._unfollowed) and not all(map(self.is_in_use, self._unfollowed))

    def survivors(self) -> list[int]:
        # The counts include the view of each input that the function was given.
        kept = [each for each, count in self._counts.items() if tensor_count(each) >= count]
        # The graph itself holds what was lent to our kernels.
        return [each.data_ptr() for each in (*kept, *self._made) if each not in self._lent]

    def evacuate(self) -> None:
        for storage in self._made:
            if storage.resizable():
                storage.resize_(storage.nbytes())  # This copies it to a new block.

# cython: annotation_typing=False, binding=True
"""The dispatch mode that sees a thread's operations, and sorts out what a replay cannot repeat."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.arrays import watches
from infinirt_core.libraries.torch.capture.data_guards import DataGuards
from infinirt_core.libraries.torch.capture.fft_plans import may_evict
from infinirt_core.libraries.torch.capture.mode import DispatchMode
from infinirt_core.libraries.torch.capture.operation import CONVERSIONS, TorchOp, operation_for, users_line
from infinirt_core.libraries.torch.capture.schemas import Schema, schema_of
from infinirt_core.libraries.torch.capture.splitting import in_parts
from infinirt_core.libraries.torch.capture.streams import RecordedEvents
from infinirt_core.libraries.torch.storages import Storage, Tensor, is_dense, replaced, span_of, tensors_in
from infinirt_core.plugin.arrays import COLLECTIVE, EagerCall
from infinirt_core.plugin.errors import Uncapturable

_CPU, _META = torch.device("cpu"), torch.device("meta")


class Watch(DispatchMode):
    """The base of every watch. A subclass says what is done with work on `device`, and with obstacles.

    Host tensors that are computed from nothing but Python's values count as such values. A watch that
    `follows_host` accepts any work on the host that writes only the call's own tensors.
    """

    follows_host = False
    # What is said of an operation that is on neither the host nor `device`.
    elsewhere = "runs on another device"

    def __init__(self, device: Any) -> None:
        self.watch_device(device)
        self.data_guards: DataGuards | None = None
        self.is_watching = False
        # The addresses of the storages of a graphed function's inputs.
        self.inputs: Container[int] = ()
        # Only the watch of a graphed call has these.
        self.events: RecordedEvents | None = None
        self.training: Any = None
        self.allows_collectives, self.has_collectives, self.uses_fft_plans = True, False, False

    def watch_device(self, device: Any) -> None:
        self.device, self._only_device = device, {device}
        # The host's storages that the call has made.
        self._own: WeakSet[Storage] | None = None if device is None else WeakSet()

    def start(self) -> None:
        # A `with` block would also set flags that every thread shares.
        self.is_watching = True
        watches.active.append(self)
        compat.push_mode(self)

    def end(self) -> None:
        """Stop watching, in any order. If another thread calls this, the mode leaves its own stack later."""
        self.is_watching = False
        watches.active[:] = [each for each in watches.active if each.is_watching]
        modes = [compat.pop_mode(None) for _ in range(_own_modes_reach())]
        for mode in reversed(modes):
            if not isinstance(mode, Watch) or mode.is_watching:
                compat.push_mode(mode)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A weight's cast from before would go stale, and a capture has the operations of a first cast.
        torch.clear_autocast_cache()
        self.start()
        try:
            yield
        finally:
            self.end()

    def call_eagerly(self, eager: EagerCall) -> Any:
        arrays, what = eager.arrays, f"{eager.label} is marked as eager"
        run = partial(eager.call, arrays)
        operation = TorchOp(eager.function, eager.label, run, arrays, arrays, False, what, state=eager.state)
        if not self.is_watching:
            return run()
        if compat.mode_at(compat.mode_count() - 1) is not self:
            return self.decline(f"{what}, and is called under a dispatch mode", run)
        compat.pop_mode(None)
        watches.active.remove(self)
        try:
            if eager.obstacle or any(each.device != self.device for each in arrays):
                return self.decline(f"{what}, and {eager.obstacle or 'takes a tensor on the host'}", run)
            if self.data_guards is not None:
                self.data_guards.forget_all()
            result = self.interrupt(operation, what)
            return self.decline(f"{what}, and {eager.obstacle}", lambda: result) if eager.obstacle else result
        finally:
            watches.active.append(self)
            compat.push_mode(self)

    def note_lent(self, storage: Storage) -> None:
        """Note that our own work was given a storage, and may now write it."""
        if self.training is not None:
            self.training.note_lent(storage)
        if self._own is not None:
            self._own.discard(storage)

    # What a subclass gives.

    def perform(self, operation: TorchOp) -> Any:
        raise NotImplementedError

    def allocated(self, tensor: Tensor) -> None:
        """Note a new, empty tensor on the device."""

    def reshapes_state(self, schema: Schema, args: Any) -> bool:
        """Whether an operation on a layout would do what a failed capture could not take back."""
        return False

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        """Meet an obstacle, which no replay would repeat. A watch that goes on returns `run()`."""
        raise Uncapturable(f"{users_line()}: {what}")

    def outside(self, run: Callable[[], Any]) -> Any:
        """Return `run()`, made at once and outside the capture, so that no replay repeats it."""
        return run()

    def upload(self, run: Any, tensors: Sequence[Tensor]) -> Tensor:
        """Copy these host tensors to a new one on the device, which a replay can read."""
        return self.outside(run)

    def take_values(self, tensors: Sequence[Tensor]) -> None:
        """Note that the values of these host tensors are about to become a kernel's arguments."""

    def compute_on_host(self, operation: TorchOp) -> Any:
        return operation.run()

    def note_lifted(self, tensor: Tensor) -> None:
        """Note a new host tensor over NumPy's memory."""

    def interrupt(self, operation: TorchOp, what: str) -> Any:
        """Handle a graph break: an operation that must wait for the device, or that no capture takes."""
        return self.decline(what, operation.run)

    def answer(self, data_guards: DataGuards, question: Any, run: Callable[[], Any]) -> Any:
        return run()

    def transfer(self, operation: TorchOp, what: str) -> Any:
        """Handle a copy between the device and a host tensor that is no constant."""
        return self.decline(what, operation.run)

    def dispatch(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        schema = schema_of(op)
        if schema.changes_layout and self.is_watching and self.reshapes_state(schema, args):
            what = f"{schema.label} changes the layout of a tensor that outlives the call"
            return self.decline(what, partial(op, *args, **kwargs))
        if not self.is_watching:
            return schema.call_for(tensors_in(args))(*args, **kwargs)
        if schema.touches_nothing:
            if schema.reaches_whole_storage and self._reaches_past_input(schema, args, kwargs):
                what = f"{schema.label} views memory outside an argument"
                return self.decline(what, partial(op, *args, **kwargs))
            return schema.call(*args, **kwargs)
        if types and any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # The subclass turns it into plain operations, which come back here.
        if schema.name == "_efficientzerotensor":  # A few derivatives give one.
            return self.decline("it makes a tensor with no memory", partial(op, *args, **kwargs))
        if schema.is_allocation:
            return self._note_allocation(schema.call(*args, **kwargs))
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        devices = {each.device for each in tensors}
        target = schema.argument("device", args, kwargs)
        if target is not None:
            if target.index is None and target.type == accelerator().type:
                target = torch.device(target.type, accelerator().module.current_device())
            devices.add(target)
        if devices == self._only_device:
            return self._on_device(op, schema, args, kwargs, tensors)
        run = partial(schema.call_for(tensors), *args, **kwargs)
        if _META in devices or not (devices or schema.is_aten):
            return run()
        if not devices <= {self.device, _CPU}:
            return self.decline(f"{schema.label} {self.elsewhere}", run)
        if self.device not in devices:
            return self._on_host(op, schema, run, args, kwargs, tensors)
        return self._between(op, schema, args, kwargs, tensors, target)

    def _reaches_past_input(self, schema: Schema, args: Any, kwargs: Any) -> bool:
        """Whether a view reaches past a static input, which has only the argument's own elements."""
        if args[0].untyped_storage().data_ptr() not in self.inputs:
            return False
        sizes, strides = schema.argument("size", args, kwargs), schema.argument("stride", args, kwargs)
        reach = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=False))
        is_placed = schema.argument("storage_offset", args, kwargs) is not None
        return is_placed or reach * args[0].element_size() > span_of(args[0])

    def _note_allocation(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        if tensor.device == self.device:
            self.allocated(tensor)
        elif tensor.is_cpu and not tensor.untyped_storage().resizable():
            self.note_lifted(tensor)
        elif self._own is not None and tensor.is_cpu:
            self._own.add(tensor.untyped_storage())
        return tensor

    def are_own(self, tensors: list[Tensor]) -> bool:
        own = self._own
        return own is not None and all([is_dense(each) and each.untyped_storage() in own for each in tensors])

    def note_results(self, result: Any, given: list[Tensor]) -> Any:
        """Note a result's new tensors on the host, and return the result."""
        for tensor in tensors_in([result]):
            if tensor.is_cpu and not any([compat.is_alias_of(tensor, each) for each in given]):
                self._note_allocation(tensor)
        return result

    def _may_read(self, on_host: list[Tensor]) -> bool:
        return all(map(is_dense, on_host)) if self.follows_host else self.are_own(on_host)

    def _on_host(self, op: Any, schema: Schema, run: Any, args: Any, kwargs: Any, tensors: Any) -> Any:
        if schema.is_aten and self._may_read(tensors):
            operation = operation_for(op, schema, args, kwargs, tensors)
            if not self.follows_host and not operation.draws:
                return self.note_results(run(), tensors)
            written = operation.written  # NumPy may share one that is not resizable.
            is_own = self.follows_host and self.are_own(written)
            if is_own and all([each.untyped_storage().resizable() for each in written]):
                return self.note_results(self.compute_on_host(operation), tensors)
        if schema.may_be_view:
            result = run()
            if all(compat.is_alias_of(each, args[0]) for each in tensors_in([result])):
                return result
        what = "changes a tensor" if self.follows_host and schema.is_aten else "runs"
        return self.decline(f"{schema.label} {what} on the CPU", run)

    def _between(self, op: Any, schema: Schema, args: Any, kwargs: Any, tensors: Any, target: Any) -> Any:
        on_host = [each for each in tensors if each.is_cpu]
        is_download = target == _CPU or any(each.is_cpu for each in schema.written(args, kwargs))
        is_download = not args[0].is_cpu if schema.name in CONVERSIONS else is_download
        if is_download and self.follows_host and schema.name in CONVERSIONS:
            operation = operation_for(op, schema, args, kwargs, tensors)
            if not schema.argument("non_blocking", args, kwargs):
                return self._interrupted(operation, f"{schema.label} copies values to the host")
        if is_download or not self._may_read(on_host):
            what = "copies values to the host" if is_download else "reads a tensor on the CPU"
            return self.transfer(operation_for(op, schema, args, kwargs, tensors), f"{schema.label} {what}")
        if schema.name == "index" and args[0].is_cpu:
            return self.decline("aten.index copies values to the host", partial(op, *args, **kwargs))
        if not schema.may_upload or schema.sizes_by_data(args, kwargs):
            return self._on_device(op, schema, args, kwargs, tensors)
        # A copy from pageable memory cannot be captured, and a constant needs only one.
        if schema.name in CONVERSIONS:
            uploaded = self.upload(partial(op, *args, **kwargs), tensors)
            op = torch.ops.aten.clone.default
            return self._on_device(op, schema_of(op), (uploaded,), {}, [uploaded])
        # A store through a mask needs no wait only while its value is a scalar on the host.
        is_masked = schema.name != "copy_" and any(each.dtype is torch.bool for each in tensors_in(args[1]))
        moved = [each for each in on_host if each.ndim or not is_masked]
        to = torch.Tensor.to
        uploads = {id(each): self.upload(partial(to, each, self.device), [each]) for each in moved}
        args = tuple(replaced(args, uploads))
        return self._on_device(op, schema, args, kwargs, tensors_in(args))

    def _on_device(self, op: Any, schema: Schema, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if schema.has_parts and self.follows_host:
            result = in_parts(schema, args, kwargs, partial(self._dispatch_part, op, kwargs))
            if result is not NotImplemented:
                return result
        operation = operation_for(op, schema, args, kwargs, tensors)
        if self.follows_host and self.device != _CPU:
            self.take_values([each for each in tensors if each.is_cpu])
        if any(each.layout is not torch.strided or each.is_nested for each in tensors):
            return self.decline(f"{schema.label} takes a sparse or nested tensor", operation.run)
        if schema.reads_back:
            if self.data_guards is not None and (question := self.data_guards.about(schema, tensors)):
                return self.answer(self.data_guards, question, operation.run)
            return self._interrupted(operation, f"{schema.label} reads a value back to the host")
        if schema.sizes_by_data(args, kwargs):
            return self._interrupted(operation, f"the shape of {schema.label}'s result depends on the data")
        if obstacle := self.obstacle_to(operation, schema):
            return self.decline(obstacle, operation.run)
        if schema.refused_at and self.follows_host and users_line() in schema.refused_at:
            return self._interrupted(operation, f"{schema.label} cannot be captured")
        result = self.perform(operation)
        if self.data_guards is not None:
            self.data_guards.note(op, operation, args, kwargs, result)
        return result

    def _dispatch_part(self, op: Any, kwargs: Any, args: Any) -> Any:
        return self.dispatch(op, (), args, kwargs)

    def _interrupted(self, operation: TorchOp, what: str) -> Any:
        if operation.draws or operation.only_writes or not (operation.schema and operation.schema.is_aten):
            return self.decline(what, operation.run)
        if self.data_guards is not None:
            self.data_guards.forget(operation.written)
        return self.note_results(self.interrupt(operation, what), operation.tensors)

    def obstacle_to(self, operation: TorchOp, schema: Schema) -> str:
        self.has_collectives |= schema.is_collective
        if schema.is_collective and not self.allows_collectives:
            return COLLECTIVE
        if schema.uses_fft_plan and self.device.type == "cuda":
            self.uses_fft_plans = True
            if may_evict(self.device.index):
                return f"{schema.label} finds cuFFT's cache of plans full"
        # Each new seed replaces that state, unseen. Only an operation that is not composite even shows it.
        has_dropout_state = schema.is_recurrent and operation.draws and self.device.type == "cuda"
        if has_dropout_state and (schema.is_composite or self.events is not None):
            return f"{schema.label} keeps the state of its dropout outside the generator"
        return ""


@contextmanager
def fit_for_capture() -> Iterator[None]:
    """A block with the settings that suit a capture. They change no result, and cause no recompilation."""
    with ExitStack() as stack:
        # `torch.tensor(..., device=...)` then uploads through an operation that a watch can see.
        stack.callback(compat.set_lifts_on_host, compat.lifts_on_host())
        compat.set_lifts_on_host(True)
        # Inductor would pass one buffer from kernel to kernel, which puts them all in one order.
        stack.enter_context(compat.without_buffer_reuse())
        yield


def _own_modes_reach() -> int:
    """Count the modes from the top of the stack down to the lowest watch that has ended."""
    count = compat.mode_count()
    for place in range(count):
        mode = compat.mode_at(place)
        if isinstance(mode, Watch) and not mode.is_watching:
            return int(count - place)
    return 0

"""A watched call that leaves nothing behind: its writes to the program's tensors and its draws are undone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.capture.operation import TorchOp, users_line
from infinirt_core.libraries.torch.capture.warm_up import WarmUpWatch
from infinirt_core.libraries.torch.capture.watch import Watch
from infinirt_core.libraries.torch.storages import (
    Storage,
    Storages,
    Tensor,
    bytes_of,
    is_dense,
    span_of,
    start_of,
    tensors_in,
)
from infinirt_core.plugin.arrays import Run
from infinirt_core.plugin.errors import Uncapturable

# Past this many saved bytes, a write to a large tensor of the state is undone at once. So a cache that fills
# the device needs room for one layer's copy, and the operations that follow read its old values.
_MOST_SAVED_BYTES, _LARGE_BYTES = 256 << 20, 1 << 20


class DryRun(WarmUpWatch):
    """A warm-up on scratch inputs. It stops at an obstacle, since later writes would go unwatched."""

    def __init__(self, device: Any, run: Run, can_break: bool) -> None:
        super().__init__(device, run, can_break)
        self._scratch: WeakSet[Storage] = WeakSet(each.untyped_storage() for each in run.inputs)
        self._state = Storages(run.state)
        # For each storage, the old bytes by their offset and count, in the order of saving.
        self._saved: WeakKeyDictionary[Storage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()
        self._room = _MOST_SAVED_BYTES
        self._generators: list[tuple[Any, Tensor]] = []

    def watch(self, call: Callable[[], Any]) -> Any:
        on_device = {"devices": [self.device], "device_type": self.device.type}
        with torch.random.fork_rng(**{"devices": []} if self.device.type == "cpu" else on_device):
            try:
                return super().watch(partial(self._call, call))
            finally:
                for storage, spans in list(self._saved.items()):
                    _restore([(storage, *span, old) for span, old in reversed(spans.items())])
                for generator, before in reversed(self._generators):
                    generator.set_state(before)

    def _call(self, call: Callable[[], Any]) -> Any:
        """Make the call, and forget the saves of new tensors. Only the log shows those of compiled code."""
        if self._log is None:
            return call()
        self._log.tag("early")
        try:
            return call()
        finally:
            if unsure := [each for each in self._saved if each.data_ptr() not in self._state]:
                by_tag = self._log.read().by_tag or {}
                new = {address for blocks in by_tag.values() for address, _ in blocks}
                for storage in unsure:
                    if storage.data_ptr() in new:
                        del self._saved[storage]

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        return Watch.decline(self, what, run)

    def allocated(self, tensor: Tensor) -> None:
        self._scratch.add(tensor.untyped_storage())

    def compute_on_host(self, operation: TorchOp) -> Any:
        self._save_generator(operation.generator)
        return super().compute_on_host(operation)

    def _save_generator(self, generator: Any) -> None:
        if generator is not None:
            self._generators.append((generator, generator.get_state()))

    def perform(self, operation: TorchOp) -> Any:
        self._save_generator(operation.generator)
        undone_at_once = self._save(operation.written)
        try:
            result = super().perform(operation)
        finally:
            _restore(undone_at_once)
        if not operation.opaque:  # Such an operation may return a tensor that it keeps.
            given = {each.untyped_storage() for each in operation.tensors}
            results = {each.untyped_storage() for each in tensors_in([result]) if is_dense(each)}
            self._scratch.update(results - given)
        return result

    def _save(self, written: list[Tensor]) -> list[tuple[Storage, int, int, Tensor]]:
        """Copy the bytes that are about to be written, and return those that cannot be kept until the end."""
        urgent = []
        for tensor in written:
            storage, offset, span = tensor.untyped_storage(), start_of(tensor), span_of(tensor)
            if storage in self._scratch or (offset, span) in self._saved.get(storage, ()):
                continue
            if obstacle := accelerator().layout_obstacle(tensor):
                raise Uncapturable(f"{users_line()}: a write to a tensor cannot be undone: {obstacle}")
            if self._log is not None:
                self._log.untag()  # The copy is none of the function's allocations.
            old = bytes_of(storage, offset, span).clone()
            if storage.data_ptr() in self._state and span > max(self._room, _LARGE_BYTES):
                urgent.append((storage, offset, span, old))
            else:
                self._saved.setdefault(storage, {})[offset, span] = old
                self._room -= span if storage.data_ptr() in self._state else 0
        return urgent


def _restore(saved: list[tuple[Storage, int, int, Tensor]]) -> None:
    for storage, offset, span, old in saved:
        bytes_of(storage, offset, span).copy_(old)

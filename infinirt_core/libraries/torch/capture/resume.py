# cython: annotation_typing=False, binding=True
"""Finishes a call whose replay has made writes, and has then met a result that it was not captured for.

The function runs from its start, and the operations that the replay has done are skipped. At the break, the
tensors that Python still has are filled from the graph's memory, and the rest is a plain call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.kernels import showing_launches
from infinirt_core.libraries.torch.capture.operation import TorchOp, users_line
from infinirt_core.libraries.torch.capture.outlines import made_from
from infinirt_core.libraries.torch.capture.schemas import Schema
from infinirt_core.libraries.torch.capture.watch import Watch, fit_for_capture
from infinirt_core.libraries.torch.storages import Storage, Tensor
from infinirt_core.libraries.torch.training.interception import Interceptor, intercepting
from infinirt_core.plugin.errors import StateError


class Skipped(NamedTuple):
    """A captured operation. `addresses` has those of its tensors' storages, then its result's new ones."""

    kind: object
    outline: Any
    addresses: list[int]


class Resumption(Watch):
    """Skips the operations that are done. `after` has an action for some counts of skipped operations.

    `last_result` gives the real result of the graph break, if that is where the replay stopped.
    """

    follows_host = True

    def __init__(
        self,
        device: Any,
        skipped: Sequence[Skipped],
        after: dict[int, Callable[[], None]],
        last_result: Callable[[Sequence[Tensor]], Any] | None,
    ) -> None:
        super().__init__(device)
        self._skipped, self._after, self._last_result, self._count = skipped, after, last_result, 0
        self._sources: WeakKeyDictionary[Storage, int] = WeakKeyDictionary()

    def finish(self, training: Interceptor, call: Callable[[], Any]) -> Any:
        with fit_for_capture(), showing_launches(), self.watching(), intercepting(self, training):
            result = call()
        if self._count < len(self._skipped):
            self.decline("it returned", call)
        return result

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        raise StateError(f"{users_line()}: a call left the path that its replay had taken: {what}")

    def obstacle_to(self, operation: TorchOp, schema: Schema) -> str:
        return ""

    def interrupt(self, operation: TorchOp, what: str) -> Any:
        return self.perform(operation)

    def perform(self, operation: TorchOp) -> Any:
        kind, outline, addresses = self._skipped[self._count]
        if kind is not operation.kind and kind is not None:
            self.decline(f"it ran {operation.label}", operation.run)
        self._count += 1
        is_last, made = self._count == len(self._skipped), []  # type: ignore[var-annotated]
        last_result = self._last_result if is_last else None
        result = None if last_result else made_from(outline, operation.tensors, made)
        storages = [each.untyped_storage() for each in operation.tensors] + made
        pairs = zip(storages, addresses, strict=False)
        self._sources.update([(storage, address) for storage, address in pairs if address])
        if self._count in self._after:
            self._after[self._count]()
        if is_last:
            self.is_watching = False
            for storage, address in list(self._sources.items()):
                storage.copy_(compat.storage_at(address, storage.device, storage.nbytes()))
        return last_result(operation.tensors) if last_result else result

# cython: annotation_typing=False, binding=True
"""Sorts a captured call's work on the host: what is the same at each call, and what each replay must repeat.

A tensor *varies* if it comes from a draw, or from a table of the program's that no guard compares. Where the
graph or Python takes such a tensor's value, rather than an upload of it, a replay checks that value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.breaks import Stages, Step
from infinirt_core.libraries.torch.capture.outlines import (
    NoOutline,
    layout_of,
    outline_of,
    with_other_tensors,
)
from infinirt_core.libraries.torch.capture.watch import Operation, Watch, locate
from infinirt_core.libraries.torch.state import MOST_COMPARED_BYTES
from infinirt_core.libraries.torch.storages import Storage, Storages, Tensor, is_dense, tensors_in

# These native functions read a tensor's values only through operations, which a watch sees.
_SEEN = (
    "to cuda cpu float double half bfloat16 long int bool type type_as item size dim numel stride "
    "is_contiguous contiguous clone detach reshape view flatten squeeze unsqueeze expand expand_as repeat "
    "transpose permute cat stack where clamp sqrt exp log sin cos add sub mul div copy_ uniform_ normal_"
)
_SEEN_NATIVES = frozenset(_SEEN.split())


class HostWatch(Watch):
    """It adds its steps to the last of the `stages`."""

    follows_host = True
    stages: Stages
    state: Storages

    def follow_host(self, watch_natives: Callable[[Callable[[Any, list[Any]], None]], None]) -> None:
        self._varying: WeakSet[Storage] = WeakSet()
        # Those over NumPy's memory, which is the call's own or is guarded.
        self._lifted: WeakSet[Storage] = WeakSet()
        self._watch_natives = watch_natives
        self._states: list[Tensor] = []

    def undo_draws(self) -> None:
        for generator, state in zip(self.stages.generators, self._states, strict=False):
            generator.set_state(state)

    def note_lifted(self, tensor: Tensor) -> None:
        self._lifted.add(tensor.untyped_storage())

    def compute_on_host(self, operation: Operation) -> Any:
        if not (operation.draws or any(map(self._varies, operation.tensors))):
            return operation.run()
        if operation.draws:
            generator = operation.generator or torch.default_generator
            if compat.identity_of(generator) not in map(compat.identity_of, self.stages.generators):
                self.stages.generators.append(generator)
                self._states.append(generator.get_state())
        for storage in {each.untyped_storage() for each in operation.written}:
            if storage not in self._varying:
                self._add_step(operation.label, partial(_refill, storage, storage.clone()), [], False)
                self._vary(storage)
        return self._add_step(operation.label, operation.run, operation.tensors, False)

    def upload(self, run: Any, tensors: Sequence[Tensor]) -> Tensor:
        if any(map(self._varies, tensors)):
            return self._add_step("an upload", run, tensors, False, self.upload_once)
        return self.upload_once(run)

    def upload_once(self, run: Callable[[], Tensor]) -> Tensor:
        raise NotImplementedError

    def take_values(self, tensors: Sequence[Tensor]) -> None:
        for tensor in filter(self._varies, tensors):
            self._check(tensor)

    def _check(self, tensor: Tensor) -> None:
        run = partial(torch.clone, tensor, memory_format=torch.contiguous_format)
        self._add_step("a tensor on the host", run, [tensor], True)

    def _varies(self, tensor: Tensor) -> bool:
        """One that came unseen counts as fixed, and is checked."""
        storage = tensor.untyped_storage()
        if storage in self._varying:
            return True
        if not (tensor.is_cpu and storage.nbytes()) or self.are_own([tensor]) or storage in self._lifted:
            return False
        if storage.data_ptr() in self.state:
            return bool(storage.nbytes() > MOST_COMPARED_BYTES)
        self._varying.add(storage)
        self._check(tensor)
        self._varying.discard(storage)
        return False

    def _add_step(
        self, label: str, run: Any, tensors: Sequence[Tensor], by_value: bool, make: Any = None
    ) -> Any:
        call, storages = with_other_tensors(run, tensors), []  # type: ignore[var-annotated]
        before = [each.untyped_storage().data_ptr() for each in tensors]
        try:
            # The call may yet write to a fixed tensor.
            given = [each if self._varies(each) else _snapshot(each) for each in tensors]
            result = run() if make is None else make(run)
            outline = outline_of(result, tensors, storages, by_value)
            step = Step(f"{locate()[0]}: {label}", call, given, outline, storages, by_value)
        except NoOutline:
            return self.decline(f"the values of {label} are needed on the host, and may change", run)
        if before != [each.untyped_storage().data_ptr() for each in tensors]:
            return self.decline(f"{label} resizes a tensor on the host", run)
        self.stages.all[-1].steps.append(step)
        self.stages.kept += [each.untyped_storage() for each in given] + storages
        for storage in () if by_value or make else storages:
            self._vary(storage)
        return result

    def _vary(self, storage: Storage) -> None:
        self._varying.add(storage)
        self._watch_natives(self._before_native)

    def _before_native(self, function: Any, args: list[Any]) -> None:
        if getattr(function, "__name__", "") not in _SEEN_NATIVES:
            with compat.without_modes():
                for tensor in tensors_in(args):
                    if is_dense(tensor) and tensor.untyped_storage() in self._varying:
                        self._check(tensor)


def _snapshot(tensor: Tensor) -> Tensor:
    return layout_of(tensor).over(tensor.untyped_storage().clone())


def _refill(storage: Storage, contents: Storage) -> None:
    storage.copy_(contents)

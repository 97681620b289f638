# cython: annotation_typing=False, binding=True
"""Sorts a captured call's work on the host: what is the same at each call, and what each replay must repeat.

A tensor *varies* if it comes from an argument, a draw, or a table of the program's that no guard compares.
Where the graph or Python takes its value, rather than an upload of it, a replay checks that value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.breaks import ReplayStep, Stages
from infinirt_core.libraries.torch.capture.operation import TorchOp, users_line
from infinirt_core.libraries.torch.capture.outlines import (
    NoOutline,
    contents_of,
    layout_of,
    outline_of,
    with_other_tensors,
)
from infinirt_core.libraries.torch.capture.warm_up import ON_HOST, is_among
from infinirt_core.libraries.torch.capture.watch import Watch
from infinirt_core.libraries.torch.state import MOST_COMPARED_BYTES
from infinirt_core.libraries.torch.storages import Storage, Storages, Tensor, bytes_of, is_dense
from infinirt_core.plugin.arrays import Run
from infinirt_core.plugin.errors import Uncapturable

# These functions are not single operations, yet read values only through operations, which a watch sees.
_SEEN = (
    "to cuda cpu float double half bfloat16 long int bool type type_as item size dim numel stride "
    "is_contiguous contiguous reshape flatten expand_as broadcast_to chunk where square outer matmul min max "
    "view_as clip pad softmax split atleast_1d broadcast_tensors is_floating_point ndimension result_type "
    "_has_torch_function _has_torch_function_unary _has_torch_function_variadic"
)
_SEEN_NATIVES = frozenset(_SEEN.split())
# The indexable types from whose items PyTorch never takes a tensor.
_FLAT = str, bytes, range, dict, np.ndarray, np.generic


class HostWatch(Watch):
    """Adds a step to the last of the `stages` for each piece of host work that replays must repeat."""

    follows_host = True
    stages: Stages
    state: Storages

    def follow_host(self, run: Run) -> None:
        self._varying: WeakSet[Storage] = WeakSet()
        # The storages over NumPy's memory, which is the call's own or is guarded.
        self._lifted: WeakSet[Storage] = WeakSet()
        self._states: list[Tensor] = []
        self.has_read_programs_tensors = False
        storages = [each.untyped_storage() for each in run.inputs if each.device != self.device]
        self._arguments = [(each, contents_of(each)) for each in storages]
        self._varying.update(storages)
        run.watch_natives(self._before_native)

    def check_arguments(self) -> None:
        """Refuse a call in which NumPy or an extension has written an argument on the host, unseen."""
        if any([contents_of(storage) != before for storage, before in self._arguments]):
            raise Uncapturable("it changes an argument on the CPU")

    def undo_draws(self) -> None:
        for generator, state in zip(self.stages.generators, self._states, strict=False):
            generator.set_state(state)

    def note_lifted(self, tensor: Tensor) -> None:
        self._lifted.add(tensor.untyped_storage())

    def compute_on_host(self, operation: TorchOp) -> Any:
        if operation.is_differentiated():
            return self.decline(ON_HOST, operation.run)
        if not (operation.draws or any(map(self._varies, operation.tensors))):
            return operation.run()
        if operation.draws:
            generator = operation.generator or torch.default_generator
            if not is_among(generator, self.stages.generators):
                self.stages.generators.append(generator)
                self._states.append(generator.get_state())
        for storage in {each.untyped_storage() for each in operation.written}:
            if storage not in self._varying:
                self._add_step(operation.label, partial(_refill, storage, storage.clone()), [], False)
                self._varying.add(storage)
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
        """Whether a tensor varies. One of unknown origin counts as fixed, and gets a step that checks it."""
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
            varying = [each for each, kept in zip(tensors, given, strict=True) if each is kept]
            result = run() if make is None else make(run)
            outline = outline_of(result, tensors, storages, by_value)
            step = ReplayStep(f"{users_line()}: {label}", call, given, outline, storages, by_value)
        except NoOutline:
            return self.decline(f"the values of {label} are needed on the host, and may change", run)
        if before != [each.untyped_storage().data_ptr() for each in tensors]:
            return self.decline(f"{label} resizes a tensor on the host", run)
        self.stages.all[-1].steps.append(step)
        self.has_read_programs_tensors |= not self.are_own(varying)
        self.stages.kept += [each.untyped_storage() for each in given] + storages
        self._varying.update(() if by_value or make else storages)
        return result

    def _before_native(self, function: Any, args: list[Any]) -> None:
        self.training.before_native(function, args)
        if _is_seen(function) or (function is torch.as_tensor and isinstance(args[0], torch.Tensor)):
            return
        with compat.without_modes():
            tensors: list[Tensor] = []
            if not _find_tensors(args, tensors):
                tensors += [bytes_of(each, 0, each.nbytes()) for each in self._varying]
            for tensor in filter(compat.has_storage, tensors):  # Tensors under `vmap` have none.
                if tensor.is_cpu and is_dense(tensor) and self._is_known_to_vary(tensor.untyped_storage()):
                    self._check(tensor)

    def _is_known_to_vary(self, storage: Storage) -> bool:
        """Whether a storage varies, leaving out those of unknown origin, for which `_varies` adds a check."""
        is_large = storage.device != self.device and storage.nbytes() > MOST_COMPARED_BYTES
        return storage in self._varying or (is_large and storage.data_ptr() in self.state)


def _find_tensors(values: Any, found: list[Tensor]) -> bool:
    """Add to `found` the tensors that native code may take from `values`. Return whether that is all."""
    is_all = True
    for value in values:
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            found.append(value)
        elif issubclass(cls, (list, tuple)):
            is_all &= _find_tensors(value, found)
        elif cls is object or (hasattr(cls, "__getitem__") and not issubclass(cls, _FLAT)):
            is_all = False
    return is_all


def _is_seen(function: Any) -> bool:
    """Whether a native function takes values only in operations. A composite one may read memory itself."""
    owner = getattr(function, "__objclass__", None) or type(getattr(function, "__self__", None))
    module = getattr(function, "__module__", "")
    is_torchs = issubclass(torch.Tensor, owner) or f"{module}.".startswith("torch.")
    name = getattr(function, "__name__", "")
    return is_torchs and (name in _SEEN_NATIVES or _is_one_operation(name))


@cache
def _is_one_operation(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    names: list[str] = getattr(packet, "overloads", list)()
    # The overloads for named axes only look up an axis, and those with no kernel are TorchScript's.
    overloads = [getattr(packet, each) for each in names if "name" not in each.lower()]
    operations = [each for each in overloads if compat.has_kernel(each.name())]
    return bool(operations) and not any(map(compat.is_composite, operations))


def _snapshot(tensor: Tensor) -> Tensor:
    return layout_of(tensor).over(tensor.untyped_storage().clone())


def _refill(storage: Storage, contents: Storage) -> None:
    storage.copy_(contents)

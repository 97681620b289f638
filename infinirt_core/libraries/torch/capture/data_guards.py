# cython: annotation_typing=False, binding=True
"""Data guards: yes-or-no questions that Python asks of integer arguments, as whether a mask is all ones.

Such a read cannot be captured, and yet need not stop a capture. The few operations that lead to it run again
before each replay, and the graph serves only the calls that give the answers which it was captured with.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from infinirt_core.libraries.torch.capture.schemas import Schema
from infinirt_core.libraries.torch.storages import Storage, Tensor, replaced

_MOST_STEPS, _MOST_CONSTANT_STEPS = 16, 64
_SCALAR_READS = {"_local_scalar_dense", "item", "is_nonzero"}
# Beside pointwise operations, these are cheap, and safe on any values.
_SAFE = {
    "_to_copy", "to", "all", "any", "sum", "cumsum", "cat", "diff", "arange", "ones", "zeros", "full", "pad",
    "constant_pad_nd", "reshape", "contiguous", "amax", "amin", "max", "min",
}  # fmt: skip


@dataclass(eq=False)
class _Step:
    """An operation whose tensors are `_StepView`s, or with no `op`, one of the call's arguments."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    dtype: Any
    # An upper bound on the number of operations that lead to the step.
    cost: int
    # Whether it depends on no argument, as positions from `arange` do not. Its answer then never changes.
    is_constant: bool = False

    def value(self) -> Tensor:
        return self.args if self.op is None else self.op(*_evaluated(self.args), **self.kwargs)


@dataclass
class _StepView:
    step: _Step
    layout: tuple[Any, ...]

    def value(self) -> Tensor:
        return self.step.value().as_strided(*self.layout)


def _evaluated(values: Iterable[Any]) -> list[Any]:
    return [
        each.value() if type(each) is _StepView else _evaluated(each) if type(each) is list else each
        for each in values
    ]


class DataGuards:
    """Follows how tensors derive from `arguments`, which must outlive it. `asked` has the answers."""

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self.asked: list[tuple[_StepView, bool]] = []
        self._steps: WeakKeyDictionary[Storage, _Step] = WeakKeyDictionary()
        for tensor in arguments:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                self._steps[tensor.untyped_storage()] = _Step(None, tensor, {}, tensor.dtype, 0)

    def note(self, op: Any, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Note how an operation that has run derived its result."""
        if operation.written:
            self.forget(operation.written)
            return
        schema = operation.schema
        if not (schema.is_pointwise or schema.name in _SAFE) or type(result) is not torch.Tensor:
            return
        if operation.draws:
            return
        views = {id(each): self._view_of(each) for each in operation.tensors}
        earlier = [each.step for each in views.values() if each is not None]
        if len(earlier) < len(views) or any(id(each) in views for each in kwargs.values()):
            return
        cost = 1 + sum([each.cost for each in earlier])
        is_constant = all([each.is_constant for each in earlier])
        if cost <= (_MOST_CONSTANT_STEPS if is_constant else _MOST_STEPS):
            step = _Step(op, replaced(args, views), kwargs, result.dtype, cost, is_constant)
            self._steps.setdefault(result.untyped_storage(), step)

    def forget(self, written: Iterable[Tensor]) -> None:
        for tensor in written:
            self._steps.pop(tensor.untyped_storage(), None)

    def forget_all(self) -> None:
        """Forget every derivation, since code that no watch sees may have written the arguments."""
        self._steps.clear()

    def about(self, schema: Schema, tensors: list[Tensor]) -> _StepView | None:
        """Return the question that a read of a value asks, or None if it is no data guard."""
        is_question = schema.name in _SCALAR_READS and tensors[0].dtype is torch.bool
        return self._view_of(tensors[0]) if is_question else None

    def ask(self, question: _StepView) -> bool:
        answer = bool(question.value())
        if not question.step.is_constant:
            self.asked.append((question, answer))
        return answer

    def _view_of(self, tensor: Tensor) -> _StepView | None:
        step = self._steps.get(tensor.untyped_storage())
        if step is None or step.dtype is not tensor.dtype:
            return None
        return _StepView(step, (tensor.shape, tensor.stride(), tensor.storage_offset()))


def have_same_answers(asked: list[tuple[_StepView, bool]]) -> bool:
    """Ask the questions of the arguments' current values, in order, up to the first that differs."""
    return all(bool(question.value()) is answer for question, answer in asked)

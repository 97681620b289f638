"""Reads an `.item()` after the replay, where the call only returns that number, or sums and products of it.

The capture gets a placeholder that allows nothing else. If the call tries, it runs eagerly.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.operation import users_line
from infinirt_core.libraries.torch.storages import Tensor
from infinirt_core.libraries.torch.training.interception import replacement_for, training_watch
from infinirt_core.plugin.arrays import Deferred
from infinirt_core.plugin.callbacks import pass_on
from infinirt_core.plugin.errors import Uncapturable
from infinirt_core.plugin.patching import replacing

# Guards see through a replacement only of a class's own attribute.
torch.Tensor.item = torch.Tensor.item


class Number(Deferred):
    """A placeholder that `isinstance` takes for an int or a float. `read` gives its value after a replay."""

    def __init__(self, read: Callable[[], Any], kind: type, note_use: Callable[[], None]) -> None:
        self.read, self._kind, self._note_use = read, kind, note_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if not hasattr(self._kind, name) else self._refuse()

    def _refuse(self, *arguments: object) -> NoReturn:
        self._note_use()
        raise Uncapturable("it needs a value that it has read back")

    def _combine(self, operation: Callable[[Any, Any], Any], is_first: bool, other: Any) -> Number:
        if type(other) not in (int, float, Number):
            self._refuse()
        reads = [self.read, other.read if type(other) is Number else lambda: other]
        first, second = reads if is_first else reads[::-1]
        kind = type(operation(self._kind(1), other.__class__(1)))
        return Number(lambda: operation(first(), second()), kind, self._note_use)

    def __neg__(self) -> Number:
        return Number(lambda: -self.read(), self._kind, self._note_use)


def _operator(operation: Callable[[Any, Any], Any], is_first: bool) -> Callable[[Number, Any], Number]:
    return lambda self, other: self._combine(operation, is_first, other)


for _name in ("add", "sub", "mul", "truediv"):
    setattr(Number, f"__{_name}__", _operator(getattr(operator, _name), True))
    setattr(Number, f"__r{_name}__", _operator(getattr(operator, _name), False))
# Any other use must be noted, since the call may catch the error.
_ALLOWED = {*vars(Number), "__new__", "__getattribute__"}
for _name in {*vars(int), *vars(float), "__str__", "__reduce_ex__"} - _ALLOWED:
    if _name.startswith("__"):
        setattr(Number, _name, Number._refuse)


@contextmanager
def deferring(lines: Mapping[object, str], uses: list[object]) -> Iterator[None]:
    """A block round a capture, which raises if `uses` gains a line. `lines` has the reason for each line."""
    try:
        with replacing(torch.Tensor, "item", _deferred_item) if lines else nullcontext():
            yield
    except (Exception, Uncapturable):
        if not uses:
            raise
    if uses:
        raise Uncapturable(lines[uses[0]])


def _deferred_item(original: Any) -> Any:
    def call(tensor: Tensor) -> Any:
        watch, line = training_watch(), users_line()
        is_number = tensor.numel() == 1 and not (tensor.is_complex() or tensor.dtype is torch.bool)
        if watch is None or not is_number or tensor.device != watch.device or not watch.defers(line):
            return pass_on(original, tensor)
        with compat.without_modes():
            kept = watch.upload_once(partial(torch.empty_like, tensor))
        kept.copy_(tensor.detach())
        watch.seen.discard(kept.untyped_storage())  # The program never gets that tensor.
        kind = float if tensor.is_floating_point() else int
        return Number(partial(original, kept), kind, partial(watch.needed_at.append, line))

    return replacement_for(call, original)

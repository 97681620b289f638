"""The copies of a graph's temporaries that eager functions get, since they may keep what they are given.

A kept copy may be written later, as by an asynchronous collective that a second eager function waits for. So
while the call has the temporary, each eager function finds the copy up to date, and its writes come back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import ref

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.outlines import layout_of
from infinirt_core.libraries.torch.storages import Storage, Tensor, TensorLayout, bytes_of, tensor_count
from infinirt_core.plugin.errors import StateError

# The indices of changed bytes take eight times their room.
_MOST_COMPARED_AT_ONCE = 16 << 20


class CapturedStorage(NamedTuple):
    """Where a storage lay in the capture. This record does not keep that memory from reuse."""

    storage: ref[Storage]
    address: int
    nbytes: int
    device: Any

    def memory(self) -> Storage:
        return compat.storage_at(self.address, self.device, self.nbytes)

    def is_live(self) -> bool:
        return (storage := self.storage()) is not None and storage.data_ptr() == self.address


def place_of(tensor: Tensor) -> tuple[CapturedStorage, TensorLayout]:
    storage = tensor.untyped_storage()
    return CapturedStorage(ref(storage), storage.data_ptr(), storage.nbytes(), storage.device), layout_of(
        tensor
    )


def _copy_part(target: Tensor, source: Tensor, part: slice) -> None:
    if part.stop - part.start == source.nbytes:  # The slices would take longer than the copy's launch.
        target.copy_(source)
    elif part.start < part.stop:
        target[part] = source[part]


class _EagerCopy:
    """A tensor as large as the `original` bytes, of which only those in `valid` have been copied."""

    def __init__(self, original: Tensor, valid: slice) -> None:
        self.original, self.bytes, self.valid = original, torch.empty_like(original), valid
        _copy_part(self.bytes, original, valid)
        self.copied_back: Tensor = None

    def widen(self, wanted: slice) -> None:
        low, high = min(wanted.start, self.valid.start), max(wanted.stop, self.valid.stop)
        for part in (slice(low, self.valid.start), slice(self.valid.stop, high)):
            _copy_part(self.bytes, self.original, part)
        self.valid = slice(low, high)

    def catch_up(self) -> None:
        """Write only the bytes that the graph has changed. Another stream may be writing the rest."""
        parts = self.bytes[self.valid], self.original[self.valid], self.copied_back
        for copy, now, before in zip(*[each.split(_MOST_COMPARED_AT_ONCE) for each in parts], strict=True):
            changed = (now != before).nonzero(as_tuple=True)
            copy[changed] = now[changed]

    def copy_back(self) -> bool:
        """Write the copy to the original, and return whether the program has kept the copy."""
        _copy_part(self.original, self.bytes, self.valid)
        if is_kept := tensor_count(self.bytes.untyped_storage()) > 1:
            self.copied_back = self.original[self.valid].clone()
        return is_kept


class EagerCopies:
    """One graph's copies. A replay calls `catch_up` before each eager function, and `copy_back` after."""

    def __init__(self) -> None:
        # The number of the last break at which the call has each block that an eager function gets.
        self._last_breaks: dict[CapturedStorage, int] = {}
        self._live: list[CapturedStorage] = []
        self._originals: dict[CapturedStorage, Tensor] = {}
        self._copies: dict[CapturedStorage, _EagerCopy] = {}

    def note_break(self, number: int, given: list[CapturedStorage]) -> None:
        self._live = [each for each in dict.fromkeys(self._live + given) if each.is_live()]
        self._last_breaks.update(dict.fromkeys(self._live, number))

    def storage_for(self, block: CapturedStorage, span: slice) -> Storage:
        if block in self._copies:
            self._copies[block].widen(span)
        else:
            if block not in self._originals:
                self._originals[block] = bytes_of(block.memory(), 0, block.nbytes)
            self._copies[block] = _EagerCopy(self._originals[block], span)
        return self._copies[block].bytes.untyped_storage()

    def catch_up(self, number: int) -> None:
        self._copies = {key: copy for key, copy in self._copies.items() if self._last_breaks[key] >= number}
        for copy in self._copies.values():
            copy.catch_up()

    def copy_back(self) -> None:
        self._copies = {block: copy for block, copy in self._copies.items() if copy.copy_back()}

    def end_replay(self) -> None:
        self._copies = {}

    def hand_over(self, number: int, reason: str) -> Callable[[], None]:
        """Prepare for a plain call to go on from break `number`. Return a check for writes that it loses."""
        self.catch_up(number)
        self.copy_back()
        kept = list(self._copies.values())

        def check() -> None:
            if not all(torch.equal(each.bytes[each.valid], each.copied_back) for each in kept):
                raise StateError(
                    f"{reason}. A temporary that an eager function had kept was written after that; "
                    "give it a tensor of the program's"
                )

        return check

# cython: annotation_typing=False, binding=True
"""Steers which blocks the allocator reuses in a capture.

Two operations that get one block must run in order. Left alone, the allocator hands out the block that was
freed last, and so puts every operation after the one before it. So blocks are held back, and one is let go
just before an operation that needs its size and that follows all its users anyway. Past a budget, the block
that has been unused longest goes, since memory is then worth more than the edge.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from infinirt_core.libraries.torch.storages import Storage, tensor_count

_ROUNDING = 512
# The allocator takes blocks of up to 1 MiB from segments of 2 MiB, and larger ones from segments of 20 MiB.
_LARGEST_SMALL = 1 << 20
_BUDGETS = (4 << 20, 8 << 20)
# Kernels that prepare an operation, such as a fill of its counters, need only tiny blocks, and can run early
# if no recent operation has used those.
_TINY, _TINY_REST = 16 << 10, 64
_MOST_CANDIDATES, _MOST_RESERVED = 24, 1024
_MOST_BITS = 1 << 14
_ONE = 1  # As a Python integer, which does not overflow.


@dataclass(slots=True)
class Foreseen:
    """What a plain call showed of one operation. `ancestors` has a bit for each that it depends on."""

    kind: object
    ancestors: int
    # The sizes that are allocated for it, and those of them that it frees again itself.
    sizes: list[int]
    temporaries: list[int]


class _Block:
    """`users` has a bit for each operation that has used it."""

    def __init__(self, storage: Storage, size: int) -> None:
        self.storage, self.size, self.users = storage, size, 0


class HeldBlocks:
    """The blocks that a capture holds back from the allocator, by address, with the oldest use first."""

    def __init__(self, device: Any, spare_bytes: int) -> None:
        """Each class of sizes may hold `spare_bytes` beyond its usual budget."""
        self._unused: list[Storage] = []
        self._device, self._budgets = device, tuple([each + spare_bytes for each in _BUDGETS])
        # The size and the users of blocks that were let go for an operation, which then got another.
        self._untaken: dict[int, tuple[int, int]] = {}
        self._by_class: tuple[dict[int, _Block], ...] = {}, {}
        self._by_size: dict[int, dict[int, _Block]] = {}
        self._held = [0, 0]

    def reserve(self, operations: Sequence[Foreseen]) -> None:
        """Take a block for each of the smallest allocations, which would otherwise fit in any hole."""
        count = sum([size <= _ROUNDING for each in operations for size in each.sizes])
        blocks = [torch.UntypedStorage(1, device=self._device) for _ in range(min(count, _MOST_RESERVED))]
        self._unused = blocks[::-1]

    def hold(self, storage: Storage, address: int, nbytes: int, users: int) -> None:
        """Hold a block back. `users` has a bit for each operation that is to count as a user of it."""
        size = _rounded(nbytes)
        if (untaken := self._untaken.pop(address, None)) is not None and untaken[0] > size:
            self._untaken[address + size] = untaken[0] - size, untaken[1]
        is_large = size > _LARGEST_SMALL
        if size > self._budgets[is_large]:
            return
        blocks = self._by_class[is_large]
        block = self._release(address, is_large) if address in blocks else _Block(storage, size)
        block.users |= users
        blocks[address] = self._by_size.setdefault(block.size, {})[address] = block
        self._held[is_large] += block.size
        while self._held[is_large] > self._budgets[is_large]:
            self._release(next(iter(blocks)), is_large)

    def release_for(self, foreseen: Foreseen, index: int) -> None:
        """Release one block for each allocation that the operation with this index will make."""
        sizes = [_rounded(each) for each in foreseen.sizes]
        while _ROUNDING in sizes and self._unused:
            sizes.remove(_ROUNDING)
            self._unused.pop()
        if any([users & foreseen.ancestors != users for _, users in self._untaken.values()]):
            for size in sizes:
                self._fill_holes(size, foreseen.ancestors)
        for size in sizes:
            usable = foreseen.ancestors
            if size <= _TINY:
                usable &= bit_of(max(index - _TINY_REST, 0)) - 1
            self._release_one(size, usable)
        while len(self._untaken) > _MOST_CANDIDATES:
            del self._untaken[next(iter(self._untaken))]

    def _release_one(self, size: int, usable: int) -> None:
        for address, block in islice(self._by_size.get(size, {}).items(), _MOST_CANDIDATES):
            if block.users & usable == block.users and not tensor_count(block.storage):
                self._untaken[address] = size, self._release(address, size > _LARGEST_SMALL).users
                return

    def _fill_holes(self, size: int, ancestors: int) -> None:
        """Take back what the allocator would give for a size, until that is free of unrelated users."""
        for _ in range(_MOST_CANDIDATES if size <= self._budgets[size > _LARGEST_SMALL] else 0):
            storage = torch.UntypedStorage(size, device=self._device)
            start, users = storage.data_ptr(), 0
            for address, (length, theirs) in self._untaken.items():
                if address < start + size and start < address + length:
                    users |= theirs
            if users & ancestors == users:
                return
            self.hold(storage, start, size, users)

    def _release(self, address: int, is_large: bool) -> _Block:
        block = self._by_class[is_large].pop(address)
        del self._by_size[block.size][address]
        self._held[is_large] -= block.size
        return block


def bit_of(index: int) -> int:
    """Return an operation's bit. Very late ones share a bit, so that a huge graph's sets stay small."""
    return _ONE << min(index, _MOST_BITS)


def is_worth_holding(nbytes: int) -> bool:
    return nbytes <= _BUDGETS[-1] // 2


def _rounded(nbytes: int) -> int:
    return -(-nbytes // _ROUNDING) * _ROUNDING

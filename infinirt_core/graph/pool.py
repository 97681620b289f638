"""Memory that graphs share for their temporaries.

A capture gives every allocation memory of its own, since any of them may be kept. When it ends, those that
were dropped, and whose addresses only the graph's nodes know, move into the pool's arena.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakSet

from infinirt_core.device.allocator import Block
from infinirt_core.device.device import Device
from infinirt_core.device.memory import Memory
from infinirt_core.device.work import Touch, Work
from infinirt_core.graph.nodes import Node, Recording
from infinirt_core.graph.program import Turnstile
from infinirt_core.plugin.errors import DeviceMismatchError
from infinirt_core.plugin.ops import CopyOp, FillOp, KernelOp

_ALIGNMENT = 256


class GraphPool:
    """For `Stream.capture(pool=...)`. Replays of the graphs that share one never overlap.

    Capture the largest graph first: a later one that needs more gets a new arena, of twice the size or more.
    """

    def __init__(self) -> None:
        self._arenas: WeakSet[Memory] = WeakSet()
        self._turnstile: Turnstile | None = None
        self._device: object = None

    @property
    def nbytes(self) -> int:
        """The device memory that it holds for its graphs."""
        return sum(arena.nbytes for arena in self._arenas)

    def _turnstile_on(self, device: Device) -> Turnstile:
        if self._turnstile is None:
            self._turnstile, self._device = Turnstile(device._driver), device
        if device is not self._device:
            raise DeviceMismatchError(f"the pool is of {self._device}, and cannot be used on {device}")
        return self._turnstile

    def _take_in(self, recording: Recording) -> Turnstile:
        device = recording.driver.device
        turnstile = self._turnstile_on(device)
        lives = _lifetimes(recording)
        if lives and not recording.hidden:
            offsets, nbytes = _pack(lives, _is_one_chain(recording.nodes))
            arena = max(self._arenas, key=lambda each: each.nbytes, default=None)
            if arena is None or arena.nbytes < nbytes:
                arena = device.alloc(max(nbytes, 2 * arena.nbytes if arena else 0))._memory
                arena.captures += 1
                self._arenas.add(arena)
            moves = {memory: arena.address + offset - memory.address for memory, offset in offsets.items()}
            for node in recording.nodes:
                node.work = _moved(node.work, moves, arena)
            recording.owners = [owner for owner in recording.owners if owner not in moves]
            recording.native_is_whole = False
        return turnstile


def _lifetimes(recording: Recording) -> dict[Memory, list[int]]:
    """The first and last node of each temporary that can move."""
    must_be_open = set(recording.owners)
    movable: set[object] = {
        memory
        for memory in recording.allocated
        if not (memory.host or memory.is_pinned_down) and memory.captures == 1
        and (memory.views == 0 if memory.resource is not None else memory not in must_be_open)
    }  # fmt: skip
    lives: dict[Memory, list[int]] = {}
    for node in recording.nodes:
        work = node.work
        for owner in movable.intersection(work.owners):
            assert isinstance(owner, Memory)
            # Work outside the capture that has used a block has left its mark in `epoch`.
            if work.again or _block_of(work, owner).epoch:
                movable.discard(owner)
            lives.setdefault(owner, [node.index, 0])[1] = node.index
    return {memory: life for memory, life in lives.items() if memory in movable}


def _block_of(work: Work, memory: Memory) -> Block:
    return next(each for each in work.resources if isinstance(each, Block) and each.address == memory.address)


def _is_one_chain(nodes: Sequence[Node]) -> bool:
    return all(node.after == (node.index - 1,) for node in nodes[1:])


def _pack(lives: Mapping[Memory, list[int]], in_turn: bool) -> tuple[dict[Memory, int], int]:
    """Each temporary's offset, and the bytes of all. If nodes run `in_turn`, a dead one's room is reused."""
    offsets, live, extent = {}, list[tuple[int, int, int]](), 0
    for memory, (first, last) in lives.items():
        size, offset = -(-memory.nbytes // _ALIGNMENT) * _ALIGNMENT, 0 if in_turn else extent
        live = [taken for taken in live if taken[2] >= first]
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        if in_turn:
            insort(live, (offset, offset + size, last))
        offsets[memory], extent = offset, max(extent, offset + size)
    return offsets, extent


def _moved(work: Work, moves: Mapping[Memory, int], arena: Memory) -> Work:
    mine = {owner for owner in work.owners if isinstance(owner, Memory) and owner in moves}
    if not mine:
        return work

    def shift(address: int) -> int:
        return next((moves[each] for each in mine if 0 <= address - each.address < each.nbytes), 0)

    def moved_touch(touch: Touch) -> Touch:
        by, layout = shift(touch.low), touch.layout
        return Touch(
            touch.low + by, touch.high + by, touch.mode, touch.param, layout and (layout[0] + by, *layout[1:])
        )

    op = work.op
    if isinstance(op, KernelOp):
        slots = memoryview(bytearray(op.arguments)).cast("Q")
        for touch in work.touches:
            if by := shift(touch.low):
                slots[touch.param] += by
        op = replace(op, arguments=slots.tobytes())
    elif isinstance(op, CopyOp):
        op = replace(op, dst=op.dst + shift(op.dst), src=op.src + shift(op.src))
    elif isinstance(op, FillOp):
        op = replace(op, dst=op.dst + shift(op.dst))
    blocks = {_block_of(work, memory) for memory in mine}
    owners = [owner for owner in work.owners if owner not in mine]
    resources = [each for each in work.resources if each not in blocks]
    return replace(
        work, op=op, touches=list(map(moved_touch, work.touches)), owners=owners, resources=resources
    ).keep(arena)

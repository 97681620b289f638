"""Writes a kernel's blocks, and the jumps by which a warp's lanes part, meet and wait for other warps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler.collectives import members
from infinirt_core.backends.cpu.compiler.flow import (
    WARP_OPCODES,
    Block,
    Flow,
    is_barrier,
    is_convergent,
    reachable,
)
from infinirt_core.backends.cpu.compiler.instructions import write_instruction
from infinirt_core.backends.cpu.compiler.ir import Value, Variable, bits_of
from infinirt_core.backends.cpu.compiler.warp import Operation, Warp
from infinirt_core.backends.ptx.syntax import Statement
from infinirt_core.plugin.errors import UnsupportedError

# Where a block's header holds its barriers. A warp's context starts with where it resumes, and its barrier.
BARRIERS, _BARRIER_ID, _TICKET, _SAVED = 128, 4, 8, 12
NEXT_WARP, WARP_ENDED = "next_warp", "warp_ended"


class Surroundings(NamedTuple):
    """`all_lanes` are those that the warp has. Unless it `is_polled`, every barrier awaits the whole block,
    and opens with one round of its warps.
    """

    all_lanes: Value
    context: Value
    is_polled: bool
    locate: Callable[[Statement], str]


class Paths:
    """`resumptions` are the labels at which a warp goes on, and `context_bytes` what it keeps meanwhile."""

    def __init__(self, warp: Warp, flow: Flow, surroundings: Surroundings) -> None:
        self._warp, self._ir, self._flow, self._around = warp, warp.ir, flow, surroundings
        self._waiting = warp.divergence.waiting
        self._arrivals = {block: Variable(self._ir, "i1", warp.lanes) for block in flow.blocks}
        self._places: dict[Variable, int] = {}
        self.context_bytes = _SAVED
        self.resumptions = {block: self._ir.name() for block in flow.blocks if block.suspends}
        self._changed = self._find_changed() if self.resumptions else {}
        self._joins = self._find_joins() if warp.checker is not None else set()

    def write(self) -> None:
        for block in self._flow.blocks[:-1]:
            self._ir.start(self.label(block))
            mask = self._arrivals[block].get() if self._waiting[block] else self._around.all_lanes
            self._warp.enter(block, mask)
            if block in self._joins:
                self._warp.check("join", block.statements[0] if block.statements else Statement(""))
            for statement in block.statements:
                self._write_statement(block, statement)
            if block.suspends:
                mask = self._suspend(block, mask)
            self._leave(block, mask)

    def label(self, block: Block) -> str:
        return WARP_ENDED if block is self._flow.exit else f"block{block.index}"

    def _write_statement(self, block: Block, statement: Statement) -> None:
        try:
            op = Operation(self._warp, statement)
            if is_convergent(statement):
                self._refuse_split_meetings(block, op)
            write_instruction(op)
        except (UnsupportedError, KeyError, ValueError, IndexError) as error:
            where = self._around.locate(statement)
            raise UnsupportedError(
                f"{where}: the CPU cannot run `{' '.join(statement.text.split())}`"
            ) from error
        if is_convergent(statement) and not is_barrier(statement):
            self._warp.check("synchronize", statement, "i64 1")

    def _refuse_split_meetings(self, block: Block, op: Operation) -> None:
        """A GPU lets lanes meet at two copies of an instruction, in the two arms of a branch."""
        is_exchange = op.opcode in WARP_OPCODES
        if not (is_exchange and op.has("sync")) and not is_barrier(op.statement):
            return
        ahead = self._ahead(block)
        for other in sorted(self._waiting[block] - ahead, key=lambda each: each.index):
            kinds = (each for rival in self._ahead(other) - ahead for each in rival.statements)
            if any(each.opcode == op.opcode and is_barrier(each) != is_exchange for each in kinds):
                lanes = self._arrivals[other].get().regroup("i32")
                named = members(Operation(self._warp, op.statement)) if is_exchange else lanes.like(-1)
                with self._ir.when((self._warp.mask & (named & lanes).compare("ne", 0)).any(), is_rare=True):
                    reason = "the CPU cannot run a warp whose lanes meet from two arms of a branch"
                    self._warp.fail(op.statement, reason, self._warp.mask)

    def _ahead(self, start: Block) -> set[Block]:
        """The blocks that lanes can reach without going round a loop."""
        found = {start}
        for block in self._flow.blocks[start.index :]:
            found.update(each for each in block.successors if block in found and each.index > block.index)
        return found

    # Jumps.

    def _leave(self, block: Block, mask: Value) -> None:
        if not block.test:
            self._go(block, {block.successors[0]: mask})
            return
        test, (taken, skipped) = self._warp.read(block.test, "i1"), block.successors
        if taken is skipped:
            self._go(block, {taken: mask})
        elif self._warp.divergence.is_divergent(block):
            self._go(block, {taken: mask & test, skipped: mask & ~test})
        else:
            labels = self._ir.name(), self._ir.name()
            self._ir.branch(test, *labels)
            for label, successor in zip(labels, block.successors, strict=True):
                self._ir.start(label)
                self._go(block, {successor: mask})

    def _go(self, block: Block, entering: dict[Block, Value]) -> None:
        """Put lanes at their next blocks, and run the earliest block that has any."""
        ir, exit = self._ir, self._flow.exit
        for successor, lanes in entering.items():
            if successor is not exit:
                arrivals = self._arrivals[successor]
                arrivals.set(arrivals.get() | lanes if successor in self._waiting[block] else lanes)
        candidates = self._warp.divergence.candidates(block, list(entering))
        for place, (candidate, others) in enumerate(candidates, 1):
            following = ir.name()
            if place < len(candidates):
                ir.leave_if(~self._arrivals[candidate].get().any(), following)
            for empty in sorted(self._waiting[candidate] - others - {exit}, key=lambda each: each.index):
                self._arrivals[empty].set(0)
            ir.jump(self.label(candidate))
            if place < len(candidates):
                ir.start(following)

    # Waiting for other warps.

    def _suspend(self, block: Block, mask: Value) -> Value:
        """Save what the warp needs, run the others, and come back. Return the mask."""
        ir, warp, context, barrier = self._ir, self._warp, self._around.context, block.barrier
        waiting = sorted(self._waiting[block] - {self._flow.exit}, key=lambda each: each.index)
        live = sorted(block.live_out | warp.divergence.kept(block))
        masks = [self._arrivals[each] for each in (block, *waiting) if self._waiting[block]]
        if self._around.is_polled:
            self._arrive(barrier)
        for home in (
            *masks,
            *(each for name in live if name in self._changed[block] for each in warp.homes[name]),
        ):
            value = home.get()
            self._place_of(home).store(
                value.regroup("i32") if home.kind == "i1" and home.lanes > 1 else value
            )
        context.store(ir.constant("i32", block.index + 1))
        ir.jump(NEXT_WARP)
        ir.start(self.resumptions[block])
        if self._around.is_polled and barrier is not None and "arrive" not in barrier.modifiers:
            self._await_release(barrier)
        for home in (*masks, *(each for name in live for each in warp.homes[name])):
            place = self._place_of(home)
            home.set(
                place.load("i32").regroup("i1")
                if home.kind == "i1" and home.lanes > 1
                else place.load(home.kind, home.lanes)
            )
        return masks[0].get() if masks else self._around.all_lanes

    def _arrive(self, barrier: Statement | None) -> None:
        ir, barriers, context = self._ir, self._warp.header.at(BARRIERS), self._around.context
        if barrier is None:
            ir.call("infinirt_barriers_progress", "void", 1, barriers)
            return
        lane = self._warp.first_lane(self._warp.mask)
        number, threads = (self._warp.read(name, "i32").lane(lane) for name in (*barrier.operands, "0")[:2])
        if len(barrier.operands) == 1:
            self._warp.check("barrier", barrier)
        context.at(_BARRIER_ID).store(number & 15)
        context.at(_TICKET).store(
            ir.call("infinirt_barrier_arrive", "i32", 1, barriers, number & 15, threads)
        )

    def _await_release(self, barrier: Statement) -> None:
        ir, context = self._ir, self._around.context
        waits = (context.at(place).load("i32") for place in (_BARRIER_ID, _TICKET))
        outcome = ir.call("infinirt_barrier_passed", "i32", 1, self._warp.header.at(BARRIERS), *waits)
        with ir.when(outcome.compare("slt", 0), is_rare=True):
            self._warp.fail(barrier, "its warps wait at barriers that can never open", self._around.all_lanes)
        ir.leave_if(outcome.compare("eq", 0), NEXT_WARP)

    def _place_of(self, home: Variable) -> Value:
        if home not in self._places:
            size = max(bits_of(home.kind) * home.lanes // 8, 4)
            self._places[home] = -(-self.context_bytes // min(size, 64)) * min(size, 64)
            self.context_bytes = self._places[home] + size
        return self._around.context.at(self._places[home])

    def _find_changed(self) -> dict[Block, set[str]]:
        """The registers that may have been written, by the end of each block, since the warp last resumed."""
        homes = self._warp.homes.keys()
        changed = {
            block: {name for each in block.statements for name in each.results()} & homes
            for block in self._flow.blocks
        }
        following = {
            block: [each for each, _ in self._warp.divergence.transitions(block)]
            for block in self._flow.blocks
        }
        pending = self._flow.blocks[::-1]
        while pending:
            if not (block := pending.pop()).suspends:
                for successor in (each for each in following[block] if not changed[block] <= changed[each]):
                    changed[successor] |= changed[block]
                    pending.append(successor)
        return changed

    def _find_joins(self) -> set[Block]:
        """The blocks that come after some barrier on every path, and lead to work but to no barrier.

        A thread that gets there without having passed that barrier has not merely left early.
        """
        blocks = self._flow.blocks
        always_after = {block: set(blocks) for block in blocks[:-1]} | {self._flow.exit: set[Block]()}
        count = -1
        while count != (count := sum(map(len, always_after.values()))):
            for block in blocks[-2::-1]:
                always_after[block] = set.intersection(
                    *(always_after[each] | {each} for each in block.successors)
                )
        joins = set()
        for join in set().union(*(always_after[each] for each in blocks if each.barrier is not None)):
            statements = [each for block in reachable([join]) for each in block.statements]
            if not any(map(is_barrier, statements)) and any(
                each.opcode in ("st", "atom", "red") for each in statements
            ):
                joins.add(join)
        return joins

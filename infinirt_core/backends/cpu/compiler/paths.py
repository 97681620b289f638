"""Writes a kernel's blocks, and the jumps by which a warp's lanes part, meet and wait for other warps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler.divergence import Candidates
from infinirt_core.backends.cpu.compiler.flow import (
    BasicBlock,
    Flow,
    Meeting,
    is_barrier,
    is_convergent,
    reachable,
)
from infinirt_core.backends.cpu.compiler.instructions import write_instruction
from infinirt_core.backends.cpu.compiler.ir import StackSlot, Value, bits_of
from infinirt_core.backends.cpu.compiler.warp import Instruction, Warp
from infinirt_core.backends.ptx.syntax import Statement
from infinirt_core.plugin.errors import UnsupportedError

# Where a block's header holds its barriers. A warp's context starts with where it resumes, and its barrier.
BARRIERS, _BARRIER_ID, _TICKET, _SAVED = 128, 4, 8, 12
NEXT_WARP, WARP_ENDED = "next_warp", "warp_ended"
# Where the header notes that a warp has yielded in this round.
HAS_YIELDED = 0
# With more blocks than this to choose from, jumps share their tests. Else code would grow as the square.
_MOST_OWN_TESTS = 4
_MOST_PARKINGS_IN_REGISTERS = 6


class Surroundings(NamedTuple):
    """What a warp's code needs from the loop that runs the warps of a block in rounds.

    `all_lanes` are the lanes that the warp has. Unless `is_polled`, every barrier awaits the whole block, and
    opens after one round. `is_barrier_shut` holds after a round in which a warp yielded.
    """

    all_lanes: Value
    context: Value
    is_polled: bool
    is_barrier_shut: Value | None
    locate: Callable[[Statement], str]


class Paths:
    """One copy of the code. A warp starts at `beginning`, and keeps `context_bytes` while others run.

    A speculative copy hands the warp over to its `fallback`, for good, when some lanes have to park.
    """

    def __init__(
        self, warp: Warp, flow: Flow, surroundings: Surroundings, fallback: Paths | None = None
    ) -> None:
        self._warp, self._ir, self._flow, self._around = warp, warp.ir, flow, surroundings
        self._waiting, self._fallback = warp.divergence.waiting, fallback
        self._blocks = [each for each in flow.blocks[:-1] if not (fallback and each.is_parking)]
        self.beginning = self._ir.name()
        self._arrivals = {block: StackSlot(self._ir, "i1", warp.lanes) for block in flow.blocks}
        self._has_meetings = any(block.meeting for block in flow.blocks)
        # With meetings: the lanes that have not ended, and the members that each awaits at a `__syncwarp`.
        self._alive = StackSlot(self._ir, "i1", warp.lanes)
        self._awaited = StackSlot(self._ir, "i32", warp.lanes)
        # For each jump to the shared tests: its label, the first block to test, and the other occupied ones.
        self._shared_jumps: list[tuple[str, BasicBlock, set[BasicBlock]]] = []
        self._places: dict[StackSlot, int] = {}
        self._in_context: set[StackSlot] = set()
        self.context_bytes = _SAVED
        self._changed = self._find_changed() if any(block.suspends for block in flow.blocks) else {}
        self._joins = self._find_joins() if warp.checker is not None else set()

    def resumptions(self, is_fallback: bool) -> dict[int, str]:
        """The label at which a warp goes on, for each number that it can leave in its context."""
        meetings = [each for each in self._blocks if each.meeting]
        handed_over = set(meetings).union(*(self._waiting[each] for each in meetings))
        blocks = _in_order(reachable(handed_over)) if is_fallback else self._blocks
        return {self._number(each): f"{self._label(each)}_resumed" for each in blocks if each.suspends}

    def forget_last_warp(self) -> None:
        """Else what that left in the registers would count as live."""
        self._keep_parked_lanes_in_memory()
        for home in (each for homes in self._warp.homes.values() for each in homes):
            if not home.stays_in_memory:
                home.set(0)
            elif self._changed and self._fallback is None:  # In the context, it needs no saving.
                home.pointer = self._place_of(home)
                self._in_context.add(home)

    def write(self) -> None:
        self._ir.start(self.beginning)
        self._alive.set(self._around.all_lanes)
        self._awaited.set(0)
        self._ir.jump(self._label(self._flow.blocks[0]))
        for block in self._blocks:
            self._ir.start(self._label(block))
            mask = self._arrivals[block].get() if self._waiting[block] else self._around.all_lanes
            self._warp.enter(block, mask)
            if block in self._joins:
                self._warp.check("join", block.statements[0] if block.statements else Statement(""))
            self._warp.write_all(block.statements, self._write_statement)
            if block.suspends:
                mask = self._suspend(block, mask)
            self._leave(block, mask)
        self._write_shared_tests()
        self._write_exit()

    def _label(self, block: BasicBlock) -> str:
        return f"{self.beginning}_block{block.index}"

    def _number(self, block: BasicBlock) -> int:
        return 1 + block.index + (len(self._flow.blocks) if self._fallback else 0)

    def _write_statement(self, statement: Statement) -> None:
        try:
            write_instruction(Instruction(self._warp, statement))
        except (UnsupportedError, KeyError, ValueError, IndexError) as error:
            where = self._around.locate(statement)
            raise UnsupportedError(
                f"{where}: the CPU cannot run `{' '.join(statement.text.split())}`"
            ) from error
        if is_convergent(statement) and not is_barrier(statement):
            self._warp.check("synchronize", statement, "i64 1")

    def _write_exit(self) -> None:
        """Nothing is left that can run, so lanes that are still parked are in a deadlock."""
        self._ir.start(self._label(self._flow.exit))
        meetings = [
            (each, each.meeting) for each in _in_order(self._waiting[self._flow.exit]) if each.meeting
        ]
        for block, meeting in sorted(meetings, key=lambda each: not is_barrier(each[1].statement)):
            lanes = self._arrivals[block].get()
            with self._ir.when(lanes.any(), is_rare=True):
                reason = (
                    f"the CPU cannot run a warp whose lanes wait at this {meeting.name} for lanes at "
                    "another barrier or collective, as in two arms of a branch"
                )
                self._warp.fail(meeting.statement, reason, lanes)
        self._ir.jump(WARP_ENDED)

    # Jumps.

    def _leave(self, block: BasicBlock, mask: Value) -> None:
        if block.meeting is not None:
            self._meet(block, block.meeting, mask)
            return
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

    def _go(self, block: BasicBlock, entering: dict[BasicBlock, Value]) -> None:
        """Put lanes at their next blocks, and run the earliest block that has any."""
        for successor, lanes in entering.items():
            self._put(block, successor, lanes)
        self._run_first(self._warp.divergence.candidates(block, list(entering)))

    def _put(self, block: BasicBlock, successor: BasicBlock, lanes: Value) -> None:
        if successor is not self._flow.exit:
            arrivals = self._arrivals[successor]
            arrivals.set(arrivals.get() | lanes if successor in self._waiting[block] else lanes)
        elif self._has_meetings:
            self._alive.set(self._alive.get() & ~lanes)

    def _run_first(self, candidates: Candidates) -> None:
        """Run the first candidate that has lanes, or else the last."""
        is_shared = len(candidates) > _MOST_OWN_TESTS
        for candidate, others in candidates[:1] if is_shared else candidates[:-1]:
            self._run_if_occupied(candidate, others)
        if is_shared:
            self._ir.jump(label := self._ir.name())
            self._shared_jumps.append((label, *candidates[1]))
        else:
            self._run(*candidates[-1])

    def _run_if_occupied(self, block: BasicBlock, others: set[BasicBlock]) -> None:
        self._ir.leave_if(~self._arrivals[block].get().any(), following := self._ir.name())
        self._run(block, others)
        self._ir.start(following)

    def _run(self, block: BasicBlock, others: set[BasicBlock]) -> None:
        self._clear(self._waiting[block] - others)
        self._ir.jump(self._label(block))

    def _clear(self, blocks: set[BasicBlock]) -> None:
        """A block's arrivals are stale wherever no lane can be waiting at it."""
        for block in _in_order(blocks - {self._flow.exit}):
            self._arrivals[block].set(0)

    def _write_shared_tests(self) -> None:
        """Write one test for each block, which runs it or goes on to the test of the next."""
        ir, exit = self._ir, self._flow.exit
        occupied: defaultdict[BasicBlock, set[BasicBlock]] = defaultdict(set)
        for _, first, others in self._shared_jumps:
            occupied[first] |= others
        following = {}
        for block in (each for each in self._flow.blocks[:-1] if each in occupied):
            following[block] = next(
                each for each in _in_order({*occupied[block], exit}) if each.index > block.index
            )
            occupied[following[block]] |= occupied[block] - {following[block]}

        def test(block: BasicBlock, others: set[BasicBlock]) -> None:
            self._clear(occupied[block] - others)
            ir.jump(f"test_{self._label(block)}")

        for label, first, others in self._shared_jumps:
            ir.start(label)
            test(first, others)
        for block in _in_order(occupied):
            ir.start(f"test_{self._label(block)}")
            if block is exit:
                self._run(exit, occupied[exit])
            else:
                self._run_if_occupied(block, occupied[block])
                test(following[block], occupied[block])

    # Waiting for other lanes.

    def _keep_parked_lanes_in_memory(self) -> None:
        """Parked lanes' state is live nearly everywhere, so in registers it would cost phis in each block."""
        parkings = [each for each in self._blocks if each.is_parking]
        if len(parkings) <= _MOST_PARKINGS_IN_REGISTERS:
            return
        names = sorted(set().union(*(each.live_in for each in parkings)))
        variables = [each for name in names for each in self._warp.homes[name] if each.lanes > 1]
        variables += [self._arrivals[each] for each in parkings]
        for variable in variables:
            variable.stays_in_memory = True

    def _meet(self, block: BasicBlock, meeting: Meeting, mask: Value) -> None:
        """Let the lanes go on whose members have all come or ended, and park the rest."""
        ir, divergence, (met, parking) = self._ir, self._warp.divergence, block.successors
        members = self._warp.read(meeting.members, "i32")
        if self._fallback is not None:
            with ir.when((mask & ~self._find_complete(mask, mask, members)).any(), is_rare=True):
                self._fallback._take_over(self, block, mask)
                ir.start(ir.name())
            ready = mask
        elif divergence.has_twins(block):
            ready = self._release(mask)
        else:
            ready = self._find_complete(mask, mask, members)
            if parking.parks_at_warp_barrier:
                self._awaited.set(mask.select(ready.select(members.like(0), members), self._awaited.get()))
        self._put(block, parking, mask & ~ready)
        if instead := divergence.instead_of_meeting(block):
            ir.leave_if(ready.any(), following := ir.name())
            self._run_first(instead)
            ir.start(following)
        self._put(block, met, ready)
        self._run_first(divergence.after_meeting(block))

    def _take_over(self, speculative: Paths, block: BasicBlock, mask: Value) -> None:
        """Go on from a block that the speculative copy has come to."""
        source, waiting = speculative._warp, speculative._waiting[block]
        for name in sorted(block.live_in | source.divergence.kept(block)):
            held, homes, shape = source.held(name), self._warp.homes[name], source.divergence.shape(name)
            if shape.is_exact and not shape.is_uniform and not self._warp.divergence.shape(name).is_exact:
                homes[0].set(source.spread(held, shape).as_kind(homes[0].kind))
            else:
                for home, value in zip(homes, (held.value, *held.wraps), strict=False):
                    home.set(value)
        for each in _in_order(waiting - {self._flow.exit}):
            self._arrivals[each].set(speculative._arrivals[each].get())
        self._arrivals[block].set(mask)
        self._alive.set(speculative._alive.get())
        self._awaited.set(0)
        self._run(block, waiting)

    def _release(self, mask: Value) -> Value:
        """Lanes meet from any `__syncwarp`, and then await nobody. Return the lanes of `mask` that have."""
        awaited = self._awaited.get()
        complete = self._find_complete(mask, awaited.compare("ne", 0), awaited)
        self._awaited.set(left := complete.select(0, awaited))
        return mask & left.compare("eq", 0)

    def _find_complete(self, mask: Value, present: Value, members: Value) -> Value:
        """Present lanes that name the same members are a group. Return the complete groups of `mask`."""
        ir, warp = self._ir, self._warp

        def if_complete(group: Value, named: Value) -> Value:
            return group & ~(named.regroup("i1") & self._alive.get() & ~group).any()

        if members.lanes == 1:
            return if_complete(present, members)
        complete, undecided = StackSlot(ir, "i1", warp.lanes), ir.spill(mask)
        complete.set(0)
        ir.jump(head := ir.name())
        ir.start(head)
        is_alike = members.compare("eq", named := members.lane(warp.first_lane(undecided.get())))
        complete.set(complete.get() | if_complete(present & is_alike, named))
        undecided.set(undecided.get() & ~is_alike)
        ir.leave_if(undecided.get().any(), head)
        return complete.get()

    # Waiting for other warps.

    def _suspend(self, block: BasicBlock, mask: Value) -> Value:
        """Save what the warp needs, run the others, and come back. Return the mask."""
        ir, warp, context, barrier = self._ir, self._warp, self._around.context, block.barrier
        waiting = _in_order(self._waiting[block] - {self._flow.exit})
        names = sorted(block.live_out | warp.divergence.kept(block))
        live = [name for name in names if warp.homes[name][0] not in self._in_context]
        masks = [self._arrivals[each] for each in (block, *waiting) if self._waiting[block]]
        if self._has_meetings:
            masks.append(self._alive)
        if any(each.parks_at_warp_barrier for each in self._blocks):
            masks.append(self._awaited)
        if self._around.is_polled:
            self._arrive(barrier)
        elif block.yields:
            warp.header.at(HAS_YIELDED).store(ir.constant("i32", 1))
        for home in (
            *masks,
            *(each for name in live if name in self._changed[block] for each in warp.homes[name]),
        ):
            value = home.get()
            self._place_of(home).store(
                value.regroup("i32") if home.kind == "i1" and home.lanes > 1 else value
            )
        context.store(ir.constant("i32", self._number(block)))
        ir.jump(NEXT_WARP)
        ir.start(f"{self._label(block)}_resumed")
        if self._around.is_polled and barrier is not None and "arrive" not in barrier.modifiers:
            self._await_release(barrier)
        elif barrier is not None and self._around.is_barrier_shut is not None:
            ir.leave_if(self._around.is_barrier_shut, NEXT_WARP)
        for home in (*masks, *(each for name in live for each in warp.homes[name])):
            place = self._place_of(home)
            home.set(
                place.load("i32").regroup("i1")
                if home.kind == "i1" and home.lanes > 1
                else place.load(home.kind, home.lanes)
            )
        return masks[0].get() if self._waiting[block] else self._around.all_lanes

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

    def _place_of(self, home: StackSlot) -> Value:
        if home not in self._places:
            size = max(bits_of(home.kind) * home.lanes // 8, 4)
            self._places[home] = -(-self.context_bytes // min(size, 64)) * min(size, 64)
            self.context_bytes = self._places[home] + size
        return self._around.context.at(self._places[home])

    def _find_changed(self) -> dict[BasicBlock, set[str]]:
        """The registers that may have been written, by the end of each block, since the warp last resumed."""
        homes = self._warp.homes.keys()
        changed = {
            block: {name for each in block.statements for name in each.results()} & homes
            for block in self._flow.blocks
        }
        for block in (each for each in self._blocks if each.meeting and not self._fallback):
            changed[block] = block.live_in | self._warp.divergence.kept(block)  # It may have taken them over.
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

    def _find_joins(self) -> set[BasicBlock]:
        """The blocks that come after some barrier on every path, and lead to work but to no barrier.

        A thread that gets there without having passed that barrier has not merely left early.
        """
        blocks = self._flow.blocks
        always_after = {block: set(blocks) for block in blocks[:-1]} | {self._flow.exit: set[BasicBlock]()}
        has_changed = True
        while has_changed:
            has_changed = False
            for block in reversed(blocks[:-1]):
                narrowed = set.intersection(*(always_after[each] | {each} for each in block.successors))
                has_changed |= narrowed != always_after[block]
                always_after[block] = narrowed
        joins = set()
        for join in set().union(*(always_after[each] for each in blocks if each.barrier is not None)):
            statements = [each for block in reachable([join]) for each in block.statements]
            if not any(map(is_barrier, statements)) and any(
                each.opcode in ("st", "atom", "red") for each in statements
            ):
                joins.add(join)
        return joins


def _in_order(blocks: Iterable[BasicBlock]) -> list[BasicBlock]:
    return sorted(blocks, key=lambda each: each.index)

"""Finds each register's shape, and for each block, the blocks at which other lanes may be waiting."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from infinirt_core.backends.cpu.compiler import shapes
from infinirt_core.backends.cpu.compiler.flow import MATRIX_OPCODES, BasicBlock, Flow
from infinirt_core.backends.cpu.compiler.ir import LANES
from infinirt_core.backends.cpu.compiler.shapes import SCATTERED, UNIFORM, LaneShape
from infinirt_core.backends.ptx.syntax import Address, Statement, integer, is_literal

_INTEGER_TYPE = re.compile(r"[sub](8|16|32|64)")
_PER_THREAD = {"atom", "service", "mbarrier", "match", "elect", *MATRIX_OPCODES}
# Shared memory starts at a multiple of this.
SHARED_ALIGNMENT = 1024
WHOLE_WARP = str((1 << LANES) - 1)

# Each block that may run next, in the order to try them, with the blocks at which lanes then wait.
Candidates: TypeAlias = list[tuple[BasicBlock, set[BasicBlock]]]


def register_bits(kind: str) -> int:
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("subf"))


class LaneDivergence:
    """Finds how each register's value differs between the lanes of a warp. With one lane, all are uniform.

    `specials` has the special registers that are not merely uniform. An analysis that `is_speculative`
    holds only until some lanes have to park.
    """

    def __init__(
        self,
        flow: Flow,
        types: Mapping[str, str],
        specials: Mapping[str, LaneShape],
        lanes: int,
        is_speculative: bool = False,
    ) -> None:
        self._flow, self._types, self._specials = flow, types, specials
        self.is_speculative = is_speculative
        self._shapes: dict[str, LaneShape] = {}
        self.waiting: dict[BasicBlock, set[BasicBlock]] = {block: set() for block in flow.blocks}
        self._is_scalar = lanes == 1
        self._has_changed = not self._is_scalar
        inputs: dict[Statement, object] = {}
        while self._has_changed:
            self._has_changed = False
            for block in (each for each in flow.blocks if not (is_speculative and each.is_parking)):
                kept = self.kept(block)
                for statement in block.statements:
                    results = statement.results()
                    state = list(map(self._shapes.get, statement.sources())), kept.intersection(results)
                    if results and inputs.get(statement) != state:
                        inputs[statement] = state
                        self._define(statement, kept)
                for successor, others in self.transitions(block):
                    self._has_changed |= not others <= self.waiting[successor]
                    self.waiting[successor] |= others

    def shape(self, name: str) -> LaneShape:
        if is_literal(name):
            return (
                shapes.constant(integer(name))
                if re.fullmatch(r"-?(0[xX][\da-fA-F]+|\d+)U?", name)
                else UNIFORM
            )
        name = name.lstrip("!")
        return UNIFORM if self._is_scalar else self._shapes.get(name) or self._specials.get(name, UNIFORM)

    def kept(self, block: BasicBlock) -> set[str]:
        """The registers whose other lanes a block must leave as they are."""
        return set().union(*(each.live_in for each in self.waiting[block]))

    def is_divergent(self, block: BasicBlock) -> bool:
        return bool(block.test) and not self.shape(block.test).is_uniform

    def candidates(self, block: BasicBlock, entered: list[BasicBlock]) -> Candidates:
        """What may run once lanes have gone on to `entered`."""
        occupied = sorted(self.waiting[block].union(entered), key=lambda each: each.index)
        last = max(map(occupied.index, entered))
        return [(each, set(occupied[place + 1 :])) for place, each in enumerate(occupied[: last + 1])]

    def has_twins(self, block: BasicBlock) -> bool:
        """Whether lanes parked here, at a `__syncwarp`, may meet lanes that are parked at another."""
        return block.parks_at_warp_barrier and any(each.parks_at_warp_barrier for each in self.waiting[block])

    def gathers_all(self, block: BasicBlock) -> bool:
        """Whether every lane that has not ended is at this meeting when it takes place."""
        return block.meeting is not None and block.meeting.members == WHOLE_WARP and not self.has_twins(block)

    def after_meeting(self, block: BasicBlock) -> Candidates:
        """What runs when some lanes have all their members."""
        (met, parking), waiting = block.successors, self.waiting[block]
        if self.gathers_all(block):
            return [(met, waiting & {self._flow.exit})]
        return [(met, waiting if self.is_speculative else waiting | {parking})]

    def instead_of_meeting(self, block: BasicBlock) -> Candidates:
        """What may run when no lane has all its members. Lanes are still parked at the exit in a deadlock."""
        exit, waiting = self._flow.exit, self.waiting[block]
        if self.is_speculative or (self.gathers_all(block) and waiting <= {exit}):
            return []
        if not block.is_parking:
            return self.candidates(block, block.successors[1:])
        passed_over = {each for each in (block, *waiting) if each.index <= block.index}
        later = sorted(waiting - passed_over - {exit}, key=lambda each: each.index)
        staying = passed_over | (waiting & {exit})
        return [
            *((each, staying.union(later[place + 1 :])) for place, each in enumerate(later)),
            (exit, passed_over),
        ]

    def transitions(self, block: BasicBlock) -> Iterator[tuple[BasicBlock, set[BasicBlock]]]:
        if block.meeting is not None:
            yield from self.after_meeting(block) + self.instead_of_meeting(block)
        elif self.is_divergent(block):
            yield from self.candidates(block, block.successors)
        else:
            for successor in block.successors:
                yield from self.candidates(block, [successor])

    def address_shape(self, address: Address, space: str) -> LaneShape:
        """The shape of the address as a 64-bit pointer."""
        shape = self.shape(address.base)
        return shapes.narrow(shape, 32) if space == "shared" else shape

    def wrapping_sources(self, statement: Statement) -> Iterator[tuple[str, bool]]:
        """The operands that give an exact result its wraps, in order, and whether each is itself widened."""
        if not any(self.shape(name).wraps for name in statement.results()):
            return
        for place, name in enumerate(statement.operands[1:]):
            is_widened = statement.modifiers[-1][1:] == "32" and place < 2
            if (
                is_widened
                and shapes.widen(self._read(name, 32), 32, statement.modifiers[-1][0] == "s", 64).wraps
            ):
                yield name, True
            elif not is_widened and self.shape(name).wraps:
                yield name, False

    def _define(self, statement: Statement, kept: set[str]) -> None:
        derived = self._derive(statement)
        for place, name in enumerate(statement.results()):
            shape = derived if not place or derived.is_uniform else shapes.unknown([derived])
            if name in kept and shape.is_exact:
                shape = shapes.likely(shape.offsets, LANES)
            joined = shapes.join(self._shapes.get(name), shape)
            self._has_changed |= joined != self._shapes.get(name)
            self._shapes[name] = joined

    def _derive(self, statement: Statement) -> LaneShape:
        opcode, operands = statement.opcode, statement.operands
        sources = [self.shape(name) for name in statement.sources()]
        if opcode in _PER_THREAD:
            return SCATTERED
        if opcode == "shfl":
            is_broadcast = "idx" in statement.modifiers and self.shape(operands[2]).is_uniform
            return UNIFORM if is_broadcast and self.shape(operands[3]).constant == 31 else SCATTERED
        if opcode in ("vote", "redux"):
            return shapes.unknown([self.shape(name) for name in operands[2:]])
        is_plain = all(isinstance(each, str) for each in operands) and "sat" not in statement.modifiers
        if is_plain and statement.modifiers and _INTEGER_TYPE.fullmatch(statement.modifiers[-1]):
            return self._derive_integer(statement) or shapes.unknown(sources)
        return shapes.unknown(sources)

    def _read(self, name: str, bits: int) -> LaneShape:
        shape = self.shape(name)
        return shape if bits == 64 else shapes.narrow(shape, bits)

    def _derive_integer(self, statement: Statement) -> LaneShape | None:
        opcode, modifiers, (result, *names) = statement.opcode, statement.modifiers, statement.operands
        bits, is_signed = int(modifiers[-1][1:]), modifiers[-1][0] == "s"
        result_bits = register_bits(self._types.get(result, "pred"))
        if (
            opcode == "cvt"
            and _INTEGER_TYPE.fullmatch(modifiers[-2])
            and int(modifiers[-2][1:]) == result_bits
        ):
            source = self._read(names[0], min(bits, result_bits))
            return source if result_bits <= bits else shapes.widen(source, bits, is_signed, result_bits)
        if "wide" in modifiers:
            first, second = (
                shapes.widen(self._read(each, bits), bits, is_signed, 2 * bits) for each in names[:2]
            )
            product = shapes.multiply(first, second, 2 * bits)
            return (
                product if opcode == "mul" else shapes.add(product, self._read(names[2], 2 * bits), 2 * bits)
            )
        if result_bits != bits or "hi" in modifiers or opcode == "cvt":
            return None
        first, second, third, *_ = *(self._read(name, bits) for name in names), UNIFORM, UNIFORM, UNIFORM
        count = second.constant
        match opcode:
            case "cvta" if statement.spaces == ["shared"]:
                return shapes.add(first, shapes.scale(UNIFORM, SHARED_ALIGNMENT, bits), bits)
            case "mov" | "cvta":
                return first
            case "add":
                return shapes.add(first, second, bits)
            case "sub":
                return shapes.add(first, shapes.scale(second, -1, bits), bits)
            case "neg":
                return shapes.scale(first, -1, bits)
            case "not":
                return shapes.add(shapes.scale(first, -1, bits), shapes.constant(-1), bits)
            case "mul":
                return shapes.multiply(first, second, bits)
            case "mad":
                return shapes.add(shapes.multiply(first, second, bits), third, bits)
            case "and" | "or" | "xor":
                return shapes.bitwise(opcode, first, second, bits)
            case "shl" if count is not None and count < bits:
                return shapes.scale(first, 1 << count, bits)
            case "shr" if count is not None and count < bits:
                return shapes.shift_right(first, count, is_signed, bits)
            case "bfe" if not is_signed and count is not None and third.constant and count + third.low < bits:
                shifted = shapes.shift_right(first, count, False, bits)
                return shapes.bitwise("and", shifted, shapes.constant((1 << third.low) - 1), bits)
            case "selp" if not (first.wraps or second.wraps):
                either = shapes.join(first, second)
                return either if third.is_uniform else shapes.likely(either.offsets, either.group)
            case "rem" | "min" | "max" if second.is_uniform and not first.is_uniform:
                return shapes.likely(first.offsets, first.group)
            case "div" if second.is_uniform and not first.is_uniform:
                return shapes.likely(shapes.ZEROS, first.group)
        return None

"""The state of the warp that code is being written for, and one instruction's view of it."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NoReturn

from infinirt_core.backends.cpu.compiler.budget import FOLDING, CodeBudget, choose_calls, choose_in_memory
from infinirt_core.backends.cpu.compiler.divergence import LaneDivergence, register_bits
from infinirt_core.backends.cpu.compiler.flow import BasicBlock, Flow
from infinirt_core.backends.cpu.compiler.ir import LANES, Ir, StackSlot, Value, bits_of
from infinirt_core.backends.cpu.compiler.shapes import LaneShape, Wrap
from infinirt_core.backends.ptx.syntax import Statement, integer, is_literal
from infinirt_core.plugin.errors import UnsupportedError

_KINDS = {
    "f32": "float",
    "f64": "double",
    "pred": "i1",
    "bf16": "i16",
    "tf32": "i32",
    "e4m3x2": "i16",
    "e5m2x2": "i16",
}
# A GPU gives one NaN for all of these on float32. The host's others are replaced only once their bits matter.
_ARITHMETIC = {"add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", "rsqrt", "min", "max", "neg", "abs"}
_ARITHMETIC |= {"ex2", "lg2", "sin", "cos", "tanh"}
_PASSING = {"mov": (1,), "selp": (1, 2), "shfl": (1,)}
GPU_NAN = 0x7FFFFFFF


def kind_of(ptx_type: str) -> str:
    return _KINDS.get(ptx_type) or f"i{register_bits(ptx_type)}"


@dataclass
class Held:
    """A register's value, which is lane 0's if its shape is exact, and the scalars of that shape's wraps."""

    value: Value
    wraps: list[Value] = field(default_factory=list)


class Warp:
    """The registers of a warp whose code is being emitted.

    `mask` has the lanes that run the present block, and `specials` give the special registers.
    """

    mask: Value
    # The start of shared memory, and the state of checking mode if that is on.
    shared: Value
    checker: Value | None = None
    # The block's own state, and the index of the warp in it.
    header: Value
    number: Value
    # Ends the launch with a message about the statement, for the first of some lanes.
    fail: Callable[..., None]
    # Calls one of checking mode's functions for a statement, if that mode is on.
    check: Callable[..., None]

    def __init__(
        self,
        ir: Ir,
        flow: Flow,
        divergence: LaneDivergence,
        types: dict[str, str],
        lanes: int,
        budget: CodeBudget,
    ) -> None:
        self.ir, self._flow, self.types, self.lanes = ir, flow, types, lanes
        self.specials: dict[str, Callable[[], Value]] = {}
        self.statements = [each for block in flow.blocks for each in block.statements]
        self.definitions: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in statement.results():
                self.definitions.setdefault(name, []).append(statement)
        self._place_registers(divergence, budget)
        self.has_raw_nans = self._find_raw_nans()
        self._held: dict[str, Held] = {}
        self._kept: set[str] = set()
        self._is_in_a_loop = False
        self._origins: dict[str, Value] = {}

    def under(self, divergence: LaneDivergence, budget: CodeBudget) -> Warp:
        """Return a copy of the warp, with registers of its own in the shapes of another analysis."""
        other = copy(self)
        other._place_registers(divergence, budget)
        return other

    def _place_registers(self, divergence: LaneDivergence, budget: CodeBudget) -> None:
        flow, self.divergence = self._flow, divergence
        calls = choose_calls(flow, divergence, budget) if self.lanes > 1 else []
        self._calls_by_start = {run[0]: run for run in calls}
        self._in_memory = choose_in_memory(flow, divergence, calls)
        self.homes = {
            name: self._home(name) for name in sorted(set().union(*(each.live_in for each in flow.blocks)))
        }
        self._places = self.homes | self._place_temporaries(flow)

    def enter(self, block: BasicBlock, mask: Value) -> None:
        self.mask, self._held, self._kept = mask, {}, self.divergence.kept(block)
        self._is_in_a_loop = block.depth > 0

    def write_all(self, statements: list[Statement], write: Callable[[Statement], None]) -> None:
        """Write a block's statements, in place or as calls."""
        place = 0
        while place < len(statements):
            run = self._calls_by_start.get(statements[place])
            with nullcontext() if run is None else self.calling(run):
                for statement in run or statements[place : place + 1]:
                    write(statement)
                    place += 1

    @contextmanager
    def calling(self, run: list[Statement]) -> Iterator[None]:
        """The statements' code goes in a shared function, which is given values, and the places in memory."""
        if self.ir.is_sharing:
            yield
            return
        own = {name for each in run[:-1] for name in each.results()}
        names = (name for each in run for name in self._flow.uses(each) if name not in own)
        outer, self._held = (
            self._held,
            {name: self.held(name) for name in names if name not in self._in_memory},
        )
        with self.ir.sharing():
            yield
        self._held = outer

    def origin_of(self, base: str) -> Value:
        """The null pointer, to which an address in this register is added.

        In a thread's own loop each register has one whose value LLVM cannot see. It then takes the accesses
        through that register as one array's, and can find vectors in a loop that NVRTC has unrolled.
        """
        if self.lanes > 1 or not self._is_in_a_loop:
            return Value(self.ir, "null", "ptr")
        if base not in self._origins:
            place = StackSlot(self.ir, "ptr").pointer
            origin = self._origins[base] = Value(self.ir, self.ir.name("%"), "ptr")
            self.ir.allocas += f"store ptr null, {place}", f"{origin.text} = load volatile ptr, {place}"
        return self._origins[base]

    def _home(self, name: str) -> list[StackSlot]:
        shape = self.divergence.shape(name)
        own = StackSlot(
            self.ir, kind_of(self.types[name]), 1 if shape.is_exact else LANES, name in self._in_memory
        )
        return [own, *(StackSlot(self.ir, "i32", 1, own.stays_in_memory) for _ in shape.wraps)]

    def _place_temporaries(self, flow: Flow) -> dict[str, list[StackSlot]]:
        """Registers in memory that live within a block take turns at a few places, to stay in the cache."""
        temporaries = self._in_memory - self.homes.keys()
        mentions = [
            [name for name in names if name in temporaries]
            for block in (flow.blocks if temporaries else ())
            for names in (
                *(each.results() + each.sources() for each in block.statements),
                [block.test.lstrip("!")],
            )
        ]
        ends = {name: turn for turn, names in enumerate(mentions) for name in names}
        places: dict[str, list[StackSlot]] = {}
        unused: defaultdict[object, list[list[StackSlot]]] = defaultdict(list)

        def spares(name: str) -> list[list[StackSlot]]:
            shape = self.divergence.shape(name)
            return unused[kind_of(self.types[name]), shape.is_exact, len(shape.wraps)]

        for turn, names in enumerate(mentions):
            for name in (each for each in names if each not in places):
                places[name] = spares(name).pop() if spares(name) else self._home(name)
            for name in dict.fromkeys(each for each in names if ends[each] == turn):
                spares(name).append(places[name])
        return places

    def _find_raw_nans(self) -> set[str]:
        def is_raw(statement: Statement) -> bool:
            if statement.opcode not in _PASSING or statement.modifiers[-1][1:] != "32":
                return is_arithmetic(statement)
            passed = [statement.operands[place] for place in _PASSING[statement.opcode]]
            return all(isinstance(each, str) and (each in raw or _is_number(each)) for each in passed)

        raw = {name for name in self.definitions if self.types[name][1:] == "32"}
        while dropped := {name for name in raw if not all(map(is_raw, self.definitions[name]))}:
            raw -= dropped
        # A register that is only ever given literals holds integers, for all that is known.
        tainted = {name for name in raw if any(map(is_arithmetic, self.definitions[name]))}

        def reads_tainted(name: str) -> bool:
            return any(tainted.intersection(each.sources()) for each in self.definitions[name])

        while gained := set(filter(reads_tainted, raw - tainted)):
            tainted |= gained
        return tainted

    def held(self, name: str) -> Held:
        if name in self._held:
            return self._held[name]
        if name in self._places:
            own, *wraps = (each.get() for each in self._places[name])
            return Held(own, wraps)
        if name not in self.specials:
            raise UnsupportedError(f"the register {name}")
        return Held(self.specials[name]())

    def read(self, name: str, kind: str, is_vector: bool = True, takes_any_nan: bool = False) -> Value:
        """Lane 0's value of an operand, or with `is_vector` all lanes', as a scalar if they agree."""
        if is_literal(name):
            return self._literal(name, kind)
        if name[0] == "!":
            return ~self.read(name[1:], kind, is_vector)
        held, shape = self.held(name), self.divergence.shape(name)
        value = (
            self.spread(held, shape) if is_vector and shape.is_exact and not shape.is_uniform else held.value
        )
        if name in self.has_raw_nans and not takes_any_nan:
            value = with_gpu_nan(value)
        if value.kind == kind:
            return value
        return value.as_int().resize(bits_of(kind)).as_kind(kind)

    def spread(self, held: Held, shape: LaneShape) -> Value:
        whole = held.value.as_int()
        value = whole + self.ir.vector(whole.kind, shape.offsets)
        for wrap, scalar in zip(shape.wraps, held.wraps, strict=True):
            true = (scalar + self.ir.vector("i32", wrap.offsets)).resize(64, wrap.is_signed)
            value += (
                true - scalar.resize(64, wrap.is_signed) - self.ir.vector("i64", wrap.offsets)
            ) * wrap.factor
        return value

    def write(
        self, name: str, value: Value, is_signed: bool = False, wraps: list[Value] | None = None
    ) -> None:
        if name == "_":
            return
        shape, kind = self.divergence.shape(name), kind_of(self.types[name])
        if value.kind != kind:
            value = value.as_int().resize(register_bits(self.types[name]), is_signed).as_kind(kind)
        if name in self._kept:
            value = self.mask.select(value, self.held(name).value)
        held = Held(value.lane(0) if shape.is_exact else value)
        if shape.wraps:
            held.wraps = wraps or [
                self.ir.constant("i32", 0 if each.is_signed else 1 << 31) for each in shape.wraps
            ]
        if name not in self._in_memory:
            self._held[name] = held
        for home, each in zip(self._places.get(name, ()), (held.value, *held.wraps), strict=False):
            home.set(each)

    def first_lane(self, mask: Value) -> Value:
        return (
            self.ir.constant("i32", 0)
            if mask.lanes == 1
            else mask.regroup("i32").apply("cttz", flag="i1 false")
        )

    def ballot(self, test: Value | None = None) -> Value:
        """The running lanes for which the test holds, as bits."""
        lanes = self.mask if test is None else self.mask & test
        return lanes.resize(32) if lanes.lanes == 1 else lanes.regroup("i32")

    def _literal(self, text: str, kind: str) -> Value:
        if kind in ("float", "double") and not text.lower().startswith("0f" if kind == "float" else "0d"):
            prefix = text[:2].lower()
            if prefix not in ("0f", "0d"):
                return self.ir.constant(kind, float(text))
            return self.ir.constant(kind, struct.unpack(">" + prefix[1], bytes.fromhex(text[2:]))[0])
        return self.ir.bits(kind, int(integer(text) != 0) if kind == "i1" else integer(text))


class Instruction:
    """One instruction. Its result `is_vector` unless it is worked out for lane 0 alone."""

    def __init__(self, warp: Warp, statement: Statement) -> None:
        self.warp, self.ir, self.statement = warp, warp.ir, statement
        self.opcode, self.modifiers = statement.opcode, statement.modifiers
        self.operands: list[Any] = statement.operands
        self.type = self.modifiers[-1] if self.modifiers else ""
        self.is_signed = self.type.startswith("s")
        results = statement.results()
        self.is_vector = not results or not all(warp.divergence.shape(name).is_exact for name in results)
        passes_raw = self.opcode in _PASSING and not warp.has_raw_nans.isdisjoint(results)
        is_judging = (
            self.opcode in ("setp", "set", "cvt", "testp") and self.type == "f32" and not self.has("f64")
        )
        self._takes_any_nan = passes_raw or is_judging or is_arithmetic(statement)

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def which(self, *choices: str) -> str:
        return next((each for each in self.modifiers if each in choices), "")

    def arg(self, place: int, ptx_type: str = "") -> Value:
        return self.read(self.operands[place], ptx_type)

    def args(self, ptx_type: str = "") -> list[Value]:
        return [self.arg(place, ptx_type) for place in range(1, len(self.operands))]

    def read(self, name: str, ptx_type: str = "") -> Value:
        if not isinstance(name, str):
            self.refuse()
        value = self.warp.read(name, kind_of(ptx_type or self.type), self.is_vector, self._takes_any_nan)
        return self.ir.as_parameter(value) if is_literal(name) and self.opcode not in FOLDING else value

    def finish(self, result: Value | list[Value] | None) -> None:
        """Write the results."""
        if result is None:
            return
        names = self.operands[0] if isinstance(self.operands[0], list) else [self.operands[0]]
        is_signed = self.modifiers[-2].startswith("s") if self.opcode == "cvt" else self.is_signed
        wraps = [
            each
            for name, is_new in (
                [] if self.is_vector else self.warp.divergence.wrapping_sources(self.statement)
            )
            for each in ([self.warp.read(name, "i32", False)] if is_new else self.warp.held(name).wraps)
        ]
        for name, value in zip(names, result if isinstance(result, list) else [result], strict=False):
            if is_arithmetic(self.statement) and name not in self.warp.has_raw_nans:
                value = with_gpu_nan(value)
            self.warp.write(name, value, is_signed, wraps)

    def refuse(self) -> NoReturn:
        raise UnsupportedError(self.statement.name)


def is_arithmetic(statement: Statement) -> bool:
    if statement.opcode == "cvt":
        return statement.modifiers[-2:] in (("f32", "f32"), ("f32", "f16"))
    return statement.opcode in _ARITHMETIC and statement.modifiers[-1] == "f32"


def with_gpu_nan(value: Value) -> Value:
    number = value.as_kind("float")
    return number.compare("uno", number).select(GPU_NAN, value.as_int()).as_kind(value.kind)


def has_not_wrapped(wrap: Wrap, scalar: Value) -> Value:
    lowest = (-(1 << 31) if wrap.is_signed else 0) - min(wrap.offsets)
    return (scalar - lowest).compare("ult", (1 << 32) - max(wrap.offsets) + min(wrap.offsets))


def _is_number(operand: str) -> bool:
    """Whether it is a literal that is no NaN as a float32."""
    return is_literal(operand) and "." not in operand and integer(operand) & GPU_NAN <= 0x7F800000

"""Writes LLVM IR as text, for values that are one scalar or a vector of lanes."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

LANES = 32
FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_PACKING = {"half": "<e", "float": "<f", "double": "<d"}
# A value, a label or a string, where it is used or defined.
_NAME = re.compile(r"(%\w+|@v\d+|^v\d+(?=:))", re.MULTILINE)

Like: TypeAlias = "Value | int | float"


def bits_of(kind: str) -> int:
    return FLOAT_BITS.get(kind) or (64 if kind == "ptr" else int(kind[1:]))


def type_text(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


class Value:
    """A value of the element type `kind`. Where a scalar meets a vector, it is repeated. `>>` is logical."""

    __slots__ = ("ir", "kind", "lanes", "literal", "text")

    def __init__(self, ir: Ir, text: str, kind: str, lanes: int = 1, literal: int | None = None) -> None:
        self.ir, self.text, self.kind, self.lanes = ir, text, kind, lanes
        # The bits of a constant that is the same in every lane.
        self.literal = literal
        ir.named[text] = self

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return type_text(self.kind, self.lanes)

    @property
    def bits(self) -> int:
        return bits_of(self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_BITS

    @property
    def mangled(self) -> str:
        element = _MANGLED.get(self.kind, self.kind)
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    def spread(self, lanes: int = LANES) -> Value:
        if self.lanes == lanes:
            return self
        if self.literal is not None:
            return self.ir.bits(self.kind, self.literal, lanes)
        head = Value(self.ir, "poison", self.kind, lanes).with_lane(0, self)
        return self.ir.shuffle(head, None, [0] * lanes)

    def meet(self, *others: Like) -> list[Value]:
        """Return this value and the others, all spread to the same number of lanes."""
        values = [
            self,
            *(each if isinstance(each, Value) else self.ir.constant(self.kind, each) for each in others),
        ]
        lanes = max(each.lanes for each in values)
        return [each.spread(lanes) for each in values]

    def binary(self, name: str, other: Like) -> Value:
        left, right = self.meet(other)
        opcode = f"f{name}" if self.is_float else name
        return self.ir.value(f"{opcode} {left}, {right.text}", left.kind, left.lanes)

    def __add__(self, other: Like) -> Value:
        return self if other == 0 and not self.is_float else self.binary("add", other)

    def __sub__(self, other: Like) -> Value:
        return self.binary("sub", other)

    def __mul__(self, other: Like) -> Value:
        return self.binary("mul", other)

    def __truediv__(self, other: Like) -> Value:
        return self.binary("div", other)

    def __and__(self, other: Like) -> Value:
        if self.kind == "i1" and isinstance(other, Value) and 1 in (self.literal, other.literal):
            return (other if self.literal == 1 else self).spread(max(self.lanes, other.lanes))
        return self.binary("and", other)

    def __or__(self, other: Like) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Like) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Like) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Like) -> Value:
        return self.binary("lshr", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.ir.value(f"fneg {self}", self.kind, self.lanes) if self.is_float else self.like(0) - self

    def like(self, number: float) -> Value:
        return self.ir.constant(self.kind, number)

    def compare(self, predicate: str, other: Like) -> Value:
        left, right = self.meet(other)
        return self.ir.value(f"{'if'[self.is_float]}cmp {predicate} {left}, {right.text}", "i1", left.lanes)

    def select(self, chosen: Like, otherwise: Like) -> Value:
        model = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(model, Value)
        _, test, first, second = model.meet(self, chosen, otherwise)
        return (
            first
            if test.literal == 1
            else self.ir.value(f"select {test}, {first}, {second}", first.kind, first.lanes)
        )

    def cast(self, name: str, kind: str) -> Value:
        return self.ir.value(f"{name} {self} to {type_text(kind, self.lanes)}", kind, self.lanes)

    def resize(self, bits: int, is_signed: bool = False) -> Value:
        if bits == self.bits:
            return self
        return self.cast("trunc" if bits < self.bits else "sext" if is_signed else "zext", f"i{bits}")

    def as_kind(self, kind: str) -> Value:
        """Reinterpret each lane's bits as `kind`."""
        if kind == self.kind:
            return self
        if self.literal is not None:
            return self.ir.bits(kind, self.literal, self.lanes)
        return self.cast(
            "inttoptr" if kind == "ptr" else "ptrtoint" if self.kind == "ptr" else "bitcast", kind
        )

    def as_int(self) -> Value:
        return self.as_kind(f"i{self.bits}")

    def regroup(self, kind: str) -> Value:
        """Reinterpret the whole vector's bits as lanes of `kind`, which may have another size."""
        lanes = self.lanes * self.bits // bits_of(kind)
        if kind == "i1" != self.kind and "avx512f" not in self.ir.features:
            # With no registers for masks, LLVM would set the lanes one at a time.
            spread = self.regroup("i8").pick([lane // 8 for lane in range(lanes)])
            return (spread & self.ir.vector("i8", [1 << lane % 8 for lane in range(lanes)])).compare("ne", 0)
        return self.ir.value(f"bitcast {self} to {type_text(kind, lanes)}", kind, lanes)

    def apply(self, intrinsic: str, *others: Like, flag: str = "") -> Value:
        """An intrinsic whose arguments and result have one type."""
        values = self.meet(*others)
        first = values[0]
        return self.ir.call(
            f"llvm.{intrinsic}.{first.mangled}", first.kind, first.lanes, *values, *filter(None, [flag])
        )

    def reduce(self, operation: str) -> Value:
        return self.ir.call(f"llvm.vector.reduce.{operation}.{self.mangled}", self.kind, 1, self)

    def any(self) -> Value:
        return self if self.lanes == 1 else self.regroup(f"i{self.lanes}").compare("ne", 0)

    def all(self) -> Value:
        if self.lanes == 1 or self.literal is not None:
            return self.lane(0)
        return self.regroup(f"i{self.lanes}").compare("eq", -1)

    def lane(self, index: Value | int) -> Value:
        if self.literal is not None:
            return self.ir.bits(self.kind, self.literal)
        if self.lanes == 1:
            return self
        return self.ir.value(
            f"extractelement {self}, {index if isinstance(index, Value) else f'i32 {index}'}", self.kind
        )

    def with_lane(self, index: int, value: Value) -> Value:
        return self.ir.value(f"insertelement {self}, {value}, i32 {index}", self.kind, self.lanes)

    def pick(self, lanes: Sequence[int]) -> Value:
        """Return a vector of the chosen lanes. An index of -1 allows any value."""
        if self.lanes == 1 or self.literal is not None:
            return self.spread(len(lanes))
        if len(lanes) == 1:
            return self.lane(lanes[0])
        if list(lanes) == list(range(self.lanes)):
            return self
        if self.kind == "i1" and "avx512f" not in self.ir.features:  # As in `regroup`.
            return self.resize(8, True).pick(lanes).compare("slt", 0)
        return self.ir.shuffle(self, None, lanes)

    def at(self, offset: Value | int) -> Value:
        """A pointer so many bytes further on."""
        if offset == 0:
            return self
        return self.ir.value(
            f"getelementptr i8, {self}, {offset if isinstance(offset, Value) else f'i64 {offset}'}", "ptr"
        )

    def load(self, kind: str, lanes: int = 1, manner: str = "", note: str = "") -> Value:
        return self.ir.value(f"load {manner}{type_text(kind, lanes)}, {self}, align 1{note}", kind, lanes)

    def store(self, value: Value, manner: str = "") -> None:
        self.ir.emit(f"store {manner}{value}, {self}, align 1")


class StackSlot:
    """A place on the stack, which LLVM turns into registers unless it is indexed or `stays_in_memory`."""

    def __init__(self, ir: Ir, kind: str, lanes: int = 1, stays_in_memory: bool = False) -> None:
        self.kind, self.lanes, self.stays_in_memory = kind, lanes, stays_in_memory
        self._aligned = f"align {min(max(bits_of(kind) * lanes // 8, 1), 64)}"
        self.pointer = Value(ir, ir.name("%"), "ptr")
        ir.allocas.append(f"{self.pointer.text} = alloca {type_text(kind, lanes)}, {self._aligned}")

    @property
    def _manner(self) -> str:
        return "volatile " * self.stays_in_memory

    @property
    def _is_packed(self) -> bool:
        """LLVM would move a vector of bits one bit at a time."""
        return self.stays_in_memory and self.kind == "i1" and self.lanes > 1

    def get(self) -> Value:
        kind, lanes = (f"i{self.lanes}", 1) if self._is_packed else (self.kind, self.lanes)
        text = f"load {self._manner}{type_text(kind, lanes)}, {self.pointer}, {self._aligned}"
        value = self.pointer.ir.value(text, kind, lanes)
        return value.regroup("i1") if self._is_packed else value

    def set(self, value: Like) -> None:
        ir = self.pointer.ir
        value = value if isinstance(value, Value) else ir.constant(self.kind, value)
        value = value.spread(self.lanes)
        value = value.regroup(f"i{self.lanes}") if self._is_packed else value
        ir.emit(f"store {self._manner}{value}, {self.pointer}, {self._aligned}")

    def item(self, index: Value) -> Value:
        return self.pointer.at(index * (bits_of(self.kind) // 8))


class Ir:
    """One function's body, and what its module needs besides."""

    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.definitions: dict[str, str] = {}
        self.named: dict[str, Value] = {}
        self._outlined: dict[str, tuple[str, int]] = {}
        self._functions_by_text: dict[str, str] = {}
        self.is_sharing = False
        self._count = 0

    def name(self, prefix: str = "") -> str:
        self._count += 1
        return f"{prefix}v{self._count}"

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def value(self, text: str, kind: str, lanes: int = 1) -> Value:
        name = self.name("%")
        self.lines.append(f"{name} = {text}")
        return Value(self, name, kind, lanes)

    def bits(self, kind: str, bits: int, lanes: int = 1) -> Value:
        """A constant, given by its bits."""
        size = bits_of(kind)
        bits %= 1 << size
        text = str(bits - (bits >> size - 1 << size) if size > 1 else bits)
        if kind[0] != "i":
            text = f"{'inttoptr' if kind == 'ptr' else 'bitcast'} (i{size} {text} to {kind})"
        return Value(self, text if lanes == 1 else f"splat ({kind} {text})", kind, lanes, bits)

    def constant(self, kind: str, number: float, lanes: int = 1) -> Value:
        if kind in FLOAT_BITS:
            return self.bits(kind, int.from_bytes(struct.pack(_PACKING[kind], number), "little"), lanes)
        return self.bits(kind, int(number), lanes)

    def vector(self, kind: str, numbers: Sequence[int]) -> Value:
        if len(set(numbers)) == 1:
            return self.bits(kind, numbers[0], len(numbers))
        return Value(
            self, f"<{', '.join(str(self.bits(kind, each)) for each in numbers)}>", kind, len(numbers)
        )

    def string(self, text: str) -> Value:
        if text not in self.definitions:
            data = text.encode(errors="replace") + b"\0"
            escaped = "".join(f"\\{byte:02x}" for byte in data)
            self.definitions[text] = f'{self.name("@")} = private constant [{len(data)} x i8] c"{escaped}"'
        return Value(self, self.definitions[text].partition(" ")[0], "ptr")

    def shuffle(self, first: Value, second: Value | None, lanes: Sequence[int]) -> Value:
        mask = ", ".join(f"i32 {lane if lane >= 0 else 'poison'}" for lane in lanes)
        other = f"{first.type} poison" if second is None else second
        return self.value(
            f"shufflevector {first}, {other}, <{len(lanes)} x i32> <{mask}>", first.kind, len(lanes)
        )

    def join(self, parts: Sequence[Value]) -> Value:
        """Values with equal numbers of lanes, one after another. Lanes of any value may follow."""
        if parts[0].lanes == 1 and len(parts) > 1:
            whole = Value(self, "poison", parts[0].kind, len(parts))
            for lane, part in enumerate(parts):
                whole = whole.with_lane(lane, part)
            return whole
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], None], strict=False)
            parts = [self.shuffle(first, second, range(2 * first.lanes)) for first, second in pairs]
        return parts[0]

    def call(self, name: str, kind: str, lanes: int, *arguments: Value | str) -> Value:
        result = type_text(kind, lanes)
        if f"@{name}" not in self.definitions:
            types = (each.type if isinstance(each, Value) else each.partition(" ")[0] for each in arguments)
            self.definitions[f"@{name}"] = f"declare {result} @{name}({', '.join(types)})"
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.value(text, kind, lanes)
        self.emit(text)
        return Value(self, "", kind)

    def call_outlined(self, name: str, write: Callable[..., Value | None], *arguments: Value) -> Value:
        """Call a function that is written once for a name and its arguments' types. It sees only those."""
        name = ".".join([name, *(each.mangled for each in arguments)])
        if name not in self._outlined:
            caller, self.lines, self.allocas = (self.lines, self.allocas), [], []
            params = [Value(self, self.name("%"), each.kind, each.lanes) for each in arguments]
            result = write(*params) or Value(self, "", "void")
            body = "\n".join([*self.allocas, *self.lines, f"ret {result}"])
            self._define(name, result.type, ", ".join(map(str, params)), body)
            self._outlined[name] = result.kind, result.lanes
            self.lines, self.allocas = caller
        return self.call(name, *self._outlined[name], *arguments)

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """The code within becomes a call of a function, which all code of the same text shares.

        The values that it takes from outside are the parameters. Its own values cannot be used outside, and
        if it returns a status, so does its caller.
        """
        caller, self.lines, self.allocas = (self.lines, self.allocas), [], []
        first, self.is_sharing = self._count, True
        yield
        parts = _NAME.split("\n".join([*self.allocas, *self.lines]))
        (self.lines, self.allocas), self.is_sharing = caller, False
        renamed: dict[str, str] = {}
        arguments, params = [], []
        for place in range(1, len(parts), 2):
            is_label = parts[place][0] == "v"
            name = f"%{parts[place]}" if is_label else parts[place]
            if name not in renamed:
                renamed[name] = f"%x{len(renamed)}"
                if not (name.startswith("%v") and int(name[2:]) > first):
                    arguments.append(self.named[name])
                    params.append(f"{self.named[name].type} {renamed[name]}")
            parts[place] = renamed[name][is_label:]
        signature, body = ", ".join(params), "".join(parts)
        kind = "i32" if "\nret " in body else "void"
        if signature + body not in self._functions_by_text:
            self._functions_by_text[signature + body] = function = self.name("shared.")
            self._define(function, kind, signature, f"{body}\nret {'i32 0' if kind == 'i32' else kind}")
        status = self.call(self._functions_by_text[signature + body], kind, 1, *arguments)
        if kind == "i32":
            self.return_if(status)

    def as_parameter(self, constant: Value) -> Value:
        """A constant that shared code is given, so that more code has the same text."""
        if not self.is_sharing:
            return constant
        parameter = Value(self, self.name("%given"), constant.kind)
        self.named[parameter.text] = constant
        return parameter

    def _define(self, name: str, result: str, params: str, body: str) -> None:
        self.definitions[f"@{name}"] = (
            f"define internal {result} @{name}({params}) noinline #0 {{\n{body}\n}}"
        )

    def return_if(self, status: Value) -> None:
        with self.when(status.compare("ne", 0), is_rare=True):
            self.emit(f"ret {status}")
            self.start(self.name())

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, test: Value, taken: str, otherwise: str, is_rare: bool = False) -> None:
        weights = ", !prof !0" if is_rare else ""
        self.emit(f"br {test}, label %{taken}, label %{otherwise}{weights}")

    def leave_if(self, test: Value, label: str, is_rare: bool = False) -> None:
        self.branch(test, label, following := self.name(), is_rare)
        self.start(following)

    @contextmanager
    def when(self, test: Value, is_rare: bool = False) -> Iterator[None]:
        body, end = self.name(), self.name()
        self.branch(test, body, end, is_rare)
        self.start(body)
        yield
        self.jump(end)
        self.start(end)

    def either(self, test: Value, usually: Callable[[], None], rarely: Callable[[], None]) -> None:
        if test.literal == 1:
            return usually()
        usual, rare, end = self.name(), self.name(), self.name()
        self.branch(~test, rare, usual, is_rare=True)
        for label, write in ((usual, usually), (rare, rarely)):
            self.start(label)
            write()
            self.jump(end)
        self.start(end)

    @contextmanager
    def count(self, first: Like, end: Value, step: int = 1) -> Iterator[Value]:
        """A loop that runs at least once."""
        counter, head = StackSlot(self, end.kind), self.name()
        counter.set(first)
        self.jump(head)
        self.start(head)
        yield (index := counter.get())
        counter.set(following := index.binary("add nuw nsw", step))
        self.leave_if(following.compare("ult", end), head)

    @contextmanager
    def each_lane(self, mask: Value) -> Iterator[Value]:
        """A loop over the lanes that are on, of which there is at least one."""
        if mask.lanes == 1:
            yield self.constant("i64", 0)
            return
        left, head = StackSlot(self, "i64"), self.name()
        left.set(mask.regroup("i32").resize(64))
        self.jump(head)
        self.start(head)
        yield (lanes := left.get()).apply("cttz", flag="i1 true")
        left.set(rest := lanes & lanes - 1)
        self.leave_if(rest.compare("ne", 0), head)

    def spill(self, value: Value) -> StackSlot:
        """A copy in memory, whose lanes a loop can index."""
        place = StackSlot(self, value.kind, value.lanes)
        place.set(value)
        return place

    def indexed(self, place: StackSlot, lane: Value) -> Value:
        return place.get() if place.lanes == 1 else place.item(lane).load(place.kind)

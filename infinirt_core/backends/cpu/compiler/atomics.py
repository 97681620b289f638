"""Atomic instructions, which a warp's lanes perform in turn. Only global memory needs the processor's own."""

from __future__ import annotations

from infinirt_core.backends.cpu.compiler import floats
from infinirt_core.backends.cpu.compiler.formats import flush, narrow, widen
from infinirt_core.backends.cpu.compiler.integers import extreme
from infinirt_core.backends.cpu.compiler.ir import StackSlot, Value, bits_of
from infinirt_core.backends.cpu.compiler.memory import Place, as_list, space_of
from infinirt_core.backends.cpu.compiler.warp import Instruction, kind_of, with_gpu_nan
from infinirt_core.backends.cpu.workers.checks import ATOMIC, WRITES

_OPERATIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas")


def update(op: Instruction) -> list[Value] | None:
    has_result = op.opcode == "atom"
    op.type = next(each for each in reversed(op.modifiers) if each[-1].isdigit() and each[0] != "v")
    op.is_signed, op.is_vector = op.type[0] == "s", True
    address, *operands = op.operands[has_result : has_result + 2 + op.has("cas")]
    place, size = Place(op, address, space_of(op)), bits_of(kind_of(op.type)) // 8
    columns = list(zip(*map(as_list, operands), strict=True))
    place.check(size * len(columns), ATOMIC | WRITES)
    if op.which("cas", "exch", "acquire", "release", "acq_rel"):
        op.warp.check("synchronize", op.statement, "i64 0")
    olds = [
        _update_element(op, place, size * part, list(map(op.read, names)))
        for part, names in enumerate(columns)
    ]
    return olds if has_result else None


def _update_element(op: Instruction, place: Place, shift: int, operands: list[Value]) -> Value:
    ir, mask, name = op.ir, op.warp.mask, op.which(*_OPERATIONS)
    kind, spilled = operands[0].kind, list(map(ir.spill, operands))
    olds = StackSlot(ir, kind, op.warp.lanes)

    def apply(old: Value, lane: Value) -> Value:
        olds.item(lane).store(old)
        return _combine(op, name, old, *(ir.indexed(each, lane) for each in spilled))

    if place.shape.is_uniform and mask.lanes > 1:
        # The lanes' turns are worked out first, and take effect together.
        pointer, total = place.group_start(0).at(shift), StackSlot(ir, kind)
        with _Exchange(pointer, kind, place.is_shared) as exchange:
            total.set(exchange.old)
            with ir.each_lane(mask) as lane:
                total.set(apply(total.get(), lane))
            exchange.new = total.get()
    else:
        offsets = ir.spill(place.offsets())
        with ir.each_lane(mask) as lane:
            pointer = place.pointer(ir.indexed(offsets, lane)).at(shift)
            if place.is_shared or op.type in floats.TYPES or name in ("inc", "dec", "cas") or kind == "i128":
                with _Exchange(pointer, kind, place.is_shared) as exchange:
                    exchange.new = apply(exchange.old, lane)
            else:
                native = "xchg" if name == "exch" else name
                if name in ("min", "max") and not op.is_signed:
                    native = f"u{name}"
                olds.item(lane).store(
                    ir.value(f"atomicrmw {native} {pointer}, {ir.indexed(spilled[0], lane)} seq_cst", kind)
                )
    return ir.value(f"freeze {olds.get()}", kind, olds.lanes)


class _Exchange:
    """Replaces `old` with `new`, and in global memory, repeats the block if another core came between."""

    new: Value

    def __init__(self, pointer: Value, kind: str, is_private: bool) -> None:
        self._ir, self._pointer, self._kind, self._is_private = pointer.ir, pointer, kind, is_private

    def __enter__(self) -> _Exchange:
        self._retry = self._ir.name()
        self._ir.jump(self._retry)
        self._ir.start(self._retry)
        self.old = self._pointer.load(self._kind, manner="" if self._is_private else "volatile ")
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is not None:
            return
        if self._is_private:
            self._pointer.store(self.new)
            return
        old, new, outcome = self.old.as_int(), self.new.as_int(), self._ir.name("%")
        self._ir.emit(f"{outcome} = cmpxchg {self._pointer}, {old}, {new} seq_cst seq_cst")
        self._ir.leave_if(
            ~self._ir.value(f"extractvalue {{{old.kind}, i1}} {outcome}, 1", "i1"), self._retry, True
        )


def _combine(op: Instruction, name: str, old: Value, value: Value, replacement: Value | None = None) -> Value:
    if op.type in floats.TYPES:
        return floats.elementwise(op.type, lambda *pair: _combine_floats(op, name, *pair), old, value)
    if replacement is not None:
        return old.compare("eq", value).select(replacement, old)
    if name == "inc":
        return old.compare("uge", value).select(0, old + 1)
    if name == "dec":
        return (old - 1).compare("uge", value).select(value, old - 1)
    if name in ("min", "max"):
        return extreme(name, op.is_signed, old, value)
    return value if name == "exch" else old.binary(name, value)


def _combine_floats(op: Instruction, name: str, old: Value, value: Value) -> Value:
    if old.kind == "double":
        return old + value
    if old.kind == "float":  # Only global memory's adder flushes subnormal numbers.
        return with_gpu_nan(old + value if space_of(op) == "shared" else flush(flush(old) + flush(value)))
    format = op.type.removesuffix("x2")
    first, second = widen(old, format), widen(value, format)
    return narrow(first + second if name == "add" else first.apply(f"{name}num", second), format)

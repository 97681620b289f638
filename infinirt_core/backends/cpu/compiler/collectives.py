"""Instructions in which a warp's lanes exchange values."""

from __future__ import annotations

from collections.abc import Callable

from infinirt_core.backends.cpu.compiler.integers import extreme
from infinirt_core.backends.cpu.compiler.ir import LANES, StackSlot, Value
from infinirt_core.backends.cpu.compiler.warp import Instruction


def members(op: Instruction) -> Value:
    """The lanes that the instruction names. The oldest forms name all."""
    return op.arg(-1, "b32") if op.has("sync") else op.ir.constant("i32", -1)


def _source_lane(mode: str, lane: int, operand: int, control: int) -> int | None:
    """The lane that a shuffle reads, or None if that is out of range."""
    segment = control >> 8 & 31
    last = lane & segment | control & 31 & ~segment
    source = {
        "up": lane - (operand & 31),
        "down": lane + (operand & 31),
        "bfly": lane ^ operand & 31,
        "idx": lane & segment | operand & 31 & ~segment,
    }[mode]
    return source if (source >= last if mode == "up" else source <= last) else None


def _shuffle(op: Instruction) -> list[Value]:
    ir, shape, mode = op.ir, op.warp.divergence.shape, op.which("up", "down", "bfly", "idx")
    op.is_vector = True
    # A lane that is not running has nothing to give, and a GPU reads zero from it.
    value, lanes = op.warp.mask.select(op.arg(1, "b32").spread(), 0), ir.vector("i32", range(LANES))
    operands, controls = (shape(op.operands[place]).values() for place in (2, 3))
    if operands is not None and controls is not None:
        sources = [_source_lane(mode, *each) for each in zip(range(LANES), operands, controls, strict=True)]
        picked = value.pick([lane if source is None else source for lane, source in enumerate(sources)])
        return [picked, ir.vector("i1", [source is not None for source in sources])]
    operand, control = op.arg(2, "b32") & 31, op.arg(3, "b32")
    if mode == "idx" and operand.lanes == 1 and shape(op.operands[3]).constant == 31:
        return [value.lane(operand), ir.constant("i1", 1)]
    segment = control >> 8 & 31
    last = lanes & segment | control & 31 & ~segment
    source = (
        lanes & segment | operand & ~segment
        if mode == "idx"
        else lanes.binary({"up": "sub", "down": "add", "bfly": "xor"}[mode], operand)
    )
    is_valid = source.compare("sge" if mode == "up" else "sle", last)
    return [_permute(value, is_valid.select(source, lanes)), is_valid]


def _permute(value: Value, sources: Value) -> Value:
    ir, halves = value.ir, (range(16), range(16, 32))
    if "avx512f" in ir.features:
        low, high = map(value.pick, halves)
        name = "llvm.x86.avx512.vpermi2var.d.512"
        return ir.join([ir.call(name, "i32", 16, low, sources.pick(half), high) for half in halves])
    return ir.call_outlined("permute", _permute_by_lane, value, sources)


def _permute_by_lane(value: Value, sources: Value) -> Value:
    ir = value.ir
    values, places = ir.spill(value), ir.spill(sources)
    with ir.count(0, ir.constant("i64", LANES)) as lane:
        places.item(lane).store(ir.indexed(values, ir.indexed(places, lane)))
    return places.get()


def _vote(op: Instruction) -> Value:
    op.is_vector = True
    test, named = op.arg(1, "pred"), members(op)
    ayes = op.warp.ballot(test) & named
    if op.has("ballot"):
        return ayes
    is_any, is_all = ayes.compare("ne", 0), ayes.compare("eq", op.warp.ballot() & named)
    return is_any if op.has("any") else is_all if op.has("all") else is_all | ~is_any


def _fold_lanes(
    op: Instruction, value: Value, start: Value, fold: Callable[[Value, Value, Value], Value]
) -> Value:
    """Return for each lane the `fold` of the value and the bit of every running lane in its member mask."""
    ir, named = op.ir, members(op)
    values, total = ir.spill(value.spread()), StackSlot(ir, start.kind, LANES)
    total.set(start)
    with ir.each_lane(op.warp.mask) as lane:
        bit = ir.constant("i32", 1) << lane.resize(32)
        total.set(
            (named & bit)
            .compare("ne", 0)
            .select(fold(total.get(), ir.indexed(values, lane), bit), total.get())
        )
    return total.get()


def _match(op: Instruction) -> list[Value]:
    value = op.arg(1)
    peers = _fold_lanes(
        op,
        value,
        op.ir.constant("i32", 0),
        lambda total, other, bit: total | value.compare("eq", other).select(bit, 0),
    )
    if op.has("any"):
        return [peers]
    is_alike = peers.compare("eq", op.warp.ballot() & members(op))
    return [is_alike.select(peers, 0), is_alike]


def _reduce(op: Instruction) -> Value:
    op.is_vector = True
    name, value, named = op.which("add", "min", "max", "and", "or", "xor"), op.arg(1), members(op)
    lowest = -(1 << 31) if op.is_signed else 0
    neutral = value.like({"and": -1, "min": lowest - 1, "max": lowest}.get(name, 0))
    is_extreme = name in ("min", "max")
    if named.lanes == 1:
        counted = (named.regroup("i1") & op.warp.mask).select(value, neutral)
        sign = "s" if op.is_signed else "u"
        return counted.reduce(sign + name if is_extreme else name)

    def fold(total: Value, other: Value, bit: Value) -> Value:
        return extreme(name, op.is_signed, total, other) if is_extreme else total.binary(name, other)

    return _fold_lanes(op, value, neutral, fold)


def _elect(op: Instruction) -> list[Value]:
    leader = (op.warp.ballot() & members(op)).apply("cttz", flag="i1 false")
    return [leader, op.ir.vector("i32", range(LANES)).compare("eq", leader)]


HANDLERS: dict[str, Callable[[Instruction], Value | list[Value]]] = {
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "elect": _elect,
    "activemask": lambda op: op.warp.ballot(),
}

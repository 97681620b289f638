"""Instructions on integers and bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add, or_

from infinirt_core.backends.cpu.compiler.ir import Value
from infinirt_core.backends.cpu.compiler.warp import Instruction

# For each of prmt's modes, the selectors that the two lowest bits choose among.
_BYTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def in_halves(function: Callable[..., Value], *words: Value) -> Value:
    """Apply a function of 16-bit values to both halves of the words."""
    low, high = (function(*((each >> shift).resize(16) for each in words)).resize(32) for shift in (0, 16))
    return low | high << 16


def shift_left(value: Value, count: Value) -> Value:
    """Any count of the width or more shifts every bit out."""
    return count.compare("ult", value.bits).select(value << count.resize(value.bits), 0)


def shift_right(value: Value, count: Value, is_signed: bool = False) -> Value:
    if is_signed:
        return value.binary("ashr", count.apply("umin", value.bits - 1).resize(value.bits))
    return count.compare("ult", value.bits).select(value >> count.resize(value.bits), 0)


def extreme(name: str, is_signed: bool, first: Value, second: Value) -> Value:
    return first.apply("us"[is_signed] + name, second)


def _add(op: Instruction) -> Value:
    first, second = op.args()
    if op.has("sat"):
        return first.apply(f"s{op.opcode}.sat", second)
    return in_halves(add, first, second) if op.type.endswith("x2") else first.binary(op.opcode, second)


def _product(op: Instruction) -> Value:
    first, second = op.arg(1), op.arg(2)
    bits = first.bits
    if op.opcode.endswith("24"):
        first, second = (
            (each << 8).binary("ashr" if op.is_signed else "lshr", 8) for each in (first, second)
        )
    if op.has("lo"):
        return first * second
    whole = first.resize(2 * bits, op.is_signed) * second.resize(2 * bits, op.is_signed)
    return whole if op.has("wide") else (whole >> (16 if op.opcode.endswith("24") else bits)).resize(bits)


def _multiply_add(op: Instruction) -> Value:
    product = _product(op)
    addend = op.arg(3, f"b{product.bits}")
    return product.apply("sadd.sat", addend) if op.has("sat") else product + addend


def _with_carry(op: Instruction) -> list[Value]:
    """A subtraction adds the complement, and its carry is the absence of a borrow."""
    first, second = (_product(op), op.arg(3)) if op.opcode == "madc" else (op.arg(1), op.arg(2))
    carry = op.arg(-1, "pred")
    if op.opcode == "subc":
        second, carry = ~second, op.ir.constant("i1", 1) if op.operands[-1] == "0" else carry
    partial = first + second
    total = partial + carry.resize(first.bits)
    return [total, partial.compare("ult", first) | total.compare("ult", partial)]


def _divide(op: Instruction) -> Value:
    """A GPU does not trap: by zero, both quotient and remainder have every bit set."""
    dividend, divisor = op.args()
    sign = "us"[op.is_signed]
    if divisor.literal not in (None, 0, (1 << divisor.bits) - 1):
        return dividend.binary(sign + op.opcode, divisor)
    is_zero = divisor.compare("eq", 0)
    is_negation = divisor.compare("eq", -1) if op.is_signed else op.ir.constant("i1", 0)
    divisor = (is_zero | is_negation).select(1, divisor)
    if dividend.bits <= 32 and max(dividend.lanes, divisor.lanes) > 1:
        # No processor divides vectors of integers, and a double holds these exactly.
        quotient = _divide_as_doubles(dividend, divisor, sign)
    elif dividend.bits == 64 and max(dividend.lanes, divisor.lanes) > 1:
        quotient = _divide_words(op, dividend, divisor, sign)
    else:
        quotient = dividend.binary(sign + "div", divisor)
    result = is_negation.select(-dividend, quotient) if op.opcode == "div" else dividend - quotient * divisor
    return is_zero.select(-1, result)


def _divide_as_doubles(dividend: Value, divisor: Value, sign: str) -> Value:
    top, bottom = (each.cast(f"{sign}itofp", "double") for each in (dividend, divisor))
    return (top / bottom).cast(f"fpto{sign}i", dividend.kind)


def _divide_words(op: Instruction, dividend: Value, divisor: Value, sign: str) -> Value:
    ir = op.ir
    tops, bottoms, quotients = (ir.spill(each.spread()) for each in (dividend, divisor, dividend))
    with ir.each_lane(op.warp.mask) as lane:
        quotients.item(lane).store(ir.indexed(tops, lane).binary(sign + "div", ir.indexed(bottoms, lane)))
    return quotients.get()


def _extreme(op: Instruction) -> Value:
    def choose(first: Value, second: Value) -> Value:
        chosen = extreme(op.opcode, op.is_signed, first, second)
        return chosen.apply("smax", 0) if op.has("relu") else chosen

    return in_halves(choose, *op.args()) if op.type.endswith("x2") else choose(*op.args())


def _distance(first: Value, second: Value, is_signed: bool) -> Value:
    return extreme("max", is_signed, first, second) - extreme("min", is_signed, first, second)


def _parts(word: Value, bits: int, ptx_type: str) -> list[Value]:
    return [(word >> shift).resize(bits).resize(32, ptx_type[0] == "s") for shift in range(0, 32, bits)]


def _dot(op: Instruction) -> Value:
    first, second, total = op.args()
    factors = _parts(second, 8, op.type)[2 * op.has("hi") :]
    for left, right in zip(
        _parts(first, 8 if op.opcode == "dp4a" else 16, op.modifiers[-2]), factors, strict=False
    ):
        total += left * right
    return total


def _byte_distances(op: Instruction) -> Value:
    first, second, addend = op.args("b32")
    pairs = zip(_parts(first, 8, op.modifiers[1]), _parts(second, 8, op.modifiers[2]), strict=True)
    distances = [_distance(left, right, True) for left, right in pairs]
    if op.has("add"):
        return reduce(add, distances, addend)
    if op.has("sat"):
        distances = [each.apply("umin", 127 if op.modifiers[0][0] == "s" else 255) for each in distances]
    return reduce(or_, [(each & 0xFF) << 8 * place for place, each in enumerate(distances)])


def _find_top_bit(op: Instruction) -> Value:
    value = op.arg(1)
    value = value ^ value.binary("ashr", value.bits - 1) if op.is_signed else value
    zeros = value.apply("ctlz", flag="i1 false").resize(32)
    return value.compare("eq", 0).select(
        -1, zeros if op.has("shiftamt") else zeros.like(value.bits - 1) - zeros
    )


def _find_nth_bit(op: Instruction) -> Value:
    mask, base, offset = op.args("b32")
    is_downward = offset.compare("slt", 0)
    left = is_downward.select(
        shift_left(mask, base.like(31) - base).apply("bitreverse"), shift_right(mask, base)
    )
    left = offset.compare("eq", 0).select(left & 1, left)
    count = offset.apply("abs", flag="i1 false")
    for skipped in range(1, 33):
        left = count.compare("ugt", skipped).select(left & left - 1, left)
    steps = left.apply("cttz", flag="i1 false")
    return left.compare("eq", 0).select(-1, is_downward.select(base - steps, base + steps))


def _low_bits(model: Value, count: Value) -> Value:
    return ~shift_left(model.like(-1), count)


def _field(op: Instruction, place: int) -> list[Value]:
    """A field's position and length. Only the 32-bit forms take them from the lowest byte."""
    limits = [op.arg(each, "u32") for each in (place, place + 1)]
    return [each & 0xFF for each in limits] if op.type[1:] == "32" else limits


def _extract(op: Instruction) -> Value:
    value, (position, length) = op.arg(1), _field(op, 2)
    field = shift_right(value, position, op.is_signed) & _low_bits(value, length)
    if not op.is_signed:
        return field
    spare = length.like(value.bits) - length.apply("umin", value.bits)
    return shift_right(shift_left(field, spare), spare, True)


def _insert(op: Instruction) -> Value:
    field, whole, (position, length) = op.arg(1), op.arg(2), _field(op, 3)
    mask = shift_left(_low_bits(whole, length), position)
    return whole & ~mask | shift_left(field, position) & mask


def _count(op: Instruction, place: int) -> Value:
    return op.arg(place, "u32") & 31 if op.has("wrap") else op.arg(place, "u32").apply("umin", 32)


def _extend(op: Instruction) -> Value:
    spare = op.ir.constant("i32", 32) - _count(op, 2)
    return shift_right(shift_left(op.arg(1), spare), spare, op.is_signed)


def _lookup(op: Instruction) -> Value:
    *inputs, table = op.args()
    if table.literal is None:
        op.refuse()
    result = table.like(0)
    for row in (row for row in range(8) if table.literal >> row & 1):
        first, second, third = (each if row >> 2 - place & 1 else ~each for place, each in enumerate(inputs))
        result |= first & second & third
    return result


def _funnel_shift(op: Instruction) -> Value:
    low, high, count = op.arg(1), op.arg(2), _count(op, 3)
    shifted = high.apply("fshl" if op.has("l") else "fshr", low, count)
    return count.compare("eq", 32).select(low if op.has("l") else high, shifted)


def _permute_bytes(op: Instruction) -> Value:
    low, high, selectors = op.args("b32")
    if mode := op.which(*_BYTE_MODES):
        table = op.ir.constant("i64", sum(each << 16 * place for place, each in enumerate(_BYTE_MODES[mode])))
        selectors = (table >> ((selectors & 3) << 4).resize(64)).resize(32)
    result = low.like(0)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = ((selector & 4).compare("eq", 0).select(low, high) >> ((selector & 3) << 3)).resize(8)
        result |= (selector & 8).compare("eq", 0).select(byte, byte.binary("ashr", 7)).resize(32) << 8 * place
    return result


HANDLERS: dict[str, Callable[[Instruction], Value | list[Value]]] = {
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("mul", "mul24"), _product),
    **dict.fromkeys(("mad", "mad24"), _multiply_add),
    **dict.fromkeys(("addc", "subc", "madc"), _with_carry),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("dp4a", "dp2a"), _dot),
    **dict.fromkeys(("and", "or", "xor"), lambda op: op.arg(1).binary(op.opcode, op.arg(2))),
    "not": lambda op: ~op.arg(1),
    "cnot": lambda op: op.arg(1).compare("eq", 0).resize(op.arg(1).bits),
    "neg": lambda op: -op.arg(1),
    "abs": lambda op: op.arg(1).apply("abs", flag="i1 false"),
    "sad": lambda op: _distance(op.arg(1), op.arg(2), op.is_signed) + op.arg(3),
    "vabsdiff4": _byte_distances,
    "popc": lambda op: op.arg(1).apply("ctpop").resize(32),
    "clz": lambda op: op.arg(1).apply("ctlz", flag="i1 false").resize(32),
    "brev": lambda op: op.arg(1).apply("bitreverse"),
    "bfind": _find_top_bit,
    "fns": _find_nth_bit,
    "bfe": _extract,
    "bfi": _insert,
    "bmsk": lambda op: shift_left(_low_bits(op.arg(1), _count(op, 2)), _count(op, 1)),
    "szext": _extend,
    "lop3": _lookup,
    "shl": lambda op: shift_left(op.arg(1), op.arg(2, "u32")),
    "shr": lambda op: shift_right(op.arg(1), op.arg(2, "u32"), op.is_signed),
    "shf": _funnel_shift,
    "prmt": _permute_bytes,
}

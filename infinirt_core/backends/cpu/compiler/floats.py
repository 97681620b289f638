"""Arithmetic on floats of every width, with a GPU's results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from infinirt_core.backends.cpu.compiler import approximations, formats
from infinirt_core.backends.cpu.compiler.formats import flush, flush_half, in_mode, is_nan, narrow, widen
from infinirt_core.backends.cpu.compiler.integers import in_halves
from infinirt_core.backends.cpu.compiler.ir import Value
from infinirt_core.backends.cpu.compiler.warp import Instruction
from infinirt_core.backends.ptx.syntax import integer

TYPES = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
_APPROXIMATIONS = {
    "ex2": approximations.exp2,
    "lg2": approximations.log2,
    "sin": approximations.sin,
    "cos": approximations.cos,
    "tanh": approximations.tanh,
}
OPCODES = {"add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", "rsqrt", "min", "max", "neg", "abs"}
OPCODES |= _APPROXIMATIONS.keys()


def compute(op: Instruction) -> Value:
    return elementwise(op.type, partial(_in_format, op), *op.args())


def elementwise(ptx_type: str, function: Callable[..., Value], *values: Value) -> Value:
    return in_halves(function, *values) if ptx_type.endswith("x2") else function(*values)


def as_number(value: Value, ptx_type: str, flushes: bool) -> Value:
    """A float32 or a float64 with the value of one element."""
    if value.is_float:
        return flush(value) if flushes else value
    format = ptx_type.removesuffix("x2")
    return widen(flush_half(value, format) if flushes else value, format)


def _in_format(op: Instruction, *values: Value) -> Value:
    numbers = [as_number(each, op.type, op.has("ftz") and op.opcode != "ex2") for each in values]
    is_narrow = not values[0].is_float
    result = (
        _fused_to_odd(op.type, *numbers) if is_narrow and op.opcode == "fma" else _arithmetic(op, *numbers)
    )
    if op.has("sat"):
        result = formats.saturate(result)
    if op.has("relu"):
        result = result.compare("ole", 0.0).select(0.0, result)
    format = op.type.removesuffix("x2")
    if not op.has("ftz"):
        return narrow(result, format) if is_narrow else result
    if is_narrow:
        return flush_half(narrow(result, format), format, narrow(result + result, format))
    if op.opcode not in ("mul", "fma", "mad", "div") or op.which("approx", "full"):
        return flush(result)
    doubled = [each if place == 1 else each + each for place, each in enumerate(numbers)]
    return flush(result, _arithmetic(op, *doubled))


def _arithmetic(op: Instruction, first: Value, *others: Value) -> Value:
    opcode, mode = "fma" if op.opcode == "mad" else op.opcode, op.which("rz", "rm", "rp")
    if opcode in _APPROXIMATIONS:
        return _APPROXIMATIONS[opcode](first)
    if opcode in ("min", "max"):
        return _extreme(op, first, *others)
    if opcode in ("neg", "abs"):
        result = -first if opcode == "neg" else first.apply("fabs")
        return (
            result
            if first.kind == "float"
            else is_nan(first).select(first.as_int() | 1 << 51, result.as_int()).as_kind("double")
        )
    if first.kind == "double" and op.has("approx") and op.has("ftz"):  # It looks at the upper word alone.
        first = (first.as_int() & -1 << 32).as_kind("double")
    if opcode in ("rcp", "rsqrt"):
        opcode, first, others = "div", first.like(1.0), (first if opcode == "rcp" else first.apply("sqrt"),)
    elif opcode == "div" and op.has("approx"):  # It multiplies by a reciprocal that may have been flushed.
        is_huge = others[0].apply("fabs").compare("ogt", 2.0**126)
        others = (is_huge.select(others[0] * float("inf"), others[0]),)
    if mode == "rm" and _rounds_to_an_integer(op):
        nearest = first.apply("fma", *others)
        return (
            first.apply("fma", others[0], others[1] - nearest)
            .compare("olt", 0.0)
            .select(nearest - 1.0, nearest)
        )
    if mode:
        return in_mode(opcode if opcode in ("fma", "sqrt") else f"f{opcode}", mode, first, *others)
    if opcode == "sqrt":  # Without the fence, LLVM drops the choice of a GPU's NaN in place of the root's.
        return first.apply("sqrt").apply("arithmetic.fence")
    return first.apply("fma", *others) if opcode == "fma" else first.binary(opcode, *others)


def _rounds_to_an_integer(op: Instruction) -> bool:
    """Whether it is an fma whose result lies where float32 holds just the integers, as in CUDA's `expf`."""
    if op.opcode != "fma" or op.type != "f32":
        return False
    first, second, addend = (_bounds(op, name) for name in op.operands[1:])
    if not (first and second and len(addend) == 1 and addend[0].is_integer()):
        return False
    return all(2**23 + 1 <= left * right + addend[0] <= 2**24 - 1 for left in first for right in second)


def _bounds(op: Instruction, name: str) -> tuple[float, ...]:
    """A constant, or the least and the greatest value of an operand, if those are known."""
    if name.startswith("0f"):
        return (memoryview(integer(name).to_bytes(4, "little")).cast("f")[0],)
    definitions = op.warp.definitions.get(name, [])
    if len(definitions) == 1 and definitions[0].name == "mov.f32" and "0f" in definitions[0].operands[1][:2]:
        return _bounds(op, definitions[0].operands[1])
    return (
        (0.0, 1.0)
        if definitions and all(each.modifiers[-3:] == ("sat", "f32", "f32") for each in definitions)
        else ()
    )


def _fused_to_odd(ptx_type: str, *numbers: Value) -> Value:
    """The fma of 16-bit floats in a type that holds their product, with its lowest bit set if inexact."""
    first, second, addend = (each.cast("fpext", "double") if ptx_type[0] == "b" else each for each in numbers)
    product = first * second
    total = product + addend
    share = total - product
    error = (product - (total - share)) + (addend - share)
    is_inexact = error.compare("one", 0.0)
    is_beyond = is_inexact & (error.compare("olt", 0.0) ^ total.compare("olt", 0.0))
    return (total.as_int() - is_beyond.resize(total.bits) | is_inexact.resize(total.bits)).as_kind(total.kind)


def _extreme(op: Instruction, *numbers: Value) -> Value:
    """A NaN loses to a number, and -0 lies below +0."""
    intrinsic = f"{op.opcode}imum" if op.has("NaN") else f"{op.opcode}imumnum"
    operands = [each.apply("fabs") for each in numbers] if op.has("abs") else numbers
    result = reduce(lambda first, second: first.apply(intrinsic, second), operands)
    if op.has("xorsign"):
        return result.apply("copysign", (numbers[0].as_int() ^ numbers[1].as_int()).as_kind(result.kind))
    return result

"""The `cvt` instruction."""

from __future__ import annotations

from infinirt_core.backends.cpu.compiler import formats
from infinirt_core.backends.cpu.compiler.floats import as_number
from infinirt_core.backends.cpu.compiler.formats import flush, in_mode, is_nan, narrow
from infinirt_core.backends.cpu.compiler.ir import Value
from infinirt_core.backends.cpu.compiler.warp import Instruction, with_gpu_nan

_TO_INTEGRAL = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_LARGEST_HALF = {"f16": 0x7BFF, "bf16": 0x7F7F}


def convert(op: Instruction) -> Value:
    if op.has("pack"):
        return _pack(op)
    target, source = op.modifiers[-2:]
    if source in ("e4m3x2", "e5m2x2"):
        pair = op.arg(1)
        halves = (
            _finish_half(op, formats.from_float8(pair >> shift & 0xFF, source[:4]), "f16") for shift in (0, 8)
        )
        return next(halves).resize(32) | next(halves).resize(32) << 16
    if target.endswith("x2"):
        words = [(op.arg(1) >> shift).resize(16) for shift in (16, 0)] if source == "f16x2" else op.args()
        high, low = (_to_float(op, as_number(each, source, False), target[:-2]) for each in words)
        bits = 8 if target[0] == "e" else 16
        return high.resize(2 * bits) << bits | low.resize(2 * bits)
    value, is_from_integer = op.arg(1), source[0] in "su"
    if is_from_integer and target[0] in "su":
        bits = int(target[1:])
        return (_clamp(value, op.is_signed, target) if op.has("sat") else value).resize(bits, op.is_signed)
    number = (
        _from_integer(op, value, target)
        if is_from_integer
        else as_number(value, source, op.has("ftz") and source == "f32")
    )
    if mode := op.which(*_TO_INTEGRAL):
        number = number if target[0] in "su" and mode == "rzi" else number.apply(_TO_INTEGRAL[mode])
    return _to_integer(number, target) if target[0] in "su" else _to_float(op, number, target)


def _range(target: str) -> tuple[int, int]:
    bits = int(target[1:])
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if target[0] == "s" else (0, (1 << bits) - 1)


def _clamp(value: Value, is_signed: bool, target: str) -> Value:
    (lowest, highest), own = _range(target), _range(f"{'us'[is_signed]}{value.bits}")
    value = value.apply("smax", lowest) if lowest > own[0] else value
    return value.apply("smin" if is_signed else "umin", highest) if highest < own[1] else value


def _pack(op: Instruction) -> Value:
    target = op.modifiers[2]
    bits = int(target[1:])
    high, low = (_clamp(op.arg(place, "s32"), True, target) & (1 << bits) - 1 for place in (1, 2))
    return high << bits | low if bits == 16 else op.arg(3, "b32") << 2 * bits | high << bits | low


def _to_integer(number: Value, target: str) -> Value:
    """Convert with saturation. A NaN gives 0, or only the top bit if either type has 64 bits."""
    (lowest, highest), bits = _range(target), int(target[1:])
    value = number.cast("fptosi" if target[0] == "s" else "fptoui", f"i{bits}")
    value = number.compare("ole", float(lowest)).select(lowest, value)
    value = number.compare("oge", float(highest + 1)).select(highest, value)
    return is_nan(number).select(1 << bits - 1 if 64 in (bits, number.bits) else 0, value)


def _from_integer(op: Instruction, value: Value, target: str) -> Value:
    """The result itself, or a double that rounds as the integer does."""
    cast, mode = "sitofp" if op.is_signed else "uitofp", op.which("rz", "rm", "rp")
    if target in ("f32", "f64") and not mode:
        return value.cast(cast, "float" if target == "f32" else "double")
    if value.bits < 64:
        return value.cast(cast, "double")
    if target == "f64":
        return in_mode(
            "fadd", mode, (value & -2048).cast(cast, "double"), (value & 2047).cast(cast, "double")
        ).apply("copysign", value.cast(cast, "double"))
    is_large = value.cast(cast, "double").apply("fabs").compare("oge", 2.0**53)
    sticky = value & -2048 | (value & 2047).compare("ne", 0).resize(64) << 11
    return is_large.select(sticky, value).cast(cast, "double")


def _to_float(op: Instruction, number: Value, target: str) -> Value:
    mode = op.which("rz", "rm", "rp")
    if op.has("sat"):
        number = formats.saturate(number)
    if target == "f64":
        return (
            number
            if number.kind == "double"
            else (with_gpu_nan(number) if op.has("ftz") else number).cast("fpext", "double")
        )
    if target == "f32":
        number = number if number.kind == "float" else narrow(number, "f32", mode)
        return flush(number) if op.has("ftz") else number
    if target in _LARGEST_HALF:
        bits = _finish_half(op, narrow(number, target, mode), target)
        return is_nan(number).select(_nan_of_double(number, target), bits) if op.type == "f64" else bits
    if op.has("relu"):
        number = number.compare("ole", 0.0).select(0.0, number)
    if target in ("e4m3", "e5m2"):
        return formats.to_float8(number, target)
    if target != "tf32":
        op.refuse()
    word = number.as_int()
    rounded = (word + (0x1000 if op.has("rna") else 0 if mode else (word >> 13 & 1) + 0xFFF)) & -0x2000
    return is_nan(number).select(word & -0x2000 if op.has("rna") else 0x7FFFE000, rounded)


def _nan_of_double(number: Value, format: str) -> Value:
    """The 16-bit NaN that has a double NaN's sign and the start of its payload."""
    word, quiet = number.as_int(), 0x7E00 if format == "f16" else 0x7FC0
    payload = word >> (42 if format == "f16" else 45) & 0x7FFF - quiet
    return (word >> 48 & 0x8000 | payload | quiet).resize(16)


def _finish_half(op: Instruction, bits: Value, format: str) -> Value:
    if op.has("satfinite"):
        bits = (bits & 0x7FFF).compare("eq", _LARGEST_HALF[format] + 1).select(bits - 1, bits)
    return bits.apply("smax", 0) if op.has("relu") else bits

"""Floating-point formats: widening, and narrowing in each rounding mode. Halves are held as integers."""

from __future__ import annotations

from infinirt_core.backends.cpu.compiler.ir import Value

_SMALLEST_NORMAL = {"float": 2.0**-126, "double": 2.0**-1022}
_ROUNDING_CODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
_STRICT_MODE = 'metadata !"round.dynamic", metadata !"fpexcept.strict"'
HALF_NAN = 0x7FFF
# The bits of the mantissa, the bias of the exponent, and the largest finite value.
_FLOAT8 = {"e4m3": (3, 7, 448.0), "e5m2": (2, 15, 57344.0)}


def is_nan(value: Value) -> Value:
    return value.compare("uno", value)


def flush(value: Value, doubled: Value | None = None) -> Value:
    """Subnormal numbers become zeros of their sign.

    So does a result that only rounding as a subnormal made normal, which shows in the result `doubled`.
    """
    least = _SMALLEST_NORMAL[value.kind]
    is_tiny = (doubled or value).apply("fabs").compare("olt", 2 * least if doubled else least)
    return is_tiny.select(value.like(0).apply("copysign", value), value)


def flush_half(bits: Value, format: str, doubled: Value | None = None) -> Value:
    least = 0x400 if format == "f16" else 0x80
    return (
        ((doubled or bits) & 0x7FFF)
        .compare("ult", 2 * least if doubled else least)
        .select(bits & 0x8000, bits)
    )


def saturate(value: Value) -> Value:
    """Clamp to [0, 1]. A NaN becomes 0."""
    positive = value.compare("ogt", 0.0).select(value, 0.0)
    return positive.compare("olt", 1.0).select(positive, 1.0)


def widen(bits: Value, format: str) -> Value:
    """A 16-bit float as a float32."""
    if format == "bf16":
        return (bits.resize(32) << 16).as_kind("float")
    return bits.as_kind("half").cast("fpext", "float")


def narrow(value: Value, format: str, mode: str = "rn") -> Value:
    """Round once, to f32, f16 or bf16."""
    if format == "f32":
        nearest = value.cast("fptrunc", "float")
        return _redirect(nearest.as_int(), nearest.cast("fpext", "double"), value, mode).as_kind("float")
    if value.kind == "double":  # Rounding to odd keeps all that a second rounding needs.
        cut = narrow(value, "f32", "rz")
        value = (cut.as_int() | cut.cast("fpext", "double").compare("one", value).resize(32)).as_kind("float")
    if format == "f16":
        bits = value.cast("fptrunc", "half").as_int()
    else:
        word = value.as_int()
        bits = ((word + (word >> 16 & 1) + 0x7FFF) >> 16).resize(16)
    return is_nan(value).select(HALF_NAN, _redirect(bits, widen(bits, format), value, mode))


def _redirect(bits: Value, nearest: Value, exact: Value, mode: str) -> Value:
    """Step the bits of the nearest value where that lies on the wrong side."""
    if mode in ("rn", ""):
        return bits
    sizes = nearest.apply("fabs"), exact.apply("fabs")
    shrinks, grows = sizes[0].compare("ogt", sizes[1]), sizes[0].compare("olt", sizes[1])
    if mode == "rz":
        return bits - shrinks.resize(bits.bits)
    is_outward = exact.compare("olt" if mode == "rm" else "ogt", 0.0)
    return bits + (grows & is_outward).resize(bits.bits) - (shrinks & ~is_outward).resize(bits.bits)


def to_float8(value: Value, format: str) -> Value:
    """Round a float32 to nearest, and saturate."""
    mantissa, bias, largest = _FLOAT8[format]
    size, dropped = value.apply("fabs"), 23 - mantissa
    size = size.compare("olt", largest).select(size, largest)
    word = size.as_int()
    normal = ((word + (word >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped) - (127 - bias << mantissa)
    subnormal = (size * 2.0 ** (bias - 1 + mantissa)).apply("roundeven").cast("fptosi", "i32")
    bits = size.compare("olt", 2.0 ** (1 - bias)).select(subnormal, normal) | value.as_int() >> 24 & 0x80
    return is_nan(value).select(0x7F, bits).resize(16)


def from_float8(byte: Value, format: str) -> Value:
    """The bits of the float16 with its value."""
    if format == "e5m2":
        return (byte & 0x7F).compare("ugt", 0x7C).select(HALF_NAN, byte << 8)
    scaled = widen((byte & 0x7F) << 7 | (byte & 0x80) << 8, "f16") * 256.0
    return (byte & 0x7F).compare("eq", 0x7F).select(HALF_NAN, narrow(scaled, "f16"))


def in_mode(name: str, mode: str, *operands: Value) -> Value:
    """An operation of LLVM's in another rounding mode, which a function of its own sets and restores."""
    values = operands[0].meet(*operands[1:])
    ir, first = values[0].ir, values[0]
    function, intrinsic = (
        f"rounded.{name}.{first.mangled}",
        f"llvm.experimental.constrained.{name}.{first.mangled}",
    )
    params = ", ".join(f"{first.type} %x{place}" for place in range(len(values)))
    ir.definitions["@llvm.set.rounding"] = "declare void @llvm.set.rounding(i32)"
    ir.definitions[f"@{function}"] = f"""
declare {first.type} @{intrinsic}({params}, metadata, metadata)
define internal {first.type} @{function}(i32 %mode, {params}) noinline strictfp #0 {{
call void @llvm.set.rounding(i32 %mode) strictfp
%result = call {first.type} @{intrinsic}({params}, {_STRICT_MODE}) strictfp
call void @llvm.set.rounding(i32 {_ROUNDING_CODES["rn"]}) strictfp
ret {first.type} %result
}}"""
    return ir.call(function, first.kind, first.lanes, f"i32 {_ROUNDING_CODES[mode]}", *values)

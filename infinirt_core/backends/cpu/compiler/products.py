"""The arithmetic of an H100's tensor cores, on matrices that are vectors in row-major order."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler.formats import from_float8, is_nan, narrow, widen
from infinirt_core.backends.cpu.compiler.fragments import TYPE_BITS
from infinirt_core.backends.cpu.compiler.ir import StackSlot, Value
from infinirt_core.backends.cpu.compiler.warp import with_gpu_nan

# The bits of the exponent, and of the fraction.
_FORMATS = {"f16": (5, 10), "bf16": (8, 7), "tf32": (8, 23), "f32": (8, 23)}
# Terms keep so many bits below the greatest exponent among them, which counts as at least the second number.
_KEPT_BITS, _LEAST_EXPONENT = 25, -133
# While that exponent is no further from 0, float32 holds all that counts of each term.
_ORDINARY = 100
# The exponents of zeros, and of infinities and NaNs. A sum with the first is below half of it.
_ZERO, _NOT_FINITE = -2000, 4000
_QUIET, _DEFAULT_NAN = 1 << 51, 0xFFF8 << 48


class MatrixProduct(NamedTuple):
    """The sizes of a product a x b.

    a has `m` rows of `depth` words, and b `depth` rows of `n` words. A word's parts lie along k.
    """

    m: int
    n: int
    depth: int
    a_type: str
    b_type: str
    c_type: str

    def by_rows(self, c: Value, compute: Callable[[Value, Value], Value]) -> Value:
        """Replace each row of c with what is computed from its index and itself."""
        rows = c.ir.spill(c)
        with c.ir.count(0, c.ir.constant("i64", self.m)) as row:
            place = rows.item(row * self.n)
            place.store(compute(row, place.load(c.kind, self.n)))
        return rows.get()

    def factors(self, a: Value, b: Value) -> Callable[[Value], list[tuple[Value, Value]]]:
        """Return a function that pairs each element in a row of a with the row of b that it multiplies."""
        ir, left, right = a.ir, a.ir.spill(a), a.ir.spill(b)
        return lambda row: [
            (
                left.item(row * self.depth + step).load(a.kind),
                right.item(ir.constant("i64", step * self.n)).load(b.kind, self.n),
            )
            for step in range(self.depth)
        ]

    def fold(self, a: Value, b: Value, c: Value, add: Callable[[Value, tuple[Value, Value]], Value]) -> Value:
        factors = self.factors(a, b)
        return self.by_rows(c, lambda row, start: reduce(add, factors(row), start))


def of_integers(product: MatrixProduct, a: Value, b: Value, c: Value, saturates: bool) -> Value:
    bits = TYPE_BITS[product.a_type]

    def part(word: Value, start: int, ptx_type: str) -> Value:
        return (word << 32 - bits - start).binary("ashr" if ptx_type[0] == "s" else "lshr", 32 - bits)

    def add(total: Value, pair: tuple[Value, Value]) -> Value:
        for start in range(0, 32, bits):
            total += part(pair[0], start, product.a_type) * part(pair[1], start, product.b_type)
        return total

    sums = product.fold(a, b, c.like(0).spread(c.lanes), add)
    return sums.apply("sadd.sat", c) if saturates else sums + c


def of_bits(product: MatrixProduct, a: Value, b: Value, c: Value, operation: str) -> Value:
    return product.fold(
        a, b, c, lambda total, pair: total + pair[0].binary(operation, pair[1]).apply("ctpop")
    )


def of_doubles(product: MatrixProduct, a: Value, b: Value, c: Value, fma: Callable[..., Value]) -> Value:
    """A chain of fused operations, each of which passes on the NaN of b, else of c, else of a."""

    def add(total: Value, pair: tuple[Value, Value]) -> Value:
        left, right, addend = (each.as_kind("double") for each in (*pair, total))
        result = fma(left, right, addend)
        bits = is_nan(result).select(_DEFAULT_NAN, result.as_int())
        for each in (left, addend, right):
            bits = is_nan(each).select(each.as_int() | _QUIET, bits)
        return bits

    return product.fold(a, b, c, add)


def of_float8(product: MatrixProduct, a: Value, b: Value, c: Value) -> Value:
    """An H100 makes two products of float16, from each word's halves, and adds c last."""

    def as_halves(words: Value, half: int, ptx_type: str) -> Value:
        return from_float8((words >> 16 * half).resize(16).regroup("i8").resize(16), ptx_type).regroup("i32")

    total = c.like(0).spread(c.lanes)
    for half in (0, 1):
        factors = as_halves(a, half, product.a_type), as_halves(b, half, product.b_type)
        total = of_floats(product._replace(a_type="f16", b_type="f16"), *factors, total)
    result = as_float(total, product.c_type) + as_float(c, product.c_type)
    return narrow(result, "f16") if product.c_type == "f16" else with_gpu_nan(result.as_int())


def of_floats(product: MatrixProduct, a: Value, b: Value, c: Value) -> Value:
    """Exact products and c are aligned to their greatest exponent, truncated, added, and rounded once."""
    ir, ptx_type, element = a.ir, product.a_type, f"i{TYPE_BITS[product.a_type]}"
    a, b, packed = _elements(a, ptx_type), _elements(b, ptx_type), 32 // TYPE_BITS[ptx_type]
    exponents = product.factors(*(_exponent(each, ptx_type).regroup("i32") for each in (a, b)))
    values = _float_factors(product, a, b)

    def compute(row: Value, start: Value) -> Value:
        sums = [
            left.spread(product.n).regroup(element) + right.regroup(element) for left, right in exponents(row)
        ]
        greatest = _tree(lambda first, second: first.apply("smax", second), sums).regroup("i32")
        if packed == 2:
            greatest = greatest.apply("smax", greatest << 16).binary("ashr", 16)
        greatest = greatest.apply("smax", _exponent(start, product.c_type).resize(32, True))
        is_ordinary = (greatest + _ORDINARY).compare("ule", 2 * _ORDINARY) | greatest.compare(
            "slt", _ZERO // 2
        )
        addend, result = as_float(start, product.c_type), StackSlot(ir, start.kind, product.n)
        ir.either(
            is_ordinary.all(),
            lambda: result.set(_sum_in_floats(values(row), addend, greatest, product.c_type)),
            lambda: result.set(_sum_in_doubles(values(row), addend, greatest, product.c_type)),
        )
        return result.get()

    return product.by_rows(c, compute)


def of_floats_rounding_each(product: MatrixProduct, a: Value, b: Value, c: Value) -> Value:
    """A chain of float32's fused operations. It is several times as fast, and has other last bits."""
    values = _float_factors(product, _elements(a, product.a_type), _elements(b, product.a_type))

    def compute(row: Value, start: Value) -> Value:
        total = start.as_kind("float")
        for left, right in values(row):
            total = left.spread(product.n).apply("fmuladd", right, total)
        return total.as_int()

    return product.by_rows(c, compute)


def _elements(words: Value, ptx_type: str) -> Value:
    return words & -1 << 13 if ptx_type == "tf32" else words.regroup("i16")


def _float_factors(
    product: MatrixProduct, a: Value, b: Value
) -> Callable[[Value], list[tuple[Value, Value]]]:
    """Pair the factors as `MatrixProduct.factors` does, by element and not by word."""
    packed = 32 // a.bits
    if packed == 2:
        words = b.regroup("i32")
        halves = a.ir.join([as_float(each.resize(16), product.a_type) for each in (words, words >> 16)])
        starts = (half * words.lanes + step * product.n for step in range(product.depth) for half in (0, 1))
        b = halves.pick([start + column for start in starts for column in range(product.n)])
    unpacked = product._replace(depth=product.depth * packed)
    return unpacked.factors(as_float(a, product.a_type), b.as_kind("float"))


def as_float(bits: Value, ptx_type: str) -> Value:
    return widen(bits, ptx_type) if bits.bits == 16 else bits.as_kind("float")


def _exponent(bits: Value, ptx_type: str) -> Value:
    """Subnormal numbers have the exponent of the least normal one."""
    exponent_bits, fraction_bits = _FORMATS[ptx_type]
    size, top = bits & (1 << bits.bits - 1) - 1, (1 << exponent_bits) - 1
    field = size >> fraction_bits
    exponent = field.compare("eq", top).select(_NOT_FINITE, field.apply("smax", 1) - top // 2)
    return size.compare("eq", 0).select(_ZERO, exponent)


def _tree(join: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    middle = len(values) // 2
    return join(_tree(join, values[:middle]), _tree(join, values[middle:])) if middle else values[0]


def _power_of_two(exponent: Value, kind: str) -> Value:
    return (exponent + 127 << 23 if kind == "float" else (exponent + 1023).resize(64) << 52).as_kind(kind)


def _sum_in_floats(
    factors: list[tuple[Value, Value]], addend: Value, exponent: Value, ptx_type: str
) -> Value:
    """The aligned products' sum fits in 32 bits, though with the addend it may not."""
    exponent = exponent.apply("smax", -_ORDINARY) - _KEPT_BITS
    scale, unit = _power_of_two(-exponent, "float"), _power_of_two(exponent, "float")
    products = _tree(Value.__add__, [(left * right * scale).cast("fptosi", "i32") for left, right in factors])
    total = products.cast("sitofp", "double") + (addend * scale).cast("fptosi", "i32").cast(
        "sitofp", "double"
    )
    bits, dropped = total.as_int(), (1 << 29) - 1
    if ptx_type == "f16":  # Rounding to odd keeps all that the second rounding needs.
        bits |= (bits & dropped) + dropped
    result = (bits & ~dropped).as_kind("double").cast("fptrunc", "float") * unit
    return _without_negative_zero(narrow(result, "f16")) if ptx_type == "f16" else result.as_int()


def _sum_in_doubles(
    factors: list[tuple[Value, Value]], addend: Value, exponent: Value, ptx_type: str
) -> Value:
    exponent = exponent.apply("smax", _LEAST_EXPONENT).apply("smin", 256) - _KEPT_BITS
    terms = [left.cast("fpext", "double") * right.cast("fpext", "double") for left, right in factors]
    scale = _power_of_two(-exponent, "double")
    total = _tree(
        Value.__add__, [(each * scale).apply("trunc") for each in (*terms, addend.cast("fpext", "double"))]
    )
    total *= _power_of_two(exponent, "double")
    if ptx_type == "f16":
        return _without_negative_zero(narrow(total, "f16"))
    overflows = total.apply("fabs").compare("oge", 2.0**128)
    result = overflows.select(total.cast("fptrunc", "float"), narrow(total, "f32", "rz"))
    return _without_negative_zero(with_gpu_nan(result.as_int()))


def _without_negative_zero(bits: Value) -> Value:
    return bits.compare("eq", 1 << bits.bits - 1).select(0, bits)

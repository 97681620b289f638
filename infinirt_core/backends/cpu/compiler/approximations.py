"""PTX's approximate functions of float32, within the errors that it states."""

from __future__ import annotations

import math
from collections.abc import Sequence

from infinirt_core.backends.cpu.compiler.ir import Value

# Chebyshev interpolants, from the constant term up: (2^x - 1) / x on [-1/2, 1/2], log2(1 + x) / x for 1 + x
# within a factor of √2 of 1, and sin(2πx) / x in x² on [-1/4, 1/4].
_EXP2 = (0.693147188, 0.240226508, 0.0555035711, 0.00961808256, 0.00133908634, 0.000154531629)
_LOG2 = (
    *(1.442695, -0.721347468, 0.480910753, -0.360693268, 0.287903261),
    *(-0.239169881, 0.216078226, -0.20586188, 0.123109684),
)
_SINE = (6.28318528, -41.3416806, 81.6024764, -76.5811726, 39.7598271)
_HALF_ROOT_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.apply("fma", x, coefficient)
    return total


def exp2(x: Value) -> Value:
    x = x.compare("olt", -160.0).select(-160.0, x)
    x = x.compare("ogt", 160.0).select(160.0, x)
    # Adding this leaves the nearest integer in the lowest bits.
    shifted = x + 1.5 * 2**23
    value = _polynomial(x - (shifted - 1.5 * 2**23), (1.0, *_EXP2))
    # The power goes on in two halves, so that a subnormal or infinite result comes out of the product.
    exponents = shifted.as_int() + 2 * 127
    half = exponents >> 1
    return value * (half << 23).as_kind("float") * (exponents - half << 23).as_kind("float")


def log2(x: Value) -> Value:
    is_subnormal = x.compare("olt", 2.0**-126)
    word = is_subnormal.select(x * 2.0**32, x).as_int()
    exponent = (word - _HALF_ROOT_BITS).binary("ashr", 23)
    fraction = (word - (exponent << 23)).as_kind("float") - 1.0
    whole = is_subnormal.select(exponent - 32, exponent).cast("sitofp", "float")
    value = _polynomial(fraction, _LOG2).apply("fma", fraction, whole)
    value = x.compare("ult", 0.0).select(math.nan, x.compare("oeq", math.inf).select(x, value))
    return x.compare("oeq", 0.0).select(-math.inf, value)


def _turns(x: Value) -> Value:
    turns = x * (0.5 / math.pi)
    return turns - turns.apply("roundeven")


def _sine_of_turns(turns: Value) -> Value:
    return turns * _polynomial(turns * turns, _SINE)


def sin(x: Value) -> Value:
    turns = _turns(x)
    folded = (
        turns.apply("fabs")
        .compare("ogt", 0.25)
        .select(turns.like(0.5).apply("copysign", turns) - turns, turns)
    )
    return x.compare("oeq", 0.0).select(x, _sine_of_turns(folded))


def cos(x: Value) -> Value:
    return x.compare("oeq", 0.0).select(1.0, _sine_of_turns(x.like(0.25) - _turns(x).apply("fabs")))


def tanh(x: Value) -> Value:
    size = x.apply("fabs")
    large = x.like(1.0) - x.like(2.0) / (exp2(size * (2 / math.log(2))) + 1.0)
    small = size * _polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315))
    return size.compare("olt", 0.25).select(small, large).apply("copysign", x)

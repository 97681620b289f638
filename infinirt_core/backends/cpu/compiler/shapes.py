"""How a value differs from lane to lane.

Most integers in a kernel are one number plus an offset for each lane that is known at compile time. Such a
value is kept as lane 0's scalar, and an access through it needs no gather.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler.ir import LANES

ZEROS = (0,) * LANES
# Smaller groups of lanes are not worth a test at run time.
SMALLEST_GROUP = 4
_MOST_WRAPS = 3
# An unrolled kernel has few shapes, and asks about each very often.
_remembered = lru_cache(32)


class Wrap(NamedTuple):
    """A 32-bit value with these offsets was widened, and then multiplied by `factor`.

    Lanes in which it wrapped round are off by a multiple of 2^32. Its scalar, kept beside the value, tells
    which.
    """

    offsets: tuple[int, ...]
    is_signed: bool
    factor: int


class LaneShape(NamedTuple):
    """How a value differs between the lanes of a warp.

    If the shape `is_exact`, lane i holds lane 0's value plus `offsets[i]`, and the lowest `known` bits of
    lane 0 are `low`. Otherwise that is only likely, and only within each `group` of lanes.
    """

    offsets: tuple[int, ...] = ZEROS
    is_exact: bool = True
    known: int = 0
    low: int = 0
    wraps: tuple[Wrap, ...] = ()
    group: int = LANES

    @property
    def is_uniform(self) -> bool:
        return self.is_exact and self.offsets == ZEROS and not self.wraps

    @property
    def is_scattered(self) -> bool:
        """Whether, as an address, it is no better than one for each lane."""
        steps = [abs(after - before) for before, after in pairwise(self.offsets[: self.group])]
        return self.group < SMALLEST_GROUP or min(steps) > LANES

    @property
    def constant(self) -> int | None:
        return self.low if self.known == 64 and self.is_uniform else None

    @property
    def steady_lanes(self) -> int:
        """The size of the groups of lanes that are likely to hold one value."""
        size = self.group
        while self.offsets != ZEROS and any(
            self.offsets[lane] != self.offsets[lane - lane % size] for lane in range(LANES)
        ):
            size //= 2
        return size

    def values(self) -> list[int] | None:
        """Each lane's value, if all are known."""
        return [self.low + offset for offset in self.offsets] if self.is_exact and self.known == 64 else None


UNIFORM = LaneShape()
SCATTERED = LaneShape(is_exact=False, group=1)


def signed(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def constant(number: int) -> LaneShape:
    return LaneShape(known=64, low=number % (1 << 64))


def from_values(values: Sequence[int], known: int, bits: int) -> LaneShape:
    """The shape of lanes whose `values` are right in their differences and their lowest `known` bits.

    A `known` of 64 means all bits.
    """
    known = 64 if known >= bits else known
    offsets = tuple(signed(each - values[0], bits) for each in values) if any(values) else ZEROS
    return LaneShape(offsets, True, known, values[0] % (1 << min(known, bits)))


def likely(offsets: Sequence[int], group: int) -> LaneShape:
    return LaneShape(
        tuple(offsets[lane] - offsets[lane - lane % group] for lane in range(LANES)), False, group=group
    )


@_remembered
def join(first: LaneShape | None, second: LaneShape) -> LaneShape:
    """What holds of a register that may have either."""
    if first is None or first == second:
        return second
    wraps = first.wraps or second.wraps
    if first.is_exact and second.is_exact and first.offsets == second.offsets and second.wraps in ((), wraps):
        difference = first.low ^ second.low
        known = min(
            first.known, second.known, (difference & -difference).bit_length() - 1 if difference else 64
        )
        return first._replace(known=known, low=first.low % (1 << known), wraps=wraps)
    group = min(first.group, second.group)
    while likely(first.offsets, group) != likely(second.offsets, group):
        group //= 2
    return likely(first.offsets, group)


@_remembered
def add(first: LaneShape, second: LaneShape, bits: int) -> LaneShape:
    values = [first.low + second.low + a + b for a, b in zip(first.offsets, second.offsets, strict=True)]
    shape, wraps = from_values(values, min(first.known, second.known), bits), first.wraps + second.wraps
    if first.is_exact and second.is_exact and len(wraps) <= _MOST_WRAPS:
        return shape._replace(wraps=wraps)
    return likely(shape.offsets, min(first.group, second.group))


@_remembered
def scale(shape: LaneShape, factor: int, bits: int) -> LaneShape:
    zeros = (factor & -factor).bit_length() - 1 if factor else 64
    scaled = from_values(
        [(shape.low + offset) * factor for offset in shape.offsets], shape.known + zeros, bits
    )
    if not shape.is_exact:
        return likely(scaled.offsets, shape.group)
    return scaled._replace(wraps=tuple(each._replace(factor=each.factor * factor) for each in shape.wraps))


def multiply(first: LaneShape, second: LaneShape, bits: int) -> LaneShape:
    for shape, factor in ((first, second.constant), (second, first.constant)):
        if factor is not None:
            return scale(shape, factor, bits)
    if first.is_uniform and second.is_uniform:
        zeros = sum(
            (each.low & -each.low).bit_length() - 1 if each.low else each.known for each in (first, second)
        )
        return from_values(ZEROS, zeros, bits)
    return unknown([first, second])


@_remembered
def narrow(shape: LaneShape, bits: int) -> LaneShape:
    narrowed = from_values([shape.low + offset for offset in shape.offsets], shape.known, bits)
    return narrowed if shape.is_exact else likely(narrowed.offsets, shape.group)


@_remembered
def widen(shape: LaneShape, bits: int, is_signed: bool, to_bits: int) -> LaneShape:
    if (values := shape.values()) is not None:
        return from_values(
            [signed(each, bits) if is_signed else each % (1 << bits) for each in values], 64, to_bits
        )
    if not shape.is_exact or _low_parts(shape, min(shape.known, bits - 1)) is not None:
        return shape
    if bits == 32:
        return shape._replace(wraps=(Wrap(shape.offsets, is_signed, 1),))
    return likely(shape.offsets, LANES)


@_remembered
def bitwise(name: str, first: LaneShape, second: LaneShape, bits: int) -> LaneShape:
    """The shape of a bitwise operation's result.

    Where no lane's offset carries beyond the known bits, the higher bits are the same in all lanes.
    """
    function: Callable[[int, int], int] = getattr(operator, f"__{name}__")
    known = min(first.known, second.known)
    lows = _low_parts(first, known), _low_parts(second, known)
    if lows[0] is not None and lows[1] is not None:
        is_masked = name == "and" and any(
            each.known == 64 and max(each.values() or ()) >> known == 0 for each in (first, second)
        )
        return from_values(list(map(function, lows[0], lows[1])), 64 if is_masked else known, bits)
    if name == "or" and second.constant is None:  # The compiler writes a sum of separate bits so.
        return likely(add(first, second, bits).offsets, min(first.group, second.group))
    if second.constant is not None:
        return likely(
            narrow(LaneShape(tuple(function(each, second.low) for each in first.offsets)), bits).offsets,
            first.group,
        )
    return unknown([first, second])


@_remembered
def shift_right(shape: LaneShape, count: int, is_signed: bool, bits: int) -> LaneShape:
    if (values := shape.values()) is not None:
        return from_values(
            [(signed(each, bits) if is_signed else each % (1 << bits)) >> count for each in values], 64, bits
        )
    known = min(shape.known, bits - 1)
    if (lows := _low_parts(shape, known)) is not None:
        return from_values([each >> count for each in lows], max(known - count, 0), bits)
    return likely([each >> count for each in shape.offsets], shape.group)


def unknown(operands: Sequence[LaneShape]) -> LaneShape:
    """The shape of any function of the operands."""
    if all(each.is_uniform for each in operands):
        return UNIFORM
    return LaneShape(is_exact=False, group=min(each.steady_lanes for each in operands))


def _low_parts(shape: LaneShape, known: int) -> list[int] | None:
    """Each lane's lowest bits, unless some lane differs above them."""
    if (values := shape.values()) is not None and known == 64:
        return [each % (1 << 64) for each in values]
    lows = [shape.low % (1 << known) + offset for offset in shape.offsets]
    return lows if shape.is_exact and not shape.wraps and 0 <= min(lows) <= max(lows) < 1 << known else None

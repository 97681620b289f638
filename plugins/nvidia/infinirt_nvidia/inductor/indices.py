"""Index arithmetic that stays simple through views, so that it shows what a thread's loads have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple


class _Term(NamedTuple):
    """A number from zero to `most`: a variable of the kernel, or `dividend` under an `operator`."""

    text: str
    most: int
    operator: str = ""
    dividend: Index | None = None
    divisor: int = 1


@dataclass(frozen=True)
class Index:
    """A constant, plus terms with positive factors. `str` gives it in C."""

    constant: int = 0
    terms: tuple[tuple[_Term, int], ...] = ()

    @staticmethod
    def variable(text: str, extent: int) -> Index:
        return Index(0, ((_Term(text, extent - 1), 1),)) if extent > 1 else Index()

    @property
    def most(self) -> int:
        return self.constant + sum(term.most * factor for term, factor in self.terms)

    def __str__(self) -> str:
        suffix = "ULL" if self.most >= 2**31 else "U"
        terms = [
            term.text if factor == 1 else f"{factor}{suffix} * {term.text}" for term, factor in self.terms
        ]
        return f"({' + '.join([*terms, f'{self.constant}{suffix}'])})"

    def __add__(self, other: Index | int) -> Index:
        other = Index(other) if isinstance(other, int) else other
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return _joined(self.constant + other.constant, factors)

    def __mul__(self, scale: int) -> Index:
        return Index(self.constant * scale, tuple((term, each * scale) for term, each in self.terms if scale))

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if rest.most < divisor:
            return whole, rest
        # Terms that stay below a factor of the divisor pass to the remainder as they are.
        for unit in sorted({gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            high, low = rest._split(unit)
            if low.most < unit:
                quotient, remainder = divmod(high, divisor // unit)
                return whole + quotient, remainder * unit + low
        return whole + _divided(rest, "/", divisor), _divided(rest, "%", divisor)

    def mentions(self, variable: str) -> bool:
        return any(
            term.dividend.mentions(variable) if term.dividend else term.text == variable
            for term, _ in self.terms
        )

    def runs_along(self, element: Index, count: int) -> bool:
        """Whether it is `element` plus a multiple of `count` that does not depend on that."""
        whole, rest = self._split(count)
        return rest == element and not any(whole.mentions(term.text) for term, _ in element.terms)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """The multiples of the divisor, divided by it, and all the rest."""
        whole = tuple((term, factor // divisor) for term, factor in self.terms if not factor % divisor)
        rest = tuple((term, factor) for term, factor in self.terms if factor % divisor)
        return Index(self.constant // divisor, whole), Index(self.constant % divisor, rest)


def _divided(dividend: Index, operator: str, divisor: int) -> Index:
    most = dividend.most // divisor if operator == "/" else divisor - 1
    return Index(0, ((_Term(f"({dividend} {operator} {divisor}U)", most, operator, dividend, divisor), 1),))


def _joined(constant: int, factors: dict[_Term, int]) -> Index:
    """A quotient and its remainder make up their dividend again."""
    for term, factor in factors.items():
        if term.operator == "%" and term.dividend is not None:
            ((quotient, _),) = _divided(term.dividend, "/", term.divisor).terms
            if factors.get(quotient) == factor * term.divisor:
                others = {each: value for each, value in factors.items() if each not in (term, quotient)}
                return _joined(constant, others) + term.dividend * factor
    return Index(constant, tuple(sorted(factors.items(), key=lambda pair: pair[0].text)))


def offset_of(index: Iterable[Index], strides: Iterable[int]) -> Index:
    return sum((each * stride for each, stride in zip(index, strides, strict=True)), Index())


def flattened(index: Sequence[Index], shape: Sequence[int]) -> Index:
    place = Index()
    for each, size in zip(index, shape, strict=True):
        place = place * size + each
    return place


def unflattened(place: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    index = [Index()] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in reversed(axes):
        place, index[axis] = (place, place) if axis == axes[0] else divmod(place, shape[axis])
    return tuple(index)


def broadcast(index: Sequence[Index], shape: Sequence[int]) -> tuple[Index, ...]:
    """The element of a tensor with this shape that is broadcast to `index`."""
    last = index[len(index) - len(shape) :]
    return tuple(each if size > 1 else Index() for each, size in zip(last, shape, strict=True))

"""Tells a pointer plus an offset from a difference of pointers, by counting the pointers in each value.

Compilers reorder sums freely, so `target + (p - begin)` may arrive as `p + (target - begin)`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import product
from typing import NamedTuple, TypeAlias

# A sum with this many pointers has lost count.
_TOO_MANY = 3


class Terms(NamedTuple):
    """What a value is the sum of. A word is any other 64 bits that could be an address."""

    pointers: int = 0
    adds_word: bool = False
    subtracts_word: bool = False

    @property
    def is_pointer(self) -> bool:
        """A word that is subtracted may cancel the pointer, and leave another word as the address."""
        return 0 < self.pointers < _TOO_MANY and not (self.adds_word and self.subtracts_word)


NUMBER, POINTER, WORD, _UNKNOWN = Terms(), Terms(1), Terms(0, True), Terms(0, True, True)

# It gives a result's terms from those of its sources.
Rule: TypeAlias = Callable[..., Terms]


def copy(value: Terms) -> Terms:
    return value


def add(*values: Terms) -> Terms:
    return reduce(_add, values)


def _add(a: Terms, b: Terms) -> Terms:
    counts = a.pointers, b.pointers, a.pointers + b.pointers
    pointers = _TOO_MANY if max(map(abs, counts)) >= _TOO_MANY else counts[2]
    return Terms(pointers, a.adds_word or b.adds_word, a.subtracts_word or b.subtracts_word)


def negate(value: Terms) -> Terms:
    return Terms(-value.pointers, value.subtracts_word, value.adds_word)


def subtract(a: Terms, b: Terms) -> Terms:
    return _add(a, negate(b))


def mask(*values: Terms) -> Terms:
    """Return the terms after a bit mask, which removes a part of a pointer or all of it."""
    total = add(*values)
    return total._replace(subtracts_word=True) if total.pointers else total


def scale(*values: Terms) -> Terms:
    """Any other arithmetic."""
    return _UNKNOWN if any(each.pointers for each in values) else NUMBER


def multiply_add(a: Terms, b: Terms, addend: Terms) -> Terms:
    return _add(scale(a, b), addend)


def solve(
    definitions: Mapping[str, Iterable[tuple[Rule, list[str]]]], given: Callable[[str], Terms]
) -> Mapping[str, set[Terms]]:
    """What each value may be, on any path. `given` has the terms of a source with no definition."""
    found: dict[str, set[Terms]] = {node: set() for node in definitions}
    users = defaultdict(list)
    pending = [(node, rule, sources) for node, each in definitions.items() for rule, sources in each]
    for definition in pending:
        for source in definition[2]:
            users[source].append(definition)
            if source not in found:
                found[source] = {given(source)}
    pending.reverse()
    while pending:
        node, rule, sources = pending.pop()
        gained = {rule(*values) for values in product(*[found[source] for source in sources])} - found[node]
        if gained:
            found[node] |= gained
            pending += users[node]
    return found

"""The lengths that batches and texts are rounded up to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import infinirt_core as rt


class TextBuckets(NamedTuple):
    rows: Sequence[int]
    tokens: Sequence[int] = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
    are_given: bool = False


def read_buckets(options: Mapping[str, Any], defaults: TextBuckets) -> TextBuckets:
    """Return the buckets that `rt.graphed` was given for `B` and `T`. A bare list is for `B`."""
    given = options.get("buckets", ())
    named = dict(given) if isinstance(given, Mapping) else {"B": given}
    if options.get("dims") is None and (unknown := sorted(set(named) - {"B", "T"})):
        raise rt.ArgumentError(f'with no dims, buckets are for "B" and "T", not for {unknown}')
    rows, tokens = (_lengths(named.get(name, ())) for name in "BT")
    return TextBuckets(rows or defaults.rows, tokens or defaults.tokens, bool(rows or tokens))


def _lengths(given: Any) -> list[int]:
    lengths: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(hasattr(each, "__index__") and each > 0 for each in lengths):
        raise rt.ArgumentError(f"buckets must be lists of positive lengths, not {given!r}")
    return sorted(map(int, lengths))


def round_up(length: int, buckets: Sequence[int]) -> int:
    """Return the smallest bucket that holds a length, or the length itself if none does."""
    return next((each for each in buckets if each >= length), length)

"""How a block's threads lie in its warps, which decides the shapes of their indices."""

from __future__ import annotations

from typing import NamedTuple

from infinirt_core.plugin.ops import Dim3

# So few threads run sooner one after another.
_FEW_THREADS = 8
_LANES = 32


class ThreadLayout(NamedTuple):
    """All the block shapes that one piece of code serves.

    "rows": x is a multiple of 32. "line": one dimension. "tile": a warp holds rows of `width`.
    "any": the rest.
    """

    name: str
    width: int = _LANES
    has_few_threads: bool = False
    is_cooperative: bool = False
    is_checked: bool = False


def layout_for(block: Dim3, is_cooperative: bool, is_checked: bool) -> ThreadLayout:
    x, y, z = block
    options = x * y * z <= _FEW_THREADS, is_cooperative, is_checked
    if x % _LANES == 0:
        return ThreadLayout("rows", _LANES, *options)
    if y == z == 1:
        return ThreadLayout("line", _LANES, *options)
    if _LANES % x == 0 and (z == 1 or x * y % _LANES == 0):
        return ThreadLayout("tile", x, *options)
    return ThreadLayout("any", _LANES, *options)

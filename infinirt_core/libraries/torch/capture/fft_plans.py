"""Notices when PyTorch's cache drops a cuFFT plan, whose tables on the device a graph uses and cannot own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.plugin.patching import replacing

# This stack is never closed, since a graph may live as long as the process.
_counting = ExitStack()
_clearings = -1


def may_evict(index: int) -> bool:
    cache = torch.backends.cuda.cufft_plan_cache[index]
    return bool(cache.size >= cache.max_size - 1)


def watch_plans(index: int) -> Callable[[], bool]:
    """Return a function that says whether a plan that a device has now may have gone."""
    global _clearings
    if _clearings < 0:
        _clearings = 0
        for name in compat.PLAN_CLEARERS:
            _counting.enter_context(replacing(torch, name, _counted))
    before = _clearings
    return lambda: _clearings != before or may_evict(index)


def _counted(original: Any) -> Any:
    def clear(*args: Any) -> Any:
        global _clearings
        _clearings += 1
        return original(*args)

    return clear

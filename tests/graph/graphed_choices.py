"""Takes the clock out of `rt.graphed`'s choices, for tests and for the scripts that run outside pytest."""

from math import inf

import pytest

_UNTIMED = {
    "backoff.CAPTURE_PRICE": 0,
    "backoff.RETRY_PRICE": 0,
    "plain.MISSES_BEFORE_SKIPS": inf,
    "race.BYTES_PER_NODE": inf,
    "race.FEW_NODES": -1,
}


def choose_untimed(patch=None):
    """From now on, or until `patch` is undone, graphed functions capture at once and never race."""
    patch = patch or pytest.MonkeyPatch()
    for name, value in _UNTIMED.items():
        patch.setattr(f"infinirt_core._graphed.{name}", value)

"""What a model keeps from one `generate` to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import infinirt_core as rt
from infinirt_transformers.buckets import Buckets
from infinirt_transformers.pool import SlotPool


@dataclass
class Parts:
    """The graphed functions and their caches. `count` takes the reason for a plain call that none saw.

    `verdicts` says for each case whether padding has left the result as it was.
    """

    decode: rt.Graphed
    forward: rt.Graphed
    prefill: rt.Graphed
    encode: rt.Graphed
    select: rt.Graphed
    reorder: rt.Graphed
    count: Callable[[str], None]
    slots: SlotPool
    buckets: Buckets
    verdicts: dict[Hashable, bool] = field(default_factory=dict)

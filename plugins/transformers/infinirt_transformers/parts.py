"""What a model keeps from one `generate` to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

import infinirt_core as rt
from infinirt_transformers.buckets import TextBuckets
from infinirt_transformers.pool import SlotPool
from infinirt_transformers.request import DecodingRequest


@dataclass
class Parts:
    """The graphed functions and their caches. `count` tallies an eager call that none of them saw.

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
    buckets: TextBuckets
    verdicts: dict[Hashable, bool] = field(default_factory=dict)
    compiled: dict[str, Any] = field(default_factory=dict)

    def step_of(self, request: DecodingRequest) -> Any:
        """Return the model for a step, compiled if the request's `compile_config` names our backend."""
        config = request.config.compile_config
        if config is None or config.backend != "infinirt" or request.config.disable_compile:
            return request.model
        # The backend's own kernels need sizes that are known.
        options = config.to_dict() | {"dynamic": bool(config.dynamic)}
        if (key := repr(options)) not in self.compiled:
            self.compiled.setdefault(key, torch.compile(request.model.__call__, **options))
        return self.compiled[key]

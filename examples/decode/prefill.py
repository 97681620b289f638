"""Feeds a prompt to the model in chunks, each of which is one graph launch."""

from __future__ import annotations

from collections.abc import Sequence

import infinirt_core as rt
from examples.decode.model import PADDING, Model
from examples.decode.sampling import GREEDY, Sampling

CHUNKS = (8, 16, 32, 48, 64, 96, 128)


class Prefiller:
    def __init__(self, model: Model, graph: bool = True) -> None:
        self.model = model
        self.chunk = rt.graphed(model.prefill, buckets=CHUNKS, pad=PADDING) if graph else model.prefill

    def start(self, stream: rt.Stream, slot: int, prompt: Sequence[int], sampling: Sampling = GREEDY) -> int:
        """Queue all of a prompt but its last token, which the first step takes, and count the chunks."""
        self.model.start(stream, slot, prompt, sampling)
        slots = self.model.device.empty(CHUNKS[-1], "int32")
        stream.assign(slots, slot)
        lengths = range(len(prompt) - 1, 0, -CHUNKS[-1])
        for left in lengths:
            self.chunk(stream, slots[:left])
        return len(lengths)

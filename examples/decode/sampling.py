"""How a sequence's next token is chosen."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

import infinirt_core as rt
from examples.decode.checkpoint import Array

# The kernels' struct of the same name.
RECORD = np.dtype([("seed", "uint64"), ("temperature", "float32"), ("top_p", "float32")])


@dataclass(frozen=True)
class Sampling:
    """A temperature of zero takes the likeliest token. Otherwise one is drawn from the likeliest tokens
    that together have a probability of `top_p`. On one device, a draw depends only on the logits, the seed
    and the position, so a prompt gets the same answer alone and in any batch."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= 1e6:
            raise rt.ArgumentError(f"the temperature must be from 0 to 1e6, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise rt.ArgumentError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= self.seed < 1 << 64:
            raise rt.ArgumentError(f"the seed must be from 0 to 2**64 - 1, not {self.seed}")

    def record(self) -> Array:
        return np.array([(self.seed, self.temperature, self.top_p)], RECORD).view("uint8")


GREEDY = Sampling()

"""What a job is, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

JOBS = {}


@dataclass
class Job:
    """`build(env)` gives a function that serves a request, and one that makes the arguments of a new request.

    `tolerance` is a share of a result's largest value. Without one, the values must be equal. `by_hand` is off where
    `torch.cuda.graph` cannot stand in the place of the one line: around `generate`, `encode` or CuPy.
    """

    name: str
    build: Callable
    requests: int
    needs: tuple
    tolerance: float
    by_hand: bool

    @property
    def module(self):
        return self.build.__module__.rpartition(".")[2]

    @property
    def is_cupy(self):
        return "cupy" in self.needs

    @property
    def is_spawned(self):
        """A program of CuPy's has not imported PyTorch, and PyG's import starts CUDA, which no fork inherits."""
        return self.is_cupy or "torch_geometric" in self.needs


def job(requests, needs="torch", tolerance=0.0, by_hand=True):
    def register(build):
        name = build.__name__.replace("_", "-")
        JOBS[name] = Job(name, build, requests, tuple(needs.split()), tolerance, by_hand)
        return build

    return register


class Environment:
    """`graphed` is `rt.graphed`, or what stands in its place. Requests come from `rng`, which no model draws from."""

    def __init__(self, graphed, is_emulated):
        self.graphed, self.is_emulated = graphed, is_emulated
        self.place, self.rng = "cpu" if is_emulated else "cuda", np.random.default_rng(0)

    def size(self, real, emulated):
        return emulated if self.is_emulated else real

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def tensor(self, array):
        import torch

        return torch.from_numpy(array).to(self.place)

    def randn(self, *shape):
        return self.tensor(self.rng.standard_normal(shape, np.float32))

    def randint(self, limit, *shape):
        return self.tensor(self.rng.integers(limit, size=shape))

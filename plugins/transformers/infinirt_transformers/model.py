"""What all of this plugin's graphed models share: several graphed functions that count as one."""

from __future__ import annotations

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import BatchEncoding, BatchFeature

import infinirt_core as rt
from infinirt_transformers.plain_calls import EagerAccount

# The options that mean the same for a function that calls the model.
_SHARED_OPTIONS = ("max_graphs", "max_bytes", "pool", "strict")


class _Part(rt.Graphed):
    is_part = True


class GraphedModel(rt.Graphed):
    """A `Graphed` for one of transformers' models. A tokenizer's output may be its one positional argument.

    `stats`, `clear` and `freeze` also cover the functions that a subclass graphs for the model's methods.
    """

    def __init__(self, function: Any, **options: Any) -> None:
        super().__init__(function, **self._options_for_calls(options))
        self._given = options
        self._parts: list[rt.Graphed] = []
        self.plain_calls = EagerAccount(bool(options.get("strict")))
        self._obstacles: dict[Any, str] = {}

    def _options_for_calls(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = unpacked(args, kwargs)
        return super().__call__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return type(self)(deepcopy(self.__wrapped__, memo), **self._given | {"pool": None})

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._given | {"pool": None}), (self.__wrapped__,)

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """As `Graphed.prepare`."""
        args, kwargs = unpacked(args, kwargs)
        super().prepare(*args, **kwargs)

    def freeze(self) -> None:
        """As `Graphed.freeze`."""
        super().freeze()
        for part in self._parts:
            part.freeze()

    def clear(self) -> None:
        """As `Graphed.clear`."""
        super().clear()
        for part in self._parts:
            part.clear()

    def stats(self) -> rt.GraphedStats:
        """Return the counts of all the calls that it and its methods have made."""
        own, reasons = super().stats(), self.plain_calls.reasons()
        unseen = rt.GraphedStats(0, 0, reasons.total(), 0, 0, 0, 0, dict(reasons))
        return replace(sum((part.stats() for part in self._parts), own + unseen), limit=own.limit)

    def explain(self) -> str:
        """As `Graphed.explain`, for the model's own call, or else for its main method's."""
        return rt.Graphed.explain(self._shown())

    def draw(self, optimized: bool = False) -> rt.Drawing:
        """As `Graphed.draw`, for the graph that `explain` describes."""
        return rt.Graphed.draw(self._shown(), optimized)

    def _shown(self) -> rt.Graphed:
        return next((each for each in (self, *self._parts) if rt.Graphed.stats(each).graphs), self)

    def add_part(self, function: Callable[..., Any], **options: Any) -> rt.Graphed:
        """Graph a function for one of the model's methods. Its argument `model`, if any, is the model."""
        shared = {name: self._given[name] for name in _SHARED_OPTIONS if name in self._given}
        frozen = self._given.get("frozen", ())
        paths = [frozen] if isinstance(frozen, str) else list(frozen)
        paths += [f"model{each.removeprefix('self')}" for each in paths if each.startswith("self.")]
        self._parts.append(part := _Part(function, frozen=paths, **shared, **options))
        return part

    def obstacle_on(self, device: Any) -> str:
        """Say why nothing is replayed on a device, or return ""."""
        if device not in self._obstacles:
            probe, example = rt.Graphed(_count_up), torch.zeros(1, device=device)
            for _ in range(2):  # A function's second call is captured.
                probe(example)
            stats = probe.stats()
            if not (stats.captures or stats.reasons):
                return "it is called in a trace, or in another graphed function"
            self._obstacles[device] = "" if stats.captures else re.sub(r".+:\d+: ", "", [*stats.reasons][-1])
        return self._obstacles[device]


def _count_up(x: Any) -> Any:
    for _ in range(16):  # Enough kernels to be worth a graph.
        x = x + 1
    return x


def unpacked(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if len(args) == 1 and isinstance(args[0], (BatchEncoding, BatchFeature)):
        return (), dict(**args[0], **kwargs)
    return args, kwargs

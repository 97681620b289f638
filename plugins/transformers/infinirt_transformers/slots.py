"""Static caches that outlive their requests, since a graph is tied to its cache's addresses."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    EncoderDecoderCache,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from infinirt_transformers.layers import ATTENTION_LAYERS, WindowLayer, lengthened, tensors_of


def halves(cache: Any) -> list[Any]:
    """Return the cache of self-attention, and that of cross-attention if there is one."""
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _joined(caches: list[Any]) -> Any:
    return EncoderDecoderCache(*caches) if len(caches) == 2 else caches[0]


def _static(layers: list[Any]) -> Any:
    cache = StaticCache.__new__(StaticCache)
    Cache.__init__(cache, layers=layers)
    return cache


class _Refilled(StaticCache):  # type: ignore[misc]
    """A cache that looks new, so that the model picks a first call's kernels, but fills `kept` layers."""

    def __init__(self, layers: list[Any], kept: list[Any]) -> None:
        Cache.__init__(self, layers=layers)
        self._kept = kept

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer, kept = self.layers[layer_idx], self._kept[layer_idx]
        if type(layer) in ATTENTION_LAYERS and kept.is_initialized and not layer.is_initialized:
            vars(layer).update(vars(kept))
            for tensor in tensors_of(layer):
                tensor.zero_()
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


def new_layers(config: Any, length: int, source: int | None) -> list[list[Any]]:
    """Return the layers of each half of a static cache, with no memory. `source` is the encoder's length."""
    layers = StaticCache(config=config.get_text_config(decoder=True), max_cache_len=length).layers
    return [layers] if source is None else [layers, [StaticLayer(source) for _ in layers]]


def new_cache(layers: list[list[Any]]) -> Any:
    return _joined([_static(each) for each in layers])


class Slot:
    """A static `cache`, and the `inputs` that each step gets. One request at a time decodes with it."""

    def __init__(self, key: object, length: int) -> None:
        self.key, self._length = key, length
        self.cache: Any = None
        self.inputs: dict[str, Any] = {}
        self._unused: list[list[Any]] = []

    def blank(self, layers: list[list[Any]] | None = None) -> Any:
        """Return a cache to prefill and then `load`. With no `layers`, it has copies of the first ones."""
        if layers is None:
            layers = [[copy(layer) for layer in half] for half in self._unused]
        elif self.cache is None:
            self._unused = [[copy(layer) for layer in half] for half in layers]
            for layer in (each for half in self._unused for each in half):
                layer.cumulative_length = None  # The kept layer's count takes this host tensor's place.
            return new_cache(layers)
        return _joined([_Refilled(*pair) for pair in zip(layers, self._layers(), strict=True)])

    def load(self, filled: Any) -> None:
        """Take over what a prefill has left in a cache."""
        layers = [each.layers for each in halves(filled)]
        for layer in layers[0]:
            if type(layer) is StaticSlidingWindowLayer and layer.is_initialized:
                layer.cumulative_length.fill_(layer.cumulative_length_int)
        ours, theirs = self._tensors(), [each for half in layers for one in half for each in tensors_of(one)]
        if [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]:
            for kept, new in zip(ours, theirs, strict=True):
                if kept is not new:
                    kept.copy_(new)
            return
        layers[0] = [
            WindowLayer(each, self._length) if type(each) is StaticSlidingWindowLayer else each
            for each in layers[0]
        ]
        self.cache = new_cache(layers)

    def continue_from(self, full: Slot, layers: list[list[Any]]) -> None:
        """Copy a shorter slot's contents. `layers` are new ones of its own length."""
        self.blank(layers)
        pairs = [zip(*pair, strict=True) for pair in zip(full._layers(), layers, strict=True)]
        self.load(new_cache([[lengthened(*pair, self._length) for pair in half] for half in pairs]))
        for name, tensor in full.inputs.items():
            extra = self._length - full._length if name.endswith("attention_mask") else 0
            self.set_input(name, torch.nn.functional.pad(tensor, (0, extra), value=1))

    def set_length(self, length: Any) -> None:
        """Forget the padding after the first `length` tokens, which is a tensor."""
        for layer in self._layers()[0]:
            if layer.is_initialized:
                layer.cumulative_length.copy_(length)

    def set_input(self, name: str, tensor: Any) -> Any:
        if name not in self.inputs:
            self.inputs[name] = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        return self.inputs[name].copy_(tensor)

    def reorder(self, beams: Any) -> None:
        for tensor in self._tensors():
            if tensor.ndim:
                tensor.copy_(tensor.index_select(0, beams))

    def export(self, target: Any) -> Any:
        """Copy the slot's keys and values into `target`, a new cache of transformers', and return that."""
        for layers, half in zip(self._layers(), halves(target), strict=True):
            length = int(layers[0].cumulative_length)
            for index, layer in enumerate(layers):
                if layer.is_initialized:
                    half.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)
                    if (made := half.layers[index]).is_sliding:  # That layer counted only the window.
                        is_static = isinstance(made, StaticLayer)
                        setattr(made, "cumulative_length_int" if is_static else "cumulative_length", length)
        if isinstance(target, EncoderDecoderCache):
            target.is_updated = dict(self.cache.is_updated)
        return target

    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self._tensors(), *self.inputs.values()))

    def _layers(self) -> list[list[Any]]:
        return [] if self.cache is None else [each.layers for each in halves(self.cache)]

    def _tensors(self) -> list[Any]:
        return [each for half in self._layers() for layer in half for each in tensors_of(layer)]

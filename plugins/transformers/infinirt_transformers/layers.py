"""The layers of a static cache, in forms that a graph can replay."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

ATTENTION_LAYERS = (StaticLayer, StaticSlidingWindowLayer)
# These keep all that changes from token to token in tensors.
_OTHERS = ("LinearAttentionLayer", "LinearAttentionAndStaticFullAttentionLayer", "DummyLayer")
KNOWN_LAYERS = (*ATTENTION_LAYERS, *(getattr(cache_utils, each, None) for each in _OTHERS))


class WindowLayer(StaticLayer):  # type: ignore[misc]
    """A sliding window for one token at a time, which counts on the device, where transformers' uses an int.

    The layer takes over a filled one, and keeps the order of its keys, on which attention's rounding depends.
    """

    is_sliding = True

    def __init__(self, filled: Any, longest: int) -> None:
        self.__dict__.update(vars(filled))
        del self.cumulative_length_int
        self.last_offset = longest - self.max_cache_len

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.last_offset:
            return super().update(key_states, value_states, *args, **kwargs)
        window, length = self.max_cache_len, self.cumulative_length
        order = (torch.arange(window, device=self.device) + (length >= window)).clamp(max=window - 1)
        place = length.clamp(max=window - 1)[None]
        for kept, new in ((self.keys, key_states), (self.values, value_states)):
            kept.copy_(kept.index_select(2, order).index_copy_(2, place, new))
        length.add_(1)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        window = self.max_cache_len
        if not self.last_offset:
            return window, 0
        return window, _Offset((self.cumulative_length - (window - 1)).clamp(min=0), self.last_offset)

    def get_seq_length(self) -> Any:
        return self.cumulative_length


class _Offset:
    """Where a window starts. transformers adds that to indices, and to an int for the least width of a mask.

    A tensor would make that second sum a wait for the device, so it gets the greatest value instead.
    """

    def __init__(self, value: Any, greatest: int) -> None:
        self._value, self._greatest = value, greatest

    def __radd__(self, other: Any) -> Any:
        return other + (self._greatest if isinstance(other, int) else self._value)


def lengthened(layer: Any, like: Any, longest: int) -> Any:
    """Copy a filled layer, with as much room as `like`, for a cache of `longest` tokens."""
    if not isinstance(layer, StaticLayer):
        return deepcopy(layer)
    room = (0, 0, 0, like.max_cache_len - layer.max_cache_len)
    filled = (layer.keys, layer.values) if layer.is_initialized else ()
    longer = deepcopy(layer, {id(each): torch.nn.functional.pad(each, room) for each in filled})
    longer.max_cache_len = like.max_cache_len
    if isinstance(longer, WindowLayer):
        longer.last_offset = longest - like.max_cache_len
    return longer


def tensors_of(layer: Any) -> list[Any]:
    if not getattr(layer, "is_initialized", True):
        return []
    values = [each for value in vars(layer).values() for each in _values(value)]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _values(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else [value]

"""sentence-transformers' models, whose `encode` and `predict` call them on each batch's features."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import torch

import infinirt_core as rt
from infinirt_transformers.buckets import TextBuckets, read_buckets, round_up
from infinirt_transformers.model import GraphedModel
from infinirt_transformers.precision import agree, is_rough

_BUCKETS = TextBuckets(rows=(1, 2, 4, 8, 16, 32, 64))
# The most work to pad, in tokens times the width squared. Above it the GPU is the limit, so padding costs.
_MOST_WORK, _MOST_ROUGH_WORK = 1 << 29, 1 << 32


def _embed(model: Any, tensors: dict[str, Any], others: dict[str, Any], options: dict[str, Any]) -> Any:
    return dict(model(tensors | others, **options))


class GraphedSentenceModel(GraphedModel):
    """The `Graphed` of a `SentenceTransformer` or a `CrossEncoder`. It pads texts to buckets."""

    def __init__(self, function: Any, **options: Any) -> None:
        buckets = read_buckets(options, _BUCKETS)
        super().__init__(function, **options)
        longest = getattr(function, "max_seq_length", None) or buckets.tokens[-1]
        self._buckets = buckets._replace(tokens=sorted({min(each, longest) for each in buckets.tokens}))
        sizes = {"B": self._buckets.rows, "T": self._buckets.tokens}
        self._padded = self.add_part(_embed, static="model", dims={"tensors": ("B", "T")}, buckets=sizes)
        self._exact = self.add_part(_embed, static="model")
        configs = [getattr(each, "config", None) for each in function.modules()]
        self._width = max(getattr(each, "hidden_size", 0) for each in configs)
        # For each kind of call, whether padding has left the result as it was.
        self._verdicts: dict[Hashable, bool] = {}

    def _options_for_calls(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"dims": None, "buckets": (), "pad": 0}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.__wrapped__
        if len(args) != 1 or not isinstance(args[0], MutableMapping) or torch.is_grad_enabled():
            return rt.Graphed.__call__(self, *args, **kwargs)
        (features,), (tensors, others) = args, _split(args[0])
        is_padded = self._fits(tensors) and self._may_pad(tensors, others, kwargs)
        features.update((self._padded if is_padded else self._exact)(model, tensors, others, kwargs))
        return features

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        """Capture every bucket for `encode` or `predict`, from a list of inputs such as those take.

        It raises `ArgumentError` if padding changes their results, and otherwise as `Graphed.prepare`.
        """
        model: Any = self.__wrapped__
        (example,) = args
        tensors, others = _split(example if isinstance(example, Mapping) else model.preprocess(example))
        model.eval()
        if self.obstacle_on(model.device):
            return
        with torch.inference_mode():
            tensors = {name: each.to(model.device, copy=True) for name, each in tensors.items()}
            if not (self._fits(tensors) and self._may_pad(tensors, others, kwargs)):
                raise rt.ArgumentError(
                    "the example fills or exceeds the buckets, or padding changes its result"
                )
            self._padded.prepare(model, tensors, others, kwargs)

    def clear(self) -> None:
        """As `Graphed.clear`."""
        super().clear()
        self._verdicts.clear()

    def _fits(self, tensors: dict[str, Any]) -> bool:
        mask, buckets = tensors.get("attention_mask"), self._buckets
        if mask is None or mask.ndim != 2 or any(each.shape != mask.shape for each in tensors.values()):
            return False
        rows, tokens = mask.shape
        if rows > buckets.rows[-1] or tokens > buckets.tokens[-1]:
            return False
        work = round_up(rows, buckets.rows) * round_up(tokens, buckets.tokens) * self._width**2
        is_small = work <= _MOST_WORK or (work <= _MOST_ROUGH_WORK and self._is_rough(mask.device))
        return buckets.are_given or is_small

    def _is_rough(self, device: Any) -> bool:
        model: Any = self.__wrapped__
        return is_rough(next(model.parameters()).dtype, device)

    def _may_pad(self, tensors: dict[str, Any], others: dict[str, Any], options: dict[str, Any]) -> bool:
        """Whether padding leaves the result alone. A model may ignore its mask, so each kind is tried."""
        model: Any = self.__wrapped__
        case, mask = (*tensors, *others, *options), tensors["attention_mask"]
        if case in self._verdicts:
            return self._verdicts[case]
        spare = min(self._buckets.tokens[-1] - mask.shape[1], 16)
        if not spare or model.training or self.obstacle_on(mask.device):
            return False
        padded = {name: torch.nn.functional.pad(each, (0, spare, 0, 1)) for name, each in tensors.items()}
        expected, found = (_embed(model, each, others, options) for each in (tensors, padded))
        self.plain_calls.count(
            "it is the first call of its kind, and shows whether padding changes the result", 2
        )
        rough = self._is_rough(mask.device)
        self._verdicts[case] = all(
            agree(_real_part(found[name], each, mask), _real_part(each, each, mask), rough)
            for name, each in _split(expected)[0].items()
        )
        return self._verdicts[case]


def _split(features: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    tensors = {name: each for name, each in features.items() if isinstance(each, torch.Tensor)}
    return tensors, {name: each for name, each in features.items() if name not in tensors}


def _real_part(result: Any, unpadded: Any, mask: Any) -> Any:
    part = result[tuple(map(slice, unpadded.shape))]
    return part[mask.bool()] if part.ndim == 3 and part.shape[:2] == mask.shape else part

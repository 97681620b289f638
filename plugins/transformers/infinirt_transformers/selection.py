"""From logits to the next tokens: transformers' own processors, in a form that a graph can find again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import transformers as hf

# These depend only on numbers that they hold, and on the scores.
_STATELESS = (
    hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper,
    hf.TypicalLogitsWarper, hf.EpsilonLogitsWarper, hf.InfNanRemoveLogitsProcessor, hf.LogitNormalization,
    hf.RepetitionPenaltyLogitsProcessor,
)  # fmt: skip
# Whether each of these does anything, at a length.
_IS_ACTIVE: dict[type, Callable[[Any, int], bool]] = {
    hf.MinLengthLogitsProcessor: lambda each, length: length < each.min_length,
    hf.MinNewTokensLengthLogitsProcessor: (
        lambda each, length: length - each.prompt_length_to_skip < each.min_new_tokens
    ),
    hf.SuppressTokensLogitsProcessor: lambda each, length: True,
    hf.SuppressTokensAtBeginLogitsProcessor: lambda each, length: length == each.begin_index,
    hf.ForcedBOSTokenLogitsProcessor: lambda each, length: length == 1,
    hf.ForcedEOSTokenLogitsProcessor: lambda each, length: length == each.max_length - 1,
}
_FORCING = (hf.ForcedBOSTokenLogitsProcessor, hf.ForcedEOSTokenLogitsProcessor)


def select(
    scores: Any,
    rules: Sequence[Any],
    history: Any,
    unfinished: Any,
    ends: tuple[int, ...],
    pad: int | None,
    draws: bool,
    keeps_scores: bool,
) -> tuple[Any, Any]:
    """Return the tokens and the new `unfinished`, stacked, and the scores. A mask as a rule bans tokens."""
    for rule in rules:
        is_mask = isinstance(rule, torch.Tensor)
        scores = scores.masked_fill(rule, -torch.inf) if is_mask else rule(history, scores)
    tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if draws else scores.argmax(-1)
    if pad is not None:
        tokens = tokens.masked_fill(unfinished == 0, pad)
    for end in ends:
        unfinished = unfinished * (tokens != end)
    return torch.stack([tokens, unfinished]), scores if keeps_scores else None


class Rules:
    """Turns a request's logits processors, which are new objects each time, into rules that a graph knows."""

    def __init__(self, processors: Any) -> None:
        self._processors = processors
        self._masks: dict[int, Any] = {}

    def at(self, input_ids: Any, logits: Any, width: int) -> tuple[Any, tuple[Any, ...], Any]:
        """Return the first three arguments of `select`. If a processor needs Python, they all run here.

        The history of tokens is filled up to a `width` that seldom changes.
        """
        rules, history = [], None
        for place, each in enumerate(self._processors):
            is_active = _IS_ACTIVE.get(type(each))
            if is_active is not None and not is_active(each, input_ids.shape[1]):
                continue
            if is_active is not None and type(each) not in _FORCING:
                if place not in self._masks:
                    self._masks[place] = each(input_ids, torch.zeros_like(logits))[0].isinf()
                rules.append(self._masks[place])
            elif _is_stateless(each):
                rules.append(_shared(each.__class__, tuple(vars(each).items())))
                if type(each) is hf.RepetitionPenaltyLogitsProcessor:  # A token counts once, however often.
                    spare = input_ids[:, :1].expand(-1, width - input_ids.shape[1])
                    history = torch.cat([input_ids, spare], 1)
            else:
                return self._processors(input_ids, logits), (), None
        return logits, tuple(rules), history


def _is_stateless(processor: Any) -> bool:
    if type(processor) not in _STATELESS or getattr(processor, "prompt_ignore_length", None) is not None:
        return False
    return all(each is None or type(each) in (int, float) for each in vars(processor).values())


@lru_cache(256)
def _shared(kind: type, attributes: tuple[tuple[str, Any], ...]) -> Any:
    processor: Any = object.__new__(kind)
    vars(processor).update(attributes)
    return processor

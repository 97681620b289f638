"""The functions that `generate` replays."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import GenerationMixin

from infinirt_transformers.slots import Slot

# The name of the cache's argument, which differs between releases of transformers.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"


def last_logits(
    model: Any, cache: Any, input_ids: Any, inputs: dict[str, Any], call: Any = None, **options: Any
) -> Any:
    """Run the model, or `call` if that is its compiled form, and return the last token's logits."""
    prepared = model.prepare_inputs_for_generation(input_ids, **inputs, **{CACHE: cache}, **options)
    outputs = (model if call is None else call)(**prepared, return_dict=True)
    return outputs.logits[:, -1].to(copy=True, dtype=torch.float32)


def prefill(model: Any, slot: Slot, input_ids: Any, inputs: dict[str, Any], layers: Any = None) -> Any:
    """Fill a slot. In a padded prompt, `logits_to_keep` is a tensor with the last real token's place."""
    cache = slot.blank(layers)
    logits = last_logits(model, cache, input_ids, inputs, is_first_iteration=True)
    slot.load(cache)
    if isinstance(last := inputs.get("logits_to_keep"), torch.Tensor):
        slot.set_length(last[0] + 1)
    return logits


def decode(
    model: Any, call: Any, slot: Slot, tokens: Any, inputs: dict[str, Any], encoded_type: type | None
) -> Any:
    """Return the logits after one more token. `inputs` are those that the slot does not hold."""
    inputs = inputs | slot.inputs
    if encoded_type is not None:
        inputs["encoder_outputs"] = encoded_type(last_hidden_state=inputs["encoder_outputs"])
    logits = last_logits(model, slot.cache, tokens, inputs, call, next_sequence_length=1)
    if "position_ids" in inputs:
        inputs["position_ids"].add_(1)
    return logits


def forward(model: Any, cache: Any, name: str, inputs: dict[str, Any]) -> Any:
    """One step of transformers' own loop."""
    return model(**inputs, **{name: cache})


def encode(model: Any, encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return encoder(*args, **kwargs)

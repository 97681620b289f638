"""One call of a decoding method, and how much of it can be replayed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, MaxLengthCriteria, StaticCache
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

import infinirt_core as rt
from infinirt_transformers.layers import ATTENTION_LAYERS, KNOWN_LAYERS
from infinirt_transformers.precision import autocast_dtype
from infinirt_transformers.slots import halves, new_layers
from infinirt_transformers.steps import CACHE

_SHORTEST_CACHE, _CACHE_STEP = 128, 2048
# A cache starts with room for so many new tokens.
_FIRST_TOKENS = 256
_SETTINGS = ("use_cache", "logits_to_keep")
# A new module is in training mode, as a replaced head is, and that changes nothing in these.
_CONTAINERS = nn.ModuleDict, nn.ModuleList, nn.ParameterDict
_MODELESS = nn.Linear, nn.Embedding, nn.LayerNorm, nn.Identity, *_CONTAINERS


class PrefillFailed(Exception):
    """The model failed with a static cache. Nothing has happened, so its default cache may yet serve."""


@contextmanager
def first_prefill() -> Iterator[None]:
    try:
        yield
    except (rt.Error, torch.OutOfMemoryError):
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise PrefillFailed(f"with a static cache, the model raises {type(error).__name__}") from error


class DecodingRequest:
    """The arguments that transformers has prepared for `_sample` or `_beam_search`.

    `inputs` are the model's, apart from the `cache`, which has the `cache_name`.
    """

    def __init__(self, model: Any, input_ids: Any, config: Any, criteria: Any, given: dict[str, Any]) -> None:
        self.model, self.input_ids, self.config, self.device = model, input_ids, config, model.device
        self.cache_name = next((name for name, each in given.items() if isinstance(each, Cache)), CACHE)
        self.cache = given.get(self.cache_name)
        left_out = self.cache_name, "tokenizer"  # The tokenizer is for stop strings.
        self.inputs = {
            name: each for name, each in given.items() if each is not None and name not in left_out
        }
        self.returns_dict = bool(config.return_dict_in_generate)
        limits = [each.max_length for each in criteria if type(each) is MaxLengthCriteria]
        self.max_length: int | None = min(limits, default=None)
        self.text_config = model.config.get_text_config(decoder=True)
        names = ("max_position_embeddings", "max_target_positions")
        self.positions = next(filter(None, (getattr(self.text_config, each, None) for each in names)), None)

    @property
    def has_own_cache(self) -> bool:
        return bool(getattr(self.cache, "_is_user_defined", False))

    def obstacle(self) -> str:
        """Say why no step can be replayed, or return ""."""
        model, config = self.model, self.config
        if config.is_assistant:
            return "it assists another model"
        if self.cache is None or not config.use_cache:
            return "the model is called with no cache of transformers'"
        kinds = {type(each) for each in halves(self.cache)}
        if not kinds <= {DynamicCache, StaticCache} or any(each.offloading for each in halves(self.cache)):
            return "the cache is offloaded, quantised or the model's own"
        if self.has_own_cache and (kinds != {StaticCache} or config.num_beams > 1):
            return "the cache that is passed in grows or is reordered; leave it out, or pass a StaticCache"
        if kinds != {StaticCache} and not model._can_compile_fullgraph:
            return 'transformers does not vouch for its static cache; pass cache_implementation="static"'
        if self.text_config._attn_implementation not in ("sdpa", "eager"):
            return 'its attention is neither "sdpa" nor "eager"'
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1 or self.input_ids.device != self.device:
            return "the model and its inputs are on several devices"
        if config.output_attentions:
            return "attentions are returned, whose shapes depend on the cache"
        if config.prefill_chunk_size is not None:
            return "it prefills in chunks"
        if self.max_length is None:
            return "its length has no limit but a criterion of the program's"
        if config.num_beams > 1 and hasattr(model, "_reorder_cache"):
            return "the model reorders its cache itself"
        known = ATTENTION_LAYERS if self.returns_dict else KNOWN_LAYERS
        if not self.has_own_cache and (unknown := [each for each in self.layer_types if each not in known]):
            return f"its cache has a {unknown[0].__name__}"
        return ""

    def is_regular(self) -> bool:
        """Whether a step's inputs follow from the prompt, and nothing would see padding or a spare step."""
        model, inputs, shape = self.model, self.inputs, self.input_ids.shape
        if self.modules.are_watched or not set(self.layer_types) <= set(ATTENTION_LAYERS):
            return False
        if self.config.output_hidden_states or not getattr(self.text_config, "is_causal", True):
            return False
        for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill"):
            method = getattr(getattr(model, name), "__func__", None)
            # Whisper's adds only to a call with a decoder's mask.
            if method is not getattr(GenerationMixin, name) and model.config.model_type != "whisper":
                return False
        if type(inputs.get("logits_to_keep", 1)) is not int:
            return False
        others = {name: each for name, each in inputs.items() if each is not False and name not in _SETTINGS}
        if any(getattr(each, "device", self.device) != self.device for each in others.values()):
            return False
        if not model.config.is_encoder_decoder:
            are_known = others.keys() <= {"attention_mask", "position_ids"} and len(shape) == 2
            is_masked = "attention_mask" in others or "position_ids" in others
            return are_known and is_masked and all(each.shape == shape for each in others.values())
        encoded = others.get("encoder_outputs")
        is_plain = isinstance(encoded, ModelOutput) and list(encoded) == ["last_hidden_state"]
        return is_plain and others.keys() <= {"attention_mask", "encoder_outputs"}

    def decoding(self) -> AbstractContextManager[object]:
        """Return the block to decode in, where some releases give a mixture of experts other kernels."""
        return getattr(self.model, "_optimize_model_for_decode", nullcontext)()

    @cached_property
    def prompt_length(self) -> int:
        embeds = None if self.model.config.is_encoder_decoder else self.inputs.get("inputs_embeds")
        length: int = self.input_ids.shape[1]
        return length if embeds is None or embeds.shape[1] == length else length + int(embeds.shape[1])

    @cached_property
    def needed(self) -> int:
        """The most tokens that the cache may have to hold."""
        new_tokens = max(self.max_length or 0, self.config.max_length) - self.input_ids.shape[1]
        return self.prompt_length + int(max(new_tokens - 1, 0))

    @cached_property
    def cache_length(self) -> int:
        if (self.config.max_cache_len or 0) >= self.needed:
            return int(self.config.max_cache_len)
        return self._rounded(min(self.needed, self.prompt_length + _FIRST_TOKENS))

    def lengthen(self) -> None:
        self.cache_length = self._rounded(self.cache_length + 1)
        del self.sample_layers, self.kind

    def _rounded(self, length: int) -> int:
        power = 1 << (length - 1).bit_length()
        bucket = min(max(power, _SHORTEST_CACHE), -(-length // _CACHE_STEP) * _CACHE_STEP)
        return min(bucket, self.positions) if self.positions and length <= self.positions else bucket

    @property
    def source_length(self) -> int | None:
        return self.inputs["encoder_outputs"][0].shape[1] if self.model.config.is_encoder_decoder else None

    def layers(self, source: int | None) -> list[list[Any]]:
        return new_layers(self.model.config, self.cache_length, source)

    @cached_property
    def sample_layers(self) -> list[Any]:
        return self.layers(None)[0]

    @property
    def layer_types(self) -> list[type]:
        return [type(each) for each in self.sample_layers]

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.model)

    @cached_property
    def kind(self) -> tuple[Any, ...]:
        """What decides a cache's tensors, beside the request's lengths."""
        modes = autocast_dtype(self.device), torch.is_inference_mode_enabled()
        layers = tuple((type(each), getattr(each, "max_cache_len", 0)) for each in self.sample_layers)
        return self.device, self.model.dtype, layers, *modes


class Modules:
    """A survey of a model's modules. They `are_watched` if they have hooks, or may draw for dropout."""

    def __init__(self, model: Any) -> None:
        self.are_watched, self.adapters, kinds = False, set(), set()
        waiting = [model]
        while waiting:  # `modules()` takes several times as long, to name each.
            kinds.add(type(module := waiting.pop()))
            state = vars(module)
            waiting += [each for each in state["_modules"].values() if each is not None]
            hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
            may_draw = state["training"] and type(module) not in _MODELESS
            if may_draw or (hooks and not all(map(_is_transformers_own, hooks))):
                self.are_watched = True
            if "merged_adapters" in state:
                self.adapters.add((*module.active_adapters, module.disable_adapters, module.merged))
        self.have_experts = any(re.search("expert|moe", each.__name__, re.IGNORECASE) for each in kinds)


def _is_transformers_own(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("transformers.")

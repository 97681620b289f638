"""Prefill and decode of a regular request, padded to buckets where that is seen to do no harm."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import create_bidirectional_mask

from infinirt_transformers import steps
from infinirt_transformers.buckets import round_up
from infinirt_transformers.lease import Lease
from infinirt_transformers.parts import Parts
from infinirt_transformers.precision import agree, is_rough
from infinirt_transformers.request import DecodingRequest, PrefillFailed, first_prefill
from infinirt_transformers.slots import halves, new_cache

# The host keeps up with a prefill of more tokens, whose graph would only hold memory.
_MOST_TOKENS = 4096
_MOST_VERDICTS = 4096
# Half precision hides another order of sums in all but about one value in 30,000.
_LEAST_VALUES = 1 << 18


class PromptShape(NamedTuple):
    """The size of a prompt. `source` is the length of an encoder's output, if there is one."""

    rows: int
    tokens: int
    source: int | None


class Decoder:
    """Runs a request: `start` gives the prompt's logits, and `step` new ones after each later token."""

    lease: Lease

    def __init__(self, parts: Parts, request: DecodingRequest) -> None:
        self._parts, self._request, self._model = parts, request, request.model
        self._real = PromptShape(len(request.input_ids), request.input_ids.shape[1], request.source_length)
        self._is_rough = is_rough(self._model.dtype, request.device)
        self._call = parts.step_of(request)
        # In half precision, other kernels' rounding would soon choose other tokens.
        may_round = parts.buckets.are_given or self._call is not self._model
        self._keeps_bits = request.returns_dict or (self._is_rough and not may_round)
        encoded = request.inputs.get("encoder_outputs")
        self._encoded_type = None if encoded is None else type(encoded)
        self._reads_text = encoded is not None and self._model.main_input_name == "input_ids"

    @contextmanager
    def start(self) -> Iterator[Any]:
        """A block that yields the prompt's logits, and in which the request holds its `lease`."""
        request = self._request
        for shape in (self._bucket(), self._real):
            key = shape.rows, shape.source, "position_ids" in request.inputs
            with Lease(self._parts.slots, request, shape.source, key) as self.lease:
                self._rows = shape.rows
                if (logits := self._prefill(shape)) is not None:
                    self._set_inputs(shape)
                    yield logits[: self._real.rows]
                    return

    def step(self, tokens: Any) -> Any:
        tokens, slot = _repeat_last(tokens.view(-1, 1), 0, self._rows), self.lease.make_room()
        logits = self._parts.decode(
            self._model, self._call, slot, tokens, self._step_inputs, self._encoded_type
        )
        return logits if self._rows == self._real.rows else logits[: self._real.rows]

    def _bucket(self) -> PromptShape:
        request, buckets, (rows, tokens, source) = self._request, self._parts.buckets, self._real
        if getattr(self._model, "hf_quantizer", None) is not None:  # Scales may depend on every token.
            return self._real
        if not self._keeps_bits:
            is_cheap = buckets.are_given or rows * tokens <= _MOST_TOKENS
            rows = round_up(rows, buckets.rows) if is_cheap and request.config.num_beams == 1 else rows
            source = round_up(source, buckets.tokens) if source and self._reads_text else source
        can_pad = tokens > 1 and request.inputs.get("logits_to_keep") == 1  # A start token never varies.
        if can_pad and (not self._keeps_bits or self._shows_rounding()):
            room = min(_MOST_TOKENS // rows, *(each.max_cache_len for each in request.sample_layers))
            tokens = max(tokens, min(round_up(tokens, buckets.tokens), room))
        shape = PromptShape(rows, tokens, source)
        is_refuted = shape != self._real and self._parts.verdicts.get(self._case(shape)) is False
        return self._real if is_refuted else shape

    def _shows_rounding(self) -> bool:
        """Whether one prompt shows the rounding for all of its shape. Experts' kernels depend on data."""
        request = self._request
        width = getattr(request.text_config, "hidden_size", 0) * len(request.sample_layers)
        is_enough = not self._is_rough or request.input_ids.numel() * width >= _LEAST_VALUES
        return is_enough and not request.modules.have_experts

    def _case(self, shape: PromptShape) -> Hashable:
        """Return the key of a verdict on padding. To keep the bits, it includes all that picks kernels."""
        request = self._request
        case = request.kind, self._keeps_bits
        if not self._keeps_bits:
            return *case, tuple(real != padded for real, padded in zip(self._real, shape, strict=True))
        mask = request.inputs.get("attention_mask")
        kernels = request.text_config._attn_implementation, mask is None or bool(mask.all())
        return *case, *kernels, frozenset(request.modules.adapters), request.cache_length, self._real

    def _prefill(self, shape: PromptShape) -> Any:
        """Return the prompt's logits, or None if the request must start again with no padding."""
        request, verdicts = self._request, self._parts.verdicts
        if shape == self._real or verdicts.get(case := self._case(shape)):
            return self._run(shape)
        self._parts.count("it is the first prompt of its kind, and shows whether padding changes the result")
        exact = new_cache(request.layers(self._real.source))
        with first_prefill():
            logits = steps.last_logits(self._model, exact, *self._padded(self._real), is_first_iteration=True)
        try:
            with first_prefill():
                padded = self._run(shape)
            is_harmless = self._agree(padded[: self._real.rows], logits, exact)
        except PrefillFailed:
            is_harmless = False
        if len(verdicts) >= _MOST_VERDICTS:
            verdicts.clear()
        verdicts[case] = is_harmless
        if is_harmless:
            return padded
        if shape._replace(tokens=self._real.tokens) != self._real:
            return None
        self.lease.slot.blank(request.layers(shape.source))
        self.lease.slot.load(exact)
        return logits

    def _agree(self, padded: Any, logits: Any, exact: Any) -> bool:
        if not self._keeps_bits:
            return agree(padded, logits, self._is_rough)
        pairs, length = [(padded, logits)], self._real.tokens
        kept, made = (halves(each)[0].layers for each in (self.lease.slot.cache, exact))
        for ours, theirs in zip(kept, made, strict=True):
            for name in ("keys", "values") if ours.is_initialized else ():
                pairs.append((getattr(ours, name)[:, :, :length], getattr(theirs, name)[:, :, :length]))
        return bool(torch.stack([(first == second).all() for first, second in pairs]).all())

    def _run(self, shape: PromptShape) -> Any:
        arguments = self._model, self.lease.slot, *self._padded(shape)
        if self.lease.slot.cache is None:
            self._parts.count("it is the first prompt for a new cache")
            with first_prefill():
                return steps.prefill(*arguments, self._request.layers(shape.source))
        if shape.rows * shape.tokens > _MOST_TOKENS:
            self._parts.count(f"a prompt of over {_MOST_TOKENS} tokens gains nothing from a graph")
            return steps.prefill(*arguments)
        return self._parts.prefill(*arguments)

    def _padded(self, shape: PromptShape) -> tuple[Any, dict[str, Any]]:
        """Pad the inputs: rows and tokens repeat the last real one, and a source gets a masked tail."""
        request, real = self._request, self._real
        inputs = dict(request.inputs)

        def pad(tensor: Any, length: int) -> Any:
            return _repeat_last(_repeat_last(tensor, 0, shape.rows), 1, length).contiguous()

        if self._encoded_type is None:
            for name in inputs.keys() & {"attention_mask", "position_ids"}:
                inputs[name] = pad(inputs[name], shape.tokens)
        else:
            hidden, mask = inputs["encoder_outputs"][0], inputs.get("attention_mask")
            inputs["encoder_outputs"] = self._encoded_type(last_hidden_state=pad(hidden, shape.source or 0))
            if extra := (shape.source or 0) - (real.source or 0):
                mask = request.input_ids.new_ones(hidden.shape[:2]) if mask is None else mask
                mask = torch.nn.functional.pad(mask, (0, extra))
            if mask is not None:
                inputs["attention_mask"] = pad(mask, 0)
        if shape.tokens != real.tokens:
            inputs["logits_to_keep"] = request.input_ids.new_full((1,), real.tokens - 1, dtype=torch.long)
        return pad(request.input_ids, shape.tokens), inputs

    def _set_inputs(self, shape: PromptShape) -> None:
        request, slot = self._request, self.lease.slot
        self._step_inputs = inputs = self._padded(shape._replace(tokens=self._real.tokens))[1]
        if "position_ids" in inputs:
            slot.set_input("position_ids", inputs.pop("position_ids")[:, -1:] + 1)
        # The causal mask hides the places that are not filled yet.
        mask = request.input_ids.new_ones((shape.rows, request.cache_length), dtype=torch.bool)
        if self._encoded_type is None:
            if "attention_mask" in inputs:
                mask[:, : self._real.tokens] = inputs.pop("attention_mask")
            slot.set_input("attention_mask", mask)
            return
        if self._model.config.model_type != "whisper":  # Others may ask for the cache's length to make one.
            slot.set_input("decoder_attention_mask", mask)
        hidden = slot.set_input("encoder_outputs", inputs.pop("encoder_outputs")[0])
        decoder = self._model.get_decoder()
        takes_4d = hasattr(sys.modules.get(type(decoder).__module__), "create_bidirectional_mask")
        if self._reads_text and takes_4d and "attention_mask" in inputs:
            # Given the 2D mask, each step would ask the device whether it is all ones.
            token = hidden.new_empty((shape.rows, 1, 0), dtype=self._model.dtype)
            inputs["attention_mask"] = create_bidirectional_mask(
                decoder.config, token, inputs["attention_mask"], hidden
            )


def _repeat_last(tensor: Any, axis: int, length: int) -> Any:
    if length <= tensor.shape[axis]:
        return tensor
    sizes = [length - size if each == axis else size for each, size in enumerate(tensor.shape)]
    return torch.cat([tensor, tensor.narrow(axis, -1, 1).expand(sizes)], axis)

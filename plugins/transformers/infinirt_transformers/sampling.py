"""Greedy decoding and sampling, with the device a step ahead of the host."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from infinirt_transformers.decoder import Decoder
from infinirt_transformers.parts import Parts
from infinirt_transformers.request import DecodingRequest
from infinirt_transformers.selection import Rules
from infinirt_transformers.steps import CACHE

# Before 2.13, PyTorch fails a draw while another thread captures one.
_selecting = threading.RLock()


def sample(parts: Parts, request: DecodingRequest, processors: Any, criteria: Any, streamer: Any) -> Any:
    """Return what transformers' `_sample` would.

    The model's next step is queued before the host learns whether it is needed. The draw from its logits is
    not, so a spare step leaves no trace but in the slot.
    """
    config, input_ids, max_length = request.config, request.input_ids, request.max_length or 0
    enders = [each for each in criteria if type(each) is EosTokenCriteria]
    ends = tuple(end for each in enders for end in each.eos_token_id.view(-1).tolist())
    others = StoppingCriteriaList(
        each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)
    )
    pad = int(config._pad_token_tensor) if any(hasattr(each, "eos_token_id") for each in criteria) else None
    scores: tuple[Any, ...] | None = () if request.returns_dict and config.output_scores else None
    all_logits: tuple[Any, ...] | None = () if request.returns_dict and config.output_logits else None
    settings = ends, pad, bool(config.do_sample), scores is not None
    # A spare step must not be seen in a cache that is returned, nor pass the model's last position.
    furthest = 0 if request.returns_dict else min(request.positions or max_length, max_length - 1)
    rules, decoder = Rules(processors), Decoder(parts, request)
    unfinished = input_ids.new_ones((2, len(input_ids)), dtype=torch.long)[1]  # As `select` lays it out.
    with decoder.start() as logits, request.decoding():
        while True:
            arguments = rules.at(input_ids, logits, request.cache_length + 1)
            with _selecting:
                chosen, processed = parts.select(*arguments, unfinished, *settings)
            tokens, unfinished = chosen
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            scores = None if scores is None else (*scores, processed)
            all_logits = None if all_logits is None else (*all_logits, logits)
            if others:
                unfinished &= ~others(input_ids, scores)
            is_last = input_ids.shape[1] >= max_length
            report = _download(chosen) if ends or others or streamer is not None else None
            logits = decoder.step(tokens) if input_ids.shape[1] <= furthest else None
            if report is not None:
                sent, are_unfinished = report()
                is_last = is_last or not any(are_unfinished.tolist())
                if streamer is not None:
                    streamer.put(sent.clone())
            if is_last:
                break
            logits = decoder.step(tokens) if logits is None else logits
        cache = decoder.lease.slot.export(request.cache) if request.returns_dict else None
    if streamer is not None:
        streamer.end()
    if not request.returns_dict:
        return input_ids
    is_pair = request.model.config.is_encoder_decoder
    output = GenerateEncoderDecoderOutput if is_pair else GenerateDecoderOnlyOutput
    return output(sequences=input_ids, scores=scores, logits=all_logits, **{CACHE: cache})


def _download(tensor: Any) -> Callable[[], Any]:
    """Begin a copy to the host. Return a function that waits for it, and for no later work."""
    if tensor.is_cpu:
        return lambda: tensor
    module = torch.get_device_module(tensor.device)
    on_host, done = tensor.to("cpu", non_blocking=True), module.Event()
    done.record(module.current_stream(tensor.device))

    def wait() -> Any:
        done.synchronize()
        return on_host

    return wait

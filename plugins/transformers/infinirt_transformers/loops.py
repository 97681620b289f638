"""Views on which transformers' own loops run with their steps replayed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

from transformers.modeling_outputs import CausalLMOutput

from infinirt_transformers.decoder import Decoder
from infinirt_transformers.lease import Lease
from infinirt_transformers.parts import Parts
from infinirt_transformers.request import DecodingRequest, first_prefill
from infinirt_transformers.steps import CACHE
from infinirt_transformers.views import View, view_of


def run_loop(
    parts: Parts, request: DecodingRequest, loop: Callable[[Any, dict[str, Any]], Any], is_regular: bool
) -> Any:
    """Return `loop(view, given)`, where `given` replaces some of the model's arguments."""
    model, name = request.model, request.cache_name
    if request.has_own_cache:
        return loop(view_of(model, _Stepping, parts=parts, request=request, lease=None), {})
    if is_regular:
        decoder = Decoder(parts, request)
        with decoder.start() as logits:
            view = view_of(model, _Regular, parts=parts, decoder=decoder, logits=logits, lease=decoder.lease)
            return _exported(loop(view, {name: decoder.lease.slot.cache}), request, decoder.lease)
    source = request.source_length
    with Lease(parts.slots, request, source, (len(request.input_ids), source)) as lease:
        view = view_of(model, _Stepping, parts=parts, request=request, lease=lease)
        return _exported(loop(view, {name: lease.slot.blank(request.layers(source))}), request, lease)


def _exported(result: Any, request: DecodingRequest, lease: Lease) -> Any:
    if request.returns_dict and (cache := result.get(CACHE)) is not None:
        # A cache that the model has made may still hold the slot's layers.
        result[CACHE] = lease.slot.export(request.cache) if lease.stands_for(cache) else deepcopy(cache)
    return result


class _Looping(View):
    __slots__ = ()
    _view_parts: Parts
    _view_lease: Lease | None

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _reorder_cache(self, cache: Any, beams: Any) -> Any:
        if self._view_lease is not None and self._view_lease.stands_for(cache):
            # `beams` is a column of a table, and each step's layout would take a graph of its own.
            self._view_parts.reorder(self._view_lease.slot, beams.clone())
        else:
            cache.reorder_cache(beams)
        return cache


class _Regular(_Looping):
    """The view for a regular request. Its decoder keeps the inputs, and needs only each step's tokens."""

    __slots__ = ()
    _view_decoder: Decoder
    _view_logits: Any

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        return CausalLMOutput(logits=self._view_logits[:, None])

    def prepare_inputs_for_generation(self, input_ids: Any, **kwargs: Any) -> dict[str, Any]:
        return {"tokens": input_ids[:, -1].contiguous()}

    def _update_model_kwargs_for_generation(self, outputs: Any, given: Any, **kwargs: Any) -> Any:
        return given

    def __call__(self, tokens: Any, **kwargs: Any) -> Any:
        return CausalLMOutput(logits=self._view_decoder.step(tokens)[:, None])


class _Stepping(_Looping):
    """The view for any other request. The model prepares each step, and only its forward is replayed."""

    __slots__ = ()
    _view_request: DecodingRequest

    def _prefill(self, input_ids: Any, config: Any, given: dict[str, Any], **kwargs: Any) -> Any:
        model, lease, name = self._view_model, self._view_lease, self._view_request.cache_name
        self._view_parts.count("it is the prompt of a request that goes through transformers' own loop")
        with first_prefill() if lease is not None and lease.slot.cache is None else nullcontext():
            outputs = model._prefill(input_ids, config, given, **kwargs)
        if lease is not None and outputs.get(name, given[name]) is given[name]:
            lease.slot.load(given[name])
            given[name] = lease.slot.cache
            if name in outputs:
                outputs[name] = lease.slot.cache
        return outputs

    def prepare_inputs_for_generation(self, *args: Any, **given: Any) -> Any:
        lease, name = self._view_lease, self._view_request.cache_name
        if lease is not None and lease.stands_for(given.get(name)):
            given[name] = lease.make_room().cache
        return self._view_model.prepare_inputs_for_generation(*args, **given)

    def __call__(self, **inputs: Any) -> Any:
        request, lease = self._view_request, self._view_lease
        cache = request.cache if lease is None else lease.slot.cache
        if cache is None or inputs.get(request.cache_name) is not cache:
            self._view_parts.count("the model has replaced its cache")
            return self._view_model(**inputs)
        del inputs[request.cache_name]
        return self._view_parts.forward(self._view_parts.step_of(request), cache, request.cache_name, inputs)

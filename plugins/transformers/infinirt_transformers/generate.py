"""Runs transformers' `generate`, which prepares each request, and takes over at its decoding method."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationMixin

import infinirt_core as rt
from infinirt_transformers import steps
from infinirt_transformers.buckets import TextBuckets, read_buckets
from infinirt_transformers.loops import run_loop
from infinirt_transformers.model import GraphedModel, unpacked
from infinirt_transformers.parts import Parts
from infinirt_transformers.plain_calls import EagerAccount
from infinirt_transformers.pool import SlotPool
from infinirt_transformers.request import DecodingRequest, PrefillFailed
from infinirt_transformers.sampling import sample
from infinirt_transformers.selection import select
from infinirt_transformers.slots import Slot
from infinirt_transformers.views import View, replaced, view_of

_BUCKETS = TextBuckets(rows=(1, 2, 4, 8, 16, 24, 32, 48, 64))
_MOST_MISSES = 24


class GraphedGenerator(GraphedModel):
    """The `Graphed` of a model that generates. It keeps the static caches of its requests."""

    methods = ("generate",)

    def __init__(self, function: Any, **options: Any) -> None:
        buckets = read_buckets(options, _BUCKETS)
        super().__init__(function, **options)
        self._kept = Parts(
            decode=self.add_part(steps.decode, static=("model", "call", "slot")),
            forward=self.add_part(steps.forward, static=("model", "cache")),
            prefill=self.add_part(steps.prefill, static=("model", "slot")),
            encode=self.add_part(steps.encode, static=("model", "encoder")),
            select=self.add_part(select),
            reorder=self.add_part(Slot.reorder),
            count=self.plain_calls.count,
            slots=SlotPool(options.get("max_bytes")),
            buckets=buckets,
        )

    def _options_for_calls(self, options: dict[str, Any]) -> dict[str, Any]:
        is_for_generate = options.get("dims") is None and isinstance(options.get("buckets"), Mapping)
        return options | {"buckets": ()} if is_for_generate else options

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what the model's `generate` returns for `args` and `kwargs`, and raise what it raises.

        The tokens are those of a static cache. What is returned is the caller's own, and no later request
        changes it. Threads may call it at once.
        """
        args, kwargs = unpacked(args, kwargs)
        wrapper = _plain(self.__wrapped__)
        inner = wrapper if isinstance(wrapper, GenerationMixin) else wrapper.get_base_model()
        model = _plain(inner)
        if reason := _bypass(wrapper, model):
            self.plain_calls.refuse(reason)
            self.plain_calls.count(reason)
            return wrapper.generate(*args, **kwargs)
        progress = _Progress(self.plain_calls, self.obstacle_on(model.device))
        if progress.obstacle:
            self.plain_calls.refuse(progress.obstacle, is_quiet=model.device.type == "cpu")
        view = view_of(model, _Generating, parts=self._kept, progress=progress)
        try:
            result = replaced(wrapper, inner, view).generate(*args, **kwargs)
        except torch.OutOfMemoryError:
            self._kept.slots.clear()  # The next try may fit.
            raise
        if not progress.has_begun:
            progress.refuse("it is not greedy, sampled or beam search of this very module")
            if not progress.calls:
                self.plain_calls.count(progress.reason)
        if self._kept.slots.misses > _MOST_MISSES:
            remedy = "give `buckets`, or a larger `max_bytes`"
            self.plain_calls.warn_once(f"generate keeps making new caches, which need new graphs; {remedy}")
        return result

    def clear(self) -> None:
        """Drop every graph, and the caches that no request is using."""
        super().clear()
        self._kept.slots.clear()
        self._kept.verdicts.clear()

    def stats(self) -> rt.GraphedStats:
        """Return the counts of its calls and of `generate`'s steps. `nbytes` includes the idle caches."""
        stats = super().stats()
        return replace(stats, nbytes=stats.nbytes + self._kept.slots.nbytes())


def _plain(module: Any) -> Any:
    return _plain(module.graphed.__wrapped__) if hasattr(type(module), "graphed") else module


def _bypass(wrapper: Any, model: Any) -> str:
    """Say why `generate` would not run on a view of the model, or return ""."""
    if wrapper is not model and wrapper.active_peft_config.is_prompt_learning:
        return "peft's prompt learning prepares the model's inputs itself"
    return "the model's generate has been replaced" if "generate" in vars(model) else ""


class _Progress:
    """The progress of one `generate`, on a device that may have an `obstacle` to all replays.

    The call `has_begun` once it has reached a decoding method. Its eager `calls` are counted for the
    `reason`.
    """

    def __init__(self, account: EagerAccount, obstacle: str) -> None:
        self._account, self.obstacle, self.has_begun, self.calls = account, obstacle, False, 0
        self.reason = obstacle or "the model is called outside greedy, sampled or beam search"

    def refuse(self, reason: str) -> None:
        if not self.obstacle:
            self.reason = reason
            self._account.refuse(reason)


class _Encoder(View):
    __slots__ = ()
    _view_parts: Parts
    _view_whole: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._view_parts.encode(self._view_whole, self._view_model, args, kwargs)


class _Generating(View):
    """The view whose `generate` runs. transformers looks the decoding method up on its class."""

    __slots__ = ()
    _view_parts: Parts
    _view_progress: _Progress

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._view_progress.calls += 1
        self._view_parts.count(self._view_progress.reason)
        return self._view_model(*args, **kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        model = self._view_model
        encoder = model.get_encoder(*args, **kwargs)
        if self._view_progress.obstacle or not model.config.is_encoder_decoder or encoder is model:
            return encoder
        return view_of(encoder, _Encoder, parts=self._view_parts, whole=model)

    def _sample(self, input_ids: Any, *args: Any, **arguments: Any) -> Any:
        return _decode(self, "_sample", input_ids, *args, **arguments)

    def _beam_search(self, input_ids: Any, *args: Any, **arguments: Any) -> Any:
        return _decode(self, "_beam_search", input_ids, *args, **arguments)


def _decode(view: _Generating, name: str, input_ids: Any, *args: Any, **arguments: Any) -> Any:
    model, parts, progress = view._view_model, view._view_parts, view._view_progress
    method, given, progress.has_begun = getattr(type(model), name), dict(arguments), True
    names = "generation_config", "logits_processor", "stopping_criteria", "streamer", "synced_gpus"
    config, processors, criteria, streamer, is_sharded = (given.pop(each, None) for each in names)
    if progress.obstacle:
        reason = progress.obstacle
    elif args or method is not getattr(GenerationMixin, name):
        reason = "the model or the caller has a decoding loop of its own"
    elif is_sharded:
        reason = "the ranks of a sharded model must keep in step"
    else:
        request = DecodingRequest(model, input_ids, config, criteria, given)
        reason = request.obstacle()
    if reason:
        progress.refuse(reason)
        return method(view, input_ids, *args, **arguments)
    is_regular = not request.has_own_cache and request.is_regular()
    try:
        if is_regular and name == "_sample":
            return sample(parts, request, processors, criteria, streamer)
        return run_loop(parts, request, lambda on, new: method(on, input_ids, **arguments | new), is_regular)
    except PrefillFailed as failure:
        progress.reason = str(failure)
    result = method(view, input_ids, **arguments)  # If the request is at fault, this raises.
    progress.refuse(progress.reason)
    return result

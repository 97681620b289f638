"""transformers' `generate`, which prepares each request as ever, and hands over at its decoding method."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationMixin

import infinirt_core as rt
from infinirt_transformers import steps
from infinirt_transformers.buckets import Buckets, read_buckets
from infinirt_transformers.loops import run_loop
from infinirt_transformers.model import GraphedModel, unpacked
from infinirt_transformers.parts import Parts
from infinirt_transformers.request import Request
from infinirt_transformers.sampling import sample
from infinirt_transformers.selection import select
from infinirt_transformers.slots import Slot, Slots
from infinirt_transformers.views import View, replaced, view_of

_BUCKETS = Buckets(rows=(1, 2, 4, 8, 16, 24, 32, 48, 64), tokens=(16, 32, 48, 64, 96, 128, 192, 256, 384, 512))


class GraphedGenerator(GraphedModel):
    """The `Graphed` of a model that generates. It keeps the static caches of its requests."""

    methods = ("generate",)

    def __init__(self, function: Any, **options: Any) -> None:
        buckets = read_buckets(options, _BUCKETS)
        super().__init__(function, **options)
        self._kept = Parts(
            decode=self.add_part(steps.decode, static=("model", "slot")),
            forward=self.add_part(steps.forward, static=("model", "cache")),
            prefill=self.add_part(steps.prefill, static=("model", "slot")),
            encode=self.add_part(steps.encode, static=("model", "encoder")),
            select=self.add_part(select),
            reorder=self.add_part(Slot.reorder),
            count=self.plain_calls.count,
            slots=Slots(options.get("max_bytes")),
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
        wrapper: Any = self.__wrapped__
        model = wrapper if isinstance(wrapper, GenerationMixin) else wrapper.get_base_model()
        progress = _Progress(self, self.obstacle_on(model.device))
        if model is not wrapper and wrapper.active_peft_config.is_prompt_learning:
            progress.refuse("peft's prompt learning prepares the model's inputs itself")
        elif "generate" in vars(model):
            progress.refuse("the model has a generate of its own")
        if progress.obstacle and (model is not wrapper or "generate" in vars(model)):
            self.plain_calls.count(progress.obstacle)
            return wrapper.generate(*args, **kwargs)
        view = view_of(model, _Generating, parts=self._kept, progress=progress)
        try:
            result = replaced(wrapper, model, view).generate(*args, **kwargs)
        except torch.OutOfMemoryError:
            self._kept.slots.clear()  # The next try may fit.
            raise
        if not progress.has_begun:
            self.plain_calls.count(progress.refuse("the model generates through a submodule; graph that"))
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


class _Progress:
    """One call of `generate`. With an `obstacle`, none of it is replayed."""

    def __init__(self, graphed: GraphedModel, obstacle: str) -> None:
        self._graphed, self.obstacle, self.has_begun = graphed, obstacle, False
        # Why the model's plain calls are such, while they are a loop's.
        self.reason = ""

    def refuse(self, reason: str) -> str:
        self.obstacle = self.obstacle or reason
        return self.obstacle


class _Encoder(View):
    __slots__ = ()
    _view_parts: Parts
    _view_whole: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._view_parts.encode(self._view_whole, self._view_model, args, kwargs)


class _Generating(View):
    """transformers looks a decoding method up on the class of the model whose `generate` runs."""

    __slots__ = ()
    _view_parts: Parts
    _view_progress: _Progress

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        progress = self._view_progress
        progress.has_begun = True
        reason = progress.obstacle or progress.reason or "it is called outside greedy, sampled or beam search"
        self._view_parts.count(reason)
        return self._view_model(*args, **kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        model = self._view_model
        encoder = model.get_encoder(*args, **kwargs)
        if self._view_progress.obstacle or not model.config.is_encoder_decoder or encoder is model:
            return encoder
        return view_of(encoder, _Encoder, parts=self._view_parts, whole=model)

    def _sample(self, input_ids: Any, **arguments: Any) -> Any:
        return _decode(self, "_sample", input_ids, **arguments)

    def _beam_search(self, input_ids: Any, **arguments: Any) -> Any:
        return _decode(self, "_beam_search", input_ids, **arguments)


def _decode(view: _Generating, name: str, input_ids: Any, **arguments: Any) -> Any:
    model, parts, progress = view._view_model, view._view_parts, view._view_progress
    method, given, progress.has_begun = getattr(type(model), name), dict(arguments), True
    config, processors = given.pop("generation_config"), given.pop("logits_processor")
    criteria, streamer = given.pop("stopping_criteria"), given.pop("streamer", None)
    reason = progress.obstacle
    if not reason and (given.pop("synced_gpus", False) or method is not getattr(GenerationMixin, name)):
        reason = "the ranks of a sharded model keep in step, or the model has a loop of its own"
    if not reason:
        request = Request(model, input_ids, config, criteria, given)
        reason = request.obstacle()
    if reason:
        progress.reason = reason
        return method(view, input_ids, **arguments)
    is_regular = not request.has_own_cache and request.is_regular()
    if is_regular and name == "_sample":
        return sample(parts, request, processors, criteria, streamer)
    return run_loop(parts, request, lambda on, given: method(on, input_ids, **arguments | given), is_regular)

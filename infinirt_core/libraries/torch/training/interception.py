"""Shows a watch what bypasses the dispatcher: backward passes, optimisers' steps and generators' states."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from infinirt_core import eager
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.arrays import watches
from infinirt_core.libraries.torch.training import optimizers
from infinirt_core.plugin.callbacks import call_back, pass_on
from infinirt_core.plugin.patching import replacing


class Interceptor:
    """A watch's `training`, which changes only where things run. `eager_steps` is by each stepper's id."""

    def __init__(self, eager_steps: dict[int, bool]) -> None:
        self.eager_steps, self.depth = eager_steps, 0

    def backward(
        self, watch: Any, run: Callable[[], Any], roots: Any, keeps_graph: bool, accumulates: bool
    ) -> Any:
        return self.run_engine(run)

    def run_engine(self, run: Callable[[], Any]) -> Any:
        """Run a backward pass on this thread, which has the observation, the pool and the allocator's log."""
        self.depth += 1
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return call_back(run)
        finally:
            self.depth -= 1

    def note_lent(self, storage: Any) -> None:
        """Note that our own work was given a storage."""

    def is_eager(self, watch: Any, owner: object) -> bool:
        if id(owner) not in self.eager_steps:
            self.eager_steps[id(owner)] = optimizers.steps_on_host(owner, watch.device)
        return self.eager_steps[id(owner)]

    def get_state(self, watch: Any, get: Callable[[], Any]) -> Any:
        return _unwatched(get)

    def set_state(self, watch: Any, put: Callable[[Any], None], state: Any) -> None:
        _unwatched(partial(put, state))


def _unwatched(run: Callable[[], Any]) -> Any:
    with compat.without_modes():
        return run()


@contextmanager
def intercepting(watch: Any, training: Interceptor | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(replacing(torch.autograd, compat.RUN_BACKWARD, _shown_backward))
        for owner, name in optimizers.entry_points():
            stack.enter_context(replacing(owner, name, _shown_step))
        stack.enter_context(replacing(torch.optim.Optimizer, compat.CAPTURE_CHECK, _hiding_capture))
        for module in (torch, accelerator().module):
            stack.enter_context(replacing(module, "get_rng_state", _shown_getter))
            stack.enter_context(replacing(module, "set_rng_state", _shown_setter))
        watch.training = training
        try:
            yield
        finally:
            watch.training = None


def _innermost_watch() -> Any:
    """Return this thread's watch, or None if there is none or another mode is above it."""
    count = compat.mode_count()
    is_innermost = count and watches.active and compat.mode_at(count - 1) is watches.active[-1]
    return watches.active[-1] if is_innermost else None


def training_watch() -> Any:
    watch = _innermost_watch()
    return watch if watch is not None and watch.is_watching and watch.training is not None else None


def replacement_for(call: Any, original: Any) -> Any:
    """Hide a replacement from Dynamo. Observations take one named `call` to read none of its arguments."""
    compat.hide_from_compiler(call.__code__)
    compat.trace_instead(call, original)
    return call


def _shown_backward(original: Any) -> Any:
    def call(roots: Any, gradients: Any, keeps_graph: bool, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, roots, gradients, keeps_graph, *args, **kwargs)
        watches.backward_passes += 1
        if (watch := training_watch()) is None:
            return outside_watch(run)
        return watch.training.backward(watch, run, roots, keeps_graph, kwargs["accumulate_grad"])

    return replacement_for(call, original)


def outside_watch(run: Callable[[], Any]) -> Any:
    """Return `run()` with the watch set aside, since some derivatives round otherwise under any mode."""
    if (watch := _innermost_watch()) is None:
        return pass_on(run)
    compat.pop_mode(None)
    try:
        return run()
    finally:
        compat.push_mode(watch)


def run_own_backward(roots: Any, gradients: Any, makes_graph: bool, leaves: Any) -> Any:
    """Return the leaves' gradients. The graph is a capture's, which stays, and needs no check."""
    engine = partial(compat.run_backward, roots, gradients, True, makes_graph, leaves, True)
    run, watch = partial(engine, accumulate_grad=False), training_watch()
    return (watch.training if watch else Interceptor({})).run_engine(run)


@cache
def _marked(original: Any) -> Any:
    """Mark a step as eager, once, since a capture knows its warm-up's eager functions by their identity."""

    def step(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    step.__name__ = step.__qualname__ = getattr(original, "__qualname__", "step")
    return eager(step)


def _shown_step(original: Any) -> Any:
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (watch := training_watch()) is not None and watch.training.is_eager(watch, owner):
            return _marked(original)(owner, *args, **kwargs)
        return pass_on(original, owner, *args, **kwargs)

    return replacement_for(call, original)


def _hiding_capture(original: Any) -> Any:
    """Skip an optimiser's check, which would refuse a fused one that is not also marked as capturable."""

    def call(optimizer: Any) -> None:
        if training_watch() is None:
            pass_on(original, optimizer)

    return replacement_for(call, original)


def _shown_getter(original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        get, watch = partial(original, *args, **kwargs), training_watch()
        return pass_on(get) if watch is None else watch.training.get_state(watch, get)

    return replacement_for(call, original)


def _shown_setter(original: Any) -> Any:
    def call(new_state: Any, *args: Any, **kwargs: Any) -> None:
        def put(state: Any) -> None:
            original(state, *args, **kwargs)

        if (watch := training_watch()) is None:
            return pass_on(original, new_state, *args, **kwargs)  # type: ignore[no-any-return]
        return watch.training.set_state(watch, put, new_state)  # type: ignore[no-any-return]

    return replacement_for(call, original)

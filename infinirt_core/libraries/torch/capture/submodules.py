"""Graphs the largest modules that a call uses, where the call as a whole is not replayed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.kernels import showing_launches
from infinirt_core.libraries.torch.capture.operation import TorchOp
from infinirt_core.libraries.torch.capture.watch import Watch, fit_for_capture
from infinirt_core.libraries.torch.training.interception import intercepting

# With fewer operations in a call, a replay saves less than its lookup and its copies cost.
_FEWEST_OPERATIONS = 10


@dataclass
class _ModuleUse:
    """What a module and its submodules did in a call. `callers` has the ids of the modules it ran within."""

    module: Any
    calls: int = 0
    operations: int = 0
    has_obstacle: bool = False
    callers: set[int] = field(default_factory=set)


class _Survey(Watch):
    follows_host = True

    def __init__(self, device: Any, outermost: FrameType) -> None:
        super().__init__(device)
        self.uses: dict[int, _ModuleUse] = {}
        self._outermost = id(outermost)
        self.open: dict[FrameType, _ModuleUse] = {}

    def _running(self) -> Collection[_ModuleUse]:
        frames, frame = [], sys._getframe()
        while frame.f_back is not None and id(frame) != self._outermost:
            if frame.f_code is compat.MODULE_CALL:
                frames.append(frame)
            frame = frame.f_back
        before, self.open = self.open, {}
        for frame in reversed(frames):
            if (use := before.get(frame)) is None:
                module = frame.f_locals["self"]
                use = self.uses.setdefault(id(module), _ModuleUse(module))
                use.calls += 1
                use.callers.update(id(each.module) for each in self.open.values())
            self.open[frame] = use
        return self.open.values()

    def perform(self, operation: TorchOp) -> Any:
        for use in self._running():
            use.operations += 1
        return operation.run()

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        for use in self._running():
            use.has_obstacle = True
        return run()

    def interrupt(self, operation: TorchOp, what: str) -> Any:
        """Allow a test of a value, which seldom changes its answer. Any other graph break is an obstacle."""
        result = operation.run()
        return result if type(result) is bool else self.decline(what, lambda: result)


class Submodules:
    """Calls a function with its modules graphed. Of each class, one is tried alone until it has replayed."""

    def __init__(self, device: Any, whole: Collection[object], graph: Callable[..., Any]) -> None:
        self._device, self._whole, self._graph = device, set(map(id, whole)), graph
        # Each graphed module; and where the first of a class has yet to replay, its `Graphed` and the rest.
        self._graphed: list[tuple[ref[Any], Any]] = []
        self._waiting: dict[type, tuple[Any, list[ref[Any]]]] = {}
        self._is_new = True

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_new:
            self._is_new = False
            return self._survey(partial(function, *args, **kwargs))
        for cls, (first, others) in list(self._waiting.items()):
            if first.stats().replays > 1 and self._waiting.pop(cls, None):
                self._graphed += [(each, self._graph(compat.module_call_of(cls))) for each in others]
        routed = []
        try:
            for reference, graphed in self._graphed:
                if (module := reference()) is not None:
                    router = partial(graphed, module)
                    if vars(module).setdefault(compat.CALL_OVERRIDE, router) is router:
                        routed.append((vars(module), router))
            return function(*args, **kwargs)
        finally:
            for attributes, router in routed:
                if attributes.get(compat.CALL_OVERRIDE) is router:
                    del attributes[compat.CALL_OVERRIDE]

    def _survey(self, call: Callable[[], Any]) -> Any:
        survey = _Survey(self._device, sys._getframe())
        try:
            with fit_for_capture(), showing_launches(), survey.watching(), intercepting(survey, None):
                result = call()
        finally:
            survey.open.clear()  # Its frames form a cycle, which would keep the model until a collection.
        pays = {
            key: use
            for key, use in survey.uses.items()
            if use.operations >= _FEWEST_OPERATIONS * use.calls
            and not (use.has_obstacle or key in self._whole)
        }
        by_class: dict[type, list[ref[Any]]] = {}
        for use in pays.values():
            if use.callers.isdisjoint(pays):
                by_class.setdefault(type(use.module), []).append(ref(use.module))
        for cls, (first, *others) in by_class.items():
            self._graphed.append((first, graphed := self._graph(compat.module_call_of(cls))))
            if others:
                self._waiting[cls] = graphed, others
        return result

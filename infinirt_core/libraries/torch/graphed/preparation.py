"""Captures every bucket of a function of PyTorch's from one example.

Libraries compile, tune and fill their caches at the first call with each shape, which no capture allows. So
each capture follows a dry run. Work that no watch sees cannot be undone, so a dry run's padded tensors hold
nothing but padding, until a capture has shown that there is no such work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from infinirt_core._graph.record.watchers import UncapturedWork
from infinirt_core._graphed.buckets import Fit
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.cuts import Cuts, Outline
from infinirt_core._graphed.entry import Variant
from infinirt_core._graphed.following import State
from infinirt_core._graphed.pauses import CHANGES_STATE
from infinirt_core._graphed.preparation import Checkpoint, cannot_prepare, prepare_each
from infinirt_core._graphed.trace import changed_nothing
from infinirt_core.libraries.torch.graphed.arguments import Arguments, Uncapturable
from infinirt_core.libraries.torch.graphed.dry_run import DryRun
from infinirt_core.libraries.torch.graphed.gpu import Gpu
from infinirt_core.libraries.torch.graphed.replay import Replay
from infinirt_core.libraries.torch.graphed.results import take_apart
from infinirt_core.libraries.torch.graphed.runs import Runs, shared_ids
from infinirt_core.libraries.torch.graphed.stand_ins import StandIns, leading
from infinirt_core.libraries.torch.tensors import Tensor
from infinirt_core.libraries.torch.watch.rehearsal import Script
from infinirt_core.plugin.errors import ArgumentError

# Libraries choose other kernels for other shapes, whose rounding stays well below these relative errors.
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.2


class Preparation:
    """`matching` gives the variants that the cache has for a call, and `keep` adds one."""

    def __init__(
        self,
        runs: Runs,
        gpu: Gpu,
        example: Arguments,
        state: State,
        matching: Callable[[Arguments], Iterable[Variant]],
        keep: Callable[[Arguments, Replay, State], Variant],
    ) -> None:
        self._runs, self._gpu, self._example, self._state = runs, gpu, example, state
        self._matching, self._keep = matching, keep
        self._largest: StandIns | None = None

    def run(self, cache: GraphCache) -> None:
        call, place = self._example.call, self._gpu.place
        is_unchanged = partial(changed_nothing, self._runs.options, call, self._state)
        try:
            with Checkpoint(self._state, call).restored_on_error(is_unchanged):
                prepare_each(
                    self._runs.options.function, self._example.fit, cache, partial(self._prepare, cache)
                )
        finally:
            torch.get_device_module(place).synchronize(place)  # The next call may come on another stream.

    def _prepare(self, cache: GraphCache, fit: Fit) -> list[Variant]:
        try:
            arguments, stand_ins = self._blank(fit)
            variants = list(self._matching(arguments))
            if any(each.entry.asks_questions for each in variants):  # They may lack the answers that we want.
                while variants:
                    cache.remove(variants.pop())
            variants = variants or self._capture(arguments, stand_ins)
            for short in fit.shortest():
                self._learn_cut([each.entry.cuts for each in variants if each.entry], short)
            example = self._example.fit
            is_padded = fit.is_largest and not example.obstacle and example.lengths != fit.lengths
            if is_padded and not any(each.entry is None or each.entry.is_blind for each in variants):
                self._learn_cut([each.entry.cuts for each in variants], example)
                self._check_padding(fit)
        except (Uncapturable, UncapturedWork) as obstacle:
            self._state.take_back_tensors()
            raise cannot_prepare(self._runs.options.function, fit, str(obstacle)) from obstacle.__cause__
        return variants

    def _blank(self, fit: Fit) -> tuple[Arguments, StandIns]:
        """A call with tensors of just these lengths, which are all padding."""
        arguments, stand_ins = self._call_at(fit, self._largest)
        if not self._runs.options.reuse_outputs:  # Such a result may be a view of a stand-in.
            self._largest = self._largest or stand_ins
        stand_ins.fill_like(self._example, is_all_padding=True)
        return arguments, stand_ins

    def _call_at(self, fit: Fit, memory: StandIns | None) -> tuple[Arguments, StandIns]:
        example = self._example
        stand_ins = StandIns(example, self._gpu.copy, example.by_place(fit.shapes), memory)
        call = example.call.with_args(tuple(example.values_with(stand_ins.tensors)))
        return Arguments(call, self._runs.options), stand_ins

    def _capture(self, arguments: Arguments, stand_ins: StandIns) -> list[Variant]:
        """A function that asks whether there is padding gets a second graph, for a call that has none."""
        script = self._dry_run(arguments)[0]
        replays = [self._record(arguments, stand_ins, script, True)]
        if replays[0].asks_questions:
            stand_ins.fill_like(self._example, is_all_padding=False)
            if not replays[0].has_same_answers():
                script = script if replays[0].is_blind else self._dry_run(arguments)[0]
                replays.append(self._record(arguments, stand_ins, script, False))
        return [self._keep(arguments, each, self._state) for each in reversed(replays)]

    def _record(
        self, arguments: Arguments, stand_ins: StandIns, script: Script, is_all_padding: bool
    ) -> Replay:
        runs = self._runs
        stand_ins.fill_like(self._example, is_all_padding)  # The dry run may have written them.
        replay = runs.capture(
            self._gpu, arguments, stand_ins, self._state, script, Cuts(arguments.fit, runs.options.whole)
        )
        if not changed_nothing(runs.options, arguments.call, self._state) or self._state.logged_tensors():
            raise Uncapturable(CHANGES_STATE)
        return replay

    def _learn_cut(self, all_cuts: list[Cuts], short: Fit) -> None:
        if unsure := [cuts for cuts in all_cuts if cuts.shapes_for(short.lengths) is None]:
            outline = self._dry_run(self._blank(short)[0])[1]
            for cuts in unsure:
                cuts.learn(short.lengths, outline)
                cuts.check()

    def _check_padding(self, largest: Fit) -> None:
        """Raise if padding the example changes a result by more than other kernels' rounding could."""
        example, outputs = self._example, []
        for fit, memory in ((example.fit, None), (largest, self._largest)):
            arguments, stand_ins = self._call_at(fit, memory)
            stand_ins.fill(example)
            script, _, result = self._dry_run(arguments)
            if script.draws:
                return
            outputs.append(take_apart(result, shared_ids(arguments, self._state))[1])
        for place, (plain, padded) in enumerate(zip(*outputs, strict=True)):
            if place in self._runs.options.whole or not plain.is_floating_point():
                continue
            error = _relative_error(leading(padded, plain.shape), plain)
            if error > (_HALF_TOLERANCE if self._is_half_precision(plain) else _TOLERANCE):
                raise ArgumentError(
                    f"padding the example from {example.fit} to {largest} changes output {place} by "
                    f"{error:.0%}. Pad a mask too, choose a `pad` that does no harm, and index by the real "
                    "lengths and not from the end"
                )

    def _is_half_precision(self, result: Tensor) -> bool:
        tensors = [result, *self._example.tensors, *filter(torch.is_tensor, self._state.foreign_arrays)]
        is_autocast = torch.is_autocast_enabled(self._gpu.place.type)
        return is_autocast or any(each.is_floating_point() and each.element_size() < 4 for each in tensors)

    def _dry_run(self, arguments: Arguments) -> tuple[Script, Outline, Any]:
        run = DryRun(self._gpu.place, arguments.tensors, self._state.foreign_arrays)
        result, outcome = self._runs.rehearse(run, arguments, self._state)
        if isinstance(outcome, str):
            raise Uncapturable(outcome)
        return run.script, outcome, result


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the whole tensor, where it is expected to be finite."""
    found, expected = (each.float().where(expected.float().isfinite(), 0) for each in (found, expected))
    error = (found - expected).nan_to_num(torch.inf).norm() / torch.maximum(
        found.nan_to_num().norm(), expected.norm()
    )
    return float(error.nan_to_num(0))

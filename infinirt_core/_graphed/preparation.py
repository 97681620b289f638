"""`Graphed.prepare`: captures every bucket from one example, and leaves the function's state as it was.

Libraries compile, tune and fill their caches at the first call with each shape, which no capture allows. So
each of their captures follows a dry run. Work that no library sees cannot be undone, so a dry run's padded
tensors hold nothing but padding, until a capture has shown that there is no such work.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from math import prod
from time import monotonic
from typing import Any

import numpy as np

from infinirt_core._engine.host_call import name_of
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import tensors_in
from infinirt_core._graphed.arrays import span_of
from infinirt_core._graphed.attempt import CHANGES_STATE, Attempt, OtherRoute, settled
from infinirt_core._graphed.buckets.fit import Fit
from infinirt_core._graphed.buckets.shapes import ResultShapes
from infinirt_core._graphed.engine import KEEPS_TENSOR, LEAST_MARGIN, SETS_UP, Engine
from infinirt_core._graphed.inputs import StaticInputs, leading
from infinirt_core._graphed.own_capture import OwnCaptured
from infinirt_core._graphed.replay import CachedGraph, Entry
from infinirt_core._graphed.state.observe import CollectorPaused, Mode
from infinirt_core.plugin.arrays import GraphDevice, WarmUp
from infinirt_core.plugin.errors import (
    ArgumentError,
    CaptureError,
    Error,
    ResourceLimitError,
    StateError,
    Uncapturable,
)

_SECONDS_BETWEEN_LINES = 0.1
# Libraries choose other kernels for other shapes, whose rounding stays well below these relative errors.
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.2


def prepare(engine: Engine, example: Call) -> None:
    """The caller holds the engine's lock. Where no call is ever captured, as on the CPU, it does nothing."""
    try:
        while not _prepare_once(engine, example):
            pass
    except Uncapturable as obstacle:
        raise _cannot_prepare(engine, None, obstacle) from obstacle.__cause__


def _prepare_once(engine: Engine, example: Call) -> bool:
    """False if it has learnt how the example's objects are used, or with what the function computes."""
    if not engine.admit(example):
        raise Uncapturable("it is called in a capture or a trace")
    if engine.learn_strides(example):
        return False
    try:
        device = example.family.device_for(example)
    except Uncapturable:
        return True
    to_undo: list[Attempt] = []
    engine.budget.is_prepared, engine.misses, engine.skips = True, 0, 0
    try:
        with engine.tally.timing():
            if example.leaves.on_trial and example.family.library:
                inputs = StaticInputs(example, device, example.fit.shapes, {}, None)
                inputs.fill_like(example, is_all_padding=True)
                attempt = engine.dry_run(example, device, inputs)
                attempt.observation.undo()
                engine.end_trials(example, attempt.findings, bool(attempt.change))
                return False
            _Preparation(engine, example, device, to_undo).run()
    except OtherRoute:
        return False
    finally:
        while to_undo:
            to_undo.pop().observation.undo()
        device.synchronize()  # The next call may come on another stream.
    return True


def _cannot_prepare(engine: Engine, fit: Fit | None, obstacle: Uncapturable) -> BaseException:
    if isinstance(obstacle.__cause__, Error) and not isinstance(obstacle.__cause__, CaptureError):
        return obstacle.__cause__
    reason, bucket = str(obstacle), f" for {fit}" if fit is not None and fit.bucket else ""
    if CHANGES_STATE in reason or reason == KEEPS_TENSOR:
        reason += ". If it does so only at its first call, make that call before `prepare`"
    return StateError(f"{name_of(engine.function)} cannot be prepared{bucket}: {reason}")


class _Preparation:
    """The buckets share the largest one's memory."""

    def __init__(self, engine: Engine, example: Call, device: GraphDevice, to_undo: list[Attempt]) -> None:
        self._engine, self._example, self._device, self._to_undo = engine, example, device, to_undo
        self._runs = example.family.library is not None
        self._largest: Entry | None = None

    def run(self) -> None:
        cache, name, example = self._engine.cache, name_of(self._engine.function), self._example.fit
        if (count := prod(map(len, example.dimensions.sizes))) > cache.limit:
            raise ResourceLimitError(
                f"{name} has {count} buckets, and keeps {cache.limit} graphs; raise max_graphs"
            )
        variants = []
        # A library's dry runs may leave large tensors in cycles, so there the collector runs between buckets.
        with _progress(name, count) as show, nullcontext() if self._runs else CollectorPaused():
            for number, self._fit in enumerate(example.every_bucket()):
                show(number, self._fit)
                try:
                    with CollectorPaused():
                        variants += self._prepare(self._fit)
                except Uncapturable as obstacle:
                    error = _cannot_prepare(self._engine, self._fit, obstacle)
                    raise error from None if error is obstacle.__cause__ else obstacle.__cause__
                if cache.evictions and any(each.entry is None for each in variants):
                    raise ResourceLimitError(
                        f"{name} has {count} buckets, and max_bytes, max_graphs or the device's limit leaves "
                        f"room for only {len(cache)} graphs"
                    )

    def _prepare(self, fit: Fit) -> list[CachedGraph]:
        engine, example = self._engine, self._example.fit
        call, inputs = self._call_at(fit, self._largest)
        variants: list[CachedGraph] = engine.matching(engine.cache.variants, call)
        if any(each.entry.has_data_guards for each in variants):  # They may lack the answers that we want.
            while variants:
                engine.cache.remove(variants.pop())
        variants = variants or self._capture(call, inputs)
        entries = [each.entry for each in variants if each.entry]
        for self._fit in fit.shortest():
            self._learn_shapes(entries, call, self._fit)
        self._fit = fit
        is_padded = fit.is_largest and not example.obstacle and example.lengths != fit.lengths
        if (
            self._runs
            and is_padded
            and entries
            and not any(each.captured.has_unseen_work for each in entries)
        ):
            self._learn_shapes(entries, call, example)
            self._check_padding(fit)
        return variants

    def _call_at(self, fit: Fit, larger: Entry | None) -> tuple[Call, StaticInputs]:
        """A call with tensors of just these lengths. If it is to run, they are all padding."""
        engine, example = self._engine, self._example
        shared = None if larger is None else larger.inputs
        inputs = StaticInputs(example, self._device, fit.shapes, engine.margins, shared)
        engine.admit(call := example.with_args(example.args_with(inputs.arrays(), has_params=False)))
        if self._runs:
            inputs.fill_like(example, is_all_padding=True)
        return call, inputs

    def _capture(self, call: Call, inputs: StaticInputs) -> list[CachedGraph]:
        """A function that asks whether there is padding gets a second graph, for a call that has none."""
        engine = self._engine
        warm_up = self._dry_run(call, inputs).findings if self._runs else None
        made = [self._record(call, inputs, warm_up, True)]
        first = made[0][0]
        if narrow := [place for place in first.overrun if place not in inputs.margins]:
            engine.widen_margins(dict.fromkeys(narrow, LEAST_MARGIN))  # A later call may pass views.
            self._largest = None
            return self._capture(*self._call_at(call.fit, None))
        if first.has_data_guards:
            inputs.fill_like(self._example, is_all_padding=False)
            is_same_path, real = first.captured.data_guards_hold(), warm_up
            if (
                warm_up is not None
                and not first.captured.has_unseen_work
                and (warm_up.answers or not is_same_path)
            ):
                real = self._dry_run(call, inputs).findings
                is_same_path &= real.answers == warm_up.answers
            if not is_same_path:
                made.append(self._record(call, inputs, real, False))
        # A reused result must outlast other buckets' calls, and an eager segment may make such a call.
        is_private = engine.options.reuse_outputs or (not self._runs and first.captured.has_functions)
        if call.fit.is_largest and not is_private:
            self._largest = first
        return [engine.keep(call, *each) for each in reversed(made)]

    def _dry_run(self, call: Call, inputs: StaticInputs) -> Attempt:
        attempt = settled(partial(self._engine.dry_run, call, self._device, inputs), self._to_undo)
        if call.family.library.settings() != call.context:  # PyTorch's first attention orders its kernels.
            raise OtherRoute
        return attempt

    def _record(self, call: Call, inputs: StaticInputs, warm_up: WarmUp | None, is_all_padding: bool) -> Any:
        """Return an entry and its guard."""
        engine = self._engine
        engine.make_room(call, self._device)
        if self._runs:
            inputs.fill_like(self._example, is_all_padding)  # The dry run may have written them.
        attempt = settled(
            partial(engine.record, call, self._device, inputs, warm_up, Mode.AHEAD), self._to_undo
        )
        if attempt.observation.has_set_up or attempt.survivors()[0]:
            attempt.observation.undo()
            raise Uncapturable(SETS_UP if attempt.observation.has_set_up else KEEPS_TENSOR)
        shapes = ResultShapes(call.fit, engine.options.whole)
        shapes.learn(call.fit.bucket, attempt.results.outline)
        shapes.check()
        if isinstance(attempt.captured, OwnCaptured) and self._largest is not None:
            sides = attempt.results, self._largest.results
            attempt.captured.move_results(
                *[dict.fromkeys(each.view._allocation for each in side.temporaries()) for side in sides]
            )
        entry = engine.instantiate(attempt, call, shapes)
        if (guard := attempt.seal(call, entry)) is None:
            raise Uncapturable(CHANGES_STATE)
        return entry, guard

    def _learn_shapes(self, entries: list[Entry], call: Call, short: Fit) -> None:
        unsure = [each for each in entries if each.shapes.shapes_for(short.lengths) is None]
        if unsure and self._runs:
            shorter, inputs = self._call_at(short, self._largest)
            outline = self._dry_run(shorter, inputs).outline()
        for entry in unsure:
            if self._runs:
                entry.shapes.learn(short.lengths, outline)
            else:
                self._engine.probe(entry, call, short, Mode.AHEAD)
            entry.shapes.check()

    def _check_padding(self, largest: Fit) -> None:
        """Raise if padding the example changes a result by more than other kernels' rounding could."""
        example, family, outputs = self._example, self._example.family, []
        for fit, larger in ((example.fit, None), (largest, self._largest)):
            call, inputs = self._call_at(fit, larger)
            inputs.fill_from(example)
            attempt = self._dry_run(call, inputs)
            result, warm_up = attempt.result, attempt.findings
            if warm_up.draws:
                return
            arrays = {id(each): each for each in tensors_in(result, attempt.observation.knows)}
            outputs.append(list(arrays.values()))
        tolerance = _HALF_TOLERANCE if warm_up.has_half_precision else _TOLERANCE
        for place, (plain, padded) in enumerate(zip(*outputs, strict=True)):
            if place in self._engine.options.whole or not self._device.holds(plain):
                continue
            expected = family.view(plain, None)
            error = _relative_error(
                self._read(leading(family.view(padded, None), expected.shape)), self._read(expected)
            )
            if error > tolerance:
                raise ArgumentError(
                    f"padding the example from {example.fit} to {largest} changes output {place} by "
                    f"{error:.0%}. Pad a mask too, choose a `pad` that does no harm, and index by the real "
                    "lengths and not from the end"
                )

    def _read(self, view: Any) -> Any:
        """The values of a view of a library's memory."""
        copy = self._device.device.empty(view.shape, view.dtype)
        pairs = ([span_of(copy), view] if view.is_contiguous else [copy, view]) if view.nbytes else []
        self._device.on_current_stream(
            lambda stream: (self._example.family.copy(stream, pairs), stream.synchronize())
        )
        return copy.numpy()


def _relative_error(found: Any, expected: Any) -> float:
    """Of the whole tensor, where it is expected to be finite. For integers, it is the share that differ."""
    if expected.dtype.kind in "biu":
        return float((found != expected).mean()) if expected.size else 0.0
    found, expected = (
        each.astype(np.complex64 if each.dtype.kind == "c" else np.float32) for each in (found, expected)
    )
    found, expected = found[np.isfinite(expected)], expected[np.isfinite(expected)]
    if not np.isfinite(found).all():
        return 1.0
    with np.errstate(all="ignore"):
        error = np.linalg.norm(found - expected) / max(np.linalg.norm(found), np.linalg.norm(expected))
    return float(np.nan_to_num(error))


@contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[int, Fit], None]]:
    """One line that is written over, on a terminal only."""
    terminal, start = sys.stderr, monotonic()
    if terminal is None or not terminal.isatty():
        yield lambda done, fit: None
        return
    name, due = "".join(filter(str.isprintable, name)), start

    def write(text: str, end: str = "") -> None:
        print(f"\r{text}\x1b[K", end=end, file=terminal, flush=True)

    def show(done: int, fit: Fit) -> None:
        nonlocal due
        if monotonic() >= due:
            due = monotonic() + _SECONDS_BETWEEN_LINES
            write(f"preparing {name}: {done + 1}/{total} {fit}")

    try:
        yield show
    except BaseException:
        write("")
        raise
    write(f"prepared {name}: {total}/{total} in {monotonic() - start:.2f} s", "\n")

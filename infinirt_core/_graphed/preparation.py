"""What `Graphed.prepare` does for any kind of function: visits the buckets, and undoes a change of state."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from time import monotonic
from types import FunctionType, ModuleType
from typing import Any

from infinirt_core._engine.host_call import name_of
from infinirt_core._graphed.buckets import Fit
from infinirt_core._graphed.cache import GraphCache
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.classes import attributes, is_library_module
from infinirt_core._graphed.entry import Variant
from infinirt_core._graphed.following import State
from infinirt_core._graphed.names import names_in
from infinirt_core._graphed.pauses import CHANGES_STATE
from infinirt_core.plugin.errors import ResourceLimitError, StateError

_SECONDS_BETWEEN_LINES = 0.1


def prepare_each(
    function: object, example: Fit, cache: GraphCache, prepare: Callable[[Fit], list[Variant]]
) -> None:
    """`prepare` gives the variants that serve a bucket, capturing those that the cache lacks."""
    if (count := prod(map(len, example.dimensions.sizes))) > cache.limit:
        raise ResourceLimitError(
            f"{name_of(function)} has {count} buckets, and keeps {cache.limit} graphs; raise max_graphs"
        )
    fits, variants = example.every_bucket(), []
    with _progress(name_of(function), len(fits)) as show:
        for number, fit in enumerate(fits):
            show(number, fit)
            variants += prepare(fit)
            if cache.evictions and any(each.entry is None for each in variants):
                raise ResourceLimitError(
                    f"{name_of(function)} has {len(fits)} buckets, and max_bytes, max_graphs or the device's "
                    f"limit leaves room for only {len(cache)} graphs"
                )


def cannot_prepare(function: object, fit: Fit | None, reason: str) -> StateError:
    if reason == CHANGES_STATE:
        reason += ". If it does so only at its first call, make that call before `prepare`"
    bucket = f" for {fit}" if fit is not None and fit.bucket else ""
    return StateError(f"{name_of(function)} cannot be prepared{bucket}: {reason}")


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


class Checkpoint:
    """Shallow copies of the containers, objects, variables and host arrays that a function can reach."""

    def __init__(self, state: State, call: Call) -> None:
        self._steps: list[Callable[[], object]] = []
        arguments = [each for _, each in (call.leaves.containers or {}).values()]
        for value in (*arguments, *state.containers()):
            self._save(value)
        for array in state.host_arrays:
            self._steps.append(partial(_restore_array, array, _numpy_view(array).copy()))

    def restore(self) -> None:
        for step in self._steps:
            step()

    @contextmanager
    def restored_on_error(self, is_unchanged: Callable[[], bool]) -> Iterator[None]:
        """What the function stored would hold the example's values, or none, since its work has not run."""
        try:
            yield
        except BaseException:
            if not is_unchanged():
                self.restore()
            raise

    def _save(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            if not is_library_module(value.__globals__.get("__name__")):
                names = names_in(value.__code__).globals
                saved = {name: value.__globals__[name] for name in names & value.__globals__.keys()}
                self._steps.append(partial(_restore_globals, value.__globals__, names, saved))
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    self._steps.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        if isinstance(value, (dict, list, set, deque)):
            self._steps.append(
                partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            )
        if isinstance(value, (type, ModuleType)):
            if not is_library_module(value.__module__ if isinstance(value, type) else value.__name__):
                self._steps.append(partial(_restore_attributes, value, dict(vars(value))))
        elif type(value) not in (dict, list):
            self._steps.append(partial(_restore_attributes, value, dict(attributes(value))))


def _numpy_view(host_array: Any) -> Any:
    import numpy as np

    return np.asarray(host_array)


def _restore_array(host_array: Any, saved: Any) -> None:
    view = _numpy_view(host_array)
    if view.flags.writeable and view.shape == saved.shape and view.tobytes() != saved.tobytes():
        view[...] = saved


def _restore_globals(table: dict[str, Any], names: set[str], saved: dict[str, Any]) -> None:
    for name in names - saved.keys():
        table.pop(name, None)
    table.update(saved)


def _refill(container: Any, saved: Any) -> None:
    sides = [[*each, *each.values()] if isinstance(each, dict) else each for each in (container, saved)]
    if list(map(id, sides[0])) != list(map(id, sides[1])):
        container.clear()
        if isinstance(container, dict):
            for key, item in saved.items():
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)


def _restore_attributes(value: Any, saved: dict[str, Any]) -> None:
    base: Any = type if isinstance(value, type) else object
    now = dict(vars(value) if isinstance(value, type) else attributes(value))
    for name in now.keys() - saved.keys():
        base.__delattr__(value, name)
    for name, item in saved.items():
        if name not in now or now[name] is not item:
            base.__setattr__(value, name, item)

# cython: annotation_typing=False, binding=True
"""Graph breaks: the steps of a graphed call that run at each replay, before its graph or between its parts.

A step's result must have the outline that the capture assumed. Its tensors are then copied to where the graph
reads them. Work on the host joins the last break before it, since it cannot depend on anything later.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.copies import CapturedStorage, EagerCopies, place_of
from infinirt_core.libraries.torch.capture.outlines import NoOutline, describe, made_from, outline_of
from infinirt_core.libraries.torch.storages import Storage, Tensor, span_of, start_of, tensor_count
from infinirt_core.plugin.errors import StateError


class BreakRecord(NamedTuple):
    """What a warm-up saw of a graph break. `drawn` is how far the device's generator had advanced by then."""

    kind: object
    shapes: list[Any]
    outline: Any
    drawn: int


@dataclass(eq=False)
class Mismatch(BaseException):
    """A step has raised an `error`, or has given another result, which `make_result(tensors)` rebuilds."""

    step: ReplayStep
    found: str
    make_result: Any = None
    error: Exception | None = None

    def result(self, tensors: Sequence[Tensor]) -> Any:
        if self.error is not None:
            raise self.error
        return self.make_result(tensors)


class ReplayStep:
    """A call that each replay repeats on the graph's tensors. Its results are copied into the graph."""

    # Whether it is a mismatch for the program to keep a tensor of the result, which could then change.
    needs_sole_result = False

    def __init__(
        self,
        what: str,
        call: Callable[[Sequence[Tensor]], Any],
        tensors: Sequence[Tensor],
        outline: Any,
        storages: Sequence[Storage],
        by_value: bool,
    ) -> None:
        self.what, self.outline, self._call, self._by_value = what, outline, call, by_value
        self._places = list(map(place_of, tensors))
        self._targets = [
            None
            if by_value and each.device.type == "cpu"
            else compat.storage_at(each.data_ptr(), each.device, each.nbytes())
            for each in storages
        ]
        self._given: list[Tensor] = []

    def finish(self, is_scratch: Callable[[int], bool]) -> None:
        """Complete the step after the capture. `is_scratch` tells the addresses that replays overwrite."""
        self._given = [layout.over(block.memory()) for block, layout in self._places]

    def run(self) -> None:
        self._run_on(self._given)

    def _run_on(self, given: Sequence[Tensor]) -> None:
        storages: list[Storage] = []
        try:
            result = self._call(given)
        except StateError:
            raise
        except Exception as error:
            raise Mismatch(self, f"raised {error!r:.80}", error=error) from None
        try:
            outline = outline_of(result, given, storages, self._by_value)
        except NoOutline:
            raise Mismatch(self, "gave another kind of tensor", lambda tensors, kept=result: kept) from None
        del result
        found = ""
        if outline != self.outline:
            found = f"gave {describe(outline)}, and {describe(self.outline)} before"
        if self.needs_sole_result and any(map(tensor_count, storages)):
            found = found or "returned a tensor that the program keeps"
        if found:
            raise Mismatch(self, found, lambda tensors: made_from(outline, tensors, storages))
        for target, storage in zip(self._targets, storages, strict=True):
            if target is not None:
                target.copy_(storage)


class EagerStep(ReplayStep):
    """A call of an eager function, which may keep its tensors, and so gets copies of the graph's.

    `state` has a getter for each tensor that the program has outside the call. `modes` and `gradients` are
    blocks that set PyTorch's modes and the leaves' gradients. `number` is the number of its graph break.
    """

    state: Sequence[Callable[[], Tensor] | None]
    copies: EagerCopies
    number: int
    modes: Callable[[], AbstractContextManager[object]] = nullcontext
    gradients: Callable[[], AbstractContextManager[object]] = nullcontext
    needs_sole_result = True

    def blocks(self) -> list[CapturedStorage]:
        return [block for (block, _), give in zip(self._places, self.state, strict=True) if give is None]

    def finish(self, is_scratch: Callable[[int], bool]) -> None:
        # For each tensor that `state` has no getter for, a getter for its storage.
        self._finders: list[Callable[[], Storage] | None] = []
        for (block, layout), give in zip(self._places, self.state, strict=True):
            if give is not None:
                self._finders.append(None)
            elif is_scratch(block.address) or not block.nbytes:
                tensor = layout.over(block.memory())
                span = slice(start_of(tensor), start_of(tensor) + span_of(tensor))
                self._finders.append(partial(self.copies.storage_for, block, span))
            else:
                self._finders.append(block.storage)

    def run(self) -> None:
        self.copies.catch_up(self.number)
        # A copy that was made under the function's inference mode could not be read back outside it.
        storages = [None if find is None else find() for find in self._finders]
        parts = zip(self._places, self.state, storages, strict=True)
        try:
            with self.gradients(), self.modes():
                # No variable may hold these tensors, or `copy_back` would take them to be kept.
                self._run_on(
                    [give() if give else layout.over(storage) for (_, layout), give, storage in parts]
                )
        finally:
            self.copies.copy_back()


@dataclass
class Stage:
    """A graph break and the host's work after it, or in a call's first stage, that work alone.

    `position` counts the operations up to the break. `written` has the addresses that those have written, and
    `has_effects` tells whether they may have done more.
    """

    steps: list[ReplayStep] = field(default_factory=list)
    position: int = 0
    written: frozenset[int] = frozenset()
    has_effects: bool = False
    drawn: int = 0


class Stages:
    """The stages of one graph, and the host's `generators` that they draw from.

    In a replay, `states` has those generators' states at the call's start, and at the end of each break so
    far.
    """

    def __init__(self) -> None:
        self.all, self.generators = [Stage()], []  # type: ignore[var-annotated]
        self.states: list[list[Tensor]] = []
        # The host's tensors that the steps use.
        self.kept: list[object] = []
        self.copies = EagerCopies()

    def run(self, number: int, stream: object = None) -> None:
        del self.states[number:]
        steps = self.all[number].steps
        try:
            if number:
                steps[0].run()
        finally:
            self.states.append([each.get_state() for each in self.generators])
        for step in steps[1:] if number else steps:
            step.run()

    def rewind(self, number: int) -> None:
        for generator, state in zip(self.generators, self.states[number], strict=True):
            generator.set_state(state)

# cython: annotation_typing=False, binding=True
"""Graph breaks: the steps of a graphed call that run at each replay, before its graph or between its parts.

A step's result must have the outline that the capture went on with. Its tensors are then copied to where the
graph reads them. Work on the host joins the last break before it, since it cannot depend on anything later.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.copies import Block, Copies, place_of
from infinirt_core.libraries.torch.capture.outlines import NoOutline, describe, made_from, outline_of
from infinirt_core.libraries.torch.storages import Storage, Tensor, span_of, start_of, tensor_count
from infinirt_core.plugin.errors import StateError


class Finding(NamedTuple):
    """A break as a warm-up met it. `drawn` is how far the device's generator had advanced by its end."""

    kind: object
    shapes: list[Any]
    outline: Any
    drawn: int


@dataclass(eq=False)
class Mismatch(BaseException):
    """A step has raised an `error`, or else `make_result` gives its real result, for other arguments."""

    step: Step
    found: str
    make_result: Any = None
    error: Exception | None = None

    def result(self, tensors: Sequence[Tensor]) -> Any:
        if self.error is not None:
            raise self.error
        return self.make_result(tensors)


class Step:
    """`call` takes the tensors that lie at `places`. The new storages of its result go to `targets`."""

    # Whether a result must not be one that the program still has, and so could change.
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
        """The capture is over. `is_scratch` tells the addresses that the next replay will overwrite."""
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
        found = (
            ""
            if outline == self.outline
            else f"gave {describe(outline)}, and {describe(self.outline)} before"
        )
        if self.needs_sole_result and any(map(tensor_count, storages)):
            found = found or "returned a tensor that the program keeps"
        if found:
            raise Mismatch(self, found, lambda tensors: made_from(outline, tensors, storages))
        for target, storage in zip(self._targets, storages, strict=True):
            if target is not None:
                target.copy_(storage)


class EagerStep(Step):
    """The program's own function, which may keep what it is given. So it gets copies of the graph's tensors.

    `state` has what gives each tensor that the program has outside the call. `modes` sets PyTorch's, and
    `gradients` the leaves'. `number` is that of its break.
    """

    state: Sequence[Callable[[], Tensor] | None]
    copies: Copies
    number: int
    modes: Callable[[], AbstractContextManager[object]] = nullcontext
    gradients: Callable[[], AbstractContextManager[object]] = nullcontext
    needs_sole_result = True

    def blocks(self) -> list[Block]:
        return [block for (block, _), give in zip(self._places, self.state, strict=True) if give is None]

    def finish(self, is_scratch: Callable[[int], bool]) -> None:
        # For each tensor that no `state` gives, what gives its storage.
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
                self._run_on(
                    [give() if give else layout.over(storage) for (_, layout), give, storage in parts]
                )
        finally:
            self.copies.copy_back()


@dataclass
class Stage:
    """A break and the host's work after it, or for a call's first stage, that work alone.

    `position` counts the operations up to its break. `written` has the addresses that those have written, and
    `has_effects` tells whether they may have done more.
    """

    steps: list[Step] = field(default_factory=list)
    position: int = 0
    written: frozenset[int] = frozenset()
    has_effects: bool = False
    drawn: int = 0


class Stages:
    """Those of one graph. `generators` are the host's that it draws from, and `states` theirs in a replay.

    That has an entry for the call's start, and one for the end of each break so far.
    """

    def __init__(self) -> None:
        self.all, self.generators = [Stage()], []  # type: ignore[var-annotated]
        self.states: list[list[Tensor]] = []
        # The host's tensors that the steps use.
        self.kept: list[object] = []
        self.copies = Copies()

    def run(self, number: int, stream: object = None) -> None:
        del self.states[number:]
        steps = self.all[number].steps
        try:
            if number:
                steps[0].run()
        finally:
            self.states.append([each.get_state() for each in self.generators])
        for step in steps[bool(number) :]:
            step.run()

    def rewind(self, number: int) -> None:
        for generator, state in zip(self.generators, self.states[number], strict=True):
            generator.set_state(state)

"""Eager functions among CuPy's calls. A warm-up notes each result, for which the capture then makes room."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from infinirt_core import Stream
from infinirt_core.libraries.cupy.arrays import describe_array, layout_of, new_array, unowned
from infinirt_core.libraries.cupy.breaks import is_break
from infinirt_core.libraries.cupy.memory import CupyLane
from infinirt_core.plugin.arrays import REFUSED, ArrayInfo, EagerCall, WarmUp
from infinirt_core.plugin.errors import StateError, Uncapturable

_RETURNS = "returns a value; among CuPy's calls, it must write to an array that it is given"


class Note(NamedTuple):
    """A warm-up's call. `result` describes a new array, or is an argument's place; `rest` is all else."""

    label: str
    layouts: list[Any]
    result: ArrayInfo | int | None
    rest: object


def note_result(findings: WarmUp, eager: EagerCall) -> Any:
    arrays, rest = parts = eager.call(eager.arrays)
    is_foreseeable = rest is None or (is_break(eager.function) and len(arrays) == 1)
    if obstacle := eager.obstacle or ("" if is_foreseeable else _RETURNS):
        findings.obstacle = findings.obstacle or f"{eager.label} is marked as eager, and {obstacle}"
        return parts
    places = {id(each): place for place, each in enumerate(eager.arrays)}
    result = places.get(id(arrays[0]), describe_array(arrays[0])) if arrays else None
    findings.notes.append(Note(eager.label, _layouts(eager.arrays), result, rest))
    return parts


def queue_call(lane: CupyLane, notes: Iterator[Note], given: list[Any], eager: EagerCall) -> Any:
    """Capture a call as an eager segment. `given` holds its arrays, so that no temporary reuses them."""
    if eager.obstacle:
        raise Uncapturable(f"{eager.label} is marked as eager, and {eager.obstacle}")
    note = next(notes, None)
    is_alike = note is not None and (note.result is None or note.layouts == _layouts(eager.arrays))
    if note is None or note.label != eager.label or not is_alike:
        raise Uncapturable(f"{eager.label} {REFUSED}, and no plain call has shown its result")
    results, target = [], None
    if isinstance(note.result, int):
        results = [eager.arrays[note.result]]
    elif note.result is not None:
        results = [new_array(note.result.kind, note.result.shape, note.result.strides)[0]]
        target = unowned(results[0])
    if may_keep := not is_break(eager.function):
        given += eager.arrays
    lend = lane.lend_again if may_keep else lambda array: array
    pairs = zip(eager.state, eager.arrays, strict=True)
    sources = [give or partial(lend, unowned(each)) for give, each in pairs]
    segment = partial(_run, eager.call, sources, note, target)
    segment.__name__ = eager.label  # type: ignore[attr-defined]
    lane.stream.eager(segment)
    return [results, note.rest]


def _run(call: Any, sources: list[Any], note: Note, target: Any, stream: Stream) -> None:
    arrays, rest = call([give() for give in sources])
    if rest != note.rest or (target is not None and target.shape != arrays[0].shape):
        raise StateError(f"{note.label} is marked as eager, and has returned something else than before")
    if target is not None:
        target[...] = arrays[0]


def _layouts(arrays: Sequence[Any]) -> list[Any]:
    return [layout_of(each)[1:] for each in arrays]

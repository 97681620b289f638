"""Learns on which axes the result of a padded call is cut back, from its shapes at several lengths."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple, TypeAlias

from infinirt_core._graphed.buckets.fit import Fit, Lengths, Shape
from infinirt_core.plugin.errors import ArgumentError

# A dimension's number and an extra length, whose sum explains the length of an axis.
_Rule: TypeAlias = tuple[int, int]
# For each tensor that is cut, by its place, and for each of its axes: the rules that every result has kept.
_Rules: TypeAlias = dict[int, list[set[_Rule]]]

_MOST_SHAPES = 1024


class Uncuttable(ArgumentError):
    """A result does not follow the padded axes."""


class Outline(NamedTuple):
    """A result without its values: the key of its leaves, and its tensors' shapes."""

    key: list[Any]
    shapes: list[Shape]


class ResultShapes:
    """Predicts the shapes of one bucket's result for shorter calls. Tensors in `whole` are never cut.

    In every result that was seen, each axis must be fixed, or as long as one of the arguments' padded axes.
    Such a rule is trusted only down to the shortest lengths that were seen. Once a result has broken the
    rules, only the lengths that were seen are served.
    """

    def __init__(self, fit: Fit, whole: Container[int]) -> None:
        self._dimensions, self._bucket, self._whole = fit.dimensions, fit.bucket, whole
        axes = [axis for padding in fit.dimensions.paddings if padding for axis in padding.axes]
        self._candidates = {(number, extra) for _, number, added in axes for extra in (0, added)}
        self._seen: dict[Lengths, Outline] = {}
        self._shapes: dict[Lengths, list[Shape]] = {}

    def learn(self, lengths: Lengths, outline: Outline) -> None:
        """Note the outline of the function's result for tensors of exactly these lengths."""
        self._seen[lengths] = outline
        self._shapes = {}

    @property
    def is_needless(self) -> bool:
        """Whether the bucket's result has nothing that could depend on the lengths."""
        outline = self._seen.get(self._bucket)
        if outline is None or any(each is not None and not isinstance(each, type) for each in outline.key):
            return not self._bucket
        return not self._bucket or all(place in self._whole for place in range(len(outline.shapes)))

    def shapes_for(self, lengths: Lengths) -> list[Shape] | None:
        """Return the shapes to cut the tensors to, or None if a result of these lengths must be seen.

        Raises `Uncuttable` if the result does not follow the lengths.
        """
        if (shapes := self._shapes.get(lengths)) is None and (shapes := self._deduce(lengths)) is not None:
            self._shapes = self._shapes if len(self._shapes) < _MOST_SHAPES else {}
            self._shapes[lengths] = shapes
        return shapes

    def has_evidence_for(self, lengths: Lengths) -> bool:
        return lengths in self._seen or self.shapes_for(lengths) is not None

    def check(self) -> None:
        """Raise `Uncuttable` unless one way of cutting gives all the results that were seen."""
        if not self.is_needless:
            self._rules(list(self._seen))

    def _deduce(self, lengths: Lengths) -> list[Shape] | None:
        reference = self._seen.get(self._bucket) or next(iter(self._seen.values()))
        if self.is_needless:
            return reference.shapes
        if lengths in self._seen:
            rules = self._rules([each for each in (self._bucket, lengths) if each in self._seen])
        elif any(length < min(seen) for length, *seen in zip(lengths, *self._seen, strict=True)):
            return None
        else:
            try:
                rules = self._rules(list(self._seen))
            except Uncuttable:
                return None
        shapes = list(reference.shapes)
        for place, axes in rules.items():
            found = [
                {lengths[number] + extra for number, extra in kept} or {fixed}
                for kept, fixed in zip(axes, shapes[place], strict=True)
            ]
            if any(len(each) > 1 for each in found):
                return None
            shapes[place] = tuple([each.pop() for each in found])
        return shapes

    def _rules(self, samples: list[Lengths]) -> _Rules:
        first, *others = outlines = [self._seen[each] for each in samples]
        if any(each.key != first.key or len(each.shapes) != len(first.shapes) for each in others):
            raise Uncuttable(
                "the function returns a value that depends on a padded axis's length, which padding changes"
            )
        return {
            place: self._rules_of(place, samples, [each.shapes[place] for each in outlines])
            for place in range(len(first.shapes))
            if place not in self._whole
        }

    def _rules_of(self, place: int, samples: list[Lengths], shapes: list[Shape]) -> list[set[_Rule]]:
        axes, is_explained = [], len(set(map(len, shapes))) == 1
        for found in zip(*shapes, strict=False):
            axes.append({
                (number, extra)
                for number, extra in self._candidates
                if all(each[number] + extra == length for each, length in zip(samples, found, strict=True))
            })  # fmt: skip
            is_explained = is_explained and bool(axes[-1] or len(set(found)) == 1)
        if is_explained and any(axes):
            return axes
        lengths = map(self._dimensions.describe, samples)
        seen = " and ".join(dict.fromkeys(map("{} for {}".format, shapes, lengths)))
        fault = "no axis that follows a padded one" if is_explained else "no cut gives one from the other"
        raise Uncuttable(
            f"output {place} has shape {seen}, and {fault}; pass whole=[{place}] to have it returned as it is"
        )

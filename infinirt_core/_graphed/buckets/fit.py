"""Finds the bucket that a call's tensors fit, and the shapes that they are padded to."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from inspect import Parameter, Signature
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

from infinirt_core._graphed.buckets.dims import (
    ANY_STEP,
    Axes,
    Axis,
    Path,
    closest,
    matches,
    read_dims,
    read_pads,
    read_sizes,
    text_of,
)
from infinirt_core.plugin.errors import ArgumentError, Uncapturable

Shape: TypeAlias = tuple[int, ...]
# The length of each of a call's dimensions.
Lengths: TypeAlias = tuple[int, ...]

# The one dimension of buckets that have no `dims`.
_BATCH = "the batch"
_MOST_FITS = 4096


class PaddedAxis(NamedTuple):
    """A tensor's axis of that `number` is as long as the call's `dimension`, plus `extra`."""

    number: int
    dimension: int
    extra: int


class Padding(NamedTuple):
    axes: tuple[PaddedAxis, ...]
    value: Any


class Dimensions(NamedTuple):
    """The named dimensions of a call, each with its buckets. `paddings` has None for a fixed tensor."""

    names: tuple[str, ...]
    sizes: tuple[tuple[int, ...], ...]
    paddings: tuple[Padding | None, ...]

    def shapes_at(self, lengths: Lengths, shapes: Iterable[Shape]) -> tuple[Shape, ...]:
        resized = []
        for shape, padding in zip(map(list, shapes), self.paddings, strict=True):
            for axis, dimension, extra in padding.axes if padding else ():
                shape[axis] = lengths[dimension] + extra
            resized.append(tuple(shape))
        return tuple(resized)

    def describe(self, lengths: Lengths) -> str:
        if self.names == (_BATCH,):
            return f"a batch of {lengths[0]}"
        return ", ".join(f"{name}={length}" for name, length in zip(self.names, lengths, strict=True))


class Fit:
    """A call's `lengths` and its tensors' `shapes`, and what they are rounded up to: `bucket` and `padded`.

    `obstacle` names a dimension that is above its largest bucket, if there is one.
    """

    __slots__ = "bucket", "dimensions", "is_short", "lengths", "obstacle", "padded", "shapes"

    def __init__(self, dimensions: Dimensions, lengths: Lengths, shapes: tuple[Shape, ...]) -> None:
        self.dimensions, self.lengths, self.shapes, self.obstacle = dimensions, lengths, shapes, ""
        bucket = []
        for name, sizes, length in zip(dimensions.names, dimensions.sizes, lengths, strict=True):
            if length > sizes[-1]:
                self.obstacle = f"{name} is above the largest bucket, of {sizes[-1]}"
            bucket.append(length if length > sizes[-1] else sizes[bisect_left(sizes, length)])
        self.bucket = tuple(bucket)
        self.is_short = self.bucket != lengths
        self.padded = dimensions.shapes_at(self.bucket, shapes) if self.is_short else shapes

    @property
    def is_largest(self) -> bool:
        return self.bucket == tuple(map(max, self.dimensions.sizes))

    def at(self, lengths: Lengths) -> Fit:
        """Return the fit of the same call with other lengths."""
        return Fit(self.dimensions, lengths, self.dimensions.shapes_at(lengths, self.shapes))

    def every_bucket(self) -> list[Fit]:
        """Return the fit of each bucket, largest first."""
        return list(map(self.at, sorted(product(*self.dimensions.sizes), key=prod, reverse=True)))

    def shortest(self) -> list[Fit]:
        """Return the shortest calls that this bucket serves, with one dimension shortened at a time."""
        found = []
        for place, (sizes, size) in enumerate(zip(self.dimensions.sizes, self.bucket, strict=True)):
            if (length := (0, *sizes)[sizes.index(size)] + 1) < size:
                found.append(self.at((*self.bucket[:place], length, *self.bucket[place + 1 :])))
        return found

    def __str__(self) -> str:
        return self.dimensions.describe(self.lengths)


def exact_fit(shapes: Iterable[Shape]) -> Fit:
    """Return the fit of a call with no buckets."""
    shapes = tuple(shapes)
    return Fit(Dimensions((), (), (None,) * len(shapes)), (), shapes)


class BucketOptions:
    """A function's `buckets`, `dims` and `pad` options. `named` has the arguments that those name."""

    def __init__(
        self, buckets: Any, dims: Any, pad: Any, signature: Signature, kept: Collection[str]
    ) -> None:
        """`kept` names the arguments that are not copied, and so cannot be padded."""
        self._pads, self._parameters = read_pads(pad), signature.parameters
        self._is_named = dims is not None
        if self._is_named:
            self._axes = read_dims(dims)
            self.sizes = _sizes_by_name(buckets, self._axes.values())
        elif isinstance(buckets, Mapping):
            raise ArgumentError('named buckets need dims to name the axes, as in {"ids": ("B", "T")}')
        else:
            self._axes = dict.fromkeys(self._pads, (Axis(_BATCH, 0),))
            self.sizes = {_BATCH: sizes} if (sizes := read_sizes(buckets)) else {}
        self._paths = [path for path in {**self._axes, **self._pads} if path != (ANY_STEP,)]
        self.named = named = {path[0] for path in self._paths} - {ANY_STEP}
        kinds = {each.kind for each in self._parameters.values()}
        is_variadic = Parameter.VAR_POSITIONAL in kinds or Parameter.VAR_KEYWORD in kinds
        if (unknown := sorted(named - set(self._parameters))) and not is_variadic:
            raise ArgumentError(f"the function has no arguments {unknown}")
        padded = {path[0] for path, axes in self._axes.items() if axes and self._is_named}
        if fixed := sorted(padded & {*kept}):
            raise ArgumentError(f"{fixed} are used in place or as Params, so dims cannot pad them")
        # What `Lookup.admit` has worked out for recent calls, by their keys with their real shapes.
        self.calls: dict[Any, Any] = {}
        # By structure and ranks: the dimensions, and each tensor's path and axes.
        self._known: dict[Any, tuple[Dimensions, list[tuple[str, Axes]]]] = {}

    def forget(self) -> None:
        self.calls.clear()
        self._known.clear()

    def remember(self, key: object, found: object) -> None:
        if len(self.calls) >= _MOST_FITS:
            self.forget()
        self.calls[key] = found

    def fit(self, call: Any) -> Fit:
        """Return the fit of a call's tensors. A tensor that is passed twice counts once."""
        places = call.places or range(len(call.tensors))
        shapes = tuple([call.tensors[place].shape for place in places])
        structure = tuple(call.leaves.key), call.keywords, tuple(map(len, shapes))
        if (known := self._known.get(structure)) is None:
            known = self._known[structure] = self._match(call.parts(), tuple(map(len, shapes)))
        (names, sizes, paddings), tensors = known
        lengths, by_place = self._lengths(tensors, shapes), dict(zip(places, paddings, strict=True))
        if tuple(map(by_place.get, places)) != paddings:
            raise Uncapturable("one tensor is passed twice, to be padded in two ways")
        dimensions = Dimensions(names, sizes, tuple(by_place.values()))
        distinct_shapes = tuple([each.shape for each in call.tensors])
        return Fit(dimensions, tuple([lengths[name] for name in names]), distinct_shapes)

    def _match(self, parts: dict[Path, Any], ranks: Lengths) -> tuple[Dimensions, list[tuple[str, Axes]]]:
        paths: dict[int, Path] = {}
        for path, (_, places) in parts.items():  # A part comes before what holds it.
            for place in places:
                paths.setdefault(place, path)
        for pattern in self._paths:
            self._check_path(pattern, parts, paths.values())
        tensors = [(paths[place], self._axes_of(paths[place], rank)) for place, rank in enumerate(ranks)]
        used = {axis.name for _, axes in tensors for axis in axes if isinstance(axis, Axis)}
        names = tuple([name for name in self.sizes if name in used])
        paddings = tuple([self._padding_of(path, axes, names) for path, axes in tensors])
        dimensions = Dimensions(names, tuple([self.sizes[name] for name in names]), paddings)
        return dimensions, [(text_of(path), axes) for path, axes in tensors]

    def _check_path(self, pattern: Path, parts: dict[Path, Any], tensors: Iterable[Path]) -> None:
        """Raise for a misspelt path, which would leave one tensor short beside the padded ones."""
        if pattern[0] in self._parameters and (pattern[0],) not in parts:
            return
        needs_tensors = self._is_named and self._axes.get(pattern)
        for path, (value, places) in parts.items():
            if value is None and matches(pattern[: len(path)], path):
                return
            if matches(pattern, path) and (places or not needs_tensors):
                return
        raise ArgumentError(
            f"{'dims' if needs_tensors else 'pad'} names {text_of(pattern)}, where this call has no tensor "
            f"to pad; it has {', '.join(map(text_of, tensors)) or 'none'}"
        )

    def _axes_of(self, path: Path, rank: int) -> Axes:
        if (pattern := closest(self._axes, path)) is None:
            return ()
        if not rank and (not self._is_named or len(pattern) < len(path)):
            return ()
        if len(axes := self._axes[pattern]) > rank:
            raise ArgumentError(f"dims gives {text_of(path)} {len(axes)} axes, but it has {rank}")
        return axes

    def _padding_of(self, path: Path, axes: Axes, names: tuple[str, ...]) -> Padding | None:
        padded = tuple([
            PaddedAxis(number, names.index(axis.name), axis.extra)
            for number, axis in enumerate(axes)
            if isinstance(axis, Axis)
        ])  # fmt: skip
        return Padding(padded, self._pads.get(closest(self._pads, path) or (), 0)) if padded else None

    def _lengths(self, tensors: list[tuple[str, Axes]], shapes: tuple[Shape, ...]) -> dict[str, int]:
        lengths: dict[str, int] = {}
        sources: dict[str, str] = {}
        for (path, axes), shape in zip(tensors, shapes, strict=True):
            for axis, length in zip(axes, shape, strict=False):
                if not isinstance(axis, Axis):
                    if axis not in (None, length):
                        raise ArgumentError(f"{path} has shape {shape}, but dims gives it a length of {axis}")
                    continue
                if length < axis.extra:
                    raise ArgumentError(f"{path} has shape {shape}, which is too short for {axis}")
                source = sources.setdefault(axis.name, path)
                if (known := lengths.setdefault(axis.name, length - axis.extra)) != length - axis.extra:
                    remedy = "" if self._is_named else "; name the arguments to pad in `pad`"
                    raise ArgumentError(
                        f"{path} has shape {shape}, so {axis.name} is {length - axis.extra}, "
                        f"but in {source} it is {known}{remedy}"
                    )
        return lengths


def _sizes_by_name(buckets: Any, all_axes: Iterable[Axes]) -> dict[str, tuple[int, ...]]:
    names = list(dict.fromkeys(axis.name for axes in all_axes for axis in axes if isinstance(axis, Axis)))
    if not isinstance(buckets, Mapping):
        if len(names) > 1:
            raise ArgumentError(f"dims names {' and '.join(names)}, so buckets must map each to its lengths")
        if not names and read_sizes(buckets):
            raise ArgumentError(
                'dims names no axis to pad, as {"ids": ("B", None)} would; a number there is a fixed length'
            )
        buckets = dict.fromkeys(names, buckets)
    sizes = {str(name).strip(): read_sizes(each) for name, each in buckets.items()}
    for name in names:
        if not sizes.get(name):
            others = [each for each in sorted(sizes) if sizes[each]]
            fault = f"only {others} have buckets" if others else "`buckets` has no lengths for it"
            raise ArgumentError(f"dims names {name!r}, but {fault}; write None for a fixed axis")
    if unused := sorted(sizes.keys() - set(names)):
        raise ArgumentError(f"buckets has {unused}, and dims gives no axis such a name")
    return sizes

"""Makes each call's result from the one that was captured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arguments.pytree import Leaves, leaves_of, rebuilt
from infinirt_core._graphed.arguments.templates import distinct
from infinirt_core._graphed.arrays import lies_in, memory_of, span_of, view_over
from infinirt_core._graphed.buckets.fit import Shape
from infinirt_core._graphed.buckets.shapes import Outline
from infinirt_core._graphed.inputs import StaticInputs, dense_strides, have_same_strides, leading
from infinirt_core._graphed.state.kinds import Kind, identity, kind_of
from infinirt_core.plugin.errors import Uncapturable

# A part of a block is copied from a multiple of this, so that the copy is aligned as it was.
_ALIGNMENT = 256


class Output(NamedTuple):
    """One array of a captured result, with our `view` of it and the address of its `block`.

    The array lies in the input with the index `argument`, or in the memory of what `base` returns, or else it
    is a temporary. It `is_whole` if it is that very input or base, and not a view of it.
    """

    kind: object
    view: TensorView
    block: int
    argument: int | None = None
    base: Callable[[], Any] | None = None
    is_whole: bool = False


class Copy(NamedTuple):
    """A new array of a `kind`, laid out `like` a view, that gets the bytes or the elements of `source`."""

    kind: object
    like: TensorView
    source: Any
    is_span: bool


class Pick(NamedTuple):
    """Where an output comes from. `slot` counts a call's arrays, then the `copies`, then the `bases`.

    The output is that array, or if `like` is a view, an alias of it at an `offset`.
    """

    slot: int
    kind: object = None
    offset: int = 0
    like: TensorView | None = None


class Recipe(NamedTuple):
    copies: list[Copy]
    bases: list[tuple[Callable[[], Any], TensorView]]
    picks: list[Pick]


def take_apart(
    result: object, call: Call, is_state: Callable[[Any], object]
) -> tuple[Leaves, list[Any], Outline]:
    """Return a result's leaves, its distinct arrays and its outline. `call` is the one that gave it."""
    given = call.leaves.containers or {}
    leaves = leaves_of(result, lambda value: id(value) in given or is_state(value))
    for value in leaves.roots:
        is_bare_function = type(value) is FunctionType and not value.__closure__
        is_fixed = is_bare_function or kind_of(value) in (Kind.CLASS, Kind.MODULE, Kind.HANDLE)
        if not (is_fixed or id(value) in given or is_state(value)):
            raise Uncapturable(f"it returns a new {type(value).__name__}, which no replay would make")
    arrays = distinct(leaves.tensors)
    return leaves, arrays, Outline(leaves.key, [tuple(each.shape) for each in arrays])


class Results:
    """Rebuilds a captured result after each replay, with the aliasing that a plain call would give.

    An argument, or a view of one, comes from the caller's tensor, and state is returned as it is. Temporaries
    are copied out, unless they `are_reused`. `call` is the captured call, whose arrays are views of the
    static inputs. The owner empties `arrays`, which has the captured result's arrays.
    """

    def __init__(
        self,
        result: object,
        call: Call,
        inputs: StaticInputs,
        observation: Any,
        device: Any,
        are_reused: bool,
    ) -> None:
        leaves, arrays, self.outline = take_apart(result, call, observation.knows)
        self._inputs, self.arrays = inputs, arrays
        state = list(map(memory_of, observation.arrays)) if arrays else []
        given = {id(each): place for place, each in enumerate(call.arrays)}
        self.outputs: list[Output] = []
        for array in arrays:
            block = memory_of(array)[0]
            output = Output(call.family.kind_of(array), call.family.view(array, call.stream), block)
            low, has_bytes = output.view._low, bool(output.view.nbytes)
            if id(array) in given:
                output = output._replace(argument=given[id(array)], is_whole=True)
            elif (reference := observation.reference(array)) is not None:
                output = output._replace(base=reference, is_whole=True)
            elif (argument := inputs.place_of(output.view)) is not None:
                output = output._replace(argument=argument)
            elif has_bytes and lies_in(low, state):
                output = output._replace(base=partial(identity, array))
            elif not device.holds(array):  # A replay's work on the host may write it.
                output = output._replace(base=partial(deepcopy, array), is_whole=True)
            elif are_reused:
                output = output._replace(base=partial(identity, array), is_whole=True)
            self.outputs.append(output)
        # A marker takes the place of each array, each container of the arguments, and each part of the state.
        markers = {id(each): object() for each in (*arrays, *leaves.roots)}
        self.markers = list(markers.values())
        self.template = rebuilt(result, dict(markers))
        containers = call.leaves.containers or {}
        self.others: list[Any] = [
            containers[id(each)][0]
            if id(each) in containers
            else observation.reference(each) or partial(identity, each)
            for each in distinct(leaves.roots)
        ]
        self.is_bare = len(arrays) == 1 and result is arrays[0]

    def temporaries(self) -> list[Output]:
        return [each for each in self.outputs if each.argument is None and each.base is None]

    def recipe_for(self, call: Call, shapes: Sequence[Shape] | None) -> Recipe:
        """Plan how to build a call's outputs. `shapes` are those to cut them to, if the call is padded."""
        copies: list[Copy] = []
        picks: dict[int, Pick] = {}
        groups: dict[int, list[tuple[int, TensorView]]] = {}
        based: list[tuple[int, TensorView]] = []

        def add_copy(kind: object, like: TensorView, source: Any, is_span: bool) -> int:
            copies.append(Copy(kind, like, source, is_span))
            return len(call.arrays) + len(copies) - 1

        for place, (kind, whole, block, argument, base, is_whole) in enumerate(self.outputs):
            is_argument = is_whole and argument is not None
            part = whole if shapes is None or is_argument else _cut(whole, shapes[place])
            has_new_gaps = _has_gaps(part) and not _has_gaps(whole)
            if argument is not None:
                static = self._inputs.tensors[argument]
                if is_whole or (have_same_strides(call.tensors[argument], static) and not has_new_gaps):
                    offset = whole._address - static._address
                    picks[place] = Pick(argument, kind, offset, None if is_whole else part)
                    continue
            if argument is not None or has_new_gaps:  # A plain call's result would be dense.
                order = sorted(range(len(part.shape)), key=lambda axis: -abs(whole.strides[axis]))
                like = view_over(part._allocation, 0, part, part.shape, dense_strides(part.shape, order))
                picks[place] = Pick(add_copy(kind, like, part, False), kind)
            elif base is not None:
                based.append((place, part))
            else:
                groups.setdefault(block if part.nbytes else -place, []).append((place, part))
        for block, members in groups.items():
            place, first = members[0]
            kind = self.outputs[place].kind
            if len(members) == 1:
                picks[place] = Pick(add_copy(kind, first, span_of(first), True), kind)
                continue
            low = min(part._low for _, part in members)
            low -= min((low - block) % _ALIGNMENT, low - first._allocation.address)
            count = -(-(max(part._high for _, part in members) - low) // first.dtype.itemsize)
            flat = view_over(first._allocation, low - first._allocation.address, first, (count,), None)
            slot = add_copy(kind, flat, flat, True)
            for place, part in members:
                picks[place] = Pick(slot, self.outputs[place].kind, part._address - low, part)
        bases: list[Any] = []
        for place, part in based:
            kind, whole, _, _, base, is_whole = self.outputs[place]
            slot = len(call.arrays) + len(copies) + len(bases)
            picks[place] = Pick(slot, kind, 0, None if is_whole and part is whole else part)
            bases.append((base, whole))
        return Recipe(copies, bases, [picks[place] for place in range(len(self.outputs))])


def _cut(whole: TensorView, shape: Shape) -> TensorView:
    part = leading(whole, shape)
    if part is not whole and part.is_contiguous and whole.is_contiguous:
        # Axes of length one have other strides.
        return view_over(part._allocation, part._offset, part, shape, None)
    return part


def _has_gaps(view: TensorView) -> bool:
    return view._below + view._above > view.nbytes

"""One call of a graphed function, with its arguments taken apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from infinirt_core._api.stream import Stream
from infinirt_core._engine.param import Param
from infinirt_core._graphed.arguments.pytree import Leaves
from infinirt_core._graphed.buckets.fit import Fit, exact_fit

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.arguments.call import Role as Role
    from cython.cimports.infinirt_core._graphed.state.kinds import id_of

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.arguments.pytree import new_leaves, rebuilt

_FEW_ARRAYS = 8


class Call:
    """A call's arguments, flattened into leaves. The function itself is the first of `leaves.roots`."""

    if not cython.compiled:
        args: tuple[Any, ...]
        names: tuple[str, ...]
        roles: tuple[int, ...]
        keywords: tuple[str, ...]
        leaves: Leaves
        arrays: list[Any]
        places: list[int] | None
        values: dict[str, Any] | None
        family: Any
        stream: Stream
        makes_dense: bool
        tensors: list[Any]
        kinds: list[Any]
        context: object
        key: tuple[Any, ...]
        key_length: int
        plan_key: object
        _fit: Fit | None

    @property
    def fit(self) -> Fit:
        if self._fit is None:
            self._fit = exact_fit([each.shape for each in self.tensors])
        return self._fit

    @property
    def function(self) -> Callable[..., Any]:
        return self.leaves.roots[0]  # type: ignore[no-any-return]

    def take_apart(self, function: object, uses: dict[Any, Any] | None) -> cython.int:
        parts = None if self.leaves is None else self.leaves.parts
        leaves: Leaves = new_leaves(uses)
        place: cython.Py_ssize_t
        other: cython.Py_ssize_t
        self.leaves, leaves.parts = leaves, parts
        leaves.roots.append(function)
        for place in range(len(self.args)):
            value, role = self.args[place], cython.cast(cython.int, self.roles[place])
            if role == Role.PARAM:
                self.values = {} if self.values is None else self.values
                self.values[self.names[place]] = value
            elif role == Role.STATIC and type(value) is not Stream:
                leaves.add_in_place(value)
            else:
                leaves.copies_objects = role == Role.PADDED
                leaves.add_part(self.names[place], value)
        arrays: list[Any] = leaves.tensors
        self.arrays, self.places, self._fit = arrays, None, None
        may_repeat: cython.bint = len(arrays) > _FEW_ARRAYS
        for place in range(0 if may_repeat else len(arrays)):
            for other in range(place):
                may_repeat |= arrays[place] is arrays[other]
        if may_repeat and len(unique := {id_of(each): each for each in arrays}) < len(arrays):
            numbers = {key: number for number, key in enumerate(unique)}
            self.arrays, self.places = list(unique.values()), [numbers[id_of(each)] for each in arrays]
            leaves.key += self.places
        self.key_length = len(leaves.key)
        return 0

    def with_args(self, args: Sequence[Any], parts: dict[Any, Any] | None = None) -> Call:
        """Return a new call of the same function with `args`, taken apart as they are now."""
        call: Call = new_call(tuple(args), self.names, self.roles, self.keywords)
        call.leaves = new_leaves(None)
        call.leaves.parts = parts
        call.take_apart(self.function, self.leaves.uses)
        return call

    def parts(self) -> dict[Any, Any]:
        """Map the path of each value in the arguments to that value and the indices of its tensors."""
        self.with_args(self.args, parts := {})  # type: ignore[var-annotated]
        return parts

    def args_with(self, arrays: Sequence[Any], has_params: bool = True) -> list[Any]:
        """Return copies of the arguments that hold `arrays`, and with `has_params`, `Param`s for values."""
        made = {id_of(each): each for each in self.leaves.roots}
        made.update(zip([id_of(each) for each in self.arrays], arrays, strict=True))
        args = list(self.args)
        for place, role in enumerate(self.roles):
            if role in (Role.INPUT, Role.PADDED):
                args[place] = rebuilt(args[place], made)
            elif role == Role.PARAM and has_params:
                args[place] = Param(self.names[place])
        return args

    def is_unchanged(self) -> bool:
        """Whether the arguments still have the leaves that they had when the call was taken apart."""
        before: Leaves = self.leaves
        after: Leaves = self.with_args(self.args).leaves
        held = [list(map(id, each.tensors + each.roots)) for each in (before, after)]
        return after.key == before.key[: self.key_length] and held[0] == held[1]

    def split(self, args: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Split a sequence that is ordered as `self.args` into positional and keyword arguments."""
        count: cython.Py_ssize_t = len(args) - len(self.keywords)
        return args[:count], dict(zip(self.keywords, args[count:], strict=True))


def new_call(
    args: tuple[Any, ...], names: tuple[Any, ...], roles: tuple[Any, ...], keywords: tuple[Any, ...]
) -> Call:
    call: Call = Call.__new__(Call)
    call.args, call.names, call.roles, call.keywords = args, names, roles, keywords
    return call

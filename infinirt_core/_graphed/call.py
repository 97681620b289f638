"""One call of a graphed function: its arguments taken apart, its stream, and its key."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core._api.current import current_device
from infinirt_core._api.lookup import device_of
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.buckets import Fit, exact_fit
from infinirt_core._graphed.following import refusal
from infinirt_core._graphed.libraries import is_watched
from infinirt_core._graphed.pytree import Leaves, Unfollowable
from infinirt_core._interop.dlpack import device_for, import_tensor
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.call import Role as Role

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.pytree import new_leaves


class Call:
    if not cython.compiled:
        args: tuple[Any, ...]
        names: tuple[str, ...]
        roles: tuple[int, ...]
        keywords: tuple[str, ...]
        leaves: Leaves
        stream: Stream
        tensors: list[Any]
        ends: list[int]
        values: dict[str, Any] | None
        _fit: Fit | None
        lengths: tuple[int, ...]
        key: tuple[Any, ...] | None
        strides: tuple[Any, ...] | None
        obstacle: str

    @property
    def fit(self) -> Fit:
        if self._fit is None:
            self._fit = exact_fit([each.shape for each in self.tensors])
        return self._fit

    def at(self, fit: Any) -> Call:
        """As if its tensors had other lengths. It is good for a capture, and not for a replay."""
        call: Call = new_call(self.args, self.names, self.roles, self.keywords)
        call.leaves, call.stream, call.tensors = self.leaves, self.stream, self.tensors
        call._fit, call.lengths, call.strides = fit, fit.lengths, self.strides
        call.key = self.key if fit.bucket == self.fit.bucket else (*(self.key or ())[:-1], fit.key)
        return call

    def parts(self) -> dict[Any, Any]:
        """Each value in its arguments and the places of its tensors, by its path."""
        call: Call = new_call(self.args, self.names, self.roles, self.keywords)
        parts: dict[Any, Any] = {}
        call.leaves.stays_in_place, call.leaves.parts = self.leaves.stays_in_place, parts
        call.take_apart()
        return parts

    def invoke(self, function: Callable[..., Any], args: Any) -> Any:
        count: cython.Py_ssize_t = len(args) - len(self.keywords)
        return function(*args[:count], **dict(zip(self.keywords, args[count:], strict=True)))

    def with_args(self, args: tuple[Any, ...]) -> Call:
        """Other arguments, or the same as they are now, taken apart."""
        call: Call = new_call(args, self.names, self.roles, self.keywords)
        call.leaves.stays_in_place = self.leaves.stays_in_place
        call.take_apart()
        return call

    def take_apart(self) -> cython.int:
        leaves: Leaves = self.leaves
        place: cython.Py_ssize_t
        for place in range(len(self.args)):
            value, role = self.args[place], cython.cast(cython.int, self.roles[place])
            try:
                if role == Role.PARAM:
                    self.values = {} if self.values is None else self.values
                    self.values[self.names[place]] = value
                elif role == Role.STATIC and type(value) is not Stream:
                    leaves.add_in_place(value)
                else:
                    leaves.add_part(self.names[place], value)
            except Unfollowable as error:
                raise refusal(self.names[place] + error.path, error.reason, "static") from None
            except RecursionError:
                raise refusal(self.names[place], "it is nested too deeply", "static") from None
            self.ends.append(len(leaves.tensors))
        return 0

    def choose_stream(self) -> cython.int:
        if self.leaves.stream is not None:
            self.stream = self.leaves.stream
            return 0
        for value in self.leaves.tensors + self.leaves.roots:
            if isinstance(value, Region):
                self.stream = device_of[cython.cast(Region, value)._allocation.context].default_stream
                return 0
        self.stream = current_device().default_stream
        return 0

    def fit_to(self, buckets: Any, shapes: tuple[Any, ...]) -> Any:
        """The `Fit` of the shapes of its leaves' tensors."""
        structure: list[Any] = self.leaves.key if buckets.is_nested else self.ends
        key = tuple(structure), self.keywords, shapes
        fit = cython.cast(dict, buckets.fits).get(key)
        return buckets.fit(key, self) if fit is None else fit

    def make_key(self, buckets: Any) -> cython.int:
        self.tensors = self.leaves.tensors
        self.obstacle = "an argument is a host array, or a tensor that no graph on this device can take"
        if self.leaves.has_host_arrays or (self.leaves.has_foreign_tensors and not self._import_tensors()):
            return 0
        if (key := self.exact_key()) is None:
            return 0
        if buckets is None:
            self.key, self.lengths, self.obstacle = key, (), ""
            return 0
        found: tuple[Any, ...] | None = cython.cast(dict, buckets.calls).get(key)
        if found is None:
            fit = self.fit_to(buckets, tuple([each.shape for each in self.tensors]))
            found = (*key[: len(key) - len(self.tensors)], fit.key), fit, fit.lengths, fit.obstacle
            buckets.remember(key, found)
        self.key, self._fit, self.lengths, self.obstacle = found
        return 0

    def exact_key(self) -> tuple[Any, ...] | None:
        """The leaves' own key, the tensors' types, and last their shapes. None if one is elsewhere."""
        tensor: TensorView
        place: cython.Py_ssize_t
        key: list[Any] = self.leaves.key
        count: cython.Py_ssize_t = len(key)
        for place in range(len(self.tensors)):
            tensor = self.tensors[place]
            if tensor._allocation.context is not self.stream._transfers.context:
                del key[count:]
                return None
            key.append(tensor._dtype)
            if tensor._allocation.is_host:
                key.append(True)
            if not tensor.is_contiguous:
                self.strides = (*(self.strides or ()), place, tensor.strides)
        key.append(self.keywords)
        key.append(self.stream._transfers)
        for tensor in self.tensors:
            key.append(tensor.shape if tensor._shape is None else tensor._shape)
        exact = tuple(key)
        del key[count:]
        return exact

    def _import_tensors(self) -> bool:
        """View other libraries' arrays as ours, and say whether a graph can take them all."""
        context, queue = self.stream._transfers.context, self.stream._use()
        tensors = []
        for array in self.tensors:
            if type(array) is not TensorView:
                if not is_watched(array) or getattr(array, "requires_grad", False):
                    return False
                if device_for(array) != (context.dlpack_type, context.index):
                    return False
                array = import_tensor(context, array, queue, TensorView.__new__(TensorView))
            tensors.append(array)
        self.tensors = tensors
        return True


def new_call(
    args: tuple[Any, ...], names: tuple[Any, ...], roles: tuple[Any, ...], keywords: tuple[Any, ...]
) -> Call:
    call: Call = Call.__new__(Call)
    call.args, call.names, call.roles, call.keywords = args, names, roles, keywords
    call.leaves, call.ends = new_leaves(), []
    return call

"""One call of a graphed function: its arguments taken apart, its stream, and its key."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core._api.current import current_device
from infinirt_core._api.lookup import device_of
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.following import refusal
from infinirt_core._graphed.libraries import is_watched
from infinirt_core._graphed.pytree import Leaves, Unfollowable
from infinirt_core._interop.dlpack import device_for, import_tensor
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentError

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
        rows: int
        bucket: int
        key: tuple[Any, ...] | None
        obstacle: str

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
                    leaves.add(value)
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

    def make_key(self, buckets: tuple[Any, ...]) -> cython.int:
        count: cython.Py_ssize_t = len(self.leaves.key)
        self.extend_key(buckets)
        del self.leaves.key[count:]
        return 0

    def extend_key(self, buckets: tuple[Any, ...]) -> cython.int:
        """Make `key` of the leaves' own, to which it adds the tensors' types and shapes."""
        key: list[Any] = self.leaves.key
        place: cython.Py_ssize_t
        argument: cython.Py_ssize_t = 0
        self.tensors, self.rows = self.leaves.tensors, -1
        self.obstacle = "an argument is a host array, or a tensor that no graph on this device can take"
        if self.leaves.has_host_arrays or (self.leaves.has_foreign_tensors and not self._import_tensors()):
            return 0
        for place in range(len(self.tensors)):
            tensor: TensorView = self.tensors[place]
            while place >= cython.cast(cython.Py_ssize_t, self.ends[argument]):
                argument += 1
            if tensor._allocation.context is not self.stream._transfers.context:
                return 0
            is_padded: cython.bint = (
                tensor._at.rank and cython.cast(cython.int, self.roles[argument]) == Role.PADDED
            )
            if is_padded and self.rows >= 0 and self.rows != tensor._at.shape[0]:
                raise ArgumentError(
                    f"{self.names[argument]} has {tensor._at.shape[0]} rows and another padded argument "
                    f"{self.rows}; name the arguments to pad in `pad`"
                )
            if is_padded:
                self.rows = tensor._at.shape[0]
            key.append(tensor._dtype)
            shape: tuple[Any, ...] = tensor.shape if tensor._shape is None else tensor._shape
            key.append(shape[1:] if is_padded else shape)
            if is_padded or tensor._allocation.is_host:
                key.append(is_padded + 2 * tensor._allocation.is_host)
            if not tensor.is_contiguous:
                key.append(tensor.strides)
        if self.rows >= 0:
            if (place := bisect_left(buckets, self.rows)) == len(buckets):
                self.obstacle = "the batch is above the largest bucket"
                return 0
            self.bucket = buckets[place]
        key.append(self.bucket)
        key.append(self.keywords)
        key.append(self.stream._transfers)
        self.key = tuple(key)
        return 0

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

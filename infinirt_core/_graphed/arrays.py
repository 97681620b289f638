"""What the engine does with arrays: our own tensors, or through its plugin, another library's.

The engine sees every array as one of our views, so it makes the copies in and out itself. An array's *kind*
is all that such a view does not tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.work import READ, WRITE
from cython.cimports.libc.string import memcpy

from infinirt_core._api.current import current_device
from infinirt_core._api.importing import device_at
from infinirt_core._api.lookup import device_of
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import copy_work, foreign_access
from infinirt_core._graph.record.site import OpenBackend
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.own_capture import OwnDevice
from infinirt_core._interop.dlpack import device_for, import_tensor
from infinirt_core._interop.libraries import library_of
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core._transfer.strided import contiguous_runs
from infinirt_core.plugin.errors import ArgumentError, Uncapturable
from infinirt_core.plugin.ops import MAX_RANK
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.plugin.arrays import GraphDevice, Memory
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._memory.allocation import allocate, borrow
    from infinirt_core._memory.region import address_of, byte_view
    from infinirt_core._transfer.gather import copy_all

# Kernels are chosen, and sums are ordered, by how an address is aligned.
_LIBRARY_ALIGNMENT = 16
# A library's allocator orders the reuse of its memory, so views of that need hold nothing.
_EVERYWHERE = cython.declare(Allocation, borrow(None, None, 0, (1 << 63) - 1, False, False))  # type: ignore[arg-type]
# A like allocation marks the static inputs that lie in the host's pageable memory.
_ON_HOST = cython.declare(Allocation, borrow(None, None, 0, (1 << 63) - 1, False, False))  # type: ignore[arg-type]
_DTYPES = cython.declare(dict, {each.value: each for each in DataType})
# The type that stands in for one that we do not know, by its size.
_CARRIERS = {
    1: DataType.UINT8,
    2: DataType.UINT16,
    4: DataType.UINT32,
    8: DataType.UINT64,
    16: DataType.COMPLEX128,
}


class Arrays:
    """The operations on our own tensors. A library's array is imported, and its kind is that library."""

    def __init__(self) -> None:
        self.library: Any = None
        self.alignment: int = 1

    def admit(self, call: Call, key: list[Any]) -> cython.bint:
        """Set a call's tensors and context, and append their kinds to `key`. Return False in a capture."""
        tensor: TensorView
        call.stream = call.leaves.stream or _default_stream(call)
        if call.stream._use().recorder is not None:
            return False
        call.context, call.tensors = call.stream._transfers, call.arrays
        if call.leaves.has_foreign_tensors:
            call.tensors = [self.view(each, call.stream) for each in call.arrays]
        for tensor in call.tensors:
            if tensor._allocation.context is not call.stream._transfers.context:
                raise Uncapturable("an argument is another device's tensor")
            key.append(tensor._dtype)
            if tensor._allocation.is_host:
                key.append(True)
        return True

    def view(self, array: Any, stream: Any) -> Any:
        if type(array) is TensorView:
            return array[...]
        context = stream._transfers.context
        is_elsewhere = device_for(array) != (context.dlpack_type, context.index)
        if is_elsewhere or getattr(array, "requires_grad", False):
            raise Uncapturable("it takes or returns a tensor that no graph on this device can")
        try:
            return import_tensor(context, array, stream._use(), TensorView.__new__(TensorView))
        except ArgumentError as error:
            raise Uncapturable(str(error)) from None

    def kind_of(self, array: Any) -> object:
        return library_of(type(array))

    def block_of(self, array: Any, view: TensorView) -> Region:
        """Return all the memory that a kernel may reach from an array."""
        allocation: Allocation = view._allocation
        return byte_view(allocation, 0, allocation.nbytes) if type(array) is TensorView else span_of(view)

    def forms_of(self, arrays: Sequence[Any]) -> object:
        """Describe the memory and layouts of a library's arrays, which in-place operations may change."""
        try:
            return self.library and [self.library.describe_array(each)[:-1] for each in arrays]
        except Uncapturable:
            return None

    def device_for(self, call: Call) -> GraphDevice:
        return OwnDevice(call.stream)

    def empty(self, stream: Stream | None, kind: object, like: TensorView) -> tuple[Any, ...]:
        """Return a new array with the type, shape and strides of `like`, and our view of it."""
        transfers: Transfers = cython.cast(Stream, stream)._transfers
        allocator = transfers.pinned_allocator if like._allocation.is_host else transfers.allocator
        tensor: TensorView = TensorView.__new__(TensorView)
        tensor._dtype, tensor._at = like._dtype, like._at
        tensor._settle(allocate(allocator, like._below + like._above), like._below)
        return tensor, tensor

    def alias(
        self, base: object, view: TensorView, kind: object, offset: cython.Py_ssize_t, like: TensorView
    ) -> Any:
        """Return an array laid out as `like`, `offset` bytes from `base`. `view` is our view of `base`."""
        return view_over(view._allocation, view._offset + offset, like, None, None)

    def publish(self, kind: Any, array: object) -> Any:
        """Convert an array that was made here to the program's type, once its contents are queued."""
        return array if kind is None else kind.from_tensor(array)

    def copy(self, stream: Stream, pairs: list[Any]) -> cython.int:
        """Queue independent copies. `pairs` holds each dst and then its src."""
        return copy_all(stream._transfers, stream._use(), pairs) if pairs else 0


class LibraryArrays(Arrays):
    """The operations on the arrays of a library that captures its own functions."""

    def __init__(self, library: Any) -> None:
        self.library, self.alignment, self.settings = library, _LIBRARY_ALIGNMENT, library.settings
        self.describe_array, self.new_array = library.describe_array, library.new_array

    def admit(self, call: Call, key: list[Any]) -> cython.bint:
        call.context = self.settings()
        if call.context is None:
            return False
        call.tensors, call.kinds = [], []
        for array in call.arrays:
            info: tuple[Any, ...] = tuple(self.describe_array(array))
            call.tensors.append(self.view_of(info))
            call.kinds.append(info[-1])  # `ArrayInfo.kind`, but a plain tuple is faster to index.
        key += call.kinds
        return True

    def view_of(self, info: tuple[Any, ...]) -> TensorView:
        address, shape, strides, itemsize, dtype, _ = info
        if len(shape) > MAX_RANK:
            raise Uncapturable(f"it takes or returns a tensor of more than {MAX_RANK} axes")
        view: TensorView = TensorView.__new__(TensorView)
        view._dtype, view._at.itemsize = _DTYPES.get(dtype) or _CARRIERS[itemsize], itemsize
        for axis in range(len(shape)):
            view._add_axis(shape[axis], strides[axis])
        view._settle(_EVERYWHERE, address)
        return view

    def view(self, array: Any, stream: Any) -> Any:
        return self.view_of(tuple(self.describe_array(array)))

    def kind_of(self, array: Any) -> object:
        if not isinstance(array, self.library.base):
            raise Uncapturable(f"it returns a {type(array).__name__}, and computes with {self.library.name}")
        return self.describe_array(array).kind

    def block_of(self, array: Any, view: TensorView) -> Region:
        address, nbytes = self.library.memory_of(array)
        return byte_view(_EVERYWHERE, address, nbytes)

    def device_for(self, call: Call) -> GraphDevice:
        return self.library.graph_device(call.function, call.arrays, _open_backend)  # type: ignore[no-any-return]

    def current_device(self) -> GraphDevice:
        return self.library.graph_device(None, [], _open_backend)  # type: ignore[no-any-return]

    def empty(self, stream: Stream | None, kind: object, like: TensorView) -> tuple[Any, ...]:
        array, address = self.new_array(kind, like.shape, like.strides)
        return array, view_over(_EVERYWHERE, address, like, None, None)

    def alias(
        self, base: object, view: TensorView, kind: object, offset: cython.Py_ssize_t, like: TensorView
    ) -> Any:
        return self.library.view_array(base, kind, offset, like.shape, like.strides)

    def publish(self, kind: Any, array: object) -> Any:
        return array

    def copy(self, stream: Stream, pairs: list[Any]) -> cython.int:
        queue: Queue = stream._use()
        pairs = _without_host_copies(pairs)
        if not queue.is_diverted():
            return Arrays.copy(self, stream, pairs)
        # The checker cannot see how the library orders and reuses its memory.
        for dst, src in zip(pairs[::2], pairs[1::2], strict=True):
            are_contiguous = dst.is_contiguous and src.is_contiguous
            for target, source in [(dst, src)] if are_contiguous else contiguous_runs(dst, src):
                write = foreign_access(target._low, target.nbytes, WRITE)
                read = foreign_access(source._low, source.nbytes, READ)
                queue.run(copy_work(write, read, MemcpyKind.DEVICE_TO_DEVICE))
        return 0


def memory_of(array: Any) -> Memory:
    """Return the address and size of the whole block that any library's array lies in."""
    if isinstance(array, Region):
        return array._allocation.address, array._allocation.nbytes
    return library_of(type(array)).memory_of(array)  # type: ignore[no-any-return, union-attr]


def lies_in(address: int, blocks: Sequence[Memory]) -> bool:
    return any(start <= address < start + size for start, size in blocks)


def view_over(
    allocation: Allocation, offset: cython.Py_ssize_t, like: TensorView, shape: Any, strides: Any
) -> TensorView:
    """Return a view with the type of `like`, and with no `shape`, its axes too. `strides=None` is dense."""
    view: TensorView = TensorView.__new__(TensorView)
    if shape is not None:
        return view._lay_over(allocation, offset, like._dtype, shape, strides)  # type: ignore[no-any-return]
    view._dtype, view._at = like._dtype, like._at
    view._settle(allocation, offset)
    return view


def span_of(view: Region) -> Region:
    """Return the bytes from a view's lowest to its highest, with the gaps between."""
    if view.is_contiguous:
        return view
    return byte_view(view._allocation, view._offset - view._below, view._below + view._above)


def on_host(view: TensorView) -> TensorView:
    """Return the same view, marked so that the host makes copies into it at once."""
    return view_over(_ON_HOST, view._offset, view, None, None)


@cython.cfunc
def _without_host_copies(pairs: list[Any]) -> list[Any]:
    """Make the copies that go to the host, which are spans of bytes, and return the other pairs."""
    place: cython.Py_ssize_t
    for place in range(len(pairs) - 2, -1, -2):
        dst: Region = pairs[place]
        if dst._allocation is _ON_HOST:
            source: cython.size_t = address_of(pairs[place + 1])
            target: cython.size_t = address_of(dst)
            memcpy(cython.cast(cython.p_void, target), cython.cast(cython.p_void, source), dst.nbytes)
            pairs = pairs[:place] + pairs[place + 2 :]
    return pairs


@cython.cfunc
def _default_stream(call: Call) -> Any:
    for value in call.arrays + call.leaves.roots:
        if isinstance(value, Region):
            return device_of[cython.cast(Region, value)._allocation.context].default_stream
    return current_device().default_stream


def _open_backend(dlpack_type: int, index: int) -> OpenBackend:
    return OpenBackend(device_at(dlpack_type, index))

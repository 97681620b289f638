"""Typed, strided views of memory."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.slice import PySlice_GetIndicesEx

from infinirt_core._api import values
from infinirt_core._api.lookup import device_of
from infinirt_core._engine.dtype import DTypeLike
from infinirt_core._memory.layout import TensorRegion
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, InvalidIndexError

if TYPE_CHECKING:
    import numpy.typing as npt

    from infinirt_core import cython_types as cython
    from infinirt_core._api.device import Device
    from infinirt_core._api.stream import Stream
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.checks import as_int, wrong_type
    from infinirt_core._interop.dlpack_export import export, lend_address, place_of

ShapeLike: TypeAlias = "int | Sequence[int] | npt.NDArray[Any]"


@cython.no_gc
@cython.cclass
class TensorView(TensorRegion):
    """An array on a device. Indexing with integers, slices, `None` and `...` gives views, as in NumPy.

    An index that is out of range raises `InvalidIndexError`, and one of another type `ArgumentTypeError`.
    `nbytes` is the size of its elements, and `is_contiguous` says whether they lie in C order with no gaps.
    The memory lives as long as a view, queued work or a graph uses it, unless it is closed first.
    `copy.deepcopy` gives a contiguous copy, after all queued work. Other libraries take it by DLPack.
    """

    def _derived(self) -> TensorView:
        """A view of this type that has no axes and no memory yet."""
        self._allocation.use()
        view: TensorView = TensorView.__new__(TensorView)
        view._dtype, view._at.itemsize = self._dtype, self._at.itemsize
        return view

    @property
    def device(self) -> Device:
        """The device that owns the memory."""
        return device_of[self._allocation.context]

    @cython.annotation_typing(False)
    def numpy(self, stream: Stream | None = None) -> npt.NDArray[Any]:
        """Wait for the work queued on the device, or only on `stream`, and return a copy.

        It raises a failure of that work, and `CaptureError` if a capture forbids the wait.
        """
        return values.read(self, stream)  # type: ignore[no-any-return]

    @cython.annotation_typing(False)
    def read(self, stream: Stream) -> Coroutine[Any, Any, npt.NDArray[Any]]:
        """As `numpy(stream)`, to be awaited. The values are those after the work queued before this call."""
        return values.read_later(self, stream)

    def __deepcopy__(self, memo: object) -> Any:
        return self.device._duplicate(self)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return int(self._at.rank)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(self.nbytes // self._at.itemsize)

    @property
    def T(self) -> TensorView:
        """A view with the axes in reverse order."""
        view: TensorView = self._derived()
        axis: cython.int
        for axis in range(self._at.rank - 1, -1, -1):
            view._add_axis(self._at.shape[axis], self._at.strides[axis])
        view._settle(self._allocation, self._offset)
        return view

    def permute(self, *axes: int | Sequence[int]) -> TensorView:
        """Return a view with the `axes` in that order, or raise `ArgumentError` unless each is named once."""
        given: Any = axes[0] if len(axes) == 1 and hasattr(axes[0], "__len__") else axes
        rank: cython.int = self._at.rank
        view: TensorView = self._derived()
        named: cython.uint = 0  # A bit for each axis.
        for each in given:
            axis: cython.int = as_int(each, "an axis", -rank, rank - 1)
            axis += rank if axis < 0 else 0
            if not named & (1 << axis):
                view._add_axis(self._at.shape[axis], self._at.strides[axis])
            named |= 1 << axis
        if view._at.rank != rank or len(given) != rank:
            raise ArgumentError(f"the axes {tuple(given)} do not name each of the tensor's {rank} once")
        view._settle(self._allocation, self._offset)
        return view

    def reshape(self, *shape: ShapeLike) -> TensorView:
        """Return a view with another `shape`, in which one length may be -1.

        `ArgumentError` means that the size differs, or that the tensor is not contiguous.
        """
        view: TensorView = TensorView.__new__(TensorView)
        view._reinterpret(self, self._dtype, shape[0] if len(shape) == 1 else shape)
        return view

    def view(self, dtype: DTypeLike, shape: ShapeLike = -1) -> TensorView:
        """Return a view of the same bytes as `dtype`, with `shape`, in which one length may be -1.

        `ArgumentError` means that the size differs, or that the tensor is not contiguous or not aligned for
        `dtype`.
        """
        view: TensorView = TensorView.__new__(TensorView)
        view._reinterpret(self, dtype, shape)
        return view

    def __enter__(self) -> TensorView:
        return self

    @cython.annotation_typing(False)
    def item(self, stream: Stream | None = None) -> Any:
        """Wait as `numpy(stream)` does, and return the one element as a Python number.

        `bool`, `int`, `float` and `complex` use it. A tensor of any other size raises `ArgumentError`.
        """
        if self.size != 1:
            raise ArgumentError(f"a tensor of {self.size} elements is no one number; use `numpy()`")
        return self.numpy(stream).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __eq__(self, other: object) -> Any:
        return values.refuse_to_compare(self, other)

    def __hash__(self) -> int:
        return id(self) >> 4

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return values.as_numpy(self, dtype, copy)

    def __len__(self) -> int:
        if not self._at.rank:
            raise ArgumentTypeError("a tensor with no dimensions has no length")
        return int(self._at.shape[0])

    def __iter__(self) -> Iterator[TensorView]:
        return iter([self[row] for row in range(len(self))])

    def __getitem__(self, key: Any) -> TensorView:
        view: TensorView = self._derived()
        offset: cython.longlong = 0
        axis: cython.int = 0
        if (type(key) is slice or type(key) is int) and self._at.rank:
            offset, axis = _index_axis(self, 0, key, view), 1
        else:
            items: tuple[Any, ...] = key if type(key) is tuple else (key,)
            skipped: cython.int = _axes_left_out(items, self._at.rank)
            for item in items:
                if item is None:
                    view._add_axis(1, 0)
                elif item is Ellipsis:
                    for _ in range(skipped):
                        view._add_axis(self._at.shape[axis], self._at.strides[axis])
                        axis += 1
                else:
                    offset += _index_axis(self, axis, item, view)
                    axis += 1
        while axis < self._at.rank:
            view._add_axis(self._at.shape[axis], self._at.strides[axis])
            axis += 1
        view._settle(self._allocation, self._offset + offset * self._at.itemsize)
        return view

    def data_ptr(self) -> int:
        """Return the address of the first element, for Triton. It orders our work before PyTorch's stream.

        The address is valid while the tensor is alive and open.
        """
        return lend_address(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return place_of(self)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        """Export in place, or a copy if asked. Work queued so far is ordered before the consumer's stream."""
        source: TensorView = values.for_consumer(self, dl_device, copy) if copy or dl_device else self
        return export(source, stream, max_version, source is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The CUDA array interface. It waits for the device first, since some consumers ignore `stream`."""
        from infinirt_core._interop.cuda_array import export_interface

        return export_interface(self)


def read_slice(
    item: object,
    length: cython.longlong,
    start: cython.pointer[cython.Py_ssize_t],
    step: cython.pointer[cython.Py_ssize_t],
) -> cython.longlong:
    """Set the `start` and `step` of a slice along an axis of `length`, and return how many it selects."""
    stop: cython.Py_ssize_t = 0
    count: cython.Py_ssize_t = 0
    try:
        PySlice_GetIndicesEx(item, length, start, cython.address(stop), step, cython.address(count))
    except (TypeError, ValueError) as error:
        raise InvalidIndexError(f"bad slice {item}: {error}") from None
    return count


@cython.cfunc
@cython.inline
def _index_axis(tensor: TensorView, axis: cython.int, item: object, view: TensorView) -> cython.longlong:
    """Give the view what an int or a slice leaves of an axis, and return the elements that it skips."""
    start: cython.Py_ssize_t = 0
    step: cython.Py_ssize_t = 0
    stride: cython.longlong = tensor._at.strides[axis]
    if type(item) is not slice:
        return stride * _position(item, tensor._at.shape[axis], axis)
    length: cython.longlong = read_slice(
        item, tensor._at.shape[axis], cython.address(start), cython.address(step)
    )
    view._add_axis(length, stride * (step if length > 1 else 1))
    return stride * start if length else 0


@cython.cfunc
def _axes_left_out(items: tuple[Any, ...], rank: cython.int) -> cython.int:
    ellipses: cython.int = 0
    left: cython.int = rank
    for item in items:
        if item is Ellipsis:
            ellipses += 1
        elif item is not None:
            left -= 1
    if left < 0 or ellipses > 1:
        raise InvalidIndexError(f"the index {items} does not fit a tensor of {rank} dimensions")
    return left


@cython.cfunc
def _position(item: Any, length: cython.longlong, axis: cython.int) -> cython.longlong:
    if type(item) is bool:
        wrong_type(item, "an index", "an integer or a slice")
    overflow: cython.int = 0
    position: cython.longlong
    if type(item) is int:
        position = PyLong_AsLongLongAndOverflow(item, cython.address(overflow))
        if 0 <= position < length:
            return position
    try:
        position = as_int(item, "an index", -length, length - 1)
    except ArgumentError:
        raise InvalidIndexError(f"index {item} is outside axis {axis}, of length {length}") from None
    return position + length if position < 0 else position

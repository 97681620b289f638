"""Typed, strided views of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import cython

from infinirt_core.device.allocator import Pool
from infinirt_core.device.dtype import DataType, DTypeLike, as_dtype
from infinirt_core.device.memory import Memory, Region
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, InvalidIndexError
from infinirt_core.plugin.ops import MAX_RANK

if TYPE_CHECKING:
    from infinirt_core.device.checks import as_int, as_size, wrong_type
    from infinirt_core.device.memory import allocate

ShapeLike: TypeAlias = int | Sequence[int]


class TensorView(Region):
    """An array on a device. `strides` count elements. Indexing gives views, as in NumPy."""

    def _arrange(self, dtype: Any, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> None:
        self._dtype = dtype
        self.shape: tuple[int, ...] = shape
        self.strides: tuple[int, ...] = strides

    def _layout(self) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        return self._address, self.dtype.itemsize, self.shape, self.strides

    @property
    def dtype(self) -> DataType:
        return as_dtype(self._dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> TensorView:
        return strided_view(self._memory, self._address, self.dtype, self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: ShapeLike) -> TensorView:
        """A view with another shape, in which one length may be -1. It needs a contiguous tensor."""
        return reinterpret(self, self._dtype, shape[0] if len(shape) == 1 else shape)

    def view(self, dtype: DTypeLike, shape: ShapeLike = -1) -> TensorView:
        """The same bytes as another type. It needs a contiguous tensor."""
        return reinterpret(self, dtype, shape)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[TensorView]:
        return iter([self[row] for row in range(len(self))])

    def __getitem__(self, key: Any) -> TensorView:
        shape: list[int] = []
        strides: list[int] = []
        offset: cython.longlong = 0
        axis: cython.Py_ssize_t = 0
        for item in _expand(key, len(self.shape)):
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            length, stride = self.shape[axis], self.strides[axis]
            if isinstance(item, slice):
                chosen = slice_range(item, length)
                shape.append(len(chosen))
                strides.append(stride * chosen.step if len(chosen) > 1 else stride)
                offset += stride * chosen.start if chosen else 0
            else:
                offset += stride * _position(item, length, axis)
            axis += 1
        dtype = self.dtype
        address = self._address + offset * dtype.itemsize
        return strided_view(self._memory, address, dtype, tuple(shape), tuple(strides))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self._memory.host else self.device._dlpack_device()

    def __dlpack__(self, **options: Any) -> object:
        """Export in place. Work queued so far is ordered before the consumer's stream."""
        from infinirt_core.device.dlpack import export

        return export(self, **options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Waits for the device first, since some consumers ignore the protocol's stream."""
        from infinirt_core.device.foreign_arrays import cuda_array_interface

        return cuda_array_interface(self)

    def __repr__(self) -> str:
        return f"TensorView(shape={self.shape}, dtype={self._dtype}, device={self._memory.driver.name})"


def strided_view(
    memory: Memory, address: cython.size_t, dtype: DataType, shape: tuple[Any, ...], strides: tuple[Any, ...]
) -> TensorView:
    memory.use()
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
    itemsize: cython.longlong = dtype.itemsize
    count: cython.longlong = 1
    below: cython.longlong = 0
    above: cython.longlong = 0
    dense: cython.bint = True
    axis: cython.Py_ssize_t
    for axis in range(len(shape) - 1, -1, -1):
        length: cython.longlong = shape[axis]
        stride: cython.longlong = strides[axis]
        dense = dense and (length == 1 or stride == count)
        count *= length
        below += min(stride, 0) * (length - 1)
        above += max(stride, 0) * (length - 1)
    view: TensorView = TensorView.__new__(TensorView)
    view._cover(memory, address, count * itemsize)
    view._arrange(dtype, shape, strides)
    if count and not dense:
        view.is_contiguous = False
        view._low = address + below * itemsize
        view._high = address + (above + 1) * itemsize
    return view


def empty_like(pool: Pool, model: TensorView) -> TensorView:
    """A new tensor with the layout of a contiguous one."""
    memory: Memory = allocate(pool, model.nbytes)
    view: TensorView = TensorView.__new__(TensorView)
    view._cover(memory, memory.address, model.nbytes)
    view._arrange(model._dtype, model.shape, model.strides)
    return view


def new_tensor(pool: Pool, shape: object, dtype: object) -> TensorView:
    kind = as_dtype(dtype)
    lengths = _as_shape(shape, kind.itemsize, -1)
    memory: Memory = allocate(pool, prod(lengths) * kind.itemsize)
    return strided_view(memory, memory.address, kind, lengths, dense_strides(lengths))


def reinterpret(region: Region, dtype: object, shape: object) -> TensorView:
    """View all of a contiguous region as a tensor."""
    kind = as_dtype(dtype)
    if not region.is_contiguous:
        raise ArgumentError(f"{region!r} is not contiguous; copy it into a new tensor first")
    if region._address % kind.itemsize:
        raise ArgumentError(f"the address {region._address:#x} is not aligned for {kind}")
    lengths = _as_shape(shape, kind.itemsize, region.nbytes // kind.itemsize)
    if prod(lengths) * kind.itemsize != region.nbytes:
        raise ArgumentError(f"{region.nbytes} bytes cannot be viewed as {kind} of shape {shape}")
    return strided_view(region._memory, region._address, kind, lengths, dense_strides(lengths))


@cython.annotation_typing(False)
def slice_range(item: slice, length: int) -> range:
    try:
        return range(length)[item]
    except (TypeError, ValueError) as error:
        raise InvalidIndexError(f"bad slice {item}: {error}") from None


def _as_shape(shape: Any, itemsize: cython.size_t, size: cython.Py_ssize_t) -> tuple[int, ...]:
    """Check a shape. Where `size` is not negative, one length of -1 takes what is left of it."""
    given = list(shape) if isinstance(shape, (tuple, list)) else [shape]
    lengths = [as_int(length, "a length", -1 if size >= 0 else 0, (1 << 63) - 1) for length in given]
    if lengths.count(-1) > 1:
        raise ArgumentError(f"only one length can be -1, not in {shape}")
    if -1 in lengths:
        lengths[lengths.index(-1)] = size // (-prod(lengths) or 1)
    as_size(prod([length or 1 for length in lengths]) * itemsize, "the size in bytes")
    return tuple(lengths)


def dense_strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


@cython.cfunc
def _expand(key: Any, rank: cython.Py_ssize_t) -> list[Any]:
    """Spell out an index, with one item for every dimension."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    missing = rank - len([item for item in items if item is not None]) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise InvalidIndexError(f"the index {key} does not fit a tensor of {rank} dimensions")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * missing
    return items


@cython.cfunc
def _position(item: Any, length: cython.longlong, axis: cython.Py_ssize_t) -> cython.longlong:
    if isinstance(item, bool):
        wrong_type(item, "an index", "an integer or a slice")
    try:
        position: cython.longlong = as_int(item, "an index", -length, length - 1)
    except ArgumentError:
        raise InvalidIndexError(f"index {item} is outside axis {axis}, of length {length}") from None
    return position + length if position < 0 else position

"""Typed, strided views of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from cython.cimports.cpython.slice import PySlice_GetIndicesEx

from infinirt_core.device.allocator import Pool
from infinirt_core.device.dtype import KNOWN_DTYPES, DataType, DTypeLike, as_dtype
from infinirt_core.device.memory import Memory, Region
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, InvalidIndexError
from infinirt_core.plugin.ops import MAX_RANK

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.device.tensor import RANKS

    from infinirt_core import cython_types as cython
    from infinirt_core.device.checks import as_int, wrong_type
    from infinirt_core.device.memory import allocate
else:
    import cython

ShapeLike: TypeAlias = int | Sequence[int]

assert RANKS == MAX_RANK
MAX_BYTES = cython.declare(cython.longlong, (1 << 63) - 1)
_ITEM_SIZES = cython.declare(dict, {dtype: dtype.itemsize for dtype in DataType})
_DTYPES = cython.declare(dict, KNOWN_DTYPES)
_export = cython.declare(object, None)


class TensorView(Region):
    """An array on a device. `strides` count elements. Indexing gives views, as in NumPy."""

    if TYPE_CHECKING:
        _at: Any
        _shape: Any

    def _derived(self) -> TensorView:
        """A view of this type that has no axes and no memory yet."""
        self._memory.use()
        view: TensorView = TensorView.__new__(TensorView)
        view._dtype, view._at.itemsize = self._dtype, self._at.itemsize
        return view

    def _add_axis(self, length: cython.longlong, stride: cython.longlong) -> cython.int:
        if self._at.rank == RANKS:
            raise ArgumentError(f"a tensor has at most {MAX_RANK} dimensions")
        self._at.shape[self._at.rank], self._at.strides[self._at.rank] = length, stride
        self._at.rank += 1
        return 0

    def _settle(self, memory: Memory, address: cython.size_t) -> TensorView:
        """Put the view on its memory, once it has all its axes."""
        count: cython.longlong = 1
        below: cython.longlong = 0
        above: cython.longlong = 0
        dense: cython.bint = True
        axis: cython.int
        for axis in range(self._at.rank - 1, -1, -1):
            length: cython.longlong = self._at.shape[axis]
            stride: cython.longlong = self._at.strides[axis]
            dense = dense and (length == 1 or stride == count)
            count *= length
            below += min(stride, 0) * (length - 1)
            above += max(stride, 0) * (length - 1)
        self._cover(memory, address, count * self._at.itemsize)
        if count and not dense:
            self.is_contiguous = False
            self._low = address + below * self._at.itemsize
            self._high = address + (above + 1) * self._at.itemsize
        return self

    def _signature(self, any_rows: cython.bint) -> object:
        """A key for its shape, or for all of that but the first length."""
        lengths: cython.p_char = cython.cast(cython.p_char, self._at.shape)
        return lengths[any_rows * 8 : self._at.rank * 8]

    def _layout(self) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        return self._address, self._at.itemsize, self.shape, self.strides

    @property
    def shape(self) -> tuple[int, ...]:
        if self._shape is None:
            self._shape = tuple([self._at.shape[axis] for axis in range(self._at.rank)])
        shape: tuple[int, ...] = self._shape
        return shape

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple([self._at.strides[axis] for axis in range(self._at.rank)])

    @property
    def dtype(self) -> DataType:
        return self._dtype  # type: ignore[return-value]

    @property
    def ndim(self) -> int:
        return int(self._at.rank)

    @property
    def size(self) -> int:
        return int(self.nbytes // self._at.itemsize)

    @property
    def T(self) -> TensorView:
        view: TensorView = self._derived()
        axis: cython.int
        for axis in range(self._at.rank - 1, -1, -1):
            view._add_axis(self._at.shape[axis], self._at.strides[axis])
        return view._settle(self._memory, self._address)

    def reshape(self, *shape: ShapeLike) -> TensorView:
        """A view with another shape, in which one length may be -1. It needs a contiguous tensor."""
        return reinterpret(self, self._dtype, shape[0] if len(shape) == 1 else shape)

    def view(self, dtype: DTypeLike, shape: ShapeLike = -1) -> TensorView:
        """The same bytes as another type. It needs a contiguous tensor."""
        return reinterpret(self, dtype, shape)

    def __len__(self) -> int:
        if not self._at.rank:
            raise ArgumentTypeError("a tensor with no dimensions has no length")
        return int(self._at.shape[0])

    def __iter__(self) -> Iterator[TensorView]:
        return iter([self[row] for row in range(len(self))])

    def __getitem__(self, key: Any) -> TensorView:
        items: tuple[Any, ...] = key if type(key) is tuple else (key,)
        view: TensorView = self._derived()
        skipped: cython.int = _axes_left_out(items, self._at.rank)
        offset: cython.longlong = 0
        axis: cython.int = 0
        start: cython.Py_ssize_t = 0
        step: cython.Py_ssize_t = 0
        for item in items:
            if item is None:
                view._add_axis(1, 0)
            elif item is Ellipsis:
                for _ in range(skipped):
                    view._add_axis(self._at.shape[axis], self._at.strides[axis])
                    axis += 1
            elif type(item) is slice:
                length: cython.longlong = read_slice(
                    item, self._at.shape[axis], cython.address(start), cython.address(step)
                )
                view._add_axis(length, self._at.strides[axis] * (step if length > 1 else 1))
                offset += self._at.strides[axis] * start if length else 0
                axis += 1
            else:
                offset += self._at.strides[axis] * _position(item, self._at.shape[axis], axis)
                axis += 1
        while axis < self._at.rank:
            view._add_axis(self._at.shape[axis], self._at.strides[axis])
            axis += 1
        return view._settle(self._memory, self._address + offset * self._at.itemsize)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self._memory.host else self.device._dlpack_device()

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> object:
        """Export in place. Work queued so far is ordered before the consumer's stream."""
        return _export(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Waits for the device first, since some consumers ignore the protocol's stream."""
        from infinirt_core.device.foreign_arrays import cuda_array_interface

        return cuda_array_interface(self)

    def __repr__(self) -> str:
        return f"TensorView(shape={self.shape}, dtype={self._dtype}, device={self._memory.driver.name})"


def provide_export(export: object) -> None:
    """Set what `__dlpack__` calls. It lives with the rest of DLPack, which needs all of the package."""
    global _export
    _export = export


def blank_view(dtype: Any) -> TensorView:
    view: TensorView = TensorView.__new__(TensorView)
    view._dtype = _DTYPES.get(dtype) if type(dtype) is str else None
    if view._dtype is None:
        view._dtype = dtype if type(dtype) is DataType else as_dtype(dtype)
    view._at.itemsize = _ITEM_SIZES[view._dtype]
    return view


def strided_view(
    memory: Memory, address: cython.size_t, dtype: DataType, shape: tuple[Any, ...], strides: tuple[Any, ...]
) -> TensorView:
    memory.use()
    view: TensorView = blank_view(dtype)
    for axis in range(len(shape)):
        view._add_axis(shape[axis], strides[axis])
    return view._settle(memory, address)


def empty_like(pool: Pool, model: TensorView) -> TensorView:
    """A new, contiguous tensor of the model's shape and type."""
    view: TensorView = model._derived()
    view._at = model._at
    make_dense(view)
    memory: Memory = allocate(pool, model.nbytes)
    return view._settle(memory, memory.address)


def new_tensor(pool: Pool, shape: object, dtype: object) -> TensorView:
    view: TensorView = blank_view(dtype)
    memory: Memory = allocate(pool, _read_shape(view, shape, -1))
    return view._settle(memory, memory.address)


def reinterpret(region: Region, dtype: object, shape: object) -> TensorView:
    """View all of a contiguous region as a tensor."""
    region._memory.use()
    view: TensorView = blank_view(dtype)
    if not region.is_contiguous:
        raise ArgumentError(f"{region!r} is not contiguous; copy it into a new tensor first")
    if region._address % view._at.itemsize:
        raise ArgumentError(f"the address {region._address:#x} is not aligned for {view._dtype}")
    nbytes: cython.size_t = _read_shape(view, shape, region.nbytes // view._at.itemsize)
    if nbytes != region.nbytes:
        raise ArgumentError(f"{region.nbytes} bytes cannot be viewed as {view._dtype} of shape {shape}")
    return view._settle(region._memory, region._address)


def read_slice(
    item: object,
    length: cython.longlong,
    start: cython.pointer[cython.Py_ssize_t],
    step: cython.pointer[cython.Py_ssize_t],
) -> cython.longlong:
    """Return the number of elements."""
    stop: cython.Py_ssize_t = 0
    count: cython.Py_ssize_t = 0
    try:
        PySlice_GetIndicesEx(item, length, start, cython.address(stop), step, cython.address(count))
    except (TypeError, ValueError) as error:
        raise InvalidIndexError(f"bad slice {item}: {error}") from None
    return count


def dense_strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


@cython.cfunc
@cython.cdivision(True)
def _read_shape(view: TensorView, shape: Any, size: cython.longlong) -> cython.longlong:
    """Give the view dense axes, and return its bytes. With a `size`, one length of -1 takes what is left."""
    known: cython.longlong = 1
    open_axis: cython.int = -1
    for given in shape if isinstance(shape, (tuple, list)) else (shape,):
        length: cython.longlong = as_int(given, "a length", -1 if size >= 0 else 0, MAX_BYTES)
        if length >= 0:
            known *= length
        elif open_axis < 0:
            open_axis = view._at.rank
        else:
            raise ArgumentError(f"only one length can be -1, not in {shape}")
        view._add_axis(length, 0)
    if open_axis >= 0:
        view._at.shape[open_axis] = size // known if known > 0 else 0
    return make_dense(view)


@cython.cdivision(True)
def make_dense(view: TensorView) -> cython.longlong:
    stride: cython.longlong = 1
    is_empty: cython.bint = False
    axis: cython.int
    for axis in range(view._at.rank - 1, -1, -1):
        length: cython.longlong = max(view._at.shape[axis], 1)
        if (length | stride) >> 28 and length > MAX_BYTES // view._at.itemsize // stride:
            raise ArgumentError(f"the size in bytes is out of range for the shape {view.shape}")
        view._at.strides[axis] = stride
        stride *= length
        is_empty = is_empty or view._at.shape[axis] == 0
    nbytes: cython.longlong = 0 if is_empty else stride * view._at.itemsize
    return nbytes


@cython.cfunc
def _axes_left_out(items: tuple[Any, ...], rank: cython.int) -> cython.int:
    ellipses: cython.int = 0
    left: cython.int = rank
    for item in items:
        ellipses += item is Ellipsis
        left -= item is not None and item is not Ellipsis
    if left < 0 or ellipses > 1:
        raise InvalidIndexError(f"the index {items} does not fit a tensor of {rank} dimensions")
    return left


@cython.cfunc
def _position(item: Any, length: cython.longlong, axis: cython.int) -> cython.longlong:
    if type(item) is bool:
        wrong_type(item, "an index", "an integer or a slice")
    try:
        position: cython.longlong = as_int(item, "an index", -length, length - 1)
    except ArgumentError:
        raise InvalidIndexError(f"index {item} is outside axis {axis}, of length {length}") from None
    return position + length if position < 0 else position

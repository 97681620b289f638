"""Typed, strided regions.

The methods that make one fill in a blank instance, so that the public `TensorView` can use them too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.libc.limits import LLONG_MAX
from cython.cimports.libc.string import memcmp

from infinirt_core._engine.dtype import KNOWN_DTYPES, DataType, as_dtype
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentError
from infinirt_core.plugin.ops import MAX_RANK

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._memory.layout import RANKS

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.checks import as_int, as_lengths
    from infinirt_core._memory.allocation import allocate
    from infinirt_core._memory.region import address_of

assert RANKS == MAX_RANK
_ITEM_SIZES = cython.declare(dict, {dtype: dtype.itemsize for dtype in DataType})
_DTYPES = cython.declare(dict, KNOWN_DTYPES)


@cython.no_gc
@cython.cclass
class TensorRegion(Region):
    if not cython.compiled:
        _at: Any
        _shape: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        if self._shape is None:
            self._shape = tuple([self._at.shape[axis] for axis in range(self._at.rank)])
        shape: tuple[int, ...] = self._shape
        return shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return tuple([self._at.strides[axis] for axis in range(self._at.rank)])

    @property
    def dtype(self) -> DataType:
        """The element type."""
        return self._dtype  # type: ignore[return-value]

    def __repr__(self) -> str:
        device = self._allocation.context.driver.name
        return f"TensorView(shape={self.shape}, dtype={self._dtype}, device={device})"

    def _layout(self) -> tuple[Any, ...]:
        return self._at.itemsize, self.shape, self.strides

    def _has_shape(self, rank: cython.int, shape: cython.p_longlong) -> cython.bint:
        is_same: cython.bint = rank == self._at.rank and memcmp(shape, self._at.shape, rank * 8) == 0
        return is_same

    def _set_dtype(self, dtype: Any) -> cython.int:
        self._dtype = _DTYPES.get(dtype) if type(dtype) is str else None
        if self._dtype is None:
            self._dtype = dtype if type(dtype) is DataType else as_dtype(dtype)
        self._at.itemsize = _ITEM_SIZES[self._dtype]
        return 0

    def _add_axis(self, length: cython.longlong, stride: cython.longlong) -> cython.int:
        if self._at.rank == RANKS:
            raise ArgumentError(f"a tensor has at most {MAX_RANK} dimensions")
        self._at.shape[self._at.rank], self._at.strides[self._at.rank] = length, stride
        self._at.rank += 1
        return 0

    @cython.cdivision(True)
    def _make_dense(self) -> cython.longlong:
        """Give its axes dense strides, and return its bytes."""
        stride: cython.longlong = 1
        is_empty: cython.bint = False
        axis: cython.int
        for axis in range(self._at.rank - 1, -1, -1):
            length: cython.longlong = max(self._at.shape[axis], 1)
            may_overflow: cython.bint = (length | stride) >> 28 != 0  # Division is slow.
            if may_overflow and length > LLONG_MAX // self._at.itemsize // stride:
                raise ArgumentError(f"the size in bytes is out of range for the shape {self.shape}")
            self._at.strides[axis] = stride
            stride *= length
            is_empty = is_empty or self._at.shape[axis] == 0
        nbytes: cython.longlong = 0 if is_empty else stride * self._at.itemsize
        return nbytes

    @cython.cdivision(True)
    def _read_shape(self, shape: Any, size: cython.longlong) -> cython.longlong:
        """Add dense axes, and return its bytes. With a `size`, one length of -1 takes what is left."""
        known: cython.longlong = 1
        open_axis: cython.int = -1
        for given in shape if type(shape) is tuple else as_lengths(shape):
            length: cython.longlong = as_int(given, "a length", -1 if size >= 0 else 0, LLONG_MAX)
            if length >= 0:
                known *= length
            elif open_axis < 0:
                open_axis = self._at.rank
            else:
                raise ArgumentError(f"only one length can be -1, not in {shape}")
            self._add_axis(length, 0)
        if open_axis >= 0:
            self._at.shape[open_axis] = size // known if known > 0 else 0
        return self._make_dense()

    def _settle(self, allocation: Allocation, offset: cython.size_t) -> Any:
        """Attach the tensor to its memory and work out its span, once all its axes are added."""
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
            below -= min(stride, 0) * (length - 1)
            above += max(stride, 0) * (length - 1)
        self._cover(allocation, offset, count * self._at.itemsize)
        if count and not dense:
            self.is_contiguous = False
            self._below, self._above = below * self._at.itemsize, (above + 1) * self._at.itemsize
        return self

    def _allocate(self, allocator: Allocator, shape: object, dtype: object) -> Any:
        self._set_dtype(dtype)
        return self._settle(allocate(allocator, self._read_shape(shape, -1)), 0)

    @cython.cdivision(True)
    def _reinterpret(self, region: Region, dtype: object, shape: object) -> Any:
        """Cover all of a contiguous region."""
        region._allocation.use()
        if dtype is region._dtype and dtype is not None:
            self._dtype, self._at.itemsize = dtype, cython.cast(TensorRegion, region)._at.itemsize
        else:
            self._set_dtype(dtype)
        if not region.is_contiguous:
            raise ArgumentError(f"{region!r} is not contiguous; copy it into a new tensor first")
        if address_of(region) & (self._at.itemsize - 1):
            raise ArgumentError(f"the address {address_of(region):#x} is not aligned for {self._dtype}")
        nbytes: cython.size_t = self._read_shape(shape, region.nbytes // self._at.itemsize)
        if nbytes != region.nbytes:
            raise ArgumentError(f"{region.nbytes} bytes cannot be viewed as {self._dtype} of shape {shape}")
        return self._settle(region._allocation, region._offset)

    def _lay_over(
        self, allocation: Allocation, offset: cython.size_t, dtype: object, shape: Any, strides: Any
    ) -> Any:
        """Cover memory with the given axes. Without `strides` they are dense."""
        allocation.use()
        self._set_dtype(dtype)
        self._read_shape(shape, -1)
        for axis, stride in enumerate(strides or ()):
            self._at.strides[axis] = stride
        return self._settle(allocation, offset)


def blank_tensor() -> TensorRegion:
    return TensorRegion.__new__(TensorRegion)


def reinterpret(region: Region, dtype: object, shape: object) -> TensorRegion:
    tensor: TensorRegion = TensorRegion.__new__(TensorRegion)
    tensor._reinterpret(region, dtype, shape)
    return tensor

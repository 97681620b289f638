"""Some bytes of an allocation."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.buffer import PyBUF_WRITE
from cython.cimports.cpython.memoryview import PyMemoryView_FromMemory

from infinirt_core._engine.context import Context
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.work import ByteAccess
from infinirt_core._memory.allocation import Allocation, borrow
from infinirt_core._memory.allocator import Allocator
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, DeviceMismatchError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core._engine.dtype import DataType
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._memory.allocation import allocate

    def address_of(region: Region) -> int: ...
    def low_of(region: Region) -> int: ...
    def high_of(region: Region) -> int: ...
    def overlap(first: Region, second: Region) -> bool: ...


@cython.no_gc
@cython.cclass
class Region:
    """A view that keeps its allocation alive. All its bytes lie between `_low` and `_high`.

    It is the base of the public `Buffer` and `TensorView`, which is why its own names start with `_`.
    """

    if not cython.compiled:
        _dtype: DataType | None

    def __init__(self, *arguments: object) -> None:
        raise ArgumentTypeError(f"a {type(self).__name__} comes from a device, as in `device.empty(...)`")

    def _cover(self, allocation: Allocation, offset: cython.size_t, nbytes: cython.size_t) -> None:
        self._allocation = allocation
        allocation.views += 1
        self._offset, self._below, self._above = offset, 0, nbytes
        self.nbytes = nbytes
        self.is_contiguous = True

    def __dealloc__(self) -> None:
        allocation: Allocation = self._allocation
        if allocation is not None:
            allocation.views -= 1
            if allocation.scope is not None and not allocation.views and allocation.scope.dropped is not None:
                allocation.scope.dropped.append(allocation)
            if allocation.lease is not None and not allocation.views:
                allocation.lease = None

    def _admit(self, driver: Driver, writes: cython.bint) -> cython.int:
        """Raise unless work on that device may use it."""
        allocation: Allocation = self._allocation
        if allocation.resource is None:
            allocation.use()
        if allocation.context.driver is not driver:
            raise DeviceMismatchError(f"{allocation} cannot be used on {driver.name}")
        if writes and allocation.is_readonly:
            raise ArgumentError(f"{allocation} is read-only")
        return 0

    def _access(self, mode: cython.int, param: cython.int) -> ByteAccess:
        access: ByteAccess = ByteAccess.__new__(ByteAccess)
        access.owner, access.mode, access.param = self._allocation, mode, param
        access.offset, access.below, access.above = self._offset, self._below, self._above
        access.dtype = self._dtype
        access.is_whole = self.is_contiguous and self.nbytes == self._allocation.nbytes
        if not self.is_contiguous:
            access.layout = self._layout()
        return access

    def _layout(self) -> tuple[Any, ...]:
        """The region's item size, shape and strides."""
        return 1, (self.nbytes,), (1,)

    def _bytes(self) -> memoryview:
        """The region's span as a memoryview, which keeps nothing alive. The host must be able to reach it."""
        start: cython.p_char = cython.cast(cython.p_char, low_of(self))
        return cython.cast(memoryview, PyMemoryView_FromMemory(start, self._below + self._above, PyBUF_WRITE))

    def _part(self, start: cython.size_t, nbytes: cython.size_t) -> Region:
        """So many bytes of a contiguous region."""
        return byte_view(self._allocation, self._offset + start, nbytes)

    @property
    def _address(self) -> int:
        return address_of(self)

    @property
    def _low(self) -> int:
        return low_of(self)

    @property
    def _high(self) -> int:
        return high_of(self)

    @property
    def ptr(self) -> int:
        """The address of the first element, which is valid while the memory is alive and open."""
        self._allocation.escape()
        return address_of(self)

    @property
    def is_host(self) -> bool:
        """Whether this is pinned host memory."""
        return self._allocation.is_host

    def close(self) -> None:
        """Give up the whole allocation, for all its views. Work that is already queued still finishes."""
        self._allocation.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def byte_view(allocation: Allocation, offset: cython.size_t, nbytes: cython.size_t) -> Region:
    allocation.use()
    region: Region = Region.__new__(Region)
    region._cover(allocation, offset, nbytes)
    return region


def new_region(allocator: Allocator, nbytes: cython.size_t) -> Region:
    return byte_view(allocate(allocator, nbytes), 0, nbytes)


def borrowed_span(
    context: Context, lender: object, low: int, high: int, is_host: bool, is_readonly: bool = False
) -> Region:
    """A region over the addresses from `low` up to `high`, which keeps `lender` alive."""
    return byte_view(borrow(context, lender, low, high - low, is_host, is_readonly), 0, high - low)

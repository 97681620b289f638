"""An allocation, and the base of the views that users hold on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from cython.cimports.cpython.buffer import PyBUF_WRITE
from cython.cimports.cpython.memoryview import PyMemoryView_FromMemory
from cython.cimports.cpython.ref import Py_DECREF

from infinirt_core.device.allocator import Block, Pool
from infinirt_core.device.driver import Driver
from infinirt_core.device.resource import Keep, Owner, Resource
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, DeviceMismatchError

if TYPE_CHECKING:
    import numpy.typing as npt

    from infinirt_core import cython_types as cython
    from infinirt_core.device.device import Device
    from infinirt_core.device.dtype import DataType
    from infinirt_core.device.queue import _captures, current_observers
else:
    import cython

_View = TypeVar("_View", bound="Region")


class Memory(Owner):
    """Device memory, or with `host`, memory on the host.

    It `is_pinned_down` once its address or contents may matter to something that the core cannot see.
    """

    def adopt(
        self,
        driver: Driver,
        resource: Resource,
        address: cython.size_t,
        nbytes: cython.size_t,
        host: cython.bint,
    ) -> None:
        self.driver = driver
        self.resource = resource
        self.address = address
        self.nbytes = nbytes
        self.host = host
        self.readonly = self.is_pinned_down = self.is_kept = False
        self.views = 0

    def __str__(self) -> str:
        place = "host " if self.host else ""
        return f"the {place}buffer of {self.nbytes} bytes at {self.address:#x} on {self.driver.name}"

    def forget_contents(self) -> None:
        """Make it as if new, for a graph that writes all of it first. No queued work may hold it."""
        self.is_pinned_down = False
        self.use().epoch = 0

    def export(self) -> tuple[Any, ...]:
        """Lend it to another library, which must keep the result alive."""
        resource = self.use()
        self.is_pinned_down = True
        if isinstance(resource, Block) and "device_synchronize" in self.driver.hooks:
            cython.cast(Block, resource).exported = True
        return self, resource

    def close(self) -> None:
        _abandon(self)
        Owner.close(self)
        if self.is_kept:  # What `malloc` returns holds a reference to itself until now.
            self.is_kept = False
            Py_DECREF(self)

    def __dealloc__(self) -> None:
        _abandon(self)


@cython.cfunc
@cython.exceptval(check=False)
def _abandon(memory: Memory) -> cython.void:
    if type(memory.resource) is Block and not memory.captures:
        cython.cast(Block, memory.resource).abandon()


def allocate(pool: Pool, nbytes: cython.size_t) -> Memory:
    block: Block = pool.take(nbytes)
    memory: Memory = Memory.__new__(Memory)
    memory.adopt(pool.driver, block, block.address, nbytes, pool.host)
    if _captures and (capture := pool.driver.device._capture_on_this_thread()) is not None:
        capture.allocated(memory)
    if (observers := current_observers()) is not None:
        observers.allocated(memory=memory)
    return memory


def borrow(
    driver: Driver,
    lender: object,
    address: cython.size_t,
    nbytes: cython.size_t,
    host: cython.bint,
    readonly: cython.bint,
) -> Memory:
    """Wrap memory that lives as long as `lender` does."""
    memory: Memory = Memory.__new__(Memory)
    memory.adopt(driver, Keep(lender), address, nbytes, host)
    memory.readonly = readonly
    return memory


class Region:
    """Some bytes of a `Memory`, all between `_low` and `_high`. It keeps that memory alive."""

    if TYPE_CHECKING:
        _dtype: DataType | None

    def _cover(self, memory: Memory, address: cython.size_t, nbytes: cython.size_t) -> None:
        self._memory = memory
        memory.views += 1
        self._address = self._low = address
        self._high = address + nbytes
        self.nbytes = nbytes
        self.is_contiguous = True

    def __dealloc__(self) -> None:
        if self._memory is not None:
            self._memory.views -= 1

    def _admit(self, driver: Driver, writes: cython.bint) -> cython.int:
        """Raise unless work on that device may use it."""
        memory: Memory = self._memory
        if memory.resource is None:
            memory.use()
        if memory.driver is not driver:
            raise DeviceMismatchError(f"{memory} cannot be used on {driver.name}")
        if writes and memory.readonly:
            raise ArgumentError(f"{memory} is read-only")
        return 0

    def _layout(self) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        return self._address, 1, (self.nbytes,), (1,)

    def _bytes(self) -> memoryview:
        """The span of memory that the host can reach. It keeps nothing alive."""
        start: cython.p_char = cython.cast(cython.p_char, self._low)
        return cython.cast(memoryview, PyMemoryView_FromMemory(start, self._high - self._low, PyBUF_WRITE))

    def __init__(self, *arguments: object) -> None:
        raise ArgumentTypeError(f"a {type(self).__name__} comes from a device, as in `device.empty(...)`")

    @property
    def ptr(self) -> int:
        """The address of the first element."""
        self._memory.use()
        self._memory.is_pinned_down = True
        return self._address

    @property
    def device(self) -> Device:
        return self._memory.driver.device

    @property
    def is_host(self) -> bool:
        """Whether this is pinned host memory."""
        return self._memory.host

    def numpy(self) -> npt.NDArray[Any]:
        """Wait for the work queued on the device, and return a copy. A buffer gives its bytes."""
        return self.device._transfers.read(self)

    def close(self) -> None:
        """Give up the whole allocation, for all its views. Work that is already queued still finishes."""
        self._memory.close()

    def __enter__(self: _View) -> _View:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

"""Calls as plain data: what each does, touches and keeps alive.

Addresses are kept as an owner and an offset, and worked out only when the work is issued. The common kinds
refer to nothing of the user's, so the garbage collector is spared them.
"""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import Launch, Slots, slot_bytes
from cython.cimports.libc.string import memcpy

from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Owner
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.ops import CopyOp, FillOp
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.driver import pack

    READ, WRITE, NO_PARAM, GRID_X = 1, 2, -1, -2

    def access_address(access: ByteAccess) -> int: ...
    def access_low(access: ByteAccess) -> int: ...
    def access_high(access: ByteAccess) -> int: ...
    def touches_memory(access: ByteAccess) -> bool: ...
    def grid_blocks(work: KernelWork) -> int: ...
    def block_threads(work: KernelWork) -> int: ...


_DIRECTIONS = cython.declare(tuple, tuple(MemcpyKind))


@cython.no_gc
@cython.cclass
class ByteAccess:
    """A use of the bytes from `low` up to `high`."""

    if not cython.compiled:
        owner: Owner | None
        symbol: object
        offset: int
        below: int
        above: int
        mode: int
        param: int
        is_whole: bool
        is_reach: bool
        may_overrun: bool
        layout: tuple[int, tuple[int, ...], tuple[int, ...]] | None
        dtype: object

    @property
    def address(self) -> int:
        return access_address(self)

    @property
    def low(self) -> int:
        return access_low(self)

    @property
    def high(self) -> int:
        return access_high(self)

    @property
    def is_in_memory(self) -> bool:
        return touches_memory(self)

    def may_write(self) -> cython.bint:
        """Whether the bytes may change. A kernel's argument with no mode is declared `Ptr`, and so may."""
        return self.mode & WRITE != 0 or (self.mode == 0 and self.param != NO_PARAM)

    def at(self, owner: Owner | None, offset: cython.size_t) -> ByteAccess:
        """The same use of other memory."""
        moved: ByteAccess = symbolic_access(owner, None, self.mode, self.param)
        moved.offset, moved.below, moved.above, moved.layout = offset, self.below, self.above, self.layout
        moved.dtype = self.dtype
        return moved


def symbolic_access(owner: Owner | None, symbol: object, mode: cython.int, param: cython.int) -> ByteAccess:
    access: ByteAccess = ByteAccess.__new__(ByteAccess)
    access.owner, access.symbol, access.mode, access.param = owner, symbol, mode, param
    return access


def keeping(owner: Owner) -> ByteAccess:
    """An access that only keeps something alive."""
    return symbolic_access(owner, None, 0, NO_PARAM)


def foreign_access(
    address: cython.size_t, nbytes: cython.size_t, mode: cython.int, dtype: object = None
) -> ByteAccess:
    """A use of memory that another library's graph keeps alive."""
    access: ByteAccess = symbolic_access(None, None, mode, NO_PARAM)
    access.offset, access.above, access.dtype = address, nbytes, dtype
    return access


@cython.no_gc
@cython.cclass
class Work:
    """One call. Each subclass is a `kind` of it."""

    if not cython.compiled:
        kind: str
        file: str | None
        line: int

    def __init__(
        self, label: str, opaque: str, accesses: tuple[ByteAccess, ...], params: tuple[Any, ...] = ()
    ) -> None:
        self.label = label
        self.opaque = opaque
        self.accesses = accesses
        self.params = params

    def op(self) -> Any:
        """The operation as a plugin sees it, on the addresses that its memory has now."""
        raise NotImplementedError

    def issue(self, driver: Driver, stream: cython.size_t) -> cython.int:
        raise UnsupportedError(f"a {self.kind} node runs only in the graph that captured it")

    def queue_on(self, queue: Any) -> cython.int:
        """As `issue`, for work that is to run now. `issue` alone may go into a native capture."""
        return self.issue(queue.driver, queue.handle)


@cython.no_gc
@cython.cclass
class KernelWork(Work):
    kind = "kernel"

    if not cython.compiled:
        kernel: Any
        launch: Any
        arguments: bytes

    def resolve(self, launch: cython.pointer[Launch], slots: cython.p_ulonglong) -> cython.int:
        access: ByteAccess
        launch[0] = self.launch
        launch.slots = slots
        if launch.kernel == 0:
            launch.kernel = self.kernel._load()
        memcpy(slots, cython.cast(cython.p_char, self.arguments), len(self.arguments))
        for access in self.accesses:
            if access.param != NO_PARAM and access.symbol is None:
                slots[access.param] = access_address(access)
        return 0

    def op(self) -> Any:
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        self.resolve(cython.address(launch), slots)
        return pack(cython.address(launch))

    def issue(self, driver: Driver, stream: cython.size_t) -> cython.int:
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        self.resolve(cython.address(launch), slots)
        return driver.launch(cython.address(launch), stream)

    def queue_on(self, queue: Any) -> cython.int:
        if self.launch.kernel == 0 and not self.kernel._context.can_load_code(0):
            self.kernel._context.load_then_issue(queue, self)
            return 0
        return self.issue(queue.driver, queue.handle)

    def redirected(self, accesses: tuple[ByteAccess, ...]) -> KernelWork:
        """The same launch on other memory."""
        launch = cython.declare(Launch)
        slots = cython.declare(Slots)
        self.resolve(cython.address(launch), slots)
        return kernel_work(self.kernel, self.label, cython.address(launch), accesses)

    def checked(self, handle: cython.size_t, table: ByteAccess) -> KernelWork:
        """The same launch through a kernel that `kernel_specialize` gave, with its table of ranges."""
        work: KernelWork = self.redirected((*self.accesses, table))
        work.launch.kernel, work.launch.count = handle, work.launch.count + 1
        work.arguments += struct.pack("Q", access_address(table))
        work.file, work.line = self.file, self.line
        return work


def kernel_work(
    kernel: object, label: str, launch: cython.pointer[Launch], accesses: tuple[Any, ...]
) -> KernelWork:
    work: KernelWork = KernelWork.__new__(KernelWork)
    work.label, work.opaque, work.accesses, work.params = label, "", accesses, ()
    work.kernel, work.launch = kernel, launch[0]
    work.arguments = slot_bytes(launch)
    return work


@cython.no_gc
@cython.cclass
class CopyWork(Work):
    """A copy, whose accesses are the destination and then the source."""

    kind = "copy"

    if not cython.compiled:
        direction: int

    def op(self) -> Any:
        dst: ByteAccess = self.accesses[0]
        src: ByteAccess = self.accesses[1]
        return CopyOp(access_address(dst), access_address(src), dst.above, _DIRECTIONS[self.direction])

    def issue(self, driver: Driver, stream: cython.size_t) -> cython.int:
        dst: ByteAccess = self.accesses[0]
        src: ByteAccess = self.accesses[1]
        return driver.copy(access_address(dst), access_address(src), dst.above, self.direction, stream)


def copy_work(dst: ByteAccess, src: ByteAccess, direction: cython.int) -> CopyWork:
    work: CopyWork = CopyWork.__new__(CopyWork)
    work.label, work.opaque, work.accesses, work.params = "copy", "", (dst, src), ()
    work.direction = direction
    return work


@cython.no_gc
@cython.cclass
class FillWork(Work):
    kind = "fill"

    if not cython.compiled:
        byte: int

    def op(self) -> Any:
        dst: ByteAccess = self.accesses[0]
        return FillOp(access_address(dst), self.byte, dst.above)

    def issue(self, driver: Driver, stream: cython.size_t) -> cython.int:
        dst: ByteAccess = self.accesses[0]
        return driver.fill(access_address(dst), self.byte, dst.above, stream)


def fill_work(dst: ByteAccess, byte: cython.int) -> FillWork:
    work: FillWork = FillWork.__new__(FillWork)
    work.label, work.opaque, work.accesses, work.params = "fill", "", (dst,), ()
    work.byte = byte
    return work

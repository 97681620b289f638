"""One run of memory that the program has asked for, or that it has lent us."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.ref import Py_DECREF

from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Keep, Owner, Resource
from infinirt_core._memory.allocator import Allocator, Block, Shelf

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._memory.allocation import reference_count

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import _captures, capture_on_this_thread
    from infinirt_core._engine.queue import _observers


@cython.no_gc
@cython.cclass
class Scope:
    """Stands for one capture, in the allocations that were made in it."""

    if not cython.compiled:
        dropped: list[Allocation] | None


@cython.no_gc
@cython.cclass
class Allocation(Owner):
    """Device memory, or with `is_host`, memory on the host.

    An allocation is ready on every stream, yet a block that a queue has freed is safe only on that queue. So
    a borrowed block is kept if the first use writes all of it on that queue, and else is swapped for a free
    one.
    """

    if not cython.compiled:
        context: Context
        nbytes: int
        is_host: bool
        is_readonly: bool
        has_escaped: bool
        is_host_written: bool
        is_watched: bool
        is_downloaded_to: bool
        is_provisional: bool
        is_kept: bool
        home_stream: int
        views: int
        scope: Scope | None
        lease: object

    def __str__(self) -> str:
        place = "host " if self.is_host else ""
        return f"the {place}buffer of {self.nbytes} bytes at {self.address:#x} on {self.context.driver.name}"

    def before_use(self, overwriting_queue: cython.longlong) -> cython.int:
        if not self.is_provisional or self.resource is None:
            return 0
        if reference_count(cython.cast(cython.p_void, self.resource)) == 1:  # The earlier work has let it go.
            self.is_provisional = self.needs_care = False
            self.resource.holder = self.resource.epoch = 0
        elif self.resource.holder != overwriting_queue:
            allocator: Allocator = cython.cast(Allocator, cython.cast(Block, self.resource).allocator)
            shelf: Shelf = cython.cast(Shelf, cython.cast(Block, self.resource).shelf)
            block: Block | None = allocator.borrow(shelf, overwriting_queue) if overwriting_queue else None
            if block is None:
                block = allocator.take(self.nbytes)
            if self.is_provisional and self.resource is not None:  # Another thread may have come first.
                self.let_go()
                self.resource, self.address = block, block.address
                self.is_provisional = self.needs_care = block.holder != 0
            elif block.holder != 0:
                block.abandon(True)
        return 0

    def after_write(self, queue: Any) -> cython.int:
        if self.is_provisional:
            self.is_provisional = self.needs_care = False
        elif self.home_stream:
            queue.lead(self.home_stream)
        return 0

    def stay_put(self) -> cython.int:
        """Make its address final, and its memory safe for any use."""
        return self.before_use(0)

    def come_from(self, stream: cython.size_t) -> None:
        """Order our writes to it before later work on another library's stream."""
        self.home_stream, self.needs_care = stream, stream != 0

    def forget_contents(self) -> None:
        """Count the memory as never used, for a graph that writes all of it first. No work may hold it."""
        self.is_host_written = False
        self.use().epoch = 0

    def give_up_block(self) -> None:
        """Drop the block of a capture's dead temporary, which gets its address when the capture ends."""
        self.resource = None

    @property
    def is_only_in_one_capture(self) -> bool:
        """Whether one capture has its address, and neither the host nor another library has seen it."""
        return self.captures == 1 and not (self.is_host or self.has_escaped or self.is_host_written)

    def move_into(self, other: Allocation) -> None:
        """Share another's block. Both were made in captures, whose graphs never run at the same time."""
        self.resource, self.address = other.use(), other.address

    def escape(self) -> Resource:
        """Note that the program is given its address."""
        if not self.has_escaped:
            self.stay_put()
            self.has_escaped = True
            if type(self.resource) is Block:
                allocator: Allocator = cython.cast(Allocator, cython.cast(Block, self.resource).allocator)
                allocator.escaped[self.address] = cython.cast(cython.size_t, cython.cast(cython.p_void, self))
                allocator.escaped_in_order = None
        return self.use()

    def export(self) -> tuple[Any, ...]:
        """Lend the memory to another library, which must keep the result alive."""
        resource = self.escape()
        if type(resource) is Block and self.context.driver.can_synchronize():
            cython.cast(Block, resource).is_exported = True
        return self, resource

    def let_go(self) -> cython.int:
        """Tell the allocator that its block is no longer the program's."""
        if type(self.resource) is not Block:
            return 0
        is_held: cython.bint = reference_count(cython.cast(cython.p_void, self.resource)) > 1
        block: Block = cython.cast(Block, self.resource)
        if self.has_escaped:
            cython.cast(Allocator, block.allocator).escaped.pop(self.address, None)
        if is_held and not self.captures:
            block.abandon(not (self.has_escaped or self.is_host))
        return 0

    def close(self) -> None:
        self.let_go()
        Owner.close(self)
        self.lease = None
        if self.is_kept:
            self.is_kept = False
            Py_DECREF(self)

    def __dealloc__(self) -> None:
        self.let_go()


def allocate(allocator: Allocator, nbytes: cython.size_t) -> Allocation:
    capture = capture_on_this_thread(allocator.context.driver) if _captures else None
    observers = _observers
    allocation: Allocation = Allocation.__new__(Allocation)
    if capture is not None:
        allocation.scope = capture.before_allocation()
    block: Block = allocator.take_or_borrow(nbytes, capture is None and observers is None)
    allocation.context, allocation.resource = allocator.context, block
    allocation.address, allocation.nbytes = block.address, nbytes
    allocation.is_host = allocation.is_watched = allocator.is_host
    allocation.is_provisional = allocation.needs_care = block.holder != 0
    if observers is not None:
        observers.allocated(allocation=allocation)
    return allocation


def borrow(
    context: Context,
    lender: object,
    address: cython.size_t,
    nbytes: cython.size_t,
    is_host: cython.bint,
    is_readonly: cython.bint,
) -> Allocation:
    """Wrap memory that lives as long as `lender` does."""
    allocation: Allocation = Allocation.__new__(Allocation)
    keep: Keep = Keep.__new__(Keep)  # Its constructor would be a third of the cost of an import.
    keep.payload = lender
    allocation.context, allocation.resource = context, keep
    allocation.address, allocation.nbytes = address, nbytes
    allocation.is_host = allocation.is_watched = is_host
    allocation.is_readonly = is_readonly
    return allocation

"""Copies and fills between regions: strided, overlapping or pinned, queued or captured."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._engine.abi import (
    HOST_TO_DEVICE,
    HOST_TO_HOST,
    Launch,
    Slots,
    copy_direction,
)

from infinirt_core._engine.context import Context
from infinirt_core._engine.host_call import HostWork
from infinirt_core._engine.lifetimes import Keep
from infinirt_core._engine.queue import Queue
from infinirt_core._memory.allocator import Allocator, Block
from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region
from infinirt_core._transfer.strided import contiguous_runs

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import NO_PARAM, READ, WRITE, copy_work, fill_work
    from infinirt_core._memory.layout import reinterpret
    from infinirt_core._memory.region import address_of, new_region, overlap
    from infinirt_core._transfer.strided import describe_strided, strided_work

    def is_direct(queue: Queue, dst: Region, src: Region) -> bool: ...
    def fill_directly(queue: Queue, dst: Region, byte: int) -> bool: ...


class RegionTransfers:
    """One device's copies and fills. Callers admit the regions, which are of one size, and not empty."""

    def __init__(self, allocator: Allocator, pinned_allocator: Allocator) -> None:
        self.context: Context = allocator.context
        self.allocator = allocator
        self.pinned_allocator = pinned_allocator

    def temporary(self, nbytes: cython.size_t, is_host: cython.bint) -> Region:
        return new_region(self.pinned_allocator if is_host else self.allocator, nbytes)

    def copy_regions(self, queue: Queue, dst: Region, src: Region) -> cython.int:
        direction: cython.int = copy_direction(dst._allocation.is_host, src._allocation.is_host)
        if overlap(dst, src):
            between: Region = self.temporary(src.nbytes, src._allocation.is_host)
            self.copy_regions(queue, between, src)
            return self.copy_regions(queue, dst, between)
        if not (dst.is_contiguous and src.is_contiguous):
            return self.copy_strided(queue, dst, src)
        if direction == HOST_TO_HOST and not self.context.has_host_access:
            # Drivers refuse such a copy, or make the host wait for it.
            arguments = address_of(dst), address_of(src), src.nbytes
            accesses = dst._access(WRITE, NO_PARAM), src._access(READ, NO_PARAM)
            return self.call(queue, import_module("ctypes").memmove, arguments, accesses)
        if is_direct(queue, dst, src):
            target, source = dst._allocation.resource, src._allocation.resource
            return queue.copy(target, address_of(dst), source, address_of(src), src.nbytes, direction)
        return queue.submit(copy_work(dst._access(WRITE, NO_PARAM), src._access(READ, NO_PARAM), direction))

    def copy_strided(self, queue: Queue, dst: Region, src: Region) -> cython.int:
        model: TensorRegion = cython.cast(TensorRegion, src if dst.is_contiguous else dst)
        if (address_of(dst) | address_of(src)) % model._at.itemsize:
            aligned: Region = self.temporary(src.nbytes, False)
            self.copy_regions(queue, aligned, src)
            return self.copy_regions(queue, dst, aligned)
        target: TensorRegion = _shaped_like(model, dst)
        source: TensorRegion = _shaped_like(model, src)
        kernel: cython.size_t = self.context.builtin_kernel("strided_kernel")
        if not kernel:
            for dst_run, src_run in contiguous_runs(target, source):
                self.copy_regions(queue, dst_run, src_run)
            return 0
        return _launch_strided(queue, kernel, target, source, 0, is_direct(queue, dst, src))

    def fill_region(self, queue: Queue, dst: Region, byte: cython.int) -> cython.int:
        if fill_directly(queue, dst, byte):
            return 0
        if not dst.is_contiguous:
            tensor: TensorRegion = cython.cast(TensorRegion, dst)
            if kernel := self.context.builtin_kernel("strided_kernel"):
                return _launch_strided(queue, kernel, tensor, None, byte, is_direct(queue, dst, dst))
            for (run,) in contiguous_runs(tensor):
                self.fill_region(queue, run, byte)
            return 0
        access = dst._access(WRITE, NO_PARAM)
        if dst._allocation.is_host and not self.context.has_host_access:
            arguments = address_of(dst), byte, dst.nbytes
            return self.call(queue, import_module("ctypes").memset, arguments, (access,))
        return queue.submit(fill_work(access, byte))

    def fill_elements(
        self, queue: Queue, dst: TensorRegion, word: cython.ulonglong, is_unseen: cython.bint
    ) -> cython.bint:
        """Set each element, and say whether the backend has a kernel for that. `word` is full of elements.

        With `is_unseen`, no observer learns of it.
        """
        kernel: cython.size_t = self.context.builtin_kernel("element_fill_kernel")
        if kernel:
            _launch_strided(queue, kernel, dst, None, word, is_unseen or is_direct(queue, dst, dst))
        return kernel != 0

    def call(self, queue: Queue, function: Any, args: tuple[Any, ...], accesses: tuple[Any, ...]) -> int:
        """Queue a host function."""
        self.context.preload()
        return queue.submit(HostWork(queue.driver, function, args, accesses))

    def start_writing(self, dst: Block, data: bytes) -> None:
        """Queue a little data for new device memory on the transfer queue. No capture sees it."""
        queue: Queue = self.context.transfer_queue
        start: cython.size_t = cython.cast(cython.size_t, cython.cast(cython.p_char, data))
        queue.copy(dst, dst.address, Keep(data), start, len(data), HOST_TO_DEVICE)


@cython.cfunc
def _launch_strided(
    queue: Queue,
    kernel: cython.size_t,
    dst: TensorRegion,
    src: TensorRegion | None,
    filler: cython.ulonglong,
    directly: cython.bint,
) -> cython.int:
    launch = cython.declare(Launch)
    slots = cython.declare(Slots)
    if not directly:
        return queue.submit(strided_work(kernel, dst, src, filler))
    launch.slots = slots
    describe_strided(cython.address(launch), kernel, dst, src, filler)
    queue.hold(None if src is None else src._allocation.resource)
    queue.begin_call(dst._allocation.resource)
    try:
        return queue.driver.launch(cython.address(launch), queue.handle)
    finally:
        queue.end_call()


@cython.cfunc
def _shaped_like(model: TensorRegion, region: Region) -> TensorRegion:
    if isinstance(region, TensorRegion) and region._dtype is model._dtype:
        tensor: TensorRegion = cython.cast(TensorRegion, region)
        if tensor._has_shape(model._at.rank, model._at.shape):
            return tensor
    return reinterpret(region, model._dtype, model.shape)

"""Transfers of NumPy arrays that are not dense, that find their stream busy, or that are captured."""

from __future__ import annotations

from collections.abc import Awaitable
from math import inf

import numpy as np
from numpy.lib.array_utils import byte_bounds

from infinirt_core._engine.queue import Queue, current_observers
from infinirt_core._engine.work import NO_PARAM, READ, WRITE, keeping
from infinirt_core._memory.layout import TensorRegion, blank_tensor
from infinirt_core._memory.region import Region, borrowed_span
from infinirt_core._transfer import staging
from infinirt_core._transfer.pieces import Array, as_array, copy_array, for_staging, split, strided_array
from infinirt_core._transfer.regions import RegionTransfers
from infinirt_core._transfer.staging import SMALL_BYTES
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

# The pinned memory that one array's queued transfer passes through.
_STAGING = 16 << 20


class ArrayTransfers:
    def __init__(self, regions: RegionTransfers) -> None:
        self._regions = regions
        self._context = regions.context

    def admit(self, dst: object, src: object) -> None:
        """Raise unless each side that is an array can be copied as bytes."""
        for side, what in ((dst, "dst"), (src, "src")):
            if isinstance(side, np.ndarray) and side.dtype.hasobject:
                raise ArgumentTypeError(f"{what} holds Python objects, which cannot be copied as bytes")
        if isinstance(dst, np.ndarray) and not dst.flags.writeable:
            raise ArgumentError("dst is read-only")

    def copy(self, queue: Queue, dst: Region | Array, src: Region | Array) -> None:
        if not isinstance(src, Region):
            target = dst if isinstance(dst, Region) else self._regions.temporary(src.nbytes, True)
            self._upload(queue, target, src)
            src = target
        if not isinstance(dst, Region):
            self._download(queue, dst, src)

    def span_of(self, array: Array, is_host: bool) -> Region:
        """A region over all the bytes that the array reaches, which keeps it alive."""
        low, high = byte_bounds(array)
        return borrowed_span(self._context, array, low, high, is_host, not array.flags.writeable)

    def read_idle(self, array: Array, src: Region) -> None:
        """Copy from a region that no queued work uses."""
        if self._is_on_host(src) and isinstance(src, TensorRegion):
            copy_array(array, strided_array(src))
        else:
            queue = self._context.helper_queue()
            self._read(queue, array, self._densely(queue, src))

    async def arrival(self, copied: Awaitable[None], array: Array, staged: Region | None) -> Array:
        """The array, once a queued copy has filled it, or has filled the pinned memory `staged` for it."""
        await copied
        if staged is not None:
            copy_array(array, as_array(staged, array))
        return array

    def write_now(self, dst: Region, array: Array) -> None:
        """Copy into a new, contiguous region. No capture sees it."""
        if observers := current_observers():
            observers.host_accessed(region=dst, writes=True)
        needs_kernel = not self._is_on_host(dst) and self._is_worth_turning(array)
        queue = self._context.helper_queue() if needs_kernel else self._context.transfer_queue
        self._write(queue, dst, array)
        queue.drain(inf)

    def _write(self, queue: Queue, dst: Region, array: Array) -> None:
        """Take an array's bytes now, on an idle stream."""
        dst._allocation.stay_put()
        dst._allocation.is_host_written = True
        self._await_downloads(array)
        pinned = self._regions.pinned_allocator
        if self._is_on_host(dst):
            copy_array(as_array(dst, array), array)
        elif self._is_worth_turning(array):
            room, turned = self._turned(array)
            staging.upload(pinned, queue, room, *for_staging(array.T, True))
            self._regions.copy_regions(queue, dst, turned)
        elif array.size:
            staging.upload(pinned, queue, dst, *for_staging(array, True))

    def _read(self, queue: Queue, array: Array, src: Region) -> None:
        """Fill an array now, after what is on the stream."""
        src._allocation.stay_put()
        pinned = self._regions.pinned_allocator
        if self._is_on_host(src):
            queue.drain(inf)
            copy_array(array, as_array(src, array))
        elif self._is_worth_turning(array):
            room, turned = self._turned(array)
            self._regions.copy_regions(queue, turned, src)
            staging.download(pinned, queue, room, *for_staging(array.T, False))
        else:
            staging.download(pinned, queue, src, *for_staging(array, False))

    def _is_worth_turning(self, array: Array) -> bool:
        """Whether it is large and in Fortran order, which the device transposes far faster than the host."""
        is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        is_large = array.nbytes > SMALL_BYTES and array.itemsize <= 8
        return is_fortran and is_large and bool(self._context.builtin_kernel("strided_kernel"))

    def _turned(self, array: Array) -> tuple[Region, TensorRegion]:
        """Room on the device for such an array's bytes, and that room as a tensor of its shape."""
        room = self._regions.temporary(array.nbytes, False)
        room._allocation.stay_put()
        strides = [stride // array.itemsize for stride in array.strides]
        dtype = f"uint{8 * array.itemsize}"
        return room, blank_tensor()._lay_over(room._allocation, 0, dtype, array.shape, strides)

    def _densely(self, queue: Queue, region: Region) -> Region:
        if region.is_contiguous:
            return region
        dense = self._regions.temporary(region.nbytes, False)
        self._regions.copy_regions(queue, dense, region)
        return dense

    def _is_free(self, queue: Queue) -> bool:
        """Whether the host can do a transfer now, in place of queueing it."""
        return queue.recorder is None and current_observers() is None and queue.is_idle()

    def _upload(self, queue: Queue, dst: Region, array: Array) -> None:
        if queue.recorder is not None:
            dense = dst if dst.is_contiguous else self._regions.temporary(dst.nbytes, False)
            if not self._context.downloads.fences:  # A download that lands would look like a refill.
                queue.recorder.watch_upload(array)
            self._transfer_in_order(queue, dense, array, is_upload=True)
        elif dst.is_contiguous and self._is_free(queue):
            dense = dst
            self._write(queue, dst, array)
            if dst._allocation.home_stream:
                queue.lead(dst._allocation.home_stream)
        else:
            dense = self._regions.temporary(dst.nbytes, dst.is_host or dst.nbytes <= SMALL_BYTES)
            self.write_now(dense, array)
        if dense is not dst:
            self._regions.copy_regions(queue, dst, dense)

    def _download(self, queue: Queue, array: Array, src: Region) -> None:
        is_free = self._is_free(queue)
        dense = self._densely(queue, src)
        if is_free:
            self._await_downloads(array)
            self._read(queue, array, dense)
            return
        self._transfer_in_order(queue, dense, array, is_upload=False)
        if queue.recorder is None:
            self._context.downloads.add(*byte_bounds(array), queue)

    def _transfer_in_order(self, queue: Queue, region: Region, array: Array, is_upload: bool) -> None:
        """Queue a transfer that touches the array only when its turn comes."""
        regions = self._regions
        span = self.span_of(array, True)
        span._allocation.is_downloaded_to = not is_upload
        if self._context.has_host_access and array.flags.c_contiguous:
            regions.copy_regions(queue, *((region, span) if is_upload else (span, region)))
            return
        room = regions.temporary(min(array.nbytes, _STAGING), True)
        done = 0
        for piece in split(array, room.nbytes):
            part, stage = region._part(done, piece.nbytes), room._part(0, piece.nbytes)
            staged = as_array(stage, piece)
            if is_upload:
                regions.call(queue, copy_array, (staged, piece), (stage._access(WRITE, NO_PARAM),))
                regions.copy_regions(queue, part, stage)
            else:
                regions.copy_regions(queue, stage, part)
                accesses = stage._access(READ, NO_PARAM), keeping(span._allocation)
                regions.call(queue, copy_array, (piece, staged), accesses)
            done += piece.nbytes

    def _await_downloads(self, array: Array) -> None:
        """Wait for queued downloads into an array that the host is about to use."""
        if self._context.downloads.fences:
            self._context.downloads.await_range(*byte_bounds(array))

    def _is_on_host(self, region: Region) -> bool:
        return self._context.has_host_access or region.is_host

"""Every copy and fill that is not one driver call: arrays, strides, overlap, pinned memory, capture."""

from __future__ import annotations

import ctypes
import threading
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from infinirt_core.device import staging
from infinirt_core.device.array_pieces import Array, address_of, as_array, copy_array, for_staging, split
from infinirt_core.device.buffer import Buffer, byte_view, new_buffer
from infinirt_core.device.control import eager_work
from infinirt_core.device.dtype import as_dtype
from infinirt_core.device.foreign_arrays import as_region, is_host_array
from infinirt_core.device.graph_param import Param
from infinirt_core.device.host_arrays import host_array, strided_array, to_array
from infinirt_core.device.host_call import host_work
from infinirt_core.device.memory import Region, borrow
from infinirt_core.device.queue import Queue, active_captures, current_observers
from infinirt_core.device.staging import SMALL_BYTES, download_dense, upload_dense, zero_now
from infinirt_core.device.strided import contiguous_runs, strided_work
from infinirt_core.device.tensor import TensorView, reinterpret
from infinirt_core.device.upkeep import drain_all
from infinirt_core.device.work import READ, WRITE, Work
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError
from infinirt_core.plugin.ops import CopyOp, FillOp
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core.device.device import Device

Copyable: TypeAlias = Any
"""A `Buffer`, a `TensorView`, a `Param`, a host buffer such as a NumPy array, or another library's array."""

# The pinned memory that one array's queued transfer passes through.
_STAGING = 16 << 20


class Transfers:
    """One device's transfers. Immediate ones run on a private stream, which no capture sees."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._driver = device._driver
        self._lane = device._lane
        self._downloads_lock = threading.RLock()

    to_array = staticmethod(to_array)

    @cached_property
    def _strided_kernel(self) -> int | None:
        if "strided_kernel" in self._driver.hooks:
            self._driver.strided_kernel = self._driver.call("strided_kernel")
        return self._driver.strided_kernel or None

    def copy(self, queue: Queue, dst: object, src: object) -> None:
        if isinstance(dst, Param) or isinstance(src, Param):
            return _record_with_param(queue, "copy", (dst, src))
        target, source = self.operand(queue, dst, "dst", True), self.operand(queue, src, "src", False)
        _check_alike(target, source, are_typed=_is_typed(dst) and _is_typed(src))
        if not target.nbytes:
            return None
        if isinstance(source, Region):
            if isinstance(target, Region):
                return self._copy_regions(queue, target, source)
            return self._download(queue, target, source)
        if isinstance(target, Region):
            return self._upload(queue, target, source)
        between = self._temporary(source.nbytes, host=True)
        self._upload(queue, between, source)
        return self._download(queue, target, between)

    def fill(self, queue: Queue, dst: object, byte: int) -> None:
        if isinstance(dst, Param):
            _record_with_param(queue, "fill", (dst, byte))
            return
        target = self.operand(queue, dst, "dst", writes=True)
        if not target.nbytes:
            return
        if not isinstance(target, Region):
            between = self._temporary(target.nbytes, host=True)
            self.fill(queue, between, byte)
            self._download(queue, target, between)
        elif isinstance(target, TensorView) and not target.is_contiguous:
            if self._strided_kernel is not None:
                queue.submit(strided_work(self._strided_kernel, target, None, byte))
            else:
                for (run,) in contiguous_runs(target):
                    self.fill(queue, run, byte)
        elif target.is_host and not self._driver.has_host_access:
            work = host_work(self._driver, ctypes.memset, (target._address, byte, target.nbytes))
            queue.submit(work.touch(target, WRITE))
        else:
            queue.submit(Work(FillOp(target._address, byte, target.nbytes), "fill").touch(target, WRITE))

    def operand(self, queue: Queue, value: Any, what: str, writes: bool) -> Region | Array:
        if not isinstance(value, (Region, np.ndarray)) and not is_host_array(value):
            value = value if (region := as_region(value, queue)) is None else region
        if isinstance(value, Region):
            value._admit(self._driver, writes)
            return value
        return host_array(value, what, writes)

    def read(self, region: Region) -> Array:
        """Wait for the device, and return a copy of the region."""
        region._admit(self._driver, False)
        for capture in tuple(active_captures()):
            if capture.restricts_this_thread() or (
                capture.is_on_this_thread() and capture.uses(region._memory)
            ):
                capture.forbid("reading memory back")
        drain_all(self._driver, inf)
        if observers := current_observers():
            observers.host_accessed(region=region, writes=False)
        tensor = region if isinstance(region, TensorView) else reinterpret(region, "uint8", -1)
        array = np.empty(tensor.shape, tensor.dtype.dtype)
        if not array.size or download_dense(self._lane, array, tensor, -1):
            return array
        if self._is_on_host(tensor):
            copy_array(array, strided_array(tensor))
        else:
            self._read_now(self._lane, array, self._densely(self._lane, tensor))
        return array

    def write_now(self, dst: Region, array: Array) -> None:
        """Copy an array into contiguous memory that no queued work uses."""
        dst._memory.is_pinned_down = True
        if observers := current_observers():
            observers.host_accessed(region=dst, writes=True)
        if self._is_on_host(dst) or not upload_dense(self._lane, dst, array, -1):
            self._write(self._lane, dst, array)
        self._lane.drain(inf)

    def zero_now(self, dst: Region) -> None:
        if observers := current_observers():
            observers.host_accessed(region=dst, writes=True)
        zero_now(self._lane, dst)

    def _write(self, queue: Queue, dst: Region, array: Array) -> None:
        """Take an array's bytes now, on an idle stream."""
        self._await_downloads(array)
        if self._is_on_host(dst):
            copy_array(as_array(dst, array), array)
        elif turned := self._turned(dst, array):
            staging.upload(queue, turned[0], *for_staging(array.T, True))
            self._copy_regions(queue, dst, turned[1])
        elif array.size:
            staging.upload(queue, dst, *for_staging(array, True))

    def _read_now(self, queue: Queue, array: Array, src: Region) -> None:
        if self._is_on_host(src):
            copy_array(array, as_array(src, array))
        elif turned := self._turned(src, array):
            self._copy_regions(queue, turned[1], src)
            staging.download(queue, turned[0], *for_staging(array.T, False))
        else:
            staging.download(queue, src, *for_staging(array, False))

    def _turned(self, region: Region, array: Array) -> tuple[Buffer, TensorView] | None:
        """Room for a large Fortran-ordered array, and that as a tensor: the device transposes far faster."""
        is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        if (
            not is_fortran
            or array.nbytes <= SMALL_BYTES
            or self._strided_kernel is None
            or array.itemsize > 8
        ):
            return None
        room = self._temporary(array.nbytes, host=False)
        return room, reinterpret(room, f"uint{8 * array.itemsize}", array.shape[::-1]).T

    def _copy_regions(self, queue: Queue, dst: Region, src: Region) -> None:
        if dst._low < src._high and src._low < dst._high:
            between = self._temporary(src.nbytes, src.is_host)
            self._copy_regions(queue, between, src)
            self._copy_regions(queue, dst, between)
        elif not (dst.is_contiguous and src.is_contiguous):
            self._copy_strided(queue, dst, src)
        elif dst.is_host and src.is_host and not self._driver.has_host_access:
            # Drivers refuse such a copy, or make the host wait for it.
            work = host_work(self._driver, ctypes.memmove, (dst._address, src._address, src.nbytes))
            queue.submit(work.touch(dst, WRITE).touch(src, READ))
        else:
            direction = MemcpyKind((not dst.is_host) + 2 * (not src.is_host))
            op = CopyOp(dst._address, src._address, src.nbytes, direction)
            queue.submit(Work(op, "copy").touch(dst, WRITE).touch(src, READ))

    def _copy_strided(self, queue: Queue, dst: Region, src: Region) -> None:
        model = src if dst.is_contiguous else dst
        assert isinstance(model, TensorView)
        other = dst if model is src else src
        if not other.is_contiguous or other._address % model.dtype.itemsize == 0:
            target, source = _shaped_like(model, dst), _shaped_like(model, src)
            if self._strided_kernel is not None:
                queue.submit(strided_work(self._strided_kernel, target, source))
            else:
                for runs in contiguous_runs(target, source):
                    self._copy_regions(queue, *runs)
        else:
            aligned = self._temporary(src.nbytes, host=False)
            self._copy_regions(queue, aligned, src)
            self._copy_regions(queue, dst, aligned)

    def _densely(self, queue: Queue, region: Region) -> Region:
        if region.is_contiguous:
            return region
        dense = self._temporary(region.nbytes, host=False)
        self._copy_regions(queue, dense, region)
        return dense

    def _is_free(self, queue: Queue) -> bool:
        """Whether the host can do a transfer now, in place of queueing it."""
        return queue.recorder is None and current_observers() is None and queue.is_idle()

    def _upload(self, queue: Queue, dst: Region, array: Array) -> None:
        if queue.recorder is not None:
            dense = dst if dst.is_contiguous else self._temporary(dst.nbytes, host=False)
            self._transfer_in_order(queue, dense, array, upload=True)
        elif dst.is_contiguous and self._is_free(queue):
            dense = dst
            dst._memory.is_pinned_down = True
            self._write(queue, dst, array)
        else:
            dense = self._temporary(dst.nbytes, host=dst.is_host or dst.nbytes <= SMALL_BYTES)
            self.write_now(dense, array)
        if dense is not dst:
            self._copy_regions(queue, dst, dense)

    def _download(self, queue: Queue, array: Array, src: Region) -> None:
        is_free = self._is_free(queue)
        dense = self._densely(queue, src)
        if is_free:
            self._await_downloads(array)
            queue.drain(inf)
            self._read_now(queue, array, dense)
            return
        self._transfer_in_order(queue, dense, array, upload=False)
        if queue.recorder is None and (fence := queue.fence()) is not None:
            self.forget_finished_downloads()
            self._driver.downloads.append((*byte_bounds(array), queue, fence))

    def _transfer_in_order(self, queue: Queue, region: Region, array: Array, upload: bool) -> None:
        """Queue a transfer that touches the array only when its turn comes."""
        if self._driver.has_host_access and array.flags.c_contiguous:
            address = address_of(array)
            memory = borrow(self._driver, array, address, array.nbytes, True, False)
            borrowed = byte_view(memory, address, array.nbytes)
            self._copy_regions(queue, *((region, borrowed) if upload else (borrowed, region)))
            return
        room = self._temporary(min(array.nbytes, _STAGING), host=True)
        done = 0
        for piece in split(array, room.nbytes):
            part, done = byte_view(region._memory, region._address + done, piece.nbytes), done + piece.nbytes
            stage = room[: piece.nbytes]
            staged = as_array(stage, piece)
            if upload:
                queue.submit(host_work(self._driver, copy_array, (staged, piece)).touch(stage, WRITE))
                self._copy_regions(queue, part, stage)
            else:
                self._copy_regions(queue, stage, part)
                queue.submit(host_work(self._driver, copy_array, (piece, staged)).touch(stage, READ))

    def _await_downloads(self, array: Array) -> None:
        """The host is about to use the array, so a queued download into it must land first."""
        if self._driver.downloads:
            self.forget_finished_downloads()
            low, high = byte_bounds(array)
            for start, end, queue, fence in tuple(self._driver.downloads):
                if low < end and start < high:
                    queue.await_fence(fence, inf)

    def forget_finished_downloads(self) -> None:
        downloads = self._driver.downloads
        with self._downloads_lock:
            while downloads and self._driver.event_done(downloads[0][3].value):
                downloads.popleft()

    def _is_on_host(self, region: Region) -> bool:
        return self._driver.has_host_access or region.is_host

    def _temporary(self, nbytes: int, host: bool) -> Buffer:
        return new_buffer(self._device._host_pool if host else self._device._pool, nbytes)


def _record_with_param(queue: Queue, method: str, args: tuple[Any, ...]) -> None:
    if queue.recorder is None:
        raise next(each for each in args if isinstance(each, Param)).outside_a_capture()
    queue.submit(eager_work(method, lambda stream, *given: getattr(stream, method)(*given), args))


def _shaped_like(model: TensorView, region: Region) -> TensorView:
    if region.is_contiguous:
        return reinterpret(region, model.dtype, model.shape)
    assert isinstance(region, TensorView)
    return region


def _is_typed(side: object) -> bool:
    return hasattr(side, "dtype")


def _check_alike(dst: Region | Array, src: Region | Array, are_typed: bool) -> None:
    if are_typed and isinstance(dst, (TensorView, np.ndarray)) and isinstance(src, (TensorView, np.ndarray)):
        if as_dtype(dst.dtype) is not as_dtype(src.dtype):
            raise ArgumentTypeError(f"a copy does not convert: dst has dtype {dst.dtype} and src {src.dtype}")
        dense = [side.is_contiguous for side in (dst, src) if isinstance(side, TensorView)]
        if dense == [False, False] and dst.shape != src.shape:
            raise ArgumentError(f"strided views must have one shape: dst has {dst.shape} and src {src.shape}")
    if dst.nbytes != src.nbytes:
        raise ArgumentError(f"the sizes of a copy differ: dst has {dst.nbytes} bytes and src {src.nbytes}")

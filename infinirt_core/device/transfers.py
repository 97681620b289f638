"""Every copy and fill that is not one driver call: arrays, strides, overlap, pinned memory, capture."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import byte_bounds

from infinirt_core.device.buffer import Buffer, byte_view, new_buffer
from infinirt_core.device.checks import wrong_type
from infinirt_core.device.dtype import DTypeLike, as_dtype
from infinirt_core.device.host_call import host_work
from infinirt_core.device.memory import Region, borrow
from infinirt_core.device.queue import Queue, active_captures
from infinirt_core.device.strided import contiguous_runs, strided_work
from infinirt_core.device.tensor import TensorView, reinterpret
from infinirt_core.device.upkeep import drain_all
from infinirt_core.device.work import READ, WRITE, Work
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError
from infinirt_core.plugin.ops import CopyOp, FillOp
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core.device.device import Device
    from infinirt_core.device.resource import Handle

Array: TypeAlias = npt.NDArray[Any]
Copyable: TypeAlias = Region | Array | bytes | bytearray | memoryview

# Up to this size, an upload is a copy into pinned memory, and the host does not wait.
_SMALL_UPLOAD = 256 << 10
# The pinned memory that one array's queued transfer passes through.
_STAGING = 16 << 20


class Transfers:
    """One device's transfers. Immediate ones run on a private stream, which no capture sees."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._driver = device._driver
        self._host_access = bool(device.capabilities["host_access"])
        self._downloads: deque[tuple[int, int, Queue, Handle]] = deque()
        self._downloads_lock = threading.RLock()

    @cached_property
    def _strided_kernel(self) -> int | None:
        return self._driver.call("strided_kernel") if "strided_kernel" in self._driver.hooks else None

    def copy(self, queue: Queue, dst: object, src: object) -> None:
        target, source = self.operand(dst, "dst", writes=True), self.operand(src, "src", writes=False)
        _check_alike(dst, src, target.nbytes, source.nbytes)
        if not target.nbytes:
            return
        if isinstance(source, Region):
            if isinstance(target, Region):
                self._copy_regions(queue, target, source)
            else:
                self._download(queue, target, source)
        elif isinstance(target, Region):
            self._upload(queue, target, source)
        else:
            between = self._temporary(source.nbytes, host=True)
            self._upload(queue, between, source)
            self._download(queue, target, between)

    def fill(self, queue: Queue, dst: object, byte: int) -> None:
        target = self.operand(dst, "dst", writes=True)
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
        elif target.is_host and not self._host_access:
            work = host_work(self._driver, ctypes.memset, (target._address, byte, target.nbytes))
            queue.submit(work.touch(target, WRITE))
        else:
            queue.submit(Work(FillOp(target._address, byte, target.nbytes), "fill").touch(target, WRITE))

    def operand(self, value: Any, what: str, writes: bool) -> Region | Array:
        if isinstance(value, Region):
            value._admit(self._driver, writes)
            return value
        return self.host_array(value, what, writes)

    @staticmethod
    def host_array(value: Any, what: str, writes: bool) -> Array:
        if not isinstance(value, (np.ndarray, bytes, bytearray, memoryview)):
            wrong_type(value, what, "a Buffer, a TensorView or a NumPy array")
        array = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
        if array.dtype.hasobject:
            raise ArgumentTypeError(f"{what} holds Python objects, which cannot be copied as bytes")
        if writes and not array.flags.writeable:
            raise ArgumentError(f"{what} is read-only")
        return array

    def read(self, region: Region) -> Array:
        """Wait for the device, and return a copy of the region."""
        region._admit(self._driver, False)
        for capture in tuple(active_captures()):
            if capture.restricts_this_thread() or (
                capture.is_on_this_thread() and capture.uses(region._memory)
            ):
                capture.forbid("reading memory back")
        drain_all(self._driver)
        tensor = region if isinstance(region, TensorView) else reinterpret(region, "uint8", -1)
        array = np.empty(tensor.shape, tensor.dtype.dtype)
        if array.size and self._is_on_host(tensor):
            strides = [stride * array.itemsize for stride in tensor.strides]
            offset = tensor._address - tensor._low
            array[...] = np.ndarray(array.shape, array.dtype, tensor._bytes(), offset, strides)
        elif array.size:
            self._read_now(array, self._densely(self._device._lane, tensor))
        return array

    def write_now(self, dst: Region, array: Array) -> None:
        """Copy an array into contiguous memory that no queued work uses."""
        self._await_downloads(array)
        if self._is_on_host(dst):
            _as_array(dst, array)[...] = array
        else:
            self._copy_now(dst, self._borrow(np.ascontiguousarray(array)))

    def zero_now(self, dst: Region) -> None:
        if self._is_on_host(dst):
            ctypes.memset(dst._address, 0, dst.nbytes)
        else:
            self.fill(self._device._lane, dst, 0)
            self._device._lane.drain(inf)

    def _read_now(self, array: Array, src: Region) -> None:
        if self._is_on_host(src):
            array[...] = _as_array(src, array)
        elif array.flags.c_contiguous:
            self._copy_now(self._borrow(array), src)
        else:
            dense = np.empty(array.shape, array.dtype)
            self._read_now(dense, src)
            array[...] = dense

    def _copy_now(self, dst: Region, src: Region) -> None:
        if dst.nbytes:
            self._device._lane.submit(_copy_work(dst, src))
            self._device._lane.drain(inf)

    def _copy_regions(self, queue: Queue, dst: Region, src: Region) -> None:
        if dst._low < src._high and src._low < dst._high:
            between = self._temporary(src.nbytes, src.is_host)
            self._copy_regions(queue, between, src)
            self._copy_regions(queue, dst, between)
        elif not (dst.is_contiguous and src.is_contiguous):
            self._copy_strided(queue, dst, src)
        elif dst.is_host and src.is_host and not self._host_access:
            # Drivers refuse such a copy, or make the host wait for it.
            work = host_work(self._driver, ctypes.memmove, (dst._address, src._address, src.nbytes))
            queue.submit(work.touch(dst, WRITE).touch(src, READ))
        else:
            queue.submit(_copy_work(dst, src))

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

    def _upload(self, queue: Queue, dst: Region, array: Array) -> None:
        if queue.recorder is not None:
            dense = dst if dst.is_contiguous else self._temporary(dst.nbytes, host=False)
            self._transfer_in_order(queue, dense, array, upload=True)
        elif dst.is_contiguous and (self._is_on_host(dst) or dst.nbytes > _SMALL_UPLOAD) and queue.is_idle():
            dense = dst
            self.write_now(dst, array)
        else:
            dense = self._temporary(dst.nbytes, host=dst.is_host or dst.nbytes <= _SMALL_UPLOAD)
            self.write_now(dense, array)
        if dense is not dst:
            self._copy_regions(queue, dst, dense)

    def _download(self, queue: Queue, array: Array, src: Region) -> None:
        src = self._densely(queue, src)
        if queue.recorder is None and queue.is_idle():
            self._read_now(array, src)
            return
        self._transfer_in_order(queue, src, array, upload=False)
        if queue.recorder is None and (fence := queue.fence()) is not None:
            self._forget_finished_downloads()
            self._downloads.append((*byte_bounds(array), queue, fence))

    def _transfer_in_order(self, queue: Queue, region: Region, array: Array, upload: bool) -> None:
        """Queue a transfer that touches the array only when its turn comes."""
        if self._host_access and array.flags.c_contiguous:
            borrowed = self._borrow(array)
            self._copy_regions(queue, *((region, borrowed) if upload else (borrowed, region)))
            return
        pieces = [array]
        if array.flags.c_contiguous:
            flat = array.reshape(-1).view(np.uint8)
            pieces = [flat[start : start + _STAGING] for start in range(0, flat.size, _STAGING)]
        staging = self._temporary(pieces[0].nbytes, host=True)
        for number, piece in enumerate(pieces):
            stage = staging[: piece.nbytes]
            part = byte_view(region._memory, region._address + number * _STAGING, piece.nbytes)
            staged = _as_array(stage, piece)
            if upload:
                queue.submit(host_work(self._driver, np.copyto, (staged, piece)).touch(stage, WRITE))
                self._copy_regions(queue, part, stage)
            else:
                self._copy_regions(queue, stage, part)
                queue.submit(host_work(self._driver, np.copyto, (piece, staged)).touch(stage, READ))

    def _await_downloads(self, array: Array) -> None:
        """An upload takes its bytes at once, so a queued download into them must land first."""
        self._forget_finished_downloads()
        if self._downloads:
            low, high = byte_bounds(array)
            for start, end, queue, fence in tuple(self._downloads):
                if low < end and start < high:
                    queue.await_fence(fence, inf)

    def _forget_finished_downloads(self) -> None:
        with self._downloads_lock:
            while self._downloads and self._driver.event_done(self._downloads[0][3].value):
                self._downloads.popleft()

    def _is_on_host(self, region: Region) -> bool:
        return self._host_access or region.is_host

    def _temporary(self, nbytes: int, host: bool) -> Buffer:
        return new_buffer(self._device._host_pool if host else self._device._pool, nbytes)

    def _borrow(self, array: Array) -> Buffer:
        address = array.ctypes.data
        return byte_view(
            borrow(self._driver, array, address, array.nbytes, True, False), address, array.nbytes
        )


def to_array(data: npt.ArrayLike, dtype: DTypeLike | None) -> Array:
    """Host data as an array in this machine's byte order."""
    if isinstance(data, Region):
        wrong_type(data, "data", "on the host (`Stream.copy` copies tensors)")
    wanted = None if dtype is None else as_dtype(dtype).dtype
    try:
        array = np.asarray(data, wanted)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the data is not an array of numbers that fit: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _copy_work(dst: Region, src: Region) -> Work:
    direction = MemcpyKind((not dst.is_host) + 2 * (not src.is_host))
    op = CopyOp(dst._address, src._address, src.nbytes, direction)
    return Work(op, "copy").touch(dst, WRITE).touch(src, READ)


def _as_array(region: Region, model: Array) -> Array:
    return np.ndarray(model.shape, model.dtype, region._bytes())


def _shaped_like(model: TensorView, region: Region) -> TensorView:
    if region.is_contiguous:
        return reinterpret(region, model.dtype, model.shape)
    assert isinstance(region, TensorView)
    return region


def _check_alike(dst: object, src: object, dst_bytes: int, src_bytes: int) -> None:
    if isinstance(dst, (TensorView, np.ndarray)) and isinstance(src, (TensorView, np.ndarray)):
        if as_dtype(dst.dtype) is not as_dtype(src.dtype):
            raise ArgumentTypeError(f"a copy does not convert: dst has dtype {dst.dtype} and src {src.dtype}")
        dense = [side.is_contiguous for side in (dst, src) if isinstance(side, TensorView)]
        if dense == [False, False] and dst.shape != src.shape:
            raise ArgumentError(f"strided views must have one shape: dst has {dst.shape} and src {src.shape}")
    if dst_bytes != src_bytes:
        raise ArgumentError(f"the sizes of a copy differ: dst has {dst_bytes} bytes and src {src_bytes}")

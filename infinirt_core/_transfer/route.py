"""The one place that decides how a copy or fill is done. A side is a region or a NumPy array."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.buffer import (
    Py_buffer,
    PyBUF_C_CONTIGUOUS,
    PyBUF_WRITABLE,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cython.cimports.infinirt_core.plugin._threads.parallel_copy import copy_bytes
from cython.cimports.libc.math import INFINITY

from infinirt_core._engine.dtype import KNOWN_DTYPES, as_dtype
from infinirt_core._engine.queue import Queue
from infinirt_core._memory.layout import TensorRegion
from infinirt_core._memory.region import Region
from infinirt_core._transfer.regions import RegionTransfers
from infinirt_core._transfer.staging import SMALL_BYTES
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import _captures
    from infinirt_core._engine.queue import current_observers
    from infinirt_core._memory.region import address_of
    from infinirt_core._transfer.staging import download, upload

SMALL = cython.declare(cython.size_t, SMALL_BYTES)
_DTYPES = cython.declare(dict, KNOWN_DTYPES)
# `numpy.empty`, once a read has needed it.
_empty = cython.declare(object, None)


class Transfers(RegionTransfers):
    """One device's transfers, and through its base, its allocators."""

    if not cython.compiled:
        _arrays: Any

    def arrays(self) -> Any:
        if self._arrays is None:
            # That module needs NumPy, which is slow to import.
            from infinirt_core._transfer.arrays import ArrayTransfers

            self._arrays = ArrayTransfers(self)
        return self._arrays

    def array_like(self, region: Region) -> Any:
        """A new array for the region's values."""
        global _empty
        if _empty is None:
            _empty = import_module("numpy").empty
        if region._dtype is None:
            return _empty(region.nbytes, "uint8")
        return _empty(region.shape, region._dtype.dtype)  # type: ignore[attr-defined]

    def copy(self, queue: Queue, dst: Any, src: Any, are_typed: cython.bint) -> cython.int:
        """Queue a copy. With `are_typed`, two sides that have a dtype and a shape must agree in them."""
        to_region: cython.bint = isinstance(dst, Region)
        from_region: cython.bint = isinstance(src, Region)
        target: Region = cython.cast(Region, dst if to_region else None)
        source: Region = cython.cast(Region, src if from_region else None)
        if to_region:
            target._admit(queue.driver, True)
        if from_region:
            source._admit(queue.driver, False)
        if to_region and from_region:
            if not _are_alike(target, source):
                _check_alike(dst, src, are_typed)
            return self.copy_regions(queue, target, source) if source.nbytes else 0
        if to_region and self.move_dense(queue, target, src, are_typed, True):
            return 0
        if from_region and self.move_dense(queue, source, dst, are_typed, False):
            return 0
        self.arrays().admit(dst, src)
        if are_typed and not (from_region or src.dtype.isnative) and queue.recorder is None:
            # A capture must read the array itself at each replay, so there it is refused.
            src = src.astype(src.dtype.newbyteorder("="))
        _check_alike(dst, src, are_typed)
        if src.nbytes:
            self.arrays().copy(queue, dst, src)
        return 0

    def fill(self, queue: Queue, dst: Any, byte: cython.int) -> cython.int:
        if isinstance(dst, Region):
            target: Region = cython.cast(Region, dst)
            target._admit(queue.driver, True)
            return self.fill_region(queue, target, byte) if target.nbytes else 0
        self.arrays().admit(dst, None)
        if dst.nbytes:
            between: Region = self.temporary(dst.nbytes, True)
            self.fill_region(queue, between, byte)
            self.arrays().copy(queue, dst, between)
        return 0

    def move_dense(
        self, queue: Queue, region: Region, array: Any, are_typed: cython.bint, is_upload: cython.bint
    ) -> cython.bint:
        """Do a plain transfer between device memory and a dense array, and say whether it was one."""
        view = cython.declare(Py_buffer)
        nbytes: cython.size_t = region.nbytes
        if queue.is_diverted() or self.context.download_fences or not region.is_contiguous or not nbytes:
            return False
        dtype = _DTYPES.get(array.dtype)
        is_typed: cython.bint = are_typed and region._dtype is not None
        if dtype is None and (is_typed or array.dtype.hasobject):
            return False
        if region._allocation.is_host or region._allocation.needs_care:
            return False
        try:
            flags: cython.int = PyBUF_C_CONTIGUOUS if is_upload else PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE
            PyObject_GetBuffer(array, cython.address(view), flags)
        except (BufferError, TypeError, ValueError):
            return False
        try:
            host: cython.size_t = cython.cast(cython.size_t, view.buf)
            if cython.cast(cython.size_t, view.len) != nbytes:
                return False
            if is_typed and not _fits(region, dtype, view.ndim, cython.cast(cython.p_longlong, view.shape)):
                return False
            # Only a short upload can wait in pinned memory for a busy stream.
            if not (is_upload and nbytes <= SMALL) and not queue.is_idle():
                return False
            if self.context.has_host_access and queue.is_idle():
                address: cython.size_t = address_of(region)
                if address < host + nbytes and host < address + nbytes:
                    return False
                region._allocation.is_host_written = region._allocation.is_host_written or is_upload
                copy_bytes(address if is_upload else host, host if is_upload else address, nbytes, False)
            elif is_upload:
                upload(self.pinned_allocator, queue, region, host, None)
            else:
                download(self.pinned_allocator, queue, region, host, None)
        finally:
            PyBuffer_Release(cython.address(view))
        return True

    def read(self, region: Region) -> Any:
        """Wait for the device, and return a copy of the region as an array."""
        region._admit(self.context.driver, False)
        for capture in tuple(_captures):
            if capture.restricts_this_thread() or (
                capture.is_on_this_thread() and capture.uses(region._allocation)
            ):
                capture.forbid("reading memory back")
        self.context.drain_all(INFINITY)
        region._allocation.stay_put()
        if (observers := current_observers()) is not None:
            observers.host_accessed(region=region, writes=False)
        array = self.array_like(region)
        if region.nbytes and not self.move_dense(self.context.transfer_queue, region, array, False, False):
            self.arrays().read_idle(array, region)
        return array

    def write_now(self, dst: Region, array: Any) -> None:
        """Copy an array into a new, contiguous region. No capture sees it."""
        queue: Queue = self.context.transfer_queue
        dst._allocation.stay_put()
        if self.context.has_host_access or not self.move_dense(queue, dst, array, False, True):
            self.arrays().write_now(dst, array)
            return
        dst._allocation.is_host_written = True
        queue.drain(INFINITY)
        dst._allocation.use().holder = 0


@cython.cfunc
@cython.exceptval(check=False)
def _fits(region: Region, dtype: object, rank: cython.int, shape: cython.p_longlong) -> cython.bint:
    return region._dtype is dtype and cython.cast(TensorRegion, region)._has_shape(rank, shape)


@cython.cfunc
@cython.exceptval(check=False)
def _are_alike(dst: Region, src: Region) -> cython.bint:
    """Whether two regions plainly match. `_check_alike` decides the other cases."""
    if src._dtype is None:
        return dst.nbytes == src.nbytes
    source: TensorRegion = cython.cast(TensorRegion, src)
    return _fits(dst, source._dtype, source._at.rank, source._at.shape)


def _check_alike(dst: Any, src: Any, are_typed: bool) -> None:
    if are_typed and hasattr(dst, "dtype") and hasattr(src, "dtype"):
        if as_dtype(dst.dtype) is not as_dtype(src.dtype):
            raise ArgumentTypeError(f"a copy does not convert: dst has dtype {dst.dtype} and src {src.dtype}")
        are_strided = not (getattr(dst, "is_contiguous", True) or getattr(src, "is_contiguous", True))
        must_match = are_strided or len(dst.shape) == len(src.shape)
        if must_match and dst.shape != src.shape and dst.nbytes == src.nbytes:
            raise ArgumentError(
                f"the shapes of a copy differ: dst has {dst.shape} and src {src.shape}; "
                "reshape one side if the elements are meant to go over in order"
            )
    if dst.nbytes != src.nbytes:
        raise ArgumentError(f"the sizes of a copy differ: dst has {dst.nbytes} bytes and src {src.nbytes}")

"""Tensors to and from other libraries, with no copy."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.pycapsule import PyCapsule_SetName
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.infinirt_core._interop.dlpack_abi import (
    DLPACK_FLAG_BITMASK_IS_COPIED,
    DLPACK_FLAG_BITMASK_READ_ONLY,
    DLManagedTensor,
    DLManagedTensorVersioned,
    DLTensor,
    Py_IsInitialized,
    capsule_is_named,
    capsule_pointer,
    kDLBfloat,
    kDLBool,
    kDLComplex,
    kDLCPU,
    kDLCUDA,
    kDLCUDAHost,
    kDLCUDAManaged,
    kDLFloat,
    kDLFloat8_e4m3fn,
    kDLFloat8_e5m2,
    kDLInt,
    kDLROCMHost,
    kDLUInt,
    new_capsule,
    release,
)
from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.libc.stdlib import free

from infinirt_core._engine.context import Context
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.producers import LEGACY_STREAM, library_of
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.layout import TensorRegion
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceMismatchError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.queue import admit_outside_captures, capture_on_this_thread, current_observers
    from infinirt_core._memory.allocation import borrow
    from infinirt_core._memory.region import address_of

HOST = kDLCPU
# The device types whose memory a device of another type uses as its own.
_USED_BY = cython.declare(dict, {kDLCUDAHost: kDLCPU, kDLROCMHost: kDLCPU, kDLCUDAManaged: kDLCUDA})
_NO_ORDERING = -1
_CODES = {"int": kDLInt, "uint": kDLUInt, "float": kDLFloat, "bfloat": kDLBfloat, "bool": kDLBool}
_CODES |= {"complex": kDLComplex, "float8_e4m3fn": kDLFloat8_e4m3fn, "float8_e5m": kDLFloat8_e5m2}
_ENCODED: dict[Any, Any] = {
    dtype: (_CODES[dtype.rstrip("0123456789")], 8 * dtype.itemsize) for dtype in DataType
}
_DECODED = {encoded: dtype for dtype, encoded in _ENCODED.items()}


@cython.final
@cython.cclass
class _Loan:
    """Another library's tensor, in one of DLPack's two forms, given back when nothing uses it."""

    versioned: cython.pointer[DLManagedTensorVersioned]
    legacy: cython.pointer[DLManagedTensor]

    def __dealloc__(self) -> None:
        if self.versioned != cython.NULL and self.versioned.deleter != cython.NULL:
            self.versioned.deleter(self.versioned)
        if self.legacy != cython.NULL and self.legacy.deleter != cython.NULL:
            self.legacy.deleter(self.legacy)


def device_for(producer: Any) -> tuple[int, int]:
    """The DLPack type and the index of the device that can use an array in place."""
    kind, index = producer.__dlpack_device__()
    kind = _USED_BY.get(kind, kind)
    return kind, 0 if kind == HOST else max(index, 0)


def import_tensor(context: Context, producer: Any, queue: Queue | None, blank: TensorRegion) -> TensorRegion:
    """Make `blank` a view of an array on the context's device.

    The array's pending work is ordered before the queue's next, or without one, waited for.
    """
    if context.has_host_access:
        return _consume(context, producer, None, blank)
    follower: Queue = context.transfer_queue if queue is None else queue
    if follower.recorder is not None or capture_on_this_thread(context.driver) is not None:
        try:
            return _consume(context, producer, _NO_ORDERING, blank)
        except RuntimeError:  # JAX takes -1 for a stream's handle. Its work is never in the capture.
            follower, queue = context.transfer_queue, None
    follower.begin_call(None)
    try:
        _consume(context, producer, follower.handle or (LEGACY_STREAM if context.is_cuda else 0), blank)
    finally:
        follower.end_call()
    if queue is None:
        follower.drain(inf)
    return blank


def import_for(context: Context, producer: Any, queue: Queue, blank: TensorRegion) -> TensorRegion:
    """As `import_tensor`, for an array that may be on another device."""
    kind, index = device_for(producer)
    if kind != context.dlpack_type or index != context.index:
        place = "the host" if kind == HOST else f"device {index} of DLPack type {kind}"
        raise DeviceMismatchError(f"this {type(producer).__name__} is on {place}, but {queue.name} is not")
    return import_tensor(context, producer, queue, blank)


def import_from_host(context: Context, producer: Any, blank: TensorRegion) -> TensorRegion:
    """A view of an array on the host, only for its layout: the context's device may not reach it."""
    return _consume(context, producer, None, blank)


def _borrow(producer: Any, stream: object, options: dict[str, Any]) -> Any:
    loan: _Loan = _Loan.__new__(_Loan)
    try:
        try:
            capsule = producer.__dlpack__(stream=stream, max_version=(1, 0), **options)
        except TypeError:  # The protocol's way to meet a producer older than 1.0.
            capsule = producer.__dlpack__(stream=stream, **options)
    except BufferError as error:
        raise ArgumentError(f"this {type(producer).__name__} cannot be used in place: {error}") from error
    raw: cython.p_void = cython.cast(cython.p_void, capsule)
    if capsule_is_named(raw, b"dltensor_versioned"):
        versioned: cython.pointer[DLManagedTensorVersioned] = cython.cast(
            cython.pointer[DLManagedTensorVersioned], capsule_pointer(raw, b"dltensor_versioned")
        )
        if versioned.version.major != 1:
            raise UnsupportedError(f"the tensor is of DLPack {versioned.version.major}, and infinirt reads 1")
        loan.versioned = versioned
        PyCapsule_SetName(capsule, b"used_dltensor_versioned")
    elif capsule_is_named(raw, b"dltensor"):
        loan.legacy = cython.cast(cython.pointer[DLManagedTensor], capsule_pointer(raw, b"dltensor"))
        PyCapsule_SetName(capsule, b"used_dltensor")
    else:
        raise ArgumentError("__dlpack__ did not return an unused DLPack capsule")
    return loan


@cython.cfunc
def _consume(context: Context, producer: Any, stream: object, view: TensorRegion) -> TensorRegion:
    library = library_of(type(producer))
    kept, home = (None, 0) if library is None else library(producer)
    loan: _Loan = _borrow(producer, stream, {})
    if loan.versioned != cython.NULL and loan.versioned.flags & DLPACK_FLAG_BITMASK_IS_COPIED:
        with suppress(ArgumentError, TypeError, ValueError):
            loan = _borrow(producer, stream, {"copy": False})
    is_readonly: cython.bint = False
    tensor: cython.pointer[DLTensor]
    if loan.versioned != cython.NULL:
        tensor = cython.address(loan.versioned.dl_tensor)
        # A write to a copy would be lost.
        is_readonly = (
            loan.versioned.flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED) != 0
        )
    else:
        tensor = cython.address(loan.legacy.dl_tensor)
        with suppress(Exception):  # The older form cannot say that an array is immutable, as JAX's are.
            is_readonly = producer.__cuda_array_interface__["data"][1]
    dtype = _DECODED.get((tensor.dtype.code, tensor.dtype.bits))
    if dtype is None or tensor.dtype.lanes != 1:
        raise ArgumentTypeError(
            f"unsupported DLPack dtype: code {tensor.dtype.code}, {tensor.dtype.bits} bits"
        )
    view._set_dtype(dtype)
    axis: cython.int
    for axis in range(tensor.ndim):
        view._add_axis(tensor.shape[axis], 0)
    nbytes: cython.size_t = view._make_dense()
    for axis in range(0 if tensor.strides == cython.NULL else tensor.ndim):
        view._at.strides[axis] = tensor.strides[axis]
    address: cython.size_t = cython.cast(cython.size_t, tensor.data) + tensor.byte_offset
    if address % view._at.itemsize:
        raise ArgumentError(f"the address {address:#x} is not aligned for {dtype}")
    allocation: Allocation = borrow(context, (loan, kept), address, nbytes, False, is_readonly)
    allocation.is_watched = tensor.device.device_type in _USED_BY
    if home and context.is_cuda:
        allocation.come_from(home)
    view._settle(allocation, 0)
    return view


def place_of(view: TensorRegion) -> tuple[Any, ...]:
    context: Context = view._allocation.context
    if view._allocation.is_host:
        return HOST, 0
    if context.dlpack_type is None:
        raise UnsupportedError(f"DLPack has no device type for {context.backend}")
    return context.dlpack_type, context.index


def export(view: TensorRegion, stream: object, max_version: Any, dl_device: Any, copy: object) -> object:
    place = place_of(view)
    is_versioned: cython.bint = max_version is not None and max_version[0] >= 1
    if copy or (dl_device is not None and tuple(dl_device) != place):
        raise BufferError("a tensor is exported only in place, on its own device")
    if view._allocation.is_readonly and not is_versioned:
        raise BufferError("a read-only tensor needs a consumer of DLPack 1.0 or newer")
    keeper = view._allocation.export()
    order_before(view._allocation.context, place[0] == HOST, stream)
    rank: cython.size_t = view._at.rank
    head: cython.size_t = cython.sizeof(DLManagedTensorVersioned)
    block: cython.p_char = cython.cast(cython.p_char, zeroed(head + 16 * rank, 1))
    new: cython.pointer[DLManagedTensorVersioned] = cython.cast(
        cython.pointer[DLManagedTensorVersioned], block
    )
    old: cython.pointer[DLManagedTensor] = cython.cast(cython.pointer[DLManagedTensor], block)
    tensor: cython.pointer[DLTensor] = (
        cython.address(new.dl_tensor) if is_versioned else cython.address(old.dl_tensor)
    )
    tensor.data, tensor.ndim, tensor.dtype.lanes = cython.cast(cython.p_void, address_of(view)), rank, 1
    tensor.device.device_type, tensor.device.device_id = place
    tensor.dtype.code, tensor.dtype.bits = _ENCODED[view._dtype]
    tensor.shape = cython.cast(cython.p_long, block + head)
    tensor.strides = tensor.shape + rank
    for axis in range(rank):
        tensor.shape[axis], tensor.strides[axis] = view._at.shape[axis], view._at.strides[axis]
    Py_INCREF(keeper)
    if is_versioned:
        new.version.major, new.flags = 1, DLPACK_FLAG_BITMASK_READ_ONLY if view._allocation.is_readonly else 0
        new.manager_ctx, new.deleter = cython.cast(cython.p_void, keeper), _delete_versioned
        return new_capsule(block, b"dltensor_versioned", cython.cast(cython.p_void, _drop_unconsumed))
    old.manager_ctx, old.deleter = cython.cast(cython.p_void, keeper), _delete_legacy
    return new_capsule(block, b"dltensor", cython.cast(cython.p_void, _drop_unconsumed))


def order_before(context: Context, on_host: cython.bint, stream: Any) -> None:
    """Put our queued work before a consumer's stream, as DLPack names it."""
    if stream == _NO_ORDERING:
        return
    queue: Queue
    if on_host and stream is None:
        admit_outside_captures("exporting a tensor to the host")
        context.drain_all(inf)
        return
    consumer = LEGACY_STREAM if stream is None else stream
    ours: Queue | None = None
    for queue in tuple(context.queues):
        if queue.handle == consumer:
            ours = queue
    if ours is None and on_host:
        raise BufferError("host memory is exported with stream=None")
    if capture_on_this_thread(context.driver) is not None or (ours is not None and ours.recorder is not None):
        return
    for queue in tuple(context.queues):
        if queue.handle != consumer and not queue.is_idle() and (fence := queue.fence()) is not None:
            if ours is None:
                context.driver.wait_event(consumer, fence.value)
            else:
                ours.follow(fence)
    if ours is None:
        context.driver.catch_up(consumer)
    elif observers := current_observers():
        observers.event_followed(queue=ours, event=None)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete(managed: cython.p_void, keeper: cython.p_void) -> cython.void:
    if Py_IsInitialized():
        with cython.gil:
            release(keeper)
    free(managed)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete_versioned(managed: cython.pointer[DLManagedTensorVersioned]) -> cython.void:
    _delete(managed, managed.manager_ctx)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete_legacy(managed: cython.pointer[DLManagedTensor]) -> cython.void:
    _delete(managed, managed.manager_ctx)


@cython.cfunc
@cython.exceptval(check=False)
def _drop_unconsumed(capsule: cython.p_void) -> cython.void:
    if capsule_is_named(capsule, b"dltensor_versioned"):
        _delete_versioned(
            cython.cast(
                cython.pointer[DLManagedTensorVersioned], capsule_pointer(capsule, b"dltensor_versioned")
            )
        )
    elif capsule_is_named(capsule, b"dltensor"):
        _delete_legacy(cython.cast(cython.pointer[DLManagedTensor], capsule_pointer(capsule, b"dltensor")))

"""Views other libraries' arrays in place, through DLPack."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.buffer import Py_buffer, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cython.cimports.cpython.pycapsule import PyCapsule_SetName
from cython.cimports.infinirt_core._interop.dlpack_abi import (
    IS_COPIED,
    READ_ONLY,
    DLTensor,
    Legacy,
    Versioned,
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
)
from cython.cimports.infinirt_core._interop.exchange import DLPackExchangeAPI
from cython.cimports.infinirt_core._memory.layout import RANKS

from infinirt_core._engine.context import Context
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.dtype import DataType, as_dtype
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.libraries import library_of
from infinirt_core._interop.streams import follow_stream
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.layout import TensorRegion
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceMismatchError,
    UnsupportedError,
)
from infinirt_core.plugin.records import LEGACY_STREAM

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import capture_on_this_thread
    from infinirt_core._interop.exchange import exchange_of
    from infinirt_core._memory.allocation import borrow

HOST = kDLCPU
# The device types whose memory a device of another type uses as its own.
_USED_BY = cython.declare(dict, {kDLCUDAHost: kDLCPU, kDLROCMHost: kDLCPU, kDLCUDAManaged: kDLCUDA})
_NO_ORDERING = -1
# DLPack's code for each family of types, which is a type's name without its last digits.
_CODES = {"int": kDLInt, "uint": kDLUInt, "float": kDLFloat, "bfloat": kDLBfloat, "bool": kDLBool}
_CODES |= {"complex": kDLComplex, "float8_e4m3fn": kDLFloat8_e4m3fn, "float8_e5m": kDLFloat8_e5m2}
_DECODED = {(_CODES[each.rstrip("0123456789")] << 8) | (8 * each.itemsize): each for each in DataType}
_HOST_PLACE = cython.declare(tuple, (kDLCPU, 0))
_producers = cython.declare(dict, {})


@cython.final
@cython.cclass
class _BorrowedTensor:
    """Another library's tensor, in one of DLPack's two forms, given back when nothing uses it."""

    versioned: Versioned
    legacy: Legacy

    def __dealloc__(self) -> None:
        if self.versioned != cython.NULL and self.versioned.deleter != cython.NULL:
            self.versioned.deleter(self.versioned)
        if self.legacy != cython.NULL and self.legacy.deleter != cython.NULL:
            self.legacy.deleter(self.legacy)


@cython.final
@cython.cclass
class _Producer:
    """How the arrays of one type are taken."""

    kind: object
    # Its library's `lend` hook, or None.
    lend: Any
    exchange: cython.pointer[DLPackExchangeAPI]
    # NumPy's arrays are described soonest by the buffer protocol.
    is_numpy: cython.bint
    # The NumPy dtype of the last such array, and ours for it.
    numpy_dtype: object
    dtype: Any


_last_producer = cython.declare(_Producer, None)


@cython.cfunc
def _producer_of(kind: Any) -> _Producer:
    global _last_producer
    producer: _Producer | None = _last_producer
    if producer is not None and producer.kind is kind:
        return producer
    if (producer := _producers.get(kind)) is None:
        producer = _producers[kind] = _Producer()
        library = library_of(kind)
        producer.kind, producer.lend = kind, None if library is None else library.lend
        producer.is_numpy = (kind.__module__, kind.__name__) == ("numpy", "ndarray")
        # Only a library with a plugin tells its stream, and a subclass may mean something else by its memory.
        if producer.lend is not None and not hasattr(kind, "__tensor_flatten__"):
            producer.exchange = exchange_of(kind)
    _last_producer = producer
    return producer


def device_for(array: Any) -> tuple[Any, ...]:
    """The DLPack type and the index of the device that can use an array in place."""
    producer: _Producer = _producer_of(type(array))
    tensor = cython.declare(DLTensor)
    if producer.is_numpy:
        return _HOST_PLACE
    if producer.exchange == cython.NULL:
        kind, index = array.__dlpack_device__()
    else:
        try:
            producer.exchange.dltensor_from_py_object_no_sync(
                cython.cast(cython.p_void, array), cython.address(tensor)
            )
        except (BufferError, RuntimeError, ValueError) as error:
            raise _unusable(array, error) from error
        kind, index = tensor.device.device_type, tensor.device.device_id
    kind = _USED_BY.get(kind, kind)
    return _HOST_PLACE if kind == kDLCPU else (kind, max(index, 0))


def import_tensor(context: Context, array: Any, queue: Queue | None, blank: TensorRegion) -> TensorRegion:
    """Make `blank` a view of an array on the context's device.

    The array's pending work is ordered before the queue's next, or without one, waited for.
    """
    producer: _Producer = _producer_of(type(array))
    if producer.is_numpy and _view_buffer(context, producer, array, blank):
        return blank
    lent: tuple[Any, ...] = _lent(producer, array)
    if context.has_host_access:
        return _consume(context, producer, lent, None, blank)
    _, _, home = lent
    follower: Queue = context.transfer_queue if queue is None else queue
    if follower.recorder is not None or capture_on_this_thread(context.driver) is not None:
        try:
            return _consume(context, producer, lent, _NO_ORDERING, blank)
        except RuntimeError:  # JAX takes -1 for a stream's handle. Its work is never in the capture.
            follower, queue = context.transfer_queue, None
    stream: cython.size_t = follower.handle or (LEGACY_STREAM if context.is_cuda else 0)
    if context.is_cuda and _is_in_order(context.driver, home, stream):
        return _consume(context, producer, lent, _NO_ORDERING, blank)
    if home and not context.is_cuda:  # torch_npu ignores the protocol's stream.
        theirs = (context.driver.calls.default_stream or 0) if home == LEGACY_STREAM else home
        if theirs != stream:
            follow_stream(context, follower, theirs)
        _consume(context, producer, lent, _NO_ORDERING, blank)
    else:
        follower.begin_call(None)
        try:
            _consume(context, producer, lent, stream, blank)
        finally:
            follower.end_call()
    if queue is None:
        follower.drain(inf)
    return blank


@cython.cfunc
def _is_in_order(driver: Driver, theirs: cython.size_t, ours: cython.size_t) -> cython.bint:
    """Whether work on our stream already follows all that is on a producer's."""
    if theirs == 0 or theirs == ours:
        return theirs != 0
    previous: cython.size_t = driver.enter()  # A default stream's handle does not say which device it is of.
    try:
        return not driver.is_capturing(theirs) and driver.stream_done(theirs)
    finally:
        driver.leave(previous)


def import_for(context: Context, producer: Any, queue: Queue, blank: TensorRegion) -> TensorRegion:
    """As `import_tensor`, for an array that may be on another device."""
    kind, index = device_for(producer)
    if kind != context.dlpack_type or index != context.index:
        place = "the host" if kind == HOST else f"device {index} of DLPack type {kind}"
        raise DeviceMismatchError(f"this {type(producer).__name__} is on {place}, but {queue.name} is not")
    return import_tensor(context, producer, queue, blank)


def import_from_host(context: Context, array: Any, blank: TensorRegion) -> TensorRegion:
    """A view of an array on the host, only for its layout: the context's device may not reach it.

    Nor need it be aligned, since only its bytes are copied.
    """
    producer: _Producer = _producer_of(type(array))
    return _consume(context, producer, _lent(producer, array), None, blank, False)


@cython.cfunc
def _lent(producer: _Producer, array: Any) -> tuple[Any, ...]:
    """The array to import, what must stay alive beside it, and its library's current stream or zero."""
    return (array, None, 0) if producer.lend is None else producer.lend(array)


@cython.cfunc
def _view_buffer(context: Context, producer: _Producer, array: Any, view: TensorRegion) -> cython.bint:
    """View a NumPy array through the buffer protocol. Return False for one that needs DLPack."""
    buffer = cython.declare(Py_buffer)
    axis: cython.int
    if (theirs := array.dtype) is not producer.numpy_dtype:
        try:
            producer.dtype, producer.numpy_dtype = as_dtype(theirs), theirs
        except ArgumentTypeError:
            return False
    dtype = producer.dtype
    PyObject_GetBuffer(array, cython.address(buffer), PyBUF_STRIDES)
    address: cython.size_t = cython.cast(cython.size_t, buffer.buf)
    uneven: cython.size_t = address
    for axis in range(buffer.ndim):
        uneven |= buffer.strides[axis]
    is_plain: cython.bint = buffer.ndim <= RANKS and not uneven & (buffer.itemsize - 1)
    if is_plain:
        view._dtype, view._at.itemsize, view._at.rank = dtype, buffer.itemsize, buffer.ndim
        for axis in range(buffer.ndim):
            view._at.shape[axis] = buffer.shape[axis]
            view._at.strides[axis] = buffer.strides[axis] // buffer.itemsize
    nbytes: cython.size_t = buffer.len
    is_readonly: cython.bint = buffer.readonly
    PyBuffer_Release(cython.address(buffer))
    if is_plain:
        view._settle(borrow(context, array, address, nbytes, False, is_readonly), 0)
    return is_plain


def _unusable(array: object, error: Exception) -> ArgumentError:
    return ArgumentError(f"this {type(array).__name__} cannot be used in place: {error}")


@cython.cfunc
def _borrow(producer: Any, stream: object, forbids_copy: cython.bint) -> _BorrowedTensor:
    loan: _BorrowedTensor = _BorrowedTensor.__new__(_BorrowedTensor)
    try:
        try:
            if forbids_copy:
                capsule = producer.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
            else:
                capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to meet a producer older than 1.0.
            if forbids_copy:
                raise
            capsule = producer.__dlpack__(stream=stream)
    except BufferError as error:
        raise _unusable(producer, error) from error
    raw: cython.p_void = cython.cast(cython.p_void, capsule)
    if capsule_is_named(raw, b"dltensor_versioned"):
        versioned = cython.cast(Versioned, capsule_pointer(raw, b"dltensor_versioned"))
        if versioned.version.major != 1:
            raise UnsupportedError(f"the tensor is of DLPack {versioned.version.major}, and infinirt reads 1")
        loan.versioned = versioned
        PyCapsule_SetName(capsule, b"used_dltensor_versioned")
    elif capsule_is_named(raw, b"dltensor"):
        loan.legacy = cython.cast(Legacy, capsule_pointer(raw, b"dltensor"))
        PyCapsule_SetName(capsule, b"used_dltensor")
    else:
        raise ArgumentError("__dlpack__ did not return an unused DLPack capsule")
    return loan


@cython.cfunc
def _exchange(producer: _Producer, array: Any) -> _BorrowedTensor:
    loan: _BorrowedTensor = _BorrowedTensor.__new__(_BorrowedTensor)
    try:
        producer.exchange.managed_tensor_from_py_object_no_sync(
            cython.cast(cython.p_void, array), cython.address(loan.versioned)
        )
    except (BufferError, RuntimeError) as error:
        raise _unusable(array, error) from error
    return loan


@cython.cfunc
def _consume(
    context: Context,
    source: _Producer,
    lent: tuple[Any, ...],
    stream: object,
    view: TensorRegion,
    must_align: cython.bint = True,
) -> TensorRegion:
    producer, kept, home = lent
    loan: _BorrowedTensor
    if source.exchange != cython.NULL and (stream is None or stream is _NO_ORDERING):
        loan = _exchange(source, producer)
    else:
        loan = _borrow(producer, stream, False)
    if loan.versioned != cython.NULL and loan.versioned.flags & IS_COPIED:
        with suppress(ArgumentError, TypeError, ValueError):
            loan = _borrow(producer, stream, True)
    is_readonly: cython.bint = False
    tensor: cython.pointer[DLTensor]
    if loan.versioned != cython.NULL:
        tensor = cython.address(loan.versioned.dl_tensor)
        # A write to a copy would be lost.
        is_readonly = loan.versioned.flags & (READ_ONLY | IS_COPIED) != 0
    else:
        tensor = cython.address(loan.legacy.dl_tensor)
        with suppress(Exception):  # The older form cannot say that an array is immutable, as JAX's are.
            is_readonly = producer.__cuda_array_interface__["data"][1]
    dtype = _DECODED.get(tensor.dtype.code << 8 | tensor.dtype.bits)
    if dtype is None or tensor.dtype.lanes != 1:
        raise ArgumentTypeError(
            f"unsupported DLPack dtype: code {tensor.dtype.code}, {tensor.dtype.bits} bits"
        )
    view._set_dtype(dtype)
    axis: cython.int
    for axis in range(tensor.ndim):
        view._add_axis(tensor.shape[axis], 0)
    nbytes: cython.size_t = view._make_dense()
    if tensor.strides != cython.NULL:
        for axis in range(tensor.ndim):
            view._at.strides[axis] = tensor.strides[axis]
    address: cython.size_t = cython.cast(cython.size_t, tensor.data) + tensor.byte_offset
    if nbytes and not address:
        raise ArgumentError("this array has elements but no memory, as after its storage was resized to zero")
    if must_align and address % view._at.itemsize:
        raise ArgumentError(f"the address {address:#x} is not aligned for {dtype}")
    allocation: Allocation = borrow(context, (loan, kept), address, nbytes, False, is_readonly)
    allocation.is_watched = tensor.device.device_type != kDLCUDA and tensor.device.device_type in _USED_BY
    if home and not context.has_host_access:
        allocation.come_from(home)
    view._settle(allocation, 0)
    return view

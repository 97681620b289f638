"""Tensors to and from other libraries, with no copy."""

from __future__ import annotations

from contextlib import suppress
from math import inf, prod
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.pycapsule import PyCapsule_SetName
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.stdlib import calloc, free

from infinirt_core.device.checks import wrong_type
from infinirt_core.device.device import Device
from infinirt_core.device.dtype import DataType
from infinirt_core.device.memory import borrow
from infinirt_core.device.queue import admit_outside_captures, current_observers
from infinirt_core.device.selection import open_device
from infinirt_core.device.stream import Stream
from infinirt_core.device.tensor import TensorView, dense_strides, strided_view
from infinirt_core.device.upkeep import drain_all
from infinirt_core.plugin.discovery import load_plugin, plugin_names
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceMismatchError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.device.dlpack import (
        Deleter,
        Legacy,
        Py_IsInitialized,
        Tensor,
        Versioned,
        capsule_is_named,
        capsule_pointer,
        new_capsule,
        release,
    )

HOST = 1
# Ordinary host memory, and that pinned by CUDA and by ROCm.
HOST_KINDS = (HOST, 3, 11)
_READ_ONLY = 1
_NO_ORDERING = -1
_LEGACY_STREAM = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_ENCODED = {dtype: (_CODES[dtype.rstrip("0123456789")], 8 * dtype.itemsize) for dtype in DataType}
_DECODED = {encoded: dtype for dtype, encoded in _ENCODED.items()}


@cython.cclass
class _Loan:
    """Another library's tensor, given back when nothing uses it."""

    managed: cython.p_void
    deleter: Deleter

    def __dealloc__(self) -> None:
        if self.deleter != cython.NULL:
            self.deleter(self.managed)


def from_dlpack(producer: Any, stream: Any = None) -> TensorView:
    """View another library's array in place.

    Its pending work is ordered before `stream`, or without one, waited for. Neither is done in a capture.
    """
    if not hasattr(producer, "__dlpack__"):
        wrong_type(producer, "the producer", "an array with a __dlpack__ method")
    if stream is not None and not isinstance(stream, Stream):
        wrong_type(stream, "stream", "a Stream")
    queue = None if stream is None else stream._use()
    if not isinstance(producer, TensorView):
        return import_tensor(producer, queue)
    if queue is not None:
        producer._admit(queue.driver, False)
        _order_before(producer.device, False, queue.handle)
    return producer


def import_tensor(producer: Any, queue: Any) -> TensorView:
    kind, index = producer.__dlpack_device__()
    device = _find_device(HOST if kind in HOST_KINDS else kind, index)
    if queue is not None and queue.driver is not device._driver:
        raise DeviceMismatchError(f"this {type(producer).__name__} is on {device}, and {queue.name} is not")
    follower = device._lane if queue is None else queue
    stream = None
    if kind not in HOST_KINDS:
        is_capturing = follower.recorder is not None or device._capture_on_this_thread()
        stream = _NO_ORDERING if is_capturing else follower.handle
    follower.submitting(None)
    try:
        capsule = _capsule(producer, stream)
    finally:
        follower.submitted()
    view = _consume(device, capsule, producer)
    if queue is None and stream == follower.handle:
        follower.drain(inf)
    return view


def _capsule(producer: Any, stream: object) -> object:
    try:
        try:
            return producer.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to meet a producer older than 1.0.
            return producer.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArgumentError(f"this {type(producer).__name__} cannot be used in place: {error}") from error


def export(
    view: TensorView,
    stream: object = None,
    max_version: Any = None,
    dl_device: Any = None,
    copy: object = None,
) -> object:
    place = view.__dlpack_device__()
    versioned: cython.bint = max_version is not None and max_version[0] >= 1
    if copy or (dl_device is not None and tuple(dl_device) != place):
        raise BufferError("a tensor is exported only in place, on its own device")
    if view._memory.readonly and not versioned:
        raise BufferError("a read-only tensor needs a consumer of DLPack 1.0 or newer")
    keeper = view._memory.export()
    _order_before(view.device, place[0] == HOST, stream)
    rank: cython.size_t = view.ndim
    block: cython.p_char = cython.cast(cython.p_char, calloc(1, cython.sizeof(Versioned) + 16 * rank))
    if block == cython.NULL:
        raise MemoryError
    new: cython.pointer[Versioned] = cython.cast(cython.pointer[Versioned], block)
    old: cython.pointer[Legacy] = cython.cast(cython.pointer[Legacy], block)
    tensor: cython.pointer[Tensor] = cython.address(new.tensor) if versioned else cython.address(old.tensor)
    tensor.data, tensor.ndim, tensor.lanes = view._address, rank, 1
    tensor.device_type, tensor.device_id = place
    tensor.code, tensor.bits = _ENCODED[view.dtype]
    tensor.shape = cython.cast(cython.p_longlong, block + cython.sizeof(Versioned))
    tensor.strides = tensor.shape + rank
    for axis in range(rank):
        tensor.shape[axis], tensor.strides[axis] = view.shape[axis], view.strides[axis]
    Py_INCREF(keeper)
    if versioned:
        new.major, new.flags = 1, _READ_ONLY if view._memory.readonly else 0
        new.context, new.deleter = cython.cast(cython.p_void, keeper), _delete_versioned
        return new_capsule(block, b"dltensor_versioned", cython.cast(cython.p_void, _drop_unconsumed))
    old.context, old.deleter = cython.cast(cython.p_void, keeper), _delete_legacy
    return new_capsule(block, b"dltensor", cython.cast(cython.p_void, _drop_unconsumed))


def _order_before(device: Device, on_host: bool, stream: Any) -> None:
    if stream == _NO_ORDERING:
        return
    driver = device._driver
    if on_host and stream is None:
        admit_outside_captures("exporting a tensor to the host")
        drain_all(driver)
        return
    consumer = _LEGACY_STREAM if stream is None else stream
    ours = next((queue for queue in tuple(driver.queues) if queue.handle == consumer), None)
    if ours is None and on_host:
        raise BufferError("host memory is exported with stream=None")
    if device._capture_on_this_thread() or (ours is not None and ours.recorder is not None):
        return
    for queue in tuple(driver.queues):
        if queue.handle != consumer and not queue.is_idle() and (fence := queue.fence()) is not None:
            if ours is None:
                driver.wait_event(consumer, fence.value)
            else:
                ours.follow(fence)
    if ours is None:
        driver.catch_up(consumer)
    elif observers := current_observers():
        observers.event_followed(queue=ours, event=None)


def _find_device(kind: object, index: Any) -> Device:
    for name in ["cpu"] if kind == HOST else plugin_names():
        plugin = load_plugin(name)
        if plugin.devices and plugin.devices[0].dlpack_type == kind:
            return open_device(plugin, max(index, 0))
    raise UnsupportedError(f"no working plugin has the DLPack device type {kind}")


def _consume(device: Device, capsule: object, producer: object) -> TensorView:
    tensor: cython.pointer[Tensor]
    loan: _Loan = _Loan()
    readonly = False
    raw: cython.p_void = cython.cast(cython.p_void, capsule)
    if capsule_is_named(raw, b"dltensor_versioned"):
        loan.managed = capsule_pointer(raw, b"dltensor_versioned")
        new: cython.pointer[Versioned] = cython.cast(cython.pointer[Versioned], loan.managed)
        if new.major != 1:
            raise UnsupportedError(f"the tensor is of DLPack {new.major}, and infinirt reads 1")
        PyCapsule_SetName(capsule, b"used_dltensor_versioned")
        loan.deleter, tensor, readonly = new.deleter, cython.address(new.tensor), bool(new.flags & _READ_ONLY)
    elif capsule_is_named(raw, b"dltensor"):
        loan.managed = capsule_pointer(raw, b"dltensor")
        old: cython.pointer[Legacy] = cython.cast(cython.pointer[Legacy], loan.managed)
        PyCapsule_SetName(capsule, b"used_dltensor")
        loan.deleter, tensor = old.deleter, cython.address(old.tensor)
        # This form cannot say that an array is immutable, as JAX's are.
        with suppress(Exception):
            readonly = producer.__cuda_array_interface__["data"][1]  # type: ignore[attr-defined]
    else:
        raise ArgumentError("__dlpack__ did not return an unused DLPack capsule")
    dtype = _DECODED.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ArgumentTypeError(f"unsupported DLPack dtype: code {tensor.code}, {tensor.bits} bits")
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    strides = dense_strides(shape)
    if tensor.strides != cython.NULL:
        strides = tuple([tensor.strides[axis] for axis in range(tensor.ndim)])
    address = tensor.data + tensor.byte_offset
    memory = borrow(device._driver, loan, address, prod(shape) * dtype.itemsize, False, readonly)
    return strided_view(memory, address, dtype, shape, strides)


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
def _delete_versioned(managed: cython.p_void) -> cython.void:
    _delete(managed, cython.cast(cython.pointer[Versioned], managed).context)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete_legacy(managed: cython.p_void) -> cython.void:
    _delete(managed, cython.cast(cython.pointer[Legacy], managed).context)


@cython.cfunc
@cython.exceptval(check=False)
def _drop_unconsumed(capsule: cython.p_void) -> cython.void:
    if capsule_is_named(capsule, b"dltensor_versioned"):
        _delete_versioned(capsule_pointer(capsule, b"dltensor_versioned"))
    elif capsule_is_named(capsule, b"dltensor"):
        _delete_legacy(capsule_pointer(capsule, b"dltensor"))
